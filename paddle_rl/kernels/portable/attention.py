"""Attention one tile of queries at a time. The backward pass recomputes each tile's weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_rl.kernels.cache import PagedBatch, put_rows
from paddle_rl.kernels.plans import UNBOUNDED, AttentionPlan, packed_plan, prefill_plan
from paddle_rl.kernels.portable.layers import Heads, norm_heads, split_and_rotate
from paddle_rl.kernels.rotary import Rotary
from paddle_rl.packing import PackedBatch
from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v → [rows, heads × head_dim]
AttendCached = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]  # also one layer's cached keys and values

TILE_ROWS = 256
DECODE_TOKENS = 1 << 17  # cached tokens gathered at once


def packed_attention(batch: PackedBatch, kv_heads: int, window: int | None) -> Attend:
    return _attend_by_plan(packed_plan(batch, kv_heads, window, TILE_ROWS), kv_heads)


def prefill_attention(batch: PagedBatch, kv_heads: int, window: int | None) -> AttendCached:
    store = storing(batch, kv_heads)
    attend_stored = _attend_by_plan(prefill_plan(batch, kv_heads, window, TILE_ROWS), kv_heads)

    def attend(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        store(k, keys)
        store(v, values)
        return attend_stored(q, keys, values)

    return attend


def decode_attention(batch: PagedBatch, kv_heads: int, window: int | None) -> AttendCached:
    """All sequences at once, padded to the longest with masked copies of their own first token."""
    store = storing(batch, kv_heads)
    count = len(batch.lengths)
    width = min(int(batch.lengths.max()), window or UNBOUNDED)
    positions = batch.lengths[:, None] - width + np.arange(width)
    addresses = batch.addresses(np.arange(count)[:, None], np.maximum(positions, 0), kv_heads).transpose(0, 2, 1)
    step = max(1, DECODE_TOKENS // width)
    parts = [
        (rows, to_tensor(addresses[rows].reshape(-1)), to_tensor(positions[rows, None, None] >= 0))
        for rows in (slice(start, start + step) for start in range(0, count, step))
    ]

    def attend(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        store(k, keys)
        store(v, values)
        head_dim = q.shape[-1]
        outputs = []
        queries = q.reshape([count, kv_heads, -1, head_dim]).astype("float32") * head_dim**-0.5
        for rows, index, visible in parts:
            own_keys, own_values = (
                gather_vectors(stored, index).reshape([-1, kv_heads, width, head_dim]).astype("float32")
                for stored in (keys, values)
            )
            weights = _masked_softmax(paddle.matmul(queries[rows], own_keys, transpose_y=True), visible)
            outputs.append(paddle.matmul(weights, own_values))
        return paddle.concat(outputs).reshape([count, -1]).astype(q.dtype)

    return attend


def decode_projected(
    qkv: Tensor, heads: Heads, table: Rotary, batch: PagedBatch, window: int | None, keys: Tensor, values: Tensor
) -> Tensor:
    """From a fused projection to attention's result. `table` has the angles of all positions."""
    q, k, v = split_and_rotate(norm_heads(qkv, heads), table.at(batch.positions), heads.queries, heads.keys)
    return decode_attention(batch, heads.keys, window)(q, k, v, keys, values)


def storing(batch: PagedBatch, kv_heads: int) -> Callable[[Tensor, Tensor], None]:
    """A function that writes the new rows' keys or values into one layer of the cache."""
    index = to_tensor(batch.addresses(batch.owners, batch.positions, kv_heads).reshape(-1))

    def store(new: Tensor, stored: Tensor) -> None:
        put_rows(stored.view([-1, stored.shape[-1]]), index, new.reshape([-1, new.shape[-1]]))

    return store


def gather_vectors(stored: Tensor, addresses: Tensor) -> Tensor:
    return paddle.gather(stored.reshape([-1, stored.shape[-1]]), addresses)


def _attend_by_plan(plan: AttentionPlan, kv_heads: int) -> Attend:
    tiles = [_Tile(plan, tile, kv_heads) for tile in plan.tiles]
    return lambda q, k, v: _TiledAttention.apply(q, k, v, tiles)


class _Tile:
    """One tile of a plan, on the device. Its tensors are [kv_heads, queries × heads per kv head, ·], so that keys are
    never repeated.
    """

    def __init__(self, plan: AttentionPlan, tile: Ints, kv_heads: int) -> None:
        self.first, self.last, first_span, last_span = tile.tolist()
        spans = plan.spans[first_span:last_span]
        _, key_counts, _, _, _ = spans.T
        address, _, position, first_query, last_query = np.repeat(spans, key_counts, axis=0).T  # each is [keys]
        within = np.concatenate([np.arange(keys) for keys in key_counts])
        addresses = address + within * plan.row_step + np.arange(kv_heads)[:, None] * plan.head_step
        self.kv_heads = kv_heads
        self.window = plan.window
        self.addresses = to_tensor(addresses.reshape(-1))
        self.keys = to_tensor(np.stack([position + within, first_query, last_query]).astype(np.int32))
        queries = np.stack([plan.positions[self.first : self.last], np.arange(self.first, self.last)])
        self.queries = to_tensor(queries.astype(np.int32)[:, :, None, None])

    def take_keys(self, stored: Tensor) -> Tensor:
        return gather_vectors(stored, self.addresses).reshape([self.kv_heads, -1, stored.shape[-1]]).astype("float32")

    def take_queries(self, rows: Tensor, head_dim: int) -> Tensor:
        own = rows[self.first : self.last].reshape([self.last - self.first, self.kv_heads, -1])
        return own.transpose([1, 0, 2]).reshape([self.kv_heads, -1, head_dim]).astype("float32")

    def as_rows(self, result: Tensor) -> Tensor:
        rows = self.last - self.first
        return result.reshape([self.kv_heads, rows, -1]).transpose([1, 0, 2]).reshape([rows, -1])

    def weights(self, q: Tensor, k: Tensor) -> Tensor:
        key_position, first_query, last_query = self.keys.unbind(0)
        position, row = self.queries.unbind(0)
        age = position - key_position
        visible = (age >= 0) & (age < self.window) & (row >= first_query) & (row < last_query)
        scores = paddle.matmul(q * q.shape[-1] ** -0.5, k, transpose_y=True)
        by_row = scores.reshape([self.kv_heads, self.last - self.first, -1, k.shape[1]])
        return _masked_softmax(by_row, visible).reshape(scores.shape)


def _masked_softmax(scores: Tensor, visible: Tensor) -> Tensor:
    return paddle.nn.functional.softmax(scores + (visible.astype("float32") - 1) * 1e30)


class _TiledAttention(PyLayer):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: list[_Tile]) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.tiles = tiles
        ctx.frozen = [tensor.stop_gradient for tensor in (q, k, v)]
        outputs = []
        for tile in tiles:
            weights = tile.weights(tile.take_queries(q, q.shape[-1]), tile.take_keys(k))
            outputs.append(tile.as_rows(paddle.matmul(weights, tile.take_keys(v))))
        return paddle.concat(outputs).astype(q.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensor()
        head_dim = q.shape[-1]
        q_grads = []
        k_grad, v_grad = (paddle.zeros([k.shape[0] * k.shape[1], head_dim], "float32") for _ in range(2))
        for tile in ctx.tiles:
            queries = tile.take_queries(q, head_dim)
            keys = tile.take_keys(k)
            own_grad = tile.take_queries(grad, head_dim)
            weights = tile.weights(queries, keys)
            products = weights * paddle.matmul(own_grad, tile.take_keys(v), transpose_y=True)
            score_grad = (products - weights * products.sum(-1, keepdim=True)) * head_dim**-0.5
            q_grads.append(tile.as_rows(paddle.matmul(score_grad, keys)))
            for total, left, right in (k_grad, score_grad, queries), (v_grad, weights, own_grad):
                part = paddle.matmul(left, right, transpose_x=True).reshape([-1, head_dim])
                paddle.scatter_(total, tile.addresses, paddle.gather(total, tile.addresses) + part)
        totals = paddle.concat(q_grads), k_grad, v_grad
        return tuple(
            None if frozen else total.reshape(tensor.shape).astype(tensor.dtype)
            for total, tensor, frozen in zip(totals, (q, k, v), ctx.frozen, strict=True)
        )
