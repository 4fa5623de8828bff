"""GLM-4.5: RoPE on half of each head, sigmoid scores with a selection bias, and a shared expert."""

from paddle_rl.models.families.family import Family
from paddle_rl.models.parts import Block, GatedMLP, MixtureOfExperts, Part, Router, SelfAttention
from paddle_rl.weights.names import WeightNames
from paddle_rl.weights.settings_file import Settings

DEFAULTS = {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "use_qk_norm": False,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
}


def feed_forward(settings: Settings, layer: int) -> Part:
    if layer < settings["first_k_dense_replace"]:
        return GatedMLP.from_settings(settings)
    router = Router(
        score="sigmoid",
        normalized=settings["norm_topk_prob"],
        scale=settings["routed_scaling_factor"],
        bias="vector",
        groups=settings["n_group"],
        chosen_groups=settings["topk_group"],
    )
    size = settings["moe_intermediate_size"] * settings["n_shared_experts"]
    return MixtureOfExperts.from_settings(settings, router, shared_size=size)


def block(settings: Settings, layer: int) -> Block:
    bias, qk_norm = settings.get("attention_bias"), settings["use_qk_norm"]
    attention = SelfAttention.from_settings(settings, qkv_bias=bias, qk_norm=qk_norm)
    return Block.pre_norm(settings, attention, feed_forward(settings, layer))


def carried(settings: Settings) -> tuple[str, ...]:
    """The layers that predict further tokens come after the model's own."""
    first = settings["num_hidden_layers"]
    return tuple(f"model.layers.{first + extra}." for extra in range(settings["num_nextn_predict_layers"]))


FAMILY = Family(
    "glm4_moe",
    "Glm4Moe",
    block,
    defaults=DEFAULTS,
    setting_names={"num_experts": "n_routed_experts"},
    setting_aliases={"num_mtp_layers": "num_nextn_predict_layers"},
    weight_names=WeightNames({"model.layers.{layer}.mlp.shared_expert": "model.layers.{layer}.mlp.shared_experts"}),
    carried=carried,
)
