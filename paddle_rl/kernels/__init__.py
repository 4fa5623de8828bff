"""Attention, experts, the delta rule, the log-probability head, norms: the only arithmetic that differs by device."""

from paddle_rl.kernels.accelerator.decoding import (
    CachedVectors,
    DecodingAttention,
    DecodingLayout,
    RotaryTable,
    StepShape,
)
from paddle_rl.kernels.cache import CacheShape, KVCache, PagedBatch
from paddle_rl.kernels.divergence import Divergence, token_divergences
from paddle_rl.kernels.experts import Dispatch, grouped_linear
from paddle_rl.kernels.head import Entropy, VocabularySlice, token_logprobs
from paddle_rl.kernels.operators import (
    Attention,
    PackedAttention,
    PagedAttention,
    ProbingAttention,
    adamw_update,
    add_adapters,
    dequantize,
    draw,
    head_logits,
    project,
    rms_norm,
    sigmoid,
    sigmoid_gated,
    split_and_rotate,
    sum_of_squares,
    swiglu,
)
from paddle_rl.kernels.portable.blocks import Block, Blocks, Repeats
from paddle_rl.kernels.portable.delta_rule import DeltaInputs, StateShape
from paddle_rl.kernels.portable.experts import Groups
from paddle_rl.kernels.portable.layers import Dense, Heads, Norm, Quantized, add, concat, geglu, matmul, scaled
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
from paddle_rl.kernels.selection import ModelShape, batch_invariant, fuses_blocks, fuses_decoding, kernel, prepare
from paddle_rl.kernels.weight_gradients import gather_rows, linear

__all__ = [
    "EMPTY_STATE",
    "Attention",
    "Block",
    "Blocks",
    "CacheShape",
    "CachedVectors",
    "DecodingAttention",
    "DecodingLayout",
    "DecodingRecurrence",
    "DeltaInputs",
    "Dense",
    "Dispatch",
    "Divergence",
    "Entropy",
    "Groups",
    "Heads",
    "KVCache",
    "ModelShape",
    "Norm",
    "PackedAttention",
    "PackedRecurrence",
    "PagedAttention",
    "PagedBatch",
    "PrefillRecurrence",
    "ProbingAttention",
    "Quantized",
    "Recurrence",
    "Repeats",
    "Rotary",
    "RotaryTable",
    "StateCache",
    "StateShape",
    "StepShape",
    "VocabularySlice",
    "adamw_update",
    "add",
    "add_adapters",
    "batch_invariant",
    "concat",
    "dequantize",
    "draw",
    "fuses_blocks",
    "fuses_decoding",
    "gather_rows",
    "geglu",
    "grouped_linear",
    "head_logits",
    "kernel",
    "linear",
    "matmul",
    "noise_width",
    "prepare",
    "project",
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
