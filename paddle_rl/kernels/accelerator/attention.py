"""Attention on FlashMask and FlashAttention, which take 16 bits only."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_rl.kernels.cache import PagedBatch
from paddle_rl.kernels.plans import UNBOUNDED
from paddle_rl.kernels.portable import attention as portable
from paddle_rl.packing import PackedBatch
from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor

# What one call of decoding attention may gather of the cache's keys, and again of its values: 1 GiB each. That is 256
# sequences of 4,096 tokens with four key heads of 128. FlashAttention's own offsets end at eight times as much.
GATHERED_ELEMENTS = 1 << 29
MOST_FLASH_SEQUENCES = 65_535  # an axis of its launch grid


def packed_attention(batch: PackedBatch, kv_heads: int, window: int | None) -> portable.Attend:
    return _flashmask(batch.visible_until, batch.positions, window)


def flashmask_indices(visible_until: Ints, positions: Ints, window: int | None) -> NDArray[np.int32]:
    """`startend_row_indices` for a causal mask, [1, 1, rows, 1]: the first row that may no longer see each key."""
    if window is not None:
        # Where the last row to see a key lies beyond the window, the tree has no branches and rows count
        # positions. A tree with branches may have more rows than the window, but never more positions.
        cut_short = positions[visible_until - 1] - positions >= window
        visible_until = np.where(cut_short, np.arange(len(positions)) + window, visible_until)
    return visible_until.astype(np.int32).reshape(1, 1, -1, 1)


def _flashmask(visible_until: Ints, positions: Ints, window: int | None) -> portable.Attend:
    on_device = to_tensor(flashmask_indices(visible_until, positions, window))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Paddle's Python function for this reads flags that only its CUDA build has.
        options = None, 0.0, True, False, False, ""  # seed, dropout, causal, return_softmax, is_test, generator
        q, k, v = (tensor.unsqueeze(0) for tensor in (q, k, v))
        result = paddle._C_ops.flashmask_attention(q, k, v, on_device, *options)[0]
        return result.reshape([q.shape[1], -1])

    return attend


def prefill_attention(batch: PagedBatch, kv_heads: int, window: int | None) -> portable.AttendCached:
    """FlashMask over whole contexts, read back from the cache. Cached tokens get queries that nobody reads."""
    ends = np.cumsum(batch.lengths)
    owners = np.repeat(np.arange(len(ends)), batch.lengths)
    starts = ends - batch.lengths
    rows = np.arange(ends[-1])
    positions = rows - starts[owners]
    context = to_tensor(batch.addresses(owners, positions, kv_heads).reshape(-1))
    new_rows = starts[batch.owners] + batch.positions
    queries = to_tensor(np.searchsorted(new_rows, rows))
    wanted = to_tensor(new_rows)
    store = portable.storing(batch, kv_heads)
    flashmask = _flashmask(ends[owners], positions, window)

    def attend(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        store(k, keys)
        store(v, values)
        k, v = (portable.gather_vectors(stored, context).reshape([-1, *k.shape[1:]]) for stored in (keys, values))
        return paddle.gather(flashmask(paddle.gather(q, queries), k, v), wanted)

    return attend


def decode_attention(batch: PagedBatch, kv_heads: int, window: int | None) -> portable.AttendCached:
    """FlashAttention over the blocks that each sequence sees, gathered from the cache.

    Paddle's block attention would read the cache in place, but it adds up scores in 16 bits. With the large query and
    key channels of a model such as Qwen2.5, that misplaces a third of the attention.
    """
    store = portable.storing(batch, kv_heads)
    contexts: list[tuple[slice, _GatheredContexts]] = []

    def attend(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        store(k, keys)
        store(v, values)
        if not contexts:  # the first layer shows the shape of the queries
            contexts.extend(_contexts_within_limits(batch, kv_heads, window, *q.shape[1:]))
        if len(contexts) == 1:
            [(_, whole_batch)] = contexts
            return whole_batch.attend(q, keys, values)
        return paddle.concat([part.attend(q[rows], keys, values) for rows, part in contexts])

    return attend


def _contexts_within_limits(
    batch: PagedBatch, kv_heads: int, window: int | None, heads: int, head_dim: int
) -> Iterator[tuple[slice, "_GatheredContexts"]]:
    """Cuts the batch into runs of sequences that one call of FlashAttention can take. Most batches are one run."""
    oldest = np.maximum(0, batch.lengths - (window or UNBOUNDED))
    blocks = -(-batch.lengths // batch.block_size) - oldest // batch.block_size
    elements = np.cumsum(blocks * batch.block_size * kv_heads * head_dim)
    start = 0
    while start < len(elements):
        gathered = elements[start - 1] if start else 0
        fitting = int(np.searchsorted(elements, gathered + GATHERED_ELEMENTS, side="right")) - start
        rows = slice(start, start + max(1, min(fitting, most_sequences(kv_heads))))
        contexts = plan_contexts(batch.tables[rows], batch.lengths[rows], batch.block_size, kv_heads, window)
        yield rows, _GatheredContexts(contexts, heads // kv_heads)
        start = rows.stop


def most_sequences(kv_heads: int) -> int:
    """In one call of FlashAttention, to which each key head is a sequence, and so is each gap."""
    return MOST_FLASH_SEQUENCES // 2 // kv_heads - 1


class Contexts(NamedTuple):
    """Presents each key head of each sequence to FlashAttention as a sequence of its own, with a single head.

    Its rows of queries are the query heads that share that key head, so every key is read once and nothing is
    transposed. Whole blocks are gathered. The slots in them that lie outside a context become sequences without
    queries, which the operator passes over.
    """

    blocks: Ints  # to be gathered, of a cache seen as [blocks × kv_heads, block_size, head_dim]
    key_starts: Ints  # among the gathered slots: of a gap, a context, a gap and so on, and then their end

    def query_starts(self, queries_each: int) -> Ints:
        return np.arange(len(self.key_starts)) // 2 * queries_each


def plan_contexts(tables: Ints, lengths: Ints, block_size: int, kv_heads: int, window: int | None) -> Contexts:
    oldest = np.maximum(0, lengths - (window or UNBOUNDED))
    first_blocks = np.repeat(oldest // block_size, kv_heads)  # these are all [sequences × kv_heads]
    counts = np.repeat(-(-lengths // block_size), kv_heads) - first_blocks
    ends = np.cumsum(counts)
    owners = np.repeat(np.arange(len(counts)), counts)
    columns = np.arange(len(owners)) + (first_blocks + counts - ends)[owners]
    key_starts = np.zeros(2 * len(counts) + 2, np.int64)
    key_starts[1:-1:2] = (ends - counts) * block_size + np.repeat(oldest % block_size, kv_heads)
    key_starts[2:-1:2] = key_starts[1:-1:2] + np.repeat(lengths - oldest, kv_heads)
    key_starts[-1] = len(owners) * block_size
    return Contexts(tables[owners // kv_heads, columns] * kv_heads + owners % kv_heads, key_starts)


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: tuple[Tensor, Tensor], most_queries: int, most_keys: int, scale: float
) -> Tensor:
    """Without a mask. `starts` are those of each sequence's queries and keys."""
    # After the sizes: dropout, causal, return_softmax, is_test and the generator.
    return paddle._C_ops.flash_attn_unpadded(
        q, k, v, *starts, None, None, most_queries, most_keys, scale, 0.0, False, False, True, ""
    )[0]


class _GatheredContexts:
    def __init__(self, contexts: Contexts, queries_each: int) -> None:
        self._blocks = to_tensor(contexts.blocks)
        self._starts = to_tensor(contexts.query_starts(queries_each), "int32"), to_tensor(contexts.key_starts, "int32")
        self._longest = queries_each, int(np.diff(contexts.key_starts).max())

    def attend(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        sequences, _, head_dim = q.shape
        k, v = (
            paddle.gather(stored.flatten(0, 1), self._blocks).reshape([-1, 1, head_dim]) for stored in (keys, values)
        )
        result = flash_attention(q.reshape([-1, 1, head_dim]), k, v, self._starts, *self._longest, head_dim**-0.5)
        return result.reshape([sequences, -1])
