"""ERNIE 4.5 MoE: dense ERNIE's attention, a selection bias, and shared experts."""

from paddle_rl.models.families.family import Family
from paddle_rl.models.parts import Block, GatedMLP, MixtureOfExperts, Part, Router, SelfAttention, UnsupportedModel
from paddle_rl.weights.names import WeightNames
from paddle_rl.weights.settings_file import Settings

DEFAULTS = {
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "tie_word_embeddings": True,
    "num_experts": 64,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1536,
    "moe_num_shared_experts": 2,
    "moe_layer_start_index": 1,
    "moe_layer_end_index": -1,
    "moe_layer_interval": 1,
    "moe_norm_min": 1e-12,
}
_MLP, _BIAS = "model.layers.{layer}.mlp", "e_score_correction_bias"
_SHARED = {f"{_MLP}.shared_expert": f"{_MLP}.shared_experts"}


def feed_forward(settings: Settings, layer: int) -> Part:
    first, last = settings["moe_layer_start_index"], settings["moe_layer_end_index"]
    if layer < first or 0 <= last < layer or (layer + 1) % settings["moe_layer_interval"]:
        return GatedMLP.from_settings(settings)
    router = Router(least_sum=settings["moe_norm_min"], bias="row")
    size = settings["moe_intermediate_size"] * settings["moe_num_shared_experts"]
    return MixtureOfExperts.from_settings(settings, router, shared_size=size)


def block(settings: Settings, layer: int) -> Block:
    if settings.get("use_bias"):  # which no published model has
        raise UnsupportedModel("'use_bias' is not supported in a mixture, where it gives the language head a bias too.")
    return Block.pre_norm(settings, SelfAttention.from_settings(settings), feed_forward(settings, layer))


FAMILY = Family(
    "ernie4_5_moe",
    "Ernie4_5_Moe",
    block,
    defaults=DEFAULTS,
    setting_names={"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"},
    weight_names=WeightNames({**_SHARED, f"{_MLP}.gate.{_BIAS}": f"{_MLP}.moe_statics.{_BIAS}"}),
    module_names=WeightNames({**_SHARED, f"{_MLP}.gate.{_BIAS}": f"{_MLP}.gate.moe_statics.{_BIAS}"}),
    interleaved_rope=True,
    carried=lambda settings: ("model.mtp_",),
)
