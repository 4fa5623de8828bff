"""The gated delta rule, in float32. For each head, S ← eᵍS; S ← S + βk(v − Sᵀk)ᵀ; the output is Sᵀq.

Rows come in segments, each of which goes on from a given state or from the end of an earlier segment. That covers a
prefix tree, and prompts after cached contexts. A segment is cut into chunks, within which one triangular solve stands
for the steps. Chunks that lie equally deep run together, so only a path's own chunks are sequential.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.nn import functional

from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor

CHUNK_ROWS = 64


class DeltaInputs(NamedTuple):
    mixed: Tensor  # [rows, channels]: queries, keys and values before the convolution
    strength: Tensor  # [rows, heads], before the sigmoid that gives β
    step: Tensor  # [rows, heads], before the softplus
    filters: Tensor  # [taps, channels], the newest row's last
    log_rate: Tensor  # [heads]
    step_bias: Tensor  # [heads]


class State(NamedTuple):
    memory: Tensor  # [states, heads, key_dim, value_dim]
    inputs: Tensor  # [states, taps - 1, channels], the convolution's latest


class StateShape(NamedTuple):
    memory: tuple[int, int, int]  # heads, key_dim, value_dim
    inputs: tuple[int, int]  # taps - 1, channels

    @property
    def key_heads(self) -> int:
        (heads, key_dim, value_dim), (_, channels) = self
        return (channels - heads * value_dim) // (2 * key_dim)

    def zeros(self, count: int) -> State:
        return State(*(paddle.zeros([count, *shape], "float32") for shape in self))


# (inputs, the given states, the wanted segments) → [rows, heads × value_dim], and the states after those segments
Scan = Callable[[DeltaInputs, State, list[int]], tuple[Tensor, State | None]]


class Segment(NamedTuple):
    start: int
    end: int
    parent: int  # the given states are numbered first, and then the segments, whose rows are in order


class _Chunk(NamedTuple):
    depth: int
    start: int
    end: int
    parent: int  # the first row of the chunk before it, or at depth 0 a given state


@dataclass(frozen=True)
class _Heads:
    """Each is [rows, its heads, ·]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    beta: Tensor
    log_decay: Tensor

    @classmethod
    def of(cls, inputs: DeltaInputs, convolved: Tensor, state: State) -> "_Heads":
        _, heads, key_dim, value_dim = state.memory.shape
        rows, keys_width = convolved.shape[0], (convolved.shape[1] - heads * value_dim) // 2
        parts = paddle.split(functional.silu(convolved), [keys_width, keys_width, heads * value_dim], axis=1)
        queries, keys = (_unit_length(part.reshape([rows, -1, key_dim])) for part in parts[:2])
        time_step = functional.softplus(inputs.step.astype("float32") + inputs.step_bias)
        beta, log_decay = functional.sigmoid(inputs.strength.astype("float32")), -inputs.log_rate.exp() * time_step
        values = parts[2].reshape([rows, heads, value_dim])
        return cls(queries * key_dim**-0.5, keys, values, beta.unsqueeze(2), log_decay.unsqueeze(2))


def _unit_length(vectors: Tensor) -> Tensor:
    return vectors * paddle.rsqrt((vectors * vectors).sum(-1, keepdim=True) + 1e-6)


class Windows:
    """What each row convolves, as places in a table of the given states' inputs followed by the rows."""

    def __init__(self, segments: list[Segment], given: int, shape: StateShape) -> None:
        earlier, _ = shape.inputs
        offset = given * earlier
        ends = [offset + segment.end - 1 for segment in segments]
        last = [(state + 1) * earlier - 1 for state in range(given)] + ends
        previous = np.arange(offset + segments[-1].end) - 1
        for segment in segments:
            previous[offset + segment.start] = last[segment.parent]
        taps = [np.arange(offset, len(previous))]
        for _ in range(earlier):
            taps.insert(0, previous[taps[0]])
        self.places = np.stack(taps)  # [taps, rows]
        self._latest = self.places[1:, np.array(ends) - offset].T

    @staticmethod
    def table(inputs: DeltaInputs, given: State) -> Tensor:
        return paddle.concat([given.inputs.flatten(0, 1), inputs.mixed.astype("float32")])

    def after(self, table: Tensor, segments: list[int]) -> Tensor:
        """The `inputs` of the states after some segments."""
        places = self._latest[segments]
        return paddle.gather(table, to_tensor(places.ravel())).reshape([*places.shape, -1])


def delta_step(slots: Ints, shape: StateShape) -> Callable[[DeltaInputs, State], Tensor]:
    """A function that adds one row to the state in each of `slots`, in place, and returns the rows' outputs."""
    index = to_tensor(slots)

    def step(inputs: DeltaInputs, stored: State) -> Tensor:
        output, state = _step(inputs, State(*(paddle.gather(tensor, index) for tensor in stored)))
        for tensor, new in zip(stored, state, strict=True):
            paddle.scatter_(tensor, index, new)
        return output

    return step


def _step(inputs: DeltaInputs, state: State) -> tuple[Tensor, State]:
    rows, heads, _, _ = state.memory.shape
    window = paddle.concat([state.inputs, inputs.mixed.astype("float32").unsqueeze(1)], axis=1)
    own = _Heads.of(inputs, (window * inputs.filters.astype("float32")).sum(1), state)
    group = heads // own.keys.shape[1]
    queries, keys = (paddle.repeat_interleave(one, group, axis=1).unsqueeze(2) for one in (own.queries, own.keys))
    memory = state.memory * own.log_decay.exp().unsqueeze(3)
    written = (own.values.unsqueeze(2) - paddle.matmul(keys, memory)) * own.beta.unsqueeze(3)
    memory = memory + paddle.matmul(keys, written, transpose_x=True)
    output = paddle.matmul(queries, memory).reshape([rows, -1])
    return output.astype(inputs.mixed.dtype), State(memory, window[:, 1:].contiguous())


class ChunkedScan:
    """A `Scan` with a gradient. It holds the indices for some segments, which all layers of a forward pass share."""

    def __init__(self, segments: list[Segment], given: int, shape: StateShape) -> None:
        rows, heads, key_heads = segments[-1].end, shape.memory[0], shape.key_heads
        self._windows = Windows(segments, given, shape)
        self._taps = [to_tensor(places) for places in self._windows.places]

        size = min(CHUNK_ROWS, max(segment.end - segment.start for segment in segments))
        by_row, last_chunks = _chunks(segments, given, size)
        chunks = sorted(by_row)
        self._wave_sizes = np.bincount([chunk.depth for chunk in chunks]).tolist()
        firsts = np.cumsum(self._wave_sizes) - self._wave_sizes
        place = {chunk.start: number for number, chunk in enumerate(chunks)}
        parents = [place[one.parent] - firsts[one.depth - 1] if one.depth else one.parent for one in chunks]
        self._parents = [to_tensor(own) for own in np.split(np.array(parents), firsts[1:])]
        self._last_chunks = [place[chunk.start] for chunk in last_chunks]

        # Gathering single heads gives [chunks, heads, size, ·] without a transpose. Padding reads a row of zeros, and
        # with β = g = 0 it leaves the state as it is.
        slots = np.array([chunk.start for chunk in chunks])[:, None] + np.arange(size)
        is_own = slots < np.array([chunk.end for chunk in chunks])[:, None]
        source, head = np.where(is_own, slots, rows)[:, None], np.arange(heads)[:, None]
        self._shape = [len(chunks), heads, size, -1]
        self._of_values = to_tensor((source * heads + head).ravel())
        self._of_keys = to_tensor((source * key_heads + head // (heads // key_heads)).ravel())
        chunk_of, slot_of = np.nonzero(is_own)
        back = (chunk_of[:, None] * heads + head.T) * size + slot_of[:, None]
        self._to_rows = to_tensor(back[np.argsort(slots[is_own])].ravel())
        self._up_to = to_tensor(np.tri(size, dtype=np.float32))
        self._before = to_tensor(np.tri(size, k=-1, dtype=np.float32))

    def __call__(self, inputs: DeltaInputs, given: State, wanted: list[int]) -> tuple[Tensor, State | None]:
        table = self._windows.table(inputs, given)
        filters = inputs.filters.astype("float32").unbind(0)
        terms = [paddle.gather(table, sources) * tap for sources, tap in zip(self._taps, filters, strict=True)]
        outputs, memories = self._scan(_Heads.of(inputs, paddle.add_n(terms), given), given.memory)
        output = paddle.gather(outputs.flatten(0, 2), self._to_rows).reshape([inputs.mixed.shape[0], -1])
        if not wanted:
            return output.astype(inputs.mixed.dtype), None
        memory = paddle.gather(paddle.concat(memories), to_tensor([self._last_chunks[one] for one in wanted]))
        return output.astype(inputs.mixed.dtype), State(memory, self._windows.after(table, wanted))

    def _in_chunks(self, tensor: Tensor, index: Tensor) -> Tensor:
        padded = paddle.concat([tensor, paddle.zeros([1, *tensor.shape[1:]], "float32")])
        return paddle.gather(padded.flatten(0, 1), index).reshape(self._shape)

    def _scan(self, heads: _Heads, memory: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The outputs as [chunks, heads, size, value_dim], and the memories after each wave of chunks."""
        queries, keys = (self._in_chunks(one, self._of_keys) for one in (heads.queries, heads.keys))
        values, beta, log_decay = (
            self._in_chunks(one, self._of_values) for one in (heads.values, heads.beta, heads.log_decay)
        )
        # What is left at row i of a write at row j. A difference of running sums would cancel where decay is fast.
        decay = (log_decay * self._before).cumsum(2).exp() * self._up_to
        since_start = log_decay.cumsum(2).exp()
        until_end = decay[:, :, -1].unsqueeze(3)
        weighted = keys * beta
        overlap = paddle.matmul(weighted, keys, transpose_y=True) * decay * self._before
        inverse = _UnitInverse.apply(overlap)
        by_chunk = (
            paddle.matmul(inverse, values * beta),  # what would be written into an empty memory
            paddle.matmul(inverse, weighted * since_start),  # and how the memory at the start takes from that
            queries * since_start,
            paddle.matmul(queries, keys, transpose_y=True) * decay,
            keys * until_end,
            since_start[:, :, -1:].contiguous(),
        )
        outputs, memories = [], []
        waves = zip(self._parents, *(paddle.split(one, self._wave_sizes) for one in by_chunk), strict=True)
        for parents, fresh, recall, late_queries, scores, early_keys, survival in waves:
            memory = paddle.gather(memory, parents)  # the gradients of a parent's branches add up here
            written = fresh - paddle.matmul(recall, memory)
            outputs.append(paddle.matmul(late_queries, memory) + paddle.matmul(scores, written))
            memory = memory * survival + paddle.matmul(early_keys, written, transpose_x=True)
            memories.append(memory)
        return paddle.concat(outputs), memories


class _UnitInverse(PyLayer):
    """(I + A)⁻¹ of strictly lower triangles. Paddle's gradient reads unset memory if the right side wants none."""

    @staticmethod
    def forward(ctx: Any, lower: Tensor) -> Tensor:
        identity = paddle.eye(lower.shape[-1], dtype="float32").expand(lower.shape).contiguous()
        inverse = paddle.linalg.triangular_solve(lower, identity, upper=False, unitriangular=True)
        ctx.save_for_backward(inverse.detach())  # the output itself would form a cycle
        return inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensor()
        return -paddle.matmul(paddle.matmul(inverse, grad, transpose_x=True), inverse, transpose_y=True)


def _chunks(segments: list[Segment], given: int, size: int) -> tuple[list[_Chunk], list[_Chunk]]:
    """All chunks, and the last of each segment."""
    chunks: list[_Chunk] = []
    last: list[_Chunk] = []
    for start, end, parent in segments:
        depth = 0
        if parent >= given:
            depth, parent = last[parent - given].depth + 1, last[parent - given].start
        for first in range(start, end, size):
            chunks.append(_Chunk(depth, first, min(first + size, end), parent))
            depth, parent = depth + 1, first
        last.append(chunks[-1])
    return chunks, last
