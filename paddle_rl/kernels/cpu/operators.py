"""The C++ operators behind the portable kernels' signatures, with their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_rl.kernels.cache import PagedBatch
from paddle_rl.kernels.cpu import blas
from paddle_rl.kernels.plans import AttentionPlan, decode_plan, packed_plan, prefill_plan
from paddle_rl.kernels.portable import experts, layers
from paddle_rl.kernels.portable.attention import Attend, AttendCached
from paddle_rl.kernels.portable.blocks import Blocks, Repeats
from paddle_rl.kernels.portable.delta_rule import DeltaInputs, Scan, Segment, State, StateShape, Windows
from paddle_rl.kernels.rotary import Rotary
from paddle_rl.packing import PackedBatch
from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor

_run = paddle._C_ops._run_custom_op  # what Paddle's generated wrappers call; it returns a list of outputs
_tracing = paddle.is_grad_enabled

SKINNY_ROWS = 96  # above this, BLAS is faster
TILE_ROWS = 32
DECODE_TILE_ROWS = 8
_is_batch_invariant = False


def set_batch_invariant(on: bool) -> None:
    global _is_batch_invariant
    _is_batch_invariant = on


def is_skinny(x: Tensor) -> bool:
    """Whether our own products take these rows. BLAS rounds a row differently with each size of batch."""
    return _is_batch_invariant or x.shape[0] <= SKINNY_ROWS


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if _tracing():
        return _RmsNorm.apply(x, weight, eps)
    return _run("rl_rms_norm", x, weight, eps)[0]


def swiglu(gate_up: Tensor) -> Tensor:
    if _tracing():
        return _Swiglu.apply(gate_up)
    return _run("rl_swiglu", gate_up)[0]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _tracing() or not is_skinny(x):
        return layers.linear(x, weight, bias)
    return _run("rl_project", x, [weight] if bias is None else [weight, bias], None)[0]


def project(x: Tensor, dense: layers.Dense, residual: Tensor | None) -> Tensor:
    return _run("rl_project", x, dense.operands, residual)[0]


def add_adapters(base: Tensor, narrow: Tensor, up: Tensor, mask: Tensor) -> Tensor:
    if _tracing():
        return _AddAdapters.apply(base, narrow, up, mask)
    return _run("rl_add_adapters", base, narrow, up, mask)[0]


def head_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    if _tracing() or not is_skinny(hidden):
        return layers.head_logits(hidden, weight)
    return _run("rl_skinny_logits", hidden, weight)[0]


def split_and_rotate(qkv: Tensor, rotary: Rotary, heads: int, kv_heads: int) -> tuple[Tensor, ...]:
    if _tracing():
        return _Rotate.apply(qkv, rotary, heads, kv_heads)
    return tuple(_run("rl_rotate", qkv, rotary.cos, rotary.sin, heads, kv_heads, rotary.interleaved))


def before_attention(
    hidden: Tensor, norm: layers.Norm, qkv: layers.Dense, heads: layers.Heads, rotary: Rotary
) -> list[Tensor]:
    tensors = hidden, [norm.weight, *heads.norms], qkv.operands, rotary.cos, rotary.sin
    return _run("rl_before_attention", *tensors, norm.eps, heads.eps, heads.queries, heads.keys, rotary.interleaved)


def feed_forward(
    hidden: Tensor, norm: layers.Norm, gate_up: layers.Dense, down: layers.Dense, residual: Tensor | None
) -> Tensor:
    return _run("rl_feed_forward", hidden, norm.weight, gate_up.operands, down.operands, residual, norm.eps)[0]


def packed_attention(batch: PackedBatch, kv_heads: int, window: int | None) -> Attend:
    plan = _flatten(packed_plan(batch, kv_heads, window, TILE_ROWS))
    return lambda q, k, v: _FusedAttention.apply(q, k, v, plan)


def _paged_attention(
    make_plan: Callable[..., AttentionPlan], tile_rows: int, batch: PagedBatch, kv_heads: int, window: int | None
) -> AttendCached:
    plan = _flatten(make_plan(batch, kv_heads, window, tile_rows), make_plan is decode_plan)
    addresses = to_tensor(batch.addresses(batch.owners, batch.positions, kv_heads))
    return lambda q, k, v, keys, values: _run("rl_paged_attention", q, k, v, keys, values, addresses, plan)[0]


def run_blocks(
    hidden: Tensor,
    blocks: Blocks,
    rotary: Rotary,
    batch: PagedBatch,
    cache: Sequence[tuple[Tensor, Tensor]],
    repeats: Repeats | None,
) -> Tensor:
    (operands, counts, eps), kv_heads = blocks.flattened, blocks.heads.keys
    make_plan, tile_rows = (decode_plan, DECODE_TILE_ROWS) if batch.is_decoding else (prefill_plan, TILE_ROWS)
    plan = _flatten(make_plan(batch, kv_heads, blocks.window, tile_rows), batch.is_decoding)
    addresses = to_tensor(batch.addresses(batch.owners, batch.positions, kv_heads))
    stored = [tensor for layer in cache for tensor in layer]
    tensors = hidden, operands, stored, rotary.cos, rotary.sin, addresses, plan, *(repeats or (None, None))
    return _run("rl_blocks", *tensors, counts, eps, blocks.heads.queries, rotary.interleaved)[0]


def _flatten(plan: AttentionPlan, is_decoding: bool = False) -> Tensor:
    may_split = is_decoding and not _is_batch_invariant  # which keys a row shares depends on its neighbours
    header = [len(plan.tiles), len(plan.spans), plan.row_step, plan.head_step, plan.window, may_split]
    return to_tensor(np.concatenate([header, plan.tiles.ravel(), plan.spans.ravel(), plan.positions]), "int64")


def softmax_statistics(logits: Tensor, scale: float, columns: Tensor, with_entropy: bool) -> Tensor:
    """The entropy's sum costs nothing here, so it is always made."""
    return _run("rl_softmax_statistics", logits, columns, scale)[0]


def softmax_gradient(logits: Tensor, scale: float, columns: Tensor, factors: Tensor, with_entropy: bool) -> Tensor:
    return _run("rl_softmax_backward", logits, columns, factors, scale)[0]


def draw(
    logits: Tensor, shaped: Tensor, noise: Tensor | None, temperature: float, top_k: int | None, top_p: float
) -> Tensor:
    kept = min(top_k or 0, logits.shape[1])  # 0 keeps all
    return _run("rl_draw", logits, shaped, noise, 1 / temperature, kept, float(top_p))[0]


def adamw_update(param: Tensor, grad: Tensor, moment1: Tensor, moment2: Tensor, step: layers.AdamWStep) -> None:
    if not (param.is_contiguous() and moment1.is_contiguous() and moment2.is_contiguous()):
        layers.adamw_update(param, grad, moment1, moment2, step)  # the operator would update a copy
    else:
        _run("rl_adamw", param, grad, moment1, moment2, [float(number) for number in step])


def sum_of_squares(tensor: Tensor) -> Tensor:
    return _run("rl_sum_of_squares", tensor)[0]


def dequantize(codes: Tensor, scales: Tensor, levels: Tensor | None, skipped: int) -> Tensor:
    return _run("rl_dequantize", codes, scales, levels, skipped)[0]


def grouped_product(x: Tensor, weight: Tensor, groups: experts.Groups, transposed: bool) -> Tensor:
    if transposed or not (_is_batch_invariant or groups.counts.max() <= SKINNY_ROWS):
        return experts.grouped_product(x, weight, groups, transposed)
    return _run("rl_grouped_linear", x, weight, groups.on_device)[0]


def combine(results: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    return _run("rl_combine", results, places, weights)[0]


def combine_gradient(results: Tensor, places: Tensor, weights: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    return tuple(_run("rl_combine_backward", results, places, weights, grad))


def delta_scan(segments: list[Segment], given: int, shape: StateShape) -> Scan:
    """Token by token, so that a row has the same bits in a prompt as in decoding. It has no gradient."""
    windows = Windows(segments, given, shape)
    places, spans = to_tensor(windows.places), to_tensor(segments, "int64")

    def scan(inputs: DeltaInputs, states: State, wanted: list[int]) -> tuple[Tensor, State | None]:
        table = windows.table(inputs, states)
        output, memory = _run("rl_delta_rule", table, places, spans, states.memory, *inputs[1:], None)
        if not wanted:
            return output, None
        if wanted != list(range(len(segments))):
            memory = paddle.gather(memory, to_tensor(wanted))
        return output, State(memory, windows.after(table, wanted))

    return scan


def delta_step(slots: Ints, shape: StateShape) -> Callable[[DeltaInputs, State], Tensor]:
    """A state's memory is as large as a projection's weights, so it is changed where it lies."""
    count, index = len(slots), to_tensor(slots, "int64")
    segments = [Segment(row, row + 1, row) for row in range(count)]
    windows = Windows(segments, count, shape)
    places, spans = to_tensor(windows.places), to_tensor(segments, "int64")

    def step(inputs: DeltaInputs, stored: State) -> Tensor:
        table = windows.table(inputs, State(stored.memory, paddle.gather(stored.inputs, index)))
        paddle.scatter_(stored.inputs, index, windows.after(table, list(range(count))))
        return _run("rl_delta_rule", table, places, spans, stored.memory, *inputs[1:], index)[0]

    return step


def sigmoid(x: Tensor) -> Tensor:
    """Paddle's rounds the last few elements of a tensor otherwise than the rest."""
    return paddle.nn.functional.sigmoid(x) if _tracing() else _run("rl_sigmoid", x)[0]


class _RmsNorm(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        ctx.for_x = not x.stop_gradient
        ctx.for_weight = not weight.stop_gradient
        return _run("rl_rms_norm", x, weight, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x_grad, weight_grad = _run("rl_rms_norm_backward", *ctx.saved_tensor(), grad, ctx.eps, ctx.for_weight)
        if not ctx.for_x:
            x_grad = None
        if not ctx.for_weight:
            weight_grad = None
        return x_grad, weight_grad


class _Swiglu(PyLayer):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return _run("rl_swiglu", gate_up)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _run("rl_swiglu_backward", *ctx.saved_tensor(), grad)[0]


class _AddAdapters(PyLayer):
    @staticmethod
    def forward(ctx: Any, base: Tensor, narrow: Tensor, up: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(narrow, up, mask)
        ctx.for_base = not base.stop_gradient
        ctx.for_narrow = not narrow.stop_gradient
        ctx.for_up = not up.stop_gradient
        return _run("rl_add_adapters", base, narrow, up, mask)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        narrow, up, mask = ctx.saved_tensor()
        base_grad = narrow_grad = up_grad = None
        if ctx.for_base:
            base_grad = grad
        if ctx.for_narrow:
            narrow_grad = paddle.matmul(grad, (up * mask).flatten(0, 1), transpose_y=True)
        if ctx.for_up:
            up_grad = (paddle.matmul(narrow, grad, transpose_x=True).reshape([-1, *up.shape]) * mask).sum(0)
        return base_grad, narrow_grad, up_grad, None


class _Rotate(PyLayer):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotary: Rotary, heads: int, kv_heads: int) -> tuple[Tensor, ...]:
        ctx.rotary = rotary
        return tuple(_run("rl_rotate", qkv, rotary.cos, rotary.sin, heads, kv_heads, rotary.interleaved))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return _run("rl_rotate_backward", *grads, ctx.rotary.cos, ctx.rotary.sin, ctx.rotary.interleaved)[0]


class _FusedAttention(PyLayer):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: Tensor) -> Tensor:
        result, normalisers = _run("rl_attention", q, k, v, plan)
        ctx.save_for_backward(q, k, v, result.detach(), normalisers)  # the output itself would form a cycle
        ctx.plan = plan
        ctx.frozen = [tensor.stop_gradient for tensor in (q, k, v, plan)]
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = _run("rl_attention_backward", *ctx.saved_tensor(), grad, ctx.plan)
        return tuple(None if frozen else own for own, frozen in zip([*grads, None], ctx.frozen, strict=True))


KERNELS: dict[str, Callable[..., Any]] = {
    "rms_norm": rms_norm,
    "swiglu": swiglu,
    "linear": linear,
    "add_adapters": add_adapters,
    "head_logits": head_logits,
    "split_and_rotate": split_and_rotate,
    "before_attention": before_attention,
    "project": project,
    "run_blocks": run_blocks,
    "feed_forward": feed_forward,
    "add_outer_product": blas.add_outer_product,
    "packed_attention": packed_attention,
    "prefill_attention": partial(_paged_attention, prefill_plan, TILE_ROWS),
    "decode_attention": partial(_paged_attention, decode_plan, DECODE_TILE_ROWS),
    "softmax_statistics": softmax_statistics,
    "softmax_gradient": softmax_gradient,
    "draw": draw,
    "adamw_update": adamw_update,
    "sum_of_squares": sum_of_squares,
    "dequantize": dequantize,
    "grouped_product": grouped_product,
    "combine": combine,
    "combine_gradient": combine_gradient,
    "delta_scan": delta_scan,
    "delta_step": delta_step,
    "sigmoid": sigmoid,
}
