"""All of a model's blocks on rows whose context is in the paged cache, without a gradient."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import paddle
from paddle import Tensor

from paddle_rl.kernels.cache import PagedBatch
from paddle_rl.kernels.portable import attention, layers
from paddle_rl.kernels.portable.layers import Dense, Heads, Norm
from paddle_rl.kernels.rotary import Rotary


class Block(NamedTuple):
    """One of Llama's kind."""

    attention_norm: Norm
    qkv: Dense
    heads: Heads
    output: Dense
    feed_forward_norm: Norm
    gate_up: Dense
    down: Dense


class Blocks:
    """They have the same heads and the same window."""

    def __init__(self, blocks: Sequence[Block], window: int | None) -> None:
        self.blocks, self.window, self.heads = blocks, window, blocks[0].heads

    @cached_property
    def flattened(self) -> tuple[list[Tensor], list[int], list[float]]:
        """For the C++ operator: all tensors, how many each of a block's six groups has, and three `eps` a block."""
        groups, eps = [], []
        for first, qkv, heads, output, second, gate_up, down in self.blocks:
            groups += [[first.weight, *heads.norms], qkv.operands, output.operands]
            groups += [[second.weight], gate_up.operands, down.operands]
            eps += [first.eps, heads.eps, second.eps]
        return [tensor for group in groups for tensor in group], [len(group) for group in groups], eps


class Repeats(NamedTuple):
    """Equal rows, which a pass computes once. Attention still sees them all: each has its own place in the cache."""

    distinct: Tensor  # the rows that are computed
    places: Tensor  # for every row, which of those it equals


def run_blocks(
    hidden: Tensor,
    blocks: Blocks,
    rotary: Rotary,
    batch: PagedBatch,
    cache: Sequence[tuple[Tensor, Tensor]],
    repeats: Repeats | None,
) -> Tensor:
    attend = attention.prefill_attention(batch, blocks.heads.keys, blocks.window)
    for block, stored in zip(blocks.blocks, cache, strict=True):
        qkv = layers.before_attention(hidden, block.attention_norm, block.qkv, block.heads, rotary)
        q, k, v = (paddle.gather(one, repeats.places) if repeats else one for one in qkv)
        attended = attend(q, k, v, *stored)
        attended = paddle.gather(attended, repeats.distinct) if repeats else attended
        hidden = layers.project(attended, block.output, hidden)
        hidden = layers.feed_forward(hidden, block.feed_forward_norm, block.gate_up, block.down, hidden)
    return hidden
