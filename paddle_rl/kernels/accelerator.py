"""Paddle's own fused operators for accelerators, behind the portable kernels' signatures.

None is used until the guard has passed it, so a device may lack any of them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.incubate.nn import functional as incubate
from paddle.nn.functional.flash_attention import flash_attn_unpadded

from paddle_rl.kernels.cache import PagedBatch
from paddle_rl.kernels.plans import UNBOUNDED
from paddle_rl.kernels.portable import attention as portable
from paddle_rl.kernels.portable.layers import rotate, split_heads
from paddle_rl.kernels.rotary import Rotary
from paddle_rl.packing import PackedBatch
from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor

# What one call of decoding attention may gather of the cache's keys, and again of its values: 1 GiB each. That is 256
# sequences of 4,096 tokens with four key heads of 128. FlashAttention's own offsets end at eight times as much.
GATHERED_ELEMENTS = 1 << 29
MOST_FLASH_SEQUENCES = 65_535  # an axis of its launch grid


def fused_kernels(dtype: str) -> dict[str, Callable[..., Any]]:
    kernels: dict[str, Callable[..., Any]] = {"split_and_rotate": split_and_rotate}
    if dtype != "float16":  # for which CUDA has no such norm
        kernels.update(rms_norm=rms_norm)
    if dtype != "float32":  # Paddle's attention operators are 16-bit only
        kernels.update(
            packed_attention=packed_attention, prefill_attention=prefill_attention, decode_attention=decode_attention
        )
    return kernels


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    weight = weight.astype(x.dtype)
    if paddle.is_grad_enabled() and x.stop_gradient != weight.stop_gradient:
        # The operator's backward pass is only checked with both gradients wanted, so a frozen input gets a stand-in.
        if x.stop_gradient:
            x = _with_gradient(x)
        else:
            weight = _with_gradient(weight)
    return incubate.fused_rms_norm_ext(x, weight, eps)[0]


def _with_gradient(frozen: Tensor) -> Tensor:
    alias = frozen.detach()
    alias.stop_gradient = False
    return alias


def split_and_rotate(qkv: Tensor, rotary: Rotary, heads: int, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = split_heads(qkv, heads, kv_heads)
    if rotary.channels < q.shape[2]:  # the operator turns whole heads
        return rotate(q, rotary), rotate(k, rotary), v
    cos, sin = rotary.per_channel(qkv.dtype)
    # Paddle's "neox" style turns adjacent channels, the opposite of what other libraries mean by the name.
    q, k, _ = incubate.fused_rotary_position_embedding(
        q.unsqueeze(0), k.unsqueeze(0), sin=sin, cos=cos, use_neox_rotary_style=rotary.interleaved
    )
    return q.squeeze(0), k.squeeze(0), v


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
        most_sequences = MOST_FLASH_SEQUENCES // 2 // kv_heads - 1  # each key head is one, and so is each gap
        rows = slice(start, start + max(1, min(fitting, most_sequences)))
        tables = batch.tables[rows]
        lengths = batch.lengths[rows]
        yield rows, _GatheredContexts(tables, oldest[rows], lengths, batch.block_size, heads, kv_heads)
        start = rows.stop


class _GatheredContexts:
    """Presents each key head of each sequence to FlashAttention as a sequence of its own, with a single head.

    Its rows of queries are the query heads that share that key head, so every key is read once and nothing is
    transposed. Whole blocks are gathered. The slots in them that lie outside a context become sequences without
    queries, which the operator passes over.
    """

    def __init__(self, tables: Ints, oldest: Ints, lengths: Ints, block_size: int, heads: int, kv_heads: int) -> None:
        """A sequence sees the positions from `oldest` up to its length."""
        starts = np.arange(tables.shape[1]) * block_size
        seen = (starts < lengths[:, None]) & (starts + block_size > oldest[:, None])  # [sequences, blocks]
        by_head = tables[:, None] * kv_heads + np.arange(kv_heads)[:, None]  # [sequences, kv_heads, blocks]
        self._blocks = to_tensor(by_head[np.broadcast_to(seen[:, None], by_head.shape)])

        slots = np.repeat(seen.sum(1) * block_size, kv_heads)
        first = np.cumsum(slots) - slots + np.repeat(oldest % block_size, kv_heads)
        last = first + np.repeat(lengths - oldest, kv_heads)
        key_starts = np.concatenate([[0], np.stack([first, last], axis=1).ravel(), [slots.sum()]])
        self._queries_each = heads // kv_heads
        self._most_keys = int(np.diff(key_starts).max())
        self._key_starts = to_tensor(key_starts, "int32")
        self._query_starts = to_tensor(np.arange(len(key_starts)) // 2 * self._queries_each, "int32")

    def attend(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        sequences, _, head_dim = q.shape
        k, v = (
            paddle.gather(stored.flatten(0, 1), self._blocks).reshape([-1, 1, head_dim]) for stored in (keys, values)
        )
        q = q.reshape([-1, 1, head_dim])
        result, _ = flash_attn_unpadded(
            q, k, v, self._query_starts, self._key_starts, self._queries_each, self._most_keys, head_dim**-0.5
        )
        return result.reshape([sequences, -1])
