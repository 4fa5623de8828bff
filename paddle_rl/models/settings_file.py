"""The keys of config.json that native families share, and the values that they may have."""

from typing import Annotated, Any

from pydantic import Field

from paddle_rl.weights.settings_file import KnownKeys, Positive, Width

_Heads = Annotated[int, Field(ge=1, le=2**12)]
_Count = Annotated[int, Field(ge=0, le=2**12)]
_Positions = Annotated[int, Field(ge=1, le=2**40)]
_Factor = Annotated[float, Field(ge=1e-6, le=1e30)]
_TokenId = Annotated[int, Field(ge=-(2**31), lt=2**31)]


class NativeModel(KnownKeys):
    vocab_size: Annotated[int, Field(ge=1, le=2**24)]
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Annotated[int, Field(ge=1, le=2**10)]
    num_attention_heads: _Heads
    num_key_value_heads: _Heads | None = None
    head_dim: _Heads | None = None
    max_position_embeddings: _Positions | None = None
    rms_norm_eps: Annotated[float, Field(ge=0, le=1)]
    max_window_layers: int | None = None
    layer_types: list[str] | None = None
    tie_word_embeddings: bool | None = None
    use_sliding_window: bool | None = None
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    use_bias: bool | None = None
    eos_token_id: _TokenId | list[_TokenId] | None = None
    pad_token_id: _TokenId | None = None
    id2label: dict[str, Any] | None = None
    num_labels: Width | None = None
    value_head_prefix: str | None = None


class FamilyKeys(KnownKeys):
    """Each is checked only in the families that have a default for it."""

    num_experts: _Heads = 1
    num_experts_per_tok: _Heads = 1
    moe_intermediate_size: Width = 1
    shared_expert_intermediate_size: Annotated[int, Field(ge=0, le=2**20)] = 0
    moe_num_shared_experts: _Count = 0
    n_shared_experts: _Count = 0
    n_group: _Heads = 1
    topk_group: _Heads = 1
    norm_topk_prob: bool = False
    routed_scaling_factor: _Factor = 1
    moe_norm_min: Annotated[float, Field(ge=0, le=1)] = 0
    decoder_sparse_step: _Heads = 1
    mlp_only_layers: list[int] | None = None
    first_k_dense_replace: _Count = 0
    moe_layer_start_index: _Count = 0
    moe_layer_end_index: Annotated[int, Field(ge=-1)] = -1
    moe_layer_interval: _Heads = 1
    num_nextn_predict_layers: _Count = 0
    qkv_bias: bool = False
    use_qk_norm: bool = False
    embedding_multiplier: _Factor = 1
    attention_multiplier: _Factor = 1
    residual_multiplier: _Factor = 1
    logits_scaling: _Factor = 1
    query_pre_attn_scalar: _Factor = 1
    sliding_window_pattern: _Heads = 1
    full_attention_interval: _Heads = 1
    linear_conv_kernel_dim: Annotated[int, Field(ge=2, le=64)] = 2
    linear_num_key_heads: _Heads = 1
    linear_num_value_heads: _Heads = 1
    linear_key_head_dim: _Heads = 1
    linear_value_head_dim: _Heads = 1


class SlidingWindow(KnownKeys):
    """Checked only where a layer uses it: files that switch it off hold anything there."""

    sliding_window: _Positions | None


class RopeKeys(KnownKeys):
    rope_theta: _Factor
    factor: _Factor = 1
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 1
    original_max_position_embeddings: Positive = 1
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1
    attention_factor: _Factor = 1
    mscale: Annotated[float, Field(ge=0, le=1e6)] = 0
    mscale_all_dim: Annotated[float, Field(ge=0, le=1e6)] = 0
    beta_fast: _Factor = 1
    beta_slow: _Factor = 1
    truncate: bool = True
