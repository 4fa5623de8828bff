"""The small inputs on which the guard tries each kernel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl.kernels.cache import CacheShape, PagedBatch
from paddle_rl.kernels.portable.blocks import Block, Blocks, Repeats
from paddle_rl.kernels.portable.delta_rule import DeltaInputs, Segment, State, StateShape
from paddle_rl.kernels.portable.experts import Groups
from paddle_rl.kernels.portable.layers import AdamWStep, Dense, Heads, Norm, Quantized
from paddle_rl.kernels.portable.sampling import noise_width
from paddle_rl.kernels.rotary import Rotary
from paddle_rl.packing import pack
from paddle_rl.records import TokenPath
from paddle_rl.tensors import row_view, to_tensor

Kernel = Callable[..., Any]
Shape = tuple[int, ...]  # (width,) for the norm, () where any will do, and otherwise (query heads, key heads, head_dim)

DELTA_NET = StateShape((4, 11, 19), (3, 2 * 2 * 11 + 4 * 19))


@dataclass
class KernelTrial:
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
        return self.float32(*shape).astype(self.dtype)

    def float32(self, *shape: int) -> Tensor:
        return to_tensor(self.random.standard_normal(shape, np.float32))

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
        """With and without a bias, with and without an adapter, and in 4 and 8 bits."""
        weight = self.normal(inputs, outputs)
        bias = self.normal(outputs)
        adapter = self.normal(inputs, 6), self.normal(3, outputs), self.normal(2, 1, outputs)
        codes = self.random.integers(0, 256, (inputs, outputs), np.uint8)
        scales = self.float32(-(-(inputs + 30) // 64), outputs)
        narrow = Quantized(to_tensor(codes[:, ::2]), scales, self.float32(16), 30)
        wide = Quantized(to_tensor(codes.view(np.int8)), scales * 0.01, None, 30)
        plain = [Dense(weight), Dense(weight, None, *adapter), Dense(weight, bias), Dense(weight, bias, *adapter)]
        return [*plain, Dense(narrow, bias, *adapter), Dense(wide)]

    def project(self) -> Iterator[Tensor]:
        for dense in self.projections(70, 99):
            for residual in None, self.normal(11, 99):
                yield self.kernel(self.normal(11, 70), dense, residual)

    def bind_projection(self) -> Iterator[Tensor]:
        for dense in self.projections(64, 96):
            for residual in None, self.normal(11, 96) * 8:
                yield self.kernel(dense)(self.normal(11, 64), residual)

    def heads(self, normed: bool) -> Heads:
        heads, kv_heads, head_dim = self.shape
        norms = [self.normal(head_dim) if normed else None for _ in range(2)]
        return Heads(heads, kv_heads, norms[0], norms[1], 0.3)

    def before_attention(self) -> Iterator[Tensor]:
        heads, kv_heads, head_dim = self.shape
        for number, qkv in enumerate(self.projections(40, (heads + 2 * kv_heads) * head_dim)):
            rotary = Rotary(np.array([0, 900, 3]), self.random.random(head_dim // 2, np.float32), number == 1)
            yield from self.kernel(self.normal(3, 40), Norm(self.normal(40), 0.5), qkv, self.heads(number > 2), rotary)

    def feed_forward(self) -> Iterator[Tensor]:
        for gate_up, down in zip(self.projections(40, 38), self.projections(19, 40), strict=True):
            residual = None if down.bias is None else self.normal(3, 40)
            yield self.kernel(self.normal(3, 40), Norm(self.normal(40), 0.5), gate_up, down, residual)

    def run_blocks(self) -> Iterator[Tensor]:
        heads, kv_heads, head_dim = self.shape
        widths = (40, (heads + 2 * kv_heads) * head_dim), (heads * head_dim, 40), (40, 38), (19, 40)
        qkv, output, gate_up, down = (Dense(self.normal(*shape) * shape[0] ** -0.5) for shape in widths)
        first, second = Norm(self.normal(40), 0.5), Norm(self.normal(40), 0.2)
        blocks = [Block(first, qkv, self.heads(normed), output, second, gate_up, down) for normed in (False, True)]
        tables, lengths = np.array([[2, 0], [1, 3], [2, 4]]), np.array([20, 3, 20])
        batch = PagedBatch(tables, lengths, np.ones_like(lengths), 16, is_decoding=True)
        for rows, window, repeats in (3, None, None), (2, 9, Repeats(to_tensor([0, 1]), to_tensor([0, 1, 0]))):
            cache = [(self.normal(5, kv_heads, 16, head_dim), self.normal(5, kv_heads, 16, head_dim)) for _ in blocks]
            rotary = Rotary(batch.positions[:rows], self.random.random(head_dim // 2, np.float32), False)
            yield self.kernel(self.normal(rows, 40), Blocks(blocks, window), rotary, batch, cache, repeats)
            yield from cache[-1]

    def add_outer_product(self) -> Iterator[Tensor]:
        whole = self.float32(80, 48)  # a gradient is often a part of a buffer
        self.kernel(row_view(whole, 8, 72), self.normal(11, 64), self.normal(11, 48))
        yield whole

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

    def decode_projected(self) -> Iterator[Tensor]:
        heads, kv_heads, head_dim = self.shape
        size = CacheShape.for_device(1, kv_heads, head_dim, self.dtype).block_size
        tables, lengths = np.array([[4, 1, 6], [4, 2, 0], [5, 0, 0]]), np.array([2 * size + 1, size + 5, 3])
        batch = PagedBatch(tables, lengths, np.ones_like(lengths), size)
        for window, interleaved, normed in (None, False, False), (9, True, False), (None, False, True):
            table = Rotary(np.arange(3 * size), self.random.random(head_dim // 2, np.float32), interleaved)
            cache = [self.normal(8, kv_heads, size, head_dim) for _ in range(2)]
            qkv = self.normal(3, (heads + 2 * kv_heads) * head_dim)
            yield self.kernel(qkv, self.heads(normed), table, batch, window, *cache)
            yield from (stored[:-1] for stored in cache)  # the last block is the spare

    def softmax_statistics(self) -> Iterator[Tensor]:
        columns = to_tensor([-1, 0, 69, 70])
        yield self.kernel(self.float32(4, 70), 1.5, columns, True)
        top, total, _, picked = self.kernel(self.float32(4, 70) * 50, 1.0, columns, False).unbind(0)
        yield from (top, total, picked)

    def softmax_gradient(self) -> Iterator[Tensor]:
        columns = to_tensor([-100, -1, 0, 63, 64, 65])
        yield self.kernel(self.float32(6, 64), 0.5, columns, self.float32(4, 6), True)
        for width in 64, 256, 258:  # an accelerator's operator picks its kernel by the size
            normaliser, weight = self.float32(6) + 2, self.float32(6)
            factors = paddle.stack([normaliser, -weight, 0 * weight, weight])
            yield self.kernel(self.float32(6, width), 0.5, columns, factors, False)

    def draw(self) -> Iterator[Tensor]:
        logits = self.normal(8, 600)
        shaped = self.normal(8, 600)
        noise = self.normal(8, noise_width(600)).exp()
        yield from self.drawn(logits, shaped, None, 1.0, None, 1.0)  # greedy
        yield from self.drawn(logits, shaped, noise, 0.7, None, 1.0)  # with a temperature
        yield from self.drawn(logits, shaped, noise, 0.7, 20, 0.6)  # with top-k and top-p too

    def drawn(self, *arguments: Any) -> list[Tensor]:
        """Tokens and log-probabilities apart, since each is compared on its own scale."""
        return self.kernel(*arguments).unbind(1)

    def adamw_update(self) -> Iterator[Tensor]:
        whole, moment1, moment2 = self.float32(198), self.float32(70), self.float32(70).abs()
        param = row_view(whole, 64, 134)  # as under sharding
        self.kernel(param, self.float32(70), moment1, moment2, AdamWStep(0.5, 0.8, 0.2, 0.9, 0.1, 1.2, 0.1, 0.7, 0.3))
        yield from (whole, moment1, moment2)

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
        output, state = self.kernel(segments, 2, DELTA_NET)(*self.delta_inputs(83, 2), [4, 2])
        yield from (output, *state)

    def delta_step(self) -> Iterator[Tensor]:
        inputs, stored = self.delta_inputs(3, 5)
        yield self.kernel(np.array([4, 1, 2]), DELTA_NET)(inputs, stored)
        yield from stored

    def delta_inputs(self, rows: int, states: int) -> tuple[DeltaInputs, State]:
        (heads, _, _), (earlier, channels) = DELTA_NET
        shapes = (rows, channels), (rows, heads), (rows, heads), (earlier + 1, channels), (heads,), (heads,)
        inputs = DeltaInputs(*(self.normal(*shape) for shape in shapes))
        return inputs, State(*(self.normal(states, *shape) for shape in DELTA_NET))

    def places(self) -> Tensor:
        """Four rows with three choices each, among 14 results."""
        return to_tensor(self.random.permutation(14)[:12].reshape(4, 3))


def _as_list(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]
