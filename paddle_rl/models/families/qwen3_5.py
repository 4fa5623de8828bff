"""Dense Qwen3.5: three delta nets for each gated attention, and norms that scale by 1 + w."""

from dataclasses import replace

from paddle_rl.models.families.family import Family, Scales
from paddle_rl.models.parts import Block, DeltaNet, GatedMLP, Part, SelfAttention
from paddle_rl.weights.names import STANDARD_NAMES, WeightNames, under
from paddle_rl.weights.settings_file import Settings

DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def mixer(settings: Settings, layer: int) -> Part:
    is_linear = (layer + 1) % settings["full_attention_interval"] > 0
    if settings.get("layer_types"):
        is_linear = settings["layer_types"][layer] == "linear_attention"
    if is_linear:
        return DeltaNet.from_settings(settings)
    # On text, the three axes of its multimodal RoPE have the same position, which makes it the plain one.
    bias = settings.get("attention_bias")
    return SelfAttention.from_settings(
        settings, qkv_bias=bias, output_bias=bias, qk_norm=True, norm_offset=1.0, gated=True
    )


def block(settings: Settings, layer: int) -> Block:
    return Block.pre_norm(settings, mixer(settings, layer), GatedMLP.from_settings(settings), norm_offset=1.0)


FAMILY = Family(
    "qwen3_5_text",
    "Qwen3_5",
    block,
    defaults=DEFAULTS,
    weight_names=WeightNames(under("model.language_model")),
    module_names=STANDARD_NAMES,
    layer_types=("full_attention", "linear_attention"),
    scales=lambda settings: Scales(norm_offset=1.0),
    text_classifier="Text",
    carried=lambda settings: ("model.visual.", "mtp."),
)
MULTIMODAL = replace(FAMILY, model_type="qwen3_5", is_multimodal=True, module_names=None)
