"""Mixtral: Mistral with a mixture in every layer."""

from paddle_rl.models.families.family import Family
from paddle_rl.models.parts import Block, MixtureOfExperts, Router, SelfAttention
from paddle_rl.weights.names import STANDARD_NAMES, WeightNames
from paddle_rl.weights.settings_file import Settings

DEFAULTS = {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
_OURS, _THEIRS = "model.layers.{layer}.mlp", "model.layers.{layer}.block_sparse_moe"
NAMES = {
    _OURS: _THEIRS,
    _OURS + ".experts.{expert}.gate_proj": _THEIRS + ".experts.{expert}.w1",
    _OURS + ".experts.{expert}.up_proj": _THEIRS + ".experts.{expert}.w3",
    _OURS + ".experts.{expert}.down_proj": _THEIRS + ".experts.{expert}.w2",
}


def block(settings: Settings, layer: int) -> Block:
    attention = SelfAttention.from_settings(settings, window=settings["sliding_window"])
    mixture = MixtureOfExperts.from_settings(settings, Router(), size_key="intermediate_size")
    return Block.pre_norm(settings, attention, mixture)


FAMILY = Family(
    "mixtral",
    "Mixtral",
    block,
    defaults=DEFAULTS,
    setting_names={"num_experts": "num_local_experts"},
    weight_names=WeightNames(NAMES),
    module_names=STANDARD_NAMES,
)
