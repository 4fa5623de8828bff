"""Qwen3.5 MoE: Qwen3.5 with a mixture and a gated shared expert in every layer."""

from dataclasses import replace

from paddle_rl.models.families import qwen3_5
from paddle_rl.models.parts import Block, MixtureOfExperts, Router
from paddle_rl.weights.settings_file import Settings

DEFAULTS = {
    **qwen3_5.DEFAULTS,
    "num_key_value_heads": 2,
    "intermediate_size": 512,  # which its files leave out, and no layer reads
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def block(settings: Settings, layer: int) -> Block:
    size = settings["shared_expert_intermediate_size"]
    mixture = MixtureOfExperts.from_settings(settings, Router(), shared_size=size, shared_is_gated=True)
    return Block.pre_norm(settings, qwen3_5.mixer(settings, layer), mixture, norm_offset=1.0)


FAMILY = replace(
    qwen3_5.FAMILY, model_type="qwen3_5_moe_text", class_prefix="Qwen3_5Moe", block=block, defaults=DEFAULTS
)
MULTIMODAL = replace(FAMILY, model_type="qwen3_5_moe", is_multimodal=True, module_names=None)
