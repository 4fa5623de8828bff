"""What the decoder and the optimiser call. Activations are packed rows, without a batch axis."""

from typing import Protocol

import paddle
from paddle import Tensor

from paddle_rl.kernels.cache import KVCache, PagedBatch
from paddle_rl.kernels.guard import heads_of
from paddle_rl.kernels.portable.attention import Attend, AttendCached, packed_attention
from paddle_rl.kernels.portable.layers import AdamWStep, Dense, computable, split_heads
from paddle_rl.kernels.rotary import Rotary
from paddle_rl.kernels.selection import PORTABLE, check_activations, kernel
from paddle_rl.packing import PackedBatch
from paddle_rl.records import Floats, Ints
from paddle_rl.tensors import to_tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if weight.dtype != x.dtype:  # a float32 weight, which a fused kernel would round
        return PORTABLE["rms_norm"](x, weight, eps)
    return kernel("rms_norm", x, (x.shape[-1],))(x, weight, eps)


def swiglu(gate_up: Tensor) -> Tensor:
    """[rows, 2 × inner], gate first → [rows, inner]."""
    return kernel("swiglu", gate_up)(gate_up)


def sigmoid(x: Tensor) -> Tensor:
    return kernel("sigmoid", x)(x)


def sigmoid_gated(x: Tensor, gate: Tensor) -> Tensor:
    return (computable(x) * sigmoid(computable(gate))).astype(x.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight` is [in, out]."""
    return kernel("linear", x)(x, weight, bias)


def add_adapters(base: Tensor, narrow: Tensor, up: Tensor, mask: Tensor) -> Tensor:
    """`base` plus the LoRA adapters of a fused projection's parts, as one block-diagonal product.

    `narrow` is [rows, parts × rank] and `up` is [rank, out]. `mask`, [parts, 1, out], scales each part's columns.
    """
    return kernel("add_adapters", base)(base, narrow, up, mask)


def head_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """[rows, vocabulary] in float32, where `weight` is [vocabulary, hidden]."""
    return kernel("head_logits", hidden)(hidden, weight)


def split_and_rotate(
    qkv: Tensor, rotary: Rotary, heads: int, kv_heads: int, q_norm: Tensor | None, k_norm: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values as [rows, their heads, head_dim]. The norms act on each head, before the rotation."""
    if q_norm is not None or k_norm is not None:
        parts = [
            part if weight is None else rms_norm(part.flatten(0, 1), computable(weight), eps)
            for part, weight in zip(split_heads(computable(qkv), heads, kv_heads), (q_norm, k_norm, None), strict=True)
        ]
        qkv = paddle.concat([part.reshape([qkv.shape[0], -1]) for part in parts], axis=1).astype(qkv.dtype)
    shape = heads, kv_heads, qkv.shape[1] // (heads + 2 * kv_heads)
    return kernel("split_and_rotate", qkv, shape)(qkv, rotary, heads, kv_heads)


def before_attention(
    hidden: Tensor, norm: Tensor, eps: float, qkv: Dense, rotary: Rotary, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """A block's queries, keys and values, without a gradient."""
    return kernel("before_attention", hidden)(hidden, norm, eps, qkv, rotary, heads, kv_heads)


def after_attention(
    hidden: Tensor, attended: Tensor, norm: Tensor, eps: float, output: Dense, gate_up: Dense, down: Dense
) -> Tensor:
    """The rest of a block, both residual sums included, without a gradient."""
    return kernel("after_attention", hidden)(hidden, attended, norm, eps, output, gate_up, down)


class Attention(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        """[rows, heads × head_dim]. A token sees the last `window` positions, its own included."""


class PackedAttention:
    """Attention within a packed batch, in memory linear in its length."""

    def __init__(self, batch: PackedBatch) -> None:
        self._batch = batch
        self._by_window: dict[int | None, Attend] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        if window not in self._by_window:
            self._by_window[window] = kernel("packed_attention", q, heads_of(q, k))(self._batch, k.shape[1], window)
        return self._by_window[window](q, k, v)


class ProbingAttention:
    """Portable attention, which also checks the fused kernels on the activations that it is given."""

    def __init__(self, batch: PackedBatch) -> None:
        self._batch = batch

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        check_activations(q, k, v, window, layer)
        return packed_attention(self._batch, k.shape[1], window)(q, k, v)


class PagedAttention:
    """Stores the new rows' keys and values in the cache, and attends to each sequence's whole context."""

    def __init__(self, cache: KVCache, batch: PagedBatch) -> None:
        self._cache = cache
        self._batch = batch
        self._by_window: dict[int | None, AttendCached] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        if window not in self._by_window:
            name = "decode_attention" if self._batch.is_decoding else "prefill_attention"
            self._by_window[window] = kernel(name, q, heads_of(q, k))(self._batch, k.shape[1], window)
        return self._by_window[window](q, k, v, *self._cache.layers[layer])


def draw(
    logits: Tensor, shaped: Tensor, noise: Floats | None, temperature: float, top_k: int | None, top_p: float
) -> tuple[Ints, Floats]:
    """A token for each row of `shaped`, and its log-probability under `logits`: NaN if any of those is not finite.

    Without `noise` the token is the likeliest. `noise` is [rows, noise_width(vocabulary)], each number the reciprocal
    of an exponential variate.
    """
    on_device = None if noise is None else to_tensor(noise)
    tokens, logprobs = kernel("draw", logits)(logits, shaped, on_device, temperature, top_k, top_p)
    return tokens.numpy(), logprobs.numpy()


def adamw_update(
    param: Tensor,
    grad: Tensor,
    moment1: Tensor,
    moment2: Tensor,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    step: int,
    grad_scale: float,
) -> None:
    """One AdamW step on `grad × grad_scale`, in place on float32 tensors. `step` counts from 1."""
    second_correction = (1 - beta2**step) ** -0.5
    step_size = lr / (1 - beta1**step)
    numbers = AdamWStep(
        grad_scale, beta1, 1 - beta1, beta2, 1 - beta2, second_correction, eps, 1 - lr * weight_decay, step_size
    )
    with paddle.no_grad():
        kernel("adamw_update", param)(param, grad, moment1, moment2, numbers)


def sum_of_squares(tensor: Tensor) -> Tensor:
    """A float32 scalar, accumulated in float64."""
    with paddle.no_grad():
        return kernel("sum_of_squares", tensor)(tensor)


def dequantize(codes: Tensor, scales: Tensor, levels: Tensor | None, skipped: int) -> Tensor:
    """A float32 matrix in which row r has the scales of row `(r + skipped) // 64` of `scales`. It has no gradient.

    With 16 `levels`, each uint8 code picks two of them, its high half first. Without, int8 codes are the levels.
    """
    with paddle.no_grad():
        return kernel("dequantize", scales)(codes, scales, levels, skipped)
