"""Qwen3-MoE: Qwen3's attention, and experts without a shared one."""

from paddle_rl.models.families import qwen2_moe
from paddle_rl.models.families.family import Family
from paddle_rl.models.parts import Block, SelfAttention
from paddle_rl.weights.settings_file import Settings

DEFAULTS = {
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}


def block(settings: Settings, layer: int) -> Block:
    bias = settings.get("attention_bias")
    window = settings["sliding_window"] if settings.get("use_sliding_window") else None
    attention = SelfAttention.from_settings(settings, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window)
    return Block.pre_norm(settings, attention, qwen2_moe.feed_forward(settings, layer, shared_size=0))


# transformers 5 writes the alias, which version 4 would pass over.
FAMILY = Family("qwen3_moe", "Qwen3Moe", block, defaults=DEFAULTS, setting_aliases={"num_local_experts": "num_experts"})
