"""Attention, experts, the delta rule, the log-probability head, norms: the only arithmetic that differs by device."""

from paddle_rl.kernels.cache import CacheShape, KVCache, PagedBatch
from paddle_rl.kernels.divergence import Divergence, token_divergences
from paddle_rl.kernels.experts import Dispatch, grouped_linear
from paddle_rl.kernels.head import VocabularySlice, token_logprobs
from paddle_rl.kernels.operators import (
    Attention,
    PackedAttention,
    PagedAttention,
    ProbingAttention,
    adamw_update,
    add_adapters,
    after_attention,
    before_attention,
    dequantize,
    draw,
    head_logits,
    linear,
    rms_norm,
    sigmoid,
    sigmoid_gated,
    split_and_rotate,
    sum_of_squares,
    swiglu,
)
from paddle_rl.kernels.portable.delta_rule import DeltaInputs, StateShape
from paddle_rl.kernels.portable.experts import Groups
from paddle_rl.kernels.portable.layers import Dense, add, concat, gather_rows, geglu, matmul, scaled
from paddle_rl.kernels.portable.sampling import noise_width
from paddle_rl.kernels.recurrence import (
    EMPTY_STATE,
    DecodingRecurrence,
    PackedRecurrence,
    PrefillRecurrence,
    Recurrence,
    StateCache,
)
from paddle_rl.kernels.rotary import Rotary
from paddle_rl.kernels.selection import ModelShape, batch_invariant, fuses_blocks, prepare

__all__ = [
    "EMPTY_STATE",
    "Attention",
    "CacheShape",
    "DecodingRecurrence",
    "DeltaInputs",
    "Dense",
    "Dispatch",
    "Divergence",
    "Groups",
    "KVCache",
    "ModelShape",
    "PackedAttention",
    "PackedRecurrence",
    "PagedAttention",
    "PagedBatch",
    "PrefillRecurrence",
    "ProbingAttention",
    "Recurrence",
    "Rotary",
    "StateCache",
    "StateShape",
    "VocabularySlice",
    "adamw_update",
    "add",
    "add_adapters",
    "after_attention",
    "batch_invariant",
    "before_attention",
    "concat",
    "dequantize",
    "draw",
    "fuses_blocks",
    "gather_rows",
    "geglu",
    "grouped_linear",
    "head_logits",
    "linear",
    "matmul",
    "noise_width",
    "prepare",
    "rms_norm",
    "scaled",
    "sigmoid",
    "sigmoid_gated",
    "split_and_rotate",
    "sum_of_squares",
    "swiglu",
    "token_divergences",
    "token_logprobs",
]
