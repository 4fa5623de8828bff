"""Gemma 3: four norms in a layer, which scale by 1 + w, and sliding windows with a RoPE of their own."""

from dataclasses import replace
from functools import partial

from paddle_rl.models.families.family import Family, Scales
from paddle_rl.models.parts import Block, GatedMLP, RMSNorm, SelfAttention, UnsupportedModel
from paddle_rl.weights.names import LM_HEAD, WeightNames, under
from paddle_rl.weights.settings_file import Settings

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "query_pre_attn_scalar": 256,
}


def window(settings: Settings, layer: int) -> int | None:
    slides = (layer + 1) % settings["sliding_window_pattern"] > 0
    if settings.get("layer_types"):
        slides = settings["layer_types"][layer] == "sliding_attention"
    return settings["sliding_window"] if slides else None


def block(settings: Settings, layer: int) -> Block:
    for key in "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention":
        if settings.get(key):
            raise UnsupportedModel(f"'{key}' is not supported. Choose a Gemma 3 without it.")
    norm, bias = partial(RMSNorm.from_settings, settings, offset=1.0), settings.get("attention_bias")
    attention = SelfAttention.from_settings(
        settings,
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        norm_offset=1.0,
        window=window(settings, layer),
        score_scale=settings["query_pre_attn_scalar"] ** -0.5,
    )
    mlp = GatedMLP.from_settings(settings)
    return Block(
        mixer=(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
        feed_forward=(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
    )


FAMILY = Family(
    "gemma3_text",
    "Gemma3",
    block,
    defaults=DEFAULTS,
    setting_names={"hidden_act": "hidden_activation"},
    scales=lambda settings: Scales(embedding=settings["hidden_size"] ** 0.5, norm_offset=1.0),
    text_classifier="Text",
)
_VISION = ("vision_tower.", "multi_modal_projector.")
MULTIMODAL = replace(
    FAMILY,
    model_type="gemma3",
    is_multimodal=True,
    weight_names=WeightNames({**under("language_model.model"), LM_HEAD: f"language_model.{LM_HEAD}"}),
    module_names=WeightNames(under("model.language_model")),
    carried=lambda settings: (*_VISION, *(f"model.{name}" for name in _VISION)),
)
