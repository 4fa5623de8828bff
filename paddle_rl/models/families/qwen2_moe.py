"""Qwen1.5-MoE and Qwen2-MoE: Qwen2's attention, and experts beside a gated shared one."""

from paddle_rl.models.families.family import Family
from paddle_rl.models.parts import Block, GatedMLP, MixtureOfExperts, Part, Router, SelfAttention
from paddle_rl.weights.settings_file import Settings

DEFAULTS = {
    "num_key_value_heads": 16,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "qkv_bias": True,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}


def window(settings: Settings, layer: int) -> int | None:
    """Unlike Qwen2's, in every other one of the lower layers."""
    slides = layer % 2 == 0 and layer < (settings["max_window_layers"] or 0)
    if settings.get("layer_types"):
        slides = settings["layer_types"][layer] == "sliding_attention"
    return settings["sliding_window"] if slides and settings.get("use_sliding_window") else None


def feed_forward(settings: Settings, layer: int, shared_size: int) -> Part:
    if layer in (settings["mlp_only_layers"] or ()) or (layer + 1) % settings["decoder_sparse_step"]:
        return GatedMLP.from_settings(settings)
    router = Router(normalized=settings["norm_topk_prob"])
    return MixtureOfExperts.from_settings(settings, router, shared_size=shared_size, shared_is_gated=True)


def block(settings: Settings, layer: int) -> Block:
    attention = SelfAttention.from_settings(settings, qkv_bias=settings["qkv_bias"], window=window(settings, layer))
    mlp = feed_forward(settings, layer, settings["shared_expert_intermediate_size"])
    return Block.pre_norm(settings, attention, mlp)


FAMILY = Family("qwen2_moe", "Qwen2Moe", block, defaults=DEFAULTS)
