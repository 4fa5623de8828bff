"""A decoding step's attention in nine operator calls a layer, with every index in one array.

A projection's output is seen as one vector for each head of each row. All are rotated and all are written to the
cache, where those that do not belong there land in a spare block. That costs the device next to nothing, and spares
the host the calls that would split and reshape them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, _C_ops

from paddle_rl.kernels.accelerator import attention
from paddle_rl.kernels.cache import PagedBatch
from paddle_rl.kernels.portable.layers import Heads, rms_norm
from paddle_rl.kernels.rotary import Rotary
from paddle_rl.records import Ints
from paddle_rl.tensors import counting, to_tensor

Normalise = Callable[[Tensor], Tensor]


class StepShape(NamedTuple):
    """Steps of one shape make the same calls, on tensors of the same sizes."""

    rows: int
    blocks: tuple[int, ...]  # that are gathered, for each window


class CachedVectors:
    """Views of one layer's keys and values, as scattering and gathering want them."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.written = [stored.view([-1, 1, 1, keys.shape[-1]]) for stored in (keys, values)]
        self.read = [stored.view([-1, 1, keys.shape[-1]]) for stored in (keys, values)]


class RotaryTable(NamedTuple):
    """The angles of all positions up to some length, each [1, positions, 1, head_dim]."""

    cos: Tensor
    sin: Tensor
    interleaved: bool

    @staticmethod
    def of(rotary: Rotary, dtype: paddle.dtype) -> "RotaryTable":
        cos, sin = rotary.per_channel(dtype)
        return RotaryTable(cos, sin, rotary.interleaved)


class DecodingLayout:
    """The integers of a step, laid end to end."""

    def __init__(self, heads: Sequence[int], block_size: int, spare_block: int, windows: Sequence[int | None]) -> None:
        """`heads` is (query heads, key heads, head_dim)."""
        self.heads, self.kv_heads, self.head_dim = heads
        self.block_size, self.windows, self._spare_block = block_size, windows, spare_block
        self.vectors = self.heads + 2 * self.kv_heads  # of a row
        self.slots = counting(block_size, "int32", paddle.get_device())

    def fits(self, shape: StepShape) -> bool:
        """Whether one call of FlashAttention can take it."""
        elements = max(shape.blocks) * self.block_size * self.head_dim
        return elements <= attention.GATHERED_ELEMENTS and shape.rows <= attention.most_sequences(self.kv_heads)

    def write(
        self, tokens: Ints, batch: PagedBatch, padded: Callable[[int], int] = lambda count: count
    ) -> tuple[StepShape, Ints]:
        """`padded` rounds up the numbers of rows and blocks. A row that is added has one token, in the spare block."""
        rows = padded(len(tokens))
        ids, lengths = np.zeros(rows, np.int64), np.ones(rows, np.int64)
        tables = np.full((rows, batch.tables.shape[1]), self._spare_block)
        ids[: len(tokens)], lengths[: len(tokens)], tables[: len(tokens)] = tokens, batch.lengths, batch.tables
        contexts = self._contexts(tables, lengths)
        shape = StepShape(rows, tuple(padded(len(one.blocks)) for one in contexts))
        return shape, self._integers(shape, ids, tables, lengths, contexts)

    def idle(self, shape: StepShape) -> Ints:
        """The integers of a step that touches the spare block alone."""
        lengths = np.ones(shape.rows, np.int64)
        tables = np.full((shape.rows, 1), self._spare_block)
        return self._integers(shape, np.zeros_like(lengths), tables, lengths, self._contexts(tables, lengths))

    def sizes(self, shape: StepShape) -> list[int]:
        starts, vectors = 2 * shape.rows * self.kv_heads + 2, shape.rows * self.vectors
        of_windows = [size for blocks in shape.blocks for size in (blocks, starts)]
        return [shape.rows, vectors, vectors, vectors, 2 * shape.rows * self.heads, starts, *of_windows]

    def _contexts(self, tables: Ints, lengths: Ints) -> list[attention.Contexts]:
        return [attention.plan_contexts(tables, lengths, self.block_size, self.kv_heads, one) for one in self.windows]

    def _integers(
        self, shape: StepShape, ids: Ints, tables: Ints, lengths: Ints, contexts: Sequence[attention.Contexts]
    ) -> Ints:
        heads, kv_heads, size, rows = self.heads, self.kv_heads, self.block_size, np.arange(shape.rows)
        spare = self._spare_block * kv_heads * size
        block, offset = np.divmod(lengths - 1, size)
        addresses = (tables[rows, block] * kv_heads * size + offset)[:, None] + np.arange(kv_heads) * size
        of_keys, of_values = np.full((2, shape.rows, self.vectors), spare + size - 1)
        of_keys[:, heads:-kv_heads] = of_values[:, -kv_heads:] = addresses
        queries = np.zeros((shape.rows, heads, 2), np.int64)  # the first two axes of the vectors
        queries[..., 0] = rows[:, None] * self.vectors + np.arange(heads)
        parts = [ids, np.repeat(lengths - 1, self.vectors), of_keys.ravel(), of_values.ravel(), queries.ravel()]
        parts.append(contexts[0].query_starts(heads // kv_heads))
        for own, blocks in zip(contexts, shape.blocks, strict=True):  # added blocks lengthen the last gap
            parts += [own.blocks * size, np.full(blocks - len(own.blocks), spare), own.key_starts[:-1]]
            parts.append(np.array([blocks * size]))
        return np.concatenate(parts, dtype=np.int32)


class DecodingAttention:
    """One step's. It moves nothing between host and device, and reads no value on the host."""

    def __init__(self, layout: DecodingLayout, shape: StepShape, integers: Tensor, tables: Sequence[RotaryTable]):
        """`tables` has one for each window."""
        parts = _C_ops.split(integers, layout.sizes(shape), 0)
        self.tokens, positions, self._of_keys, self._of_values, queries, query_starts, *of_windows = parts
        self._queries = _C_ops.reshape(queries, [-1, 2])
        self._as_vectors, self._as_rows = [-1, 1, 1, layout.head_dim], [shape.rows, -1]
        self._queries_each = layout.heads // layout.kv_heads
        self._by_window = {}
        for number, (window, table) in enumerate(zip(layout.windows, tables, strict=True)):
            firsts, key_starts = of_windows[2 * number : 2 * number + 2]
            context = _C_ops.reshape(_C_ops.add(_C_ops.reshape(firsts, [-1, 1]), layout.slots), [-1])
            angles = _C_ops.gather(table.sin, positions, 1), _C_ops.gather(table.cos, positions, 1)
            most_keys = shape.blocks[number] * layout.block_size  # a bound that holds for any step of this shape
            self._by_window[window] = context, (query_starts, key_starts), most_keys, angles, table.interleaved

    def __call__(
        self, qkv: Tensor, cached: CachedVectors, window: int | None, scale: float, norms: Sequence[Normalise]
    ) -> Tensor:
        """[rows, heads × head_dim]. `norms` are those of the queries and of the keys, or none."""
        context, starts, most_keys, (sin, cos), interleaved = self._by_window[window]
        vectors = _C_ops.reshape(qkv, self._as_vectors)
        rotate = _C_ops.fused_rotary_position_embedding  # its last arguments are time_major and an unused base
        if norms:
            flat = _C_ops.reshape(qkv, [-1, self._as_vectors[-1]])
            q, k = (_C_ops.reshape(norm(flat), self._as_vectors) for norm in norms)
            q, k, _ = rotate(q, k, None, sin, cos, None, interleaved, True, 1e4)
        else:
            q = k = rotate(vectors, None, None, sin, cos, None, interleaved, True, 1e4)[0]
        _C_ops.scatter_(cached.written[0], self._of_keys, k, True)
        _C_ops.scatter_(cached.written[1], self._of_values, vectors, True)
        q = _C_ops.gather_nd(q, self._queries)
        k, v = _C_ops.gather(cached.read[0], context, 0), _C_ops.gather(cached.read[1], context, 0)
        attended = attention.flash_attention(q, k, v, starts, self._queries_each, most_keys, scale)
        return _C_ops.reshape(attended, self._as_rows)


def decode_projected(
    qkv: Tensor, heads: Heads, table: Rotary, batch: PagedBatch, window: int | None, keys: Tensor, values: Tensor
) -> Tensor:
    """All of the above for one layer, with padding, so that the guard can check it."""
    blocks, _, block_size, head_dim = keys.shape
    layout = DecodingLayout((heads.queries, heads.keys, head_dim), block_size, blocks - 1, [window])
    shape, integers = layout.write(np.zeros_like(batch.lengths), batch, lambda count: count + 1)
    attend = DecodingAttention(layout, shape, to_tensor(integers), [RotaryTable.of(table, qkv.dtype)])
    norms: list[Normalise] = [partial(rms_norm, weight=weight, eps=heads.eps) for weight in heads.norms]
    return attend(paddle.concat([qkv, qkv[:1]]), CachedVectors(keys, values), window, head_dim**-0.5, norms)[:-1]
