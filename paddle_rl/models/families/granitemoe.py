"""Granite MoE: Granite with a mixture in every layer."""

from paddle_rl.models.families import granite
from paddle_rl.models.families.family import Family
from paddle_rl.models.parts import Block, MixtureOfExperts, Router
from paddle_rl.weights.names import WeightNames
from paddle_rl.weights.settings_file import Settings

_OURS, _THEIRS = "model.layers.{layer}.mlp", "model.layers.{layer}.block_sparse_moe"
NAMES = {
    f"{_OURS}.gate": f"{_THEIRS}.router.layer",
    f"{_OURS}.experts.gate_up_proj": f"{_THEIRS}.input_linear.weight",
    f"{_OURS}.experts.down_proj": f"{_THEIRS}.output_linear.weight",
}


def block(settings: Settings, layer: int) -> Block:
    # A softmax over the chosen logits is the normalised softmax over all.
    mixture = MixtureOfExperts.from_settings(settings, Router(), size_key="intermediate_size")
    return granite.block_around(settings, mixture)


FAMILY = Family(
    "granitemoe",
    "GraniteMoe",
    block,
    defaults={**granite.DEFAULTS, "num_experts": 8, "num_experts_per_tok": 2},
    setting_names={"num_experts": "num_local_experts"},
    weight_names=WeightNames(NAMES),
    module_names=WeightNames({f"{_OURS}.gate": f"{_THEIRS}.router", f"{_OURS}.experts": f"{_THEIRS}.experts"}),
    scales=granite.scales,
)
