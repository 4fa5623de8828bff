"""What the decoder and the optimiser call. Activations are packed rows, without a batch axis."""

from typing import Protocol

import paddle
from paddle import Tensor

from paddle_rl.kernels.cache import KVCache, PagedBatch
from paddle_rl.kernels.guard import heads_of
from paddle_rl.kernels.portable.attention import Attend, AttendCached, packed_attention
from paddle_rl.kernels.portable.blocks import Blocks, Repeats
from paddle_rl.kernels.portable.layers import AdamWStep, Dense, Heads, computable, norm_heads
from paddle_rl.kernels.rotary import Rotary
from paddle_rl.kernels.selection import PORTABLE, check_activations, float32_kernel, kernel
from paddle_rl.packing import PackedBatch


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


def add_adapters(base: Tensor, narrow: Tensor, up: Tensor, mask: Tensor) -> Tensor:
    """`base` plus the LoRA adapters of a fused projection's parts, as one block-diagonal product.

    `narrow` is [rows, parts × rank] and `up` is [rank, out]. `mask`, [parts, 1, out], scales each part's columns.
    """
    return kernel("add_adapters", base)(base, narrow, up, mask)


def head_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """[rows, vocabulary] in float32, where `weight` is [vocabulary, hidden]."""
    return kernel("head_logits", hidden)(hidden, weight)


def split_and_rotate(qkv: Tensor, rotary: Rotary, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values as [rows, their heads, head_dim]. The norms act before the rotation."""
    shape = heads.queries, heads.keys, qkv.shape[1] // (heads.queries + 2 * heads.keys)
    return kernel("split_and_rotate", qkv, shape)(norm_heads(qkv, heads, rms_norm), rotary, heads.queries, heads.keys)


def project(x: Tensor, dense: Dense, residual: Tensor | None = None) -> Tensor:
    """Where `fuses_blocks`, and without a gradient."""
    return kernel("project", x)(x, dense, residual)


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

    def __init__(self, cache: KVCache, batch: PagedBatch, repeats: Repeats | None = None) -> None:
        self._cache, self._repeats = cache, repeats
        self._batch = batch
        self._by_window: dict[int | None, AttendCached] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        if window not in self._by_window:
            name = "decode_attention" if self._batch.is_decoding else "prefill_attention"
            self._by_window[window] = kernel(name, q, heads_of(q, k))(self._batch, k.shape[1], window)
        if self._repeats is None:
            return self._by_window[window](q, k, v, *self._cache.layers[layer])
        q, k, v = (paddle.gather(tensor, self._repeats.places) for tensor in (q, k, v))
        return paddle.gather(self._by_window[window](q, k, v, *self._cache.layers[layer]), self._repeats.distinct)

    def run_blocks(self, hidden: Tensor, blocks: Blocks, rotary: Rotary) -> Tensor:
        """All of a model's blocks with this attention, where `fuses_blocks`."""
        return kernel("run_blocks", hidden)(hidden, blocks, rotary, self._batch, self._cache.layers, self._repeats)


def draw(
    logits: Tensor, shaped: Tensor, noise: Tensor | None, temperature: float, top_k: int | None, top_p: float
) -> Tensor:
    """[rows, 2]: a token for each row of `shaped`, and its log-probability under `logits`, for one download.

    The second is NaN if a logit is not finite. Without `noise` the token is the likeliest. `noise` is
    [rows, noise_width(vocabulary)], each number the reciprocal of an exponential variate.
    """
    return kernel("draw", logits)(logits, shaped, noise, temperature, top_k, top_p)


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
    """One AdamW step on `grad × grad_scale`, in place on float32 tensors, `grad` included. `step` counts from 1."""
    second_correction = (1 - beta2**step) ** -0.5
    step_size = lr / (1 - beta1**step)
    numbers = AdamWStep(
        grad_scale, beta1, 1 - beta1, beta2, 1 - beta2, second_correction, eps, 1 - lr * weight_decay, step_size
    )
    with paddle.no_grad():
        float32_kernel("adamw_update", param)(param, grad, moment1, moment2, numbers)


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
