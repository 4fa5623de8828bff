"""Attention masks as lists of visible spans, so that no kernel looks at a masked block or holds tokens × tokens."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from paddle_rl.kernels.cache import PagedBatch
from paddle_rl.packing import PackedBatch
from paddle_rl.records import Ints

Tile = tuple[int, int, Ints]  # first query, end of queries, the spans that they may see


@dataclass(frozen=True, eq=False)
class AttentionPlan:
    """Tiles of query rows, each with spans of keys at consecutive positions.

    A query sees a key if it is among the span's queries and the key's position is in `(own - window, own]`. Keys are
    addressed in vectors of `head_dim`: key i of a span, for head h, is vector `address + i * row_step + h * head_step`.
    """

    tiles: Ints  # [tiles, 4]: first query, end of queries, first span, end of spans
    spans: Ints  # [spans, 5]: address, keys, first position, first query, end of queries
    positions: Ints  # [queries]
    row_step: int
    head_step: int
    window: int


_FIRST_QUERY = 3  # a column of `spans`
UNBOUNDED = 2**24  # a window wider than any context


def packed_plan(batch: PackedBatch, kv_heads: int, window: int | None, tile_rows: int) -> AttentionPlan:
    """The plan for a packed batch, whose keys are laid out as [rows, kv_heads, head_dim]."""
    window = window or UNBOUNDED
    nodes = deque(tree_nodes(batch))

    def tiles() -> Iterator[Tile]:
        ancestors: list[_Node] = []
        for tree in batch.trees:
            for first in range(tree.start, tree.stop, tile_rows):
                last = min(first + tile_rows, tree.stop)
                ancestors = [node for node in ancestors if node.visible_until > first]
                while nodes and nodes[0].start < last:
                    ancestors.append(nodes.popleft())
                oldest = int(batch.positions[first:last].min()) - window + 1
                spans = []
                for node in _within_tile(ancestors, last):
                    skipped = max(0, oldest - node.position)
                    keys = node.end - node.start - skipped
                    if keys > 0:
                        address = (node.start + skipped) * kv_heads
                        first_query = max(first, node.start)
                        spans.append((address, keys, node.position + skipped, first_query, node.visible_until))
                yield first, last, np.array(spans, np.int64)

    return _assemble(tiles(), batch.positions, row_step=kv_heads, head_step=1, window=window)


class _Node(NamedTuple):
    """Rows of a prefix tree between two branchings."""

    start: int
    end: int
    position: int  # of the first row
    visible_until: int


def tree_nodes(batch: PackedBatch) -> Iterator[_Node]:
    # Neighbouring rows whose subtrees end together are parent and only child.
    starts = np.flatnonzero(np.diff(batch.visible_until, prepend=0)).tolist()
    for start, end in pairwise([*starts, len(batch)]):
        yield _Node(start, end, int(batch.positions[start]), int(batch.visible_until[start]))


def _within_tile(nodes: list[_Node], last: int) -> list[_Node]:
    """The nodes cut off at row `last`. A parent and its first child are joined if no branching is left before that."""
    joined: list[_Node] = []
    for node in nodes:
        end = min(node.end, last)
        visible_until = min(node.visible_until, last)
        if joined and joined[-1].end == node.start and joined[-1].visible_until == visible_until:
            parent = joined.pop()
            joined.append(_Node(parent.start, end, parent.position, visible_until))
        else:
            joined.append(_Node(node.start, end, node.position, visible_until))
    return joined


def prefill_plan(batch: PagedBatch, kv_heads: int, window: int | None, tile_rows: int) -> AttentionPlan:
    """The plan for new rows whose keys are in the paged cache, with one span for each block."""
    window = window or UNBOUNDED
    size = batch.block_size

    def tiles() -> Iterator[Tile]:
        for table, (start, end) in zip(batch.tables, pairwise([0, *np.cumsum(batch.new_rows)]), strict=True):
            for first in range(start, end, tile_rows):
                last = min(first + tile_rows, end)
                length = batch.positions[last - 1] + 1
                oldest = max(0, batch.positions[first] - window + 1)
                positions = np.arange(oldest // size * size, length, size)  # where each block begins
                addresses = table[positions // size] * kv_heads * size
                keys = np.minimum(size, length - positions)
                yield first, last, np.stack(np.broadcast_arrays(addresses, keys, positions, first, last), axis=1)

    return _assemble(tiles(), batch.positions, row_step=1, head_step=size, window=window)


def decode_plan(batch: PagedBatch, kv_heads: int, window: int | None, tile_rows: int) -> AttentionPlan:
    """The plan for one query a sequence. A block that neighbouring sequences share is one span, so it is read once."""
    window = window or UNBOUNDED
    size = batch.block_size
    count = len(batch.lengths)
    starts = np.arange(batch.tables.shape[1])[:, None] * size
    seen = (starts < batch.lengths) & (starts + size > batch.lengths - window)  # [blocks, sequences]
    blocks = np.where(seen, batch.tables.T, -1)
    breaks = np.ones((len(blocks), count + 1), bool)  # before each sequence, and after the last
    breaks[:, 1:-1] = blocks[:, 1:] != blocks[:, :-1]
    breaks[:, ::tile_rows] = True
    column, first = np.nonzero(seen & breaks[:, :-1])
    _, final_sequence = np.nonzero(seen & breaks[:, 1:])
    last = final_sequence + 1
    keys = np.minimum(size, batch.lengths[first] - column * size)
    spans = np.stack([blocks[column, first] * kv_heads * size, keys, column * size, first, last], axis=1)
    spans = spans[np.argsort(first // tile_rows, kind="stable")]
    rows = np.append(np.arange(0, count, tile_rows), count)
    span_edges = np.searchsorted(spans[:, _FIRST_QUERY] // tile_rows, np.arange(len(rows)))
    tiles = np.stack([rows[:-1], rows[1:], span_edges[:-1], span_edges[1:]], axis=1)
    return AttentionPlan(tiles, spans, batch.positions, row_step=1, head_step=size, window=window)


def _assemble(tiles: Iterable[Tile], positions: Ints, *, row_step: int, head_step: int, window: int) -> AttentionPlan:
    firsts, lasts, spans = zip(*tiles, strict=True)
    edges = np.cumsum([0, *map(len, spans)])
    table = np.stack([firsts, lasts, edges[:-1], edges[1:]], axis=1)
    return AttentionPlan(table, np.concatenate(spans), positions, row_step, head_step, window)
