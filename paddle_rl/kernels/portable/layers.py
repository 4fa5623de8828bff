"""The parts of a decoder layer, and the optimiser's passes over the weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl.kernels.rotary import Rotary
from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor

QUANTIZATION_BLOCK = 64  # rows that share a scale


def computable(tensor: Tensor) -> Tensor:
    """Widens a 16-bit tensor on a CPU, where Paddle cannot compute with it. Callers round the result, as a GPU does."""
    return tensor.astype("float32") if tensor.element_size() == 2 and tensor.place.is_cpu_place() else tensor


def matmul(a: Tensor, b: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    if a.element_size() > 2:
        return paddle.matmul(a, b, transpose_x, transpose_y)
    return paddle.matmul(computable(a), computable(b), transpose_x, transpose_y).astype(a.dtype)


def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b if a.element_size() > 2 else (computable(a) + computable(b)).astype(a.dtype)


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """With a gradient in 16 bits on a CPU too."""
    return paddle.concat(list(map(computable, tensors)), axis).astype(tensors[0].dtype)


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else (computable(x) * factor).astype(x.dtype)


def gather_rows(table: Tensor, rows: Ints) -> Tensor:
    """`table[rows]`. A repeated row's gradient is added up in float32, which Paddle would do in the table's dtype."""
    if table.element_size() == 2 and paddle.is_grad_enabled() and not table.stop_gradient:
        distinct, places = np.unique(rows, return_inverse=True)
        if len(distinct) < len(rows):
            wide = paddle.gather(table, to_tensor(distinct)).astype("float32")
            return paddle.gather(wide, to_tensor(places)).astype(table.dtype)
    return paddle.gather(table, to_tensor(rows))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.astype("float32")
    normed = wide * paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + eps)
    return (normed * weight.astype("float32")).astype(x.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    return paddle.nn.functional.swiglu(computable(gate_up)).astype(gate_up.dtype)


def geglu(gate_up: Tensor) -> Tensor:
    """As `swiglu`, with the tanh approximation of GELU."""
    gate, up = paddle.split(computable(gate_up), 2, axis=1)
    return (paddle.nn.functional.gelu(gate, approximate=True) * up).astype(gate_up.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = matmul(x, weight)
    return product if bias is None else add(product, bias)


def add_adapters(base: Tensor, narrow: Tensor, up: Tensor, mask: Tensor) -> Tensor:
    return add(base, matmul(narrow, (up * mask).flatten(0, 1)))


def head_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return matmul(hidden, weight, transpose_y=True).astype("float32")


def split_heads(qkv: Tensor, heads: int, kv_heads: int) -> list[Tensor]:
    head_dim = qkv.shape[1] // (heads + 2 * kv_heads)
    parts = paddle.split(qkv, [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim], axis=1)
    return [part.reshape([qkv.shape[0], -1, head_dim]) for part in parts]


def split_and_rotate(qkv: Tensor, rotary: Rotary, heads: int, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = split_heads(qkv, heads, kv_heads)
    return rotate(q, rotary), rotate(k, rotary), v


class Dense(NamedTuple):
    """An unquantised projection. The adapter's tensors, as for `add_adapters`, are all present or all absent."""

    weight: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    mask: Tensor | None = None

    def present(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]

    def __call__(self, x: Tensor) -> Tensor:
        base = linear(x, self.weight, self.bias)
        return base if self.down is None else add_adapters(base, matmul(x, self.down), self.up, self.mask)


def before_attention(
    hidden: Tensor, norm: Tensor, eps: float, qkv: Dense, rotary: Rotary, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    return split_and_rotate(qkv(rms_norm(hidden, norm, eps)), rotary, heads, kv_heads)


def after_attention(
    hidden: Tensor, attended: Tensor, norm: Tensor, eps: float, output: Dense, gate_up: Dense, down: Dense
) -> Tensor:
    middle = add(hidden, output(attended))
    return add(middle, down(swiglu(gate_up(rms_norm(middle, norm, eps)))))


def rotate(x: Tensor, rotary: Rotary) -> Tensor:
    """`x` is [rows, heads, head_dim]."""
    rows, heads, head_dim = x.shape
    if rotary.channels < head_dim:
        turning, others = paddle.split(computable(x), [rotary.channels, head_dim - rotary.channels], axis=2)
        return paddle.concat([rotate(turning, rotary), others], axis=2).astype(x.dtype)
    if rotary.interleaved:  # adjacent channels turn together
        axis = 3
        shape = [rows, heads, -1, 2]
    else:  # a channel of the first half turns with its match in the second
        axis = 2
        shape = [rows, heads, 2, -1]
    pairs = x.astype("float32").reshape(shape)
    first, second = paddle.split(pairs, 2, axis=axis)
    cos, sin = (table.unsqueeze([1, axis]) for table in (rotary.cos, rotary.sin))
    turned = paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=axis)
    return turned.reshape(x.shape).astype(x.dtype)


class AdamWStep(NamedTuple):
    """The numbers of one step, worked out in float64."""

    grad_scale: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    second_correction: float  # multiplies the root of the second moment
    eps: float
    decay: float  # multiplies the parameter
    step_size: float


def adamw_update(param: Tensor, grad: Tensor, moment1: Tensor, moment2: Tensor, step: AdamWStep) -> None:
    grad = grad * step.grad_scale
    moment1.scale_(step.beta1).add_(grad * step.one_minus_beta1)
    moment2.scale_(step.beta2).add_((grad * grad).scale_(step.one_minus_beta2))
    denominator = moment2.sqrt().scale_(step.second_correction, step.eps)
    param.scale_(step.decay).subtract_((moment1 / denominator).scale_(step.step_size))


def sum_of_squares(tensor: Tensor) -> Tensor:
    # In slices, so that the float64 copy stays small.
    flat = tensor.reshape([-1])
    width = 1 << 22
    total = paddle.zeros([], "float64")
    for start in range(0, flat.shape[0], width):
        total += flat[start : start + width].astype("float64").square().sum()
    return total.astype("float32")


def dequantize(codes: Tensor, scales: Tensor, levels: Tensor | None, skipped: int) -> Tensor:
    height = codes.shape[0]
    width = scales.shape[1]
    if levels is None:
        matrix = codes.astype("float32")
    else:
        pairs = paddle.stack([paddle.repeat_interleave(levels, 16), paddle.tile(levels, [16])], axis=1)  # by byte
        matrix = paddle.gather(pairs, codes.flatten().astype("int32")).reshape([height, -1])
        if width % 2:  # the last byte of a row is half padding
            matrix = matrix[:, :width]
    # Gathering whole rows is several times quicker on a CPU than broadcasting over the blocks.
    blocks = paddle.arange(skipped, skipped + height) // QUANTIZATION_BLOCK
    return paddle.gather(scales, blocks).multiply_(matrix)
