"""The parts of a decoder layer, and the optimiser's passes over the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import paddle
from paddle import Tensor

from paddle_rl.kernels.rotary import Rotary
from paddle_rl.tensors import counting, to_tensor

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


class Quantized(NamedTuple):
    """The arguments of `dequantize`."""

    codes: Tensor
    scales: Tensor
    levels: Tensor | None
    skipped: int


@dataclass(frozen=True, eq=False)
class Dense:
    """A projection, for passes without a gradient. The adapter's tensors, as for `add_adapters`, come together."""

    weight: Tensor | Quantized
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    mask: Tensor | None = None

    @cached_property
    def operands(self) -> list[Tensor]:
        """Those of its tensors that are present, as the C++ operators take them."""
        matrix = [self.weight]
        if isinstance(self.weight, Quantized):
            matrix = [self.weight.codes, self.weight.scales, to_tensor([self.weight.skipped]), self.weight.levels]
        return [tensor for tensor in (*matrix, self.bias, self.down, self.up, self.mask) if tensor is not None]


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Heads(NamedTuple):
    """What a fused projection of queries, keys and values is made of. It has both norms or neither."""

    queries: int
    keys: int
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    eps: float = 0.0

    @property
    def norms(self) -> list[Tensor]:
        return [] if self.query_norm is None else [self.query_norm, self.key_norm]


def project(x: Tensor, dense: Dense, residual: Tensor | None) -> Tensor:
    weight = dequantize(*dense.weight).astype(x.dtype) if isinstance(dense.weight, Quantized) else dense.weight
    result = linear(x, weight, dense.bias)
    if dense.down is not None:
        result = add_adapters(result, matmul(x, dense.down), dense.up, dense.mask)
    return result if residual is None else add(residual, result)


def bind_projection(dense: Dense) -> Callable[[Tensor, Tensor | None], Tensor]:
    return lambda x, residual: project(x, dense, residual)


def norm_heads(qkv: Tensor, heads: Heads, norm: Callable[[Tensor, Tensor, float], Tensor] = rms_norm) -> Tensor:
    if heads.query_norm is None:
        return qkv
    q, k, v = split_heads(computable(qkv), heads.queries, heads.keys)
    q = norm(q.flatten(0, 1), computable(heads.query_norm), heads.eps)
    k = norm(k.flatten(0, 1), computable(heads.key_norm), heads.eps)
    return paddle.concat([part.reshape([qkv.shape[0], -1]) for part in (q, k, v)], axis=1).astype(qkv.dtype)


def before_attention(
    hidden: Tensor, norm: Norm, qkv: Dense, heads: Heads, rotary: Rotary
) -> tuple[Tensor, Tensor, Tensor]:
    projected = norm_heads(project(rms_norm(hidden, *norm), qkv, None), heads)
    return split_and_rotate(projected, rotary, heads.queries, heads.keys)


def feed_forward(hidden: Tensor, norm: Norm, gate_up: Dense, down: Dense, residual: Tensor | None) -> Tensor:
    return project(swiglu(project(rms_norm(hidden, *norm), gate_up, None)), down, residual)


def add_outer_product(total: Tensor, x: Tensor, grad: Tensor) -> None:
    total.add_(matmul(computable(x), computable(grad), transpose_x=True).astype("float32"))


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
    blocks = counting(skipped + height, "int64", paddle.get_device())[skipped:] // QUANTIZATION_BLOCK
    return paddle.gather(scales, blocks).multiply_(matrix)
