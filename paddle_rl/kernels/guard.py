"""Compares a fused kernel with the portable one, forward and backward, on a small input."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl.device import current_device
from paddle_rl.kernels.cache import CacheShape, PagedBatch
from paddle_rl.kernels.portable.attention import storing
from paddle_rl.kernels.portable.delta_rule import DeltaInputs, Segment, State, StateShape
from paddle_rl.kernels.portable.experts import Groups
from paddle_rl.kernels.portable.layers import AdamWStep, Dense
from paddle_rl.kernels.portable.sampling import noise_width
from paddle_rl.kernels.rotary import Rotary
from paddle_rl.packing import pack
from paddle_rl.records import TokenPath
from paddle_rl.tensors import to_tensor

Kernel = Callable[..., Any]
Shape = tuple[int, ...]  # (width,) for the norm; for the others (query heads, key heads, head_dim)

ATTENTION_KERNELS = ("packed_attention", "prefill_attention", "decode_attention")
ABSENT = "is not among this device's operators"

# Of the largest entry of a row. Well above rounding, and far below the effect of a wrong mask, pairing or address.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 8e-2}
# The same for attention's output alone, when some channels are so large that scores need all of float32's bits.
ACTIVATION_TOLERANCES = {"float32": 1e-2, "float16": 2e-2, "bfloat16": 4e-2}
# The largest channels that have been reported of Qwen2.5-7B.
OUTLIER_QUERY = 70
OUTLIER_KEY = 175
DECODED_BEGINNINGS = 10
DELTA_NET = StateShape((4, 11, 19), (3, 2 * 2 * 11 + 4 * 19))


def heads_of(q: Tensor, k: Tensor) -> Shape:
    return q.shape[1], k.shape[1], q.shape[2]


def find_fault(
    name: str, fused: Kernel, portable: Kernel, dtype: str, shape: Shape, length_factor: int = 1
) -> str | None:
    """What is wrong with `fused`, in a few words, or None. `length_factor` multiplies the lengths of attention."""

    def results(kernel: Kernel) -> list[np.ndarray]:
        return _KernelTrial(kernel, dtype, shape, length_factor).results(name)

    fault = _compare(results, fused, portable, TOLERANCES[dtype])
    if fault or name not in ATTENTION_KERNELS:
        return fault
    q, k, v = _with_outliers(dtype, shape, 80 * length_factor)
    fault = find_attention_fault(name, fused, portable, q, k, v, window=None)
    if fault:
        return f"{fault} when queries and keys have large channels"
    return None


def find_attention_fault(
    name: str, fused: Kernel, portable: Kernel, q: Tensor, k: Tensor, v: Tensor, *, window: int | None
) -> str | None:
    """What is wrong with `fused` on one sequence with these activations, each [rows, its heads, head_dim], or None.

    Gradients are left out: with large channels, those of a sound kernel are mostly the rounding of its 16-bit output.
    """
    if not all(np.isfinite(tensor.astype("float32").numpy()).all() for tensor in (q, k, v)):
        return None  # the model has overflowed, which says nothing about the kernel
    tolerance = ACTIVATION_TOLERANCES[str(q.dtype).removeprefix("paddle.")]
    with paddle.no_grad():
        return _compare(lambda kernel: [_attend(name, kernel, q, k, v, window)], fused, portable, tolerance)


def _compare(
    results: Callable[[Kernel], list[np.ndarray]], fused: Kernel, portable: Kernel, tolerance: float
) -> str | None:
    expected = results(portable)
    if not all(np.isfinite(result).all() for result in expected):
        return "cannot be checked, because the portable one gives NaN or infinity on this device"
    try:
        actual = results(fused)
    except Exception as error:  # whatever a device or driver raises, the portable kernel takes over
        if current_device().is_out_of_memory(error):  # but this says nothing about the kernel
            raise
        if "is not registered" in str(error):
            return ABSENT
        return f"raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if [result.shape for result in actual] != [result.shape for result in expected]:
        return "returned the wrong shapes"
    for ours, theirs in zip(actual, expected, strict=True):
        size = np.abs(np.atleast_1d(theirs))
        scale = np.maximum(size.max(-1, keepdims=True), size.mean())
        if not (np.abs(ours - theirs) <= tolerance * scale).all():
            return f"differs from the portable one by {np.abs(ours - theirs).max():.2g}"
    return None


def _with_outliers(dtype: str, shape: Shape, rows: int) -> list[Tensor]:
    """Queries, keys and values in which a bias makes a few channels far larger than the rest."""
    heads, kv_heads, head_dim = shape
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((rows, count, head_dim), np.float32) for count in (heads, kv_heads, kv_heads))
    large = slice(0, max(1, head_dim // 32))
    q[..., large] += OUTLIER_QUERY
    k[..., large] = OUTLIER_KEY + 0.3 * k[..., large]  # nearly constant, or a single key would get all the attention
    return [to_tensor(values).astype(dtype) for values in (q, k, v)]


def _attend(name: str, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> np.ndarray:
    """Causal attention over the rows as one sequence, which each of the three kernels can compute."""
    rows, kv_heads, head_dim = k.shape
    if name == "packed_attention":
        [packed] = pack([[TokenPath.of(np.zeros(rows, np.int64), np.zeros(1, np.int64))]], rows, window=window)
        return kernel(packed, kv_heads, window)(q, k, v).astype("float32").numpy()
    size = CacheShape.for_device(1, kv_heads, head_dim, "float32").block_size
    table = np.arange(-(-rows // size))
    cache = [paddle.zeros([len(table), kv_heads, size, head_dim], k.dtype) for _ in range(2)]
    batch = PagedBatch(table[None], np.array([rows]), np.array([rows]), size)
    if name == "decode_attention":  # some beginnings of the sequence decode their last token, each in its own blocks
        for new, stored in zip((k, v), cache, strict=True):
            storing(batch, kv_heads)(new, stored)
        lengths = np.arange(rows, 0, -max(1, rows // DECODED_BEGINNINGS))
        cache = [paddle.concat([stored] * len(lengths)) for stored in cache]
        tables = table + len(table) * np.arange(len(lengths))[:, None]
        batch = PagedBatch(tables, lengths, np.ones_like(lengths), size)
        q, k, v = (paddle.gather(tensor, to_tensor(lengths - 1)) for tensor in (q, k, v))
    return kernel(batch, kv_heads, window)(q, k, v, *cache).astype("float32").numpy()


@dataclass
class _KernelTrial:
    """Runs a kernel on fixed random inputs. The method of the kernel's name gives what it returns and changes."""

    kernel: Kernel
    dtype: str
    shape: Shape
    length_factor: int

    def results(self, name: str) -> list[np.ndarray]:
        self.random = np.random.default_rng(0)
        with paddle.no_grad():
            return [tensor.astype("float32").numpy() for tensor in getattr(self, name)()]

    def normal(self, *shape: int) -> Tensor:
        return to_tensor(self.random.standard_normal(shape, np.float32)).astype(self.dtype)

    def both_ways(self, function: Kernel, *inputs: Tensor) -> list[Tensor]:
        """The outputs without and with tracing, which may take different paths, and the gradients."""
        untraced = _as_list(function(*inputs))
        with paddle.enable_grad():
            for tensor in inputs:
                tensor.stop_gradient = False
            outputs = _as_list(function(*inputs))
            paddle.autograd.backward(outputs, [self.normal(*output.shape) for output in outputs])
        return [*untraced, *outputs, *(tensor.grad for tensor in inputs)]

    def rms_norm(self) -> list[Tensor]:
        width = self.shape[-1]
        x = self.normal(9, width)
        weight = self.normal(width)
        return self.both_ways(lambda *tensors: self.kernel(*tensors, 0.5), x, weight)

    def swiglu(self) -> list[Tensor]:
        return self.both_ways(self.kernel, self.normal(9, 74))

    def linear(self) -> list[Tensor]:
        return self.both_ways(self.kernel, self.normal(11, 70), self.normal(70, 99), self.normal(99))

    def add_adapters(self) -> list[Tensor]:
        mask = self.normal(2, 1, 99)
        base = self.normal(11, 99)
        narrow = self.normal(11, 6)
        up = self.normal(3, 99)
        return self.both_ways(lambda *tensors: self.kernel(*tensors, mask), base, narrow, up)

    def head_logits(self) -> list[Tensor]:
        return self.both_ways(self.kernel, self.normal(19, 70), self.normal(99, 70))

    def split_and_rotate(self) -> Iterator[Tensor]:
        heads, kv_heads, head_dim = self.shape
        for interleaved, pairs in (False, head_dim // 2), (True, head_dim // 2), (False, -(-head_dim // 8)):
            rotary = Rotary(np.array([0, 1, 2, 900, 3]), self.random.random(pairs, np.float32), interleaved)
            qkv = self.normal(5, (heads + 2 * kv_heads) * head_dim)
            yield from self.both_ways(lambda x, rotary=rotary: self.kernel(x, rotary, heads, kv_heads), qkv)

    def projections(self, inputs: int, outputs: int) -> list[Dense]:
        """With and without a bias, and with and without an adapter."""
        weight = self.normal(inputs, outputs)
        bias = self.normal(outputs)
        adapter = self.normal(inputs, 6), self.normal(3, outputs), self.normal(2, 1, outputs)
        return [Dense(weight, None), Dense(weight, None, *adapter), Dense(weight, bias), Dense(weight, bias, *adapter)]

    def before_attention(self) -> Iterator[Tensor]:
        heads, kv_heads, head_dim = self.shape
        for number, qkv in enumerate(self.projections(40, (heads + 2 * kv_heads) * head_dim)):
            interleaved = number == 1
            rotary = Rotary(np.array([0, 900, 3]), self.random.random(head_dim // 2, np.float32), interleaved)
            yield from self.kernel(self.normal(3, 40), self.normal(40), 0.5, qkv, rotary, heads, kv_heads)

    def after_attention(self) -> Iterator[Tensor]:
        variants = zip(self.projections(24, 40), self.projections(40, 38), self.projections(19, 40), strict=True)
        for output, gate_up, down in variants:
            yield self.kernel(self.normal(3, 40), self.normal(3, 24), self.normal(40), 0.5, output, gate_up, down)

    def qkv(self, rows: int) -> list[Tensor]:
        heads, kv_heads, head_dim = self.shape
        return [self.normal(rows, count, head_dim) for count in (heads, kv_heads, kv_heads)]

    def packed_attention(self) -> Iterator[Tensor]:
        _, kv_heads, _ = self.shape
        # A tree with branches at two depths and a path that adds no row, and a long path beside it.
        paths = [[0] * 7 + [1] * 4, [0] * 8, [0] * 7 + [1] * 2 + [2] * 9, [0] * 7 + [3] * 12, [4] * 115]
        items = [[TokenPath.of(np.repeat(path[:-1], self.length_factor), np.array(path[-1:]))] for path in paths]
        for window in None, 20 * self.length_factor:
            [batch] = pack(items, 1000 * self.length_factor, window=window)
            yield from self.both_ways(self.kernel(batch, kv_heads, window), *self.qkv(len(batch)))

    def paged_attention(self, new_rows: list[int]) -> Iterator[Tensor]:
        _, kv_heads, head_dim = self.shape
        size = CacheShape.for_device(1, kv_heads, head_dim, self.dtype).block_size
        tables = np.array([[4, 1, 6], [4, 2, 0], [5, 0, 0]])
        lengths = np.array([2 * size + 1, size + 5, 3])
        batch = PagedBatch(tables, lengths, np.array(new_rows), size)
        for window in None, 9:
            cache = [self.normal(7, kv_heads, size, head_dim) for _ in range(2)]
            yield self.kernel(batch, kv_heads, window)(*self.qkv(sum(new_rows)), *cache)
            yield from cache

    def prefill_attention(self) -> Iterator[Tensor]:
        return self.paged_attention([12, 5, 3])

    def decode_attention(self) -> Iterator[Tensor]:
        return self.paged_attention([1, 1, 1])

    def softmax_statistics(self) -> Iterator[Tensor]:
        yield self.kernel(self.normal(4, 70), 1.5, to_tensor([-1, 0, 69, 70]))

    def softmax_gradient(self) -> Iterator[Tensor]:
        yield self.kernel(self.normal(4, 70), 0.5, to_tensor([-1, 0, 69, 70]), self.normal(4, 4))

    def draw(self) -> Iterator[Tensor]:
        logits = self.normal(8, 600)
        shaped = self.normal(8, 600)
        noise = self.normal(8, noise_width(600)).exp()
        yield from self.kernel(logits, shaped, None, 1.0, None, 1.0)  # greedy
        yield from self.kernel(logits, shaped, noise, 0.7, None, 1.0)  # with a temperature
        yield from self.kernel(logits, shaped, noise, 0.7, 20, 0.6)  # with top-k and top-p too

    def adamw_update(self) -> Iterator[Tensor]:
        param = self.normal(70)
        grad = self.normal(70)
        moment1 = self.normal(70)
        moment2 = self.normal(70).abs()
        self.kernel(param, grad, moment1, moment2, AdamWStep(0.5, 0.8, 0.2, 0.9, 0.1, 1.2, 0.1, 0.7, 0.3))
        yield from (param, moment1, moment2)

    def sum_of_squares(self) -> Iterator[Tensor]:
        yield self.kernel(self.normal(3, 70))

    def dequantize(self) -> Iterator[Tensor]:
        codes = self.random.integers(0, 256, (70, 19), np.uint8)
        yield self.kernel(to_tensor(codes), self.normal(2, 37), self.normal(16), 9)
        yield self.kernel(to_tensor(codes.view(np.int8)), self.normal(2, 19), None, 0)

    def grouped_product(self) -> Iterator[Tensor]:
        groups, weight = Groups(np.array([3, 0, 27, 7])), self.normal(4 * 70, 99)
        yield self.kernel(self.normal(37, 70), weight, groups, False)
        yield self.kernel(self.normal(37, 99), weight, groups, True)

    def combine(self) -> Iterator[Tensor]:
        for weights in None, self.normal(4, 3):
            yield self.kernel(self.normal(14, 70), self.places(), weights)

    def combine_gradient(self) -> Iterator[Tensor]:
        yield from self.kernel(self.normal(14, 70), self.places(), self.normal(4, 3), self.normal(4, 70))

    def sigmoid(self) -> list[Tensor]:
        return self.both_ways(self.kernel, self.normal(3, 37))

    def delta_scan(self) -> Iterator[Tensor]:
        # Two given states, a parent with two branches, and one segment that is shorter than the convolution.
        segments = [Segment(0, 70, 1), Segment(70, 71, 2), Segment(71, 75, 3), Segment(75, 80, 2), Segment(80, 83, 0)]
        return self.scanned(self.kernel(segments, 2, DELTA_NET), 83, 2, [4, 2])

    def delta_step(self) -> Iterator[Tensor]:
        return self.scanned(self.kernel(3, DELTA_NET), 3, 3, [0, 1, 2])

    def scanned(self, scan: Kernel, rows: int, given: int, wanted: list[int]) -> Iterator[Tensor]:
        (heads, _, _), (earlier, channels) = DELTA_NET
        shapes = (rows, channels), (rows, heads), (rows, heads), (earlier + 1, channels), (heads,), (heads,)
        inputs = DeltaInputs(*(self.normal(*shape) for shape in shapes))
        output, state = scan(inputs, State(*(self.normal(given, *shape) for shape in DELTA_NET)), wanted)
        yield from (output, *state)

    def places(self) -> Tensor:
        """Four rows with three choices each, among 14 results."""
        return to_tensor(self.random.permutation(14)[:12].reshape(4, 3))


def _as_list(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]
