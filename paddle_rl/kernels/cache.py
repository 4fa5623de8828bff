"""The paged KV cache, and how a forward pass addresses it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import paddle

from paddle_rl.device import current_device
from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor


def put_rows(tensor: paddle.Tensor, index: paddle.Tensor, rows: paddle.Tensor) -> None:
    if tensor.element_size() == 2 and tensor.place.is_cpu_place():  # Paddle cannot scatter 16-bit numbers there
        tensor.index_put_((index,), rows)
    else:
        paddle.scatter_(tensor, index, rows)


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    block_size: int

    @staticmethod
    def for_device(layers: int, kv_heads: int, head_dim: int, dtype: str) -> "CacheShape":
        # Small blocks share more of a prefix. Large ones leave an accelerator's host fewer to look up in each step.
        return CacheShape(layers, kv_heads, head_dim, dtype, block_size=64 if current_device().is_accelerator else 16)

    @property
    def most_blocks(self) -> int:
        """The most blocks that a cache may have: some of Paddle's kernels count a tensor's elements in 32 bits."""
        return (2**31 - 1) // self._block_elements - 1  # one may be the spare

    @property
    def block_bytes(self) -> int:
        """Of the keys and values of all layers."""
        return 2 * self.layers * self._block_elements * (4 if self.dtype == "float32" else 2)

    @property
    def _block_elements(self) -> int:
        return self.kv_heads * self.block_size * self.head_dim


class KVCache:
    """For each layer, keys and values as [blocks, kv_heads, block_size, head_dim]. It starts without blocks.

    On an accelerator a spare block follows the others, for the writes of a decoding step that belong nowhere.
    """

    def __init__(self, shape: CacheShape) -> None:
        self._shape = shape
        self.layers: list[tuple[paddle.Tensor, paddle.Tensor]] = []

    def grow(self, blocks: int) -> None:
        """Enlarges the cache to `blocks`, with its contents. It goes layer by layer, so it is never held twice."""
        if not self.layers:
            self.layers = [(self._allocate(blocks), self._allocate(blocks)) for _ in range(self._shape.layers)]
            return
        for number, (keys, values) in enumerate(self.layers):
            self.layers[number] = self._allocate(blocks), self._allocate(blocks)
            for larger, stored in zip(self.layers[number], (keys, values), strict=True):
                put_rows(larger, paddle.arange(stored.shape[0]), stored)

    def _allocate(self, blocks: int) -> paddle.Tensor:
        shape = self._shape
        # On a CPU, pages that are never written take no memory. No CPU kernel reads a slot before it is written.
        allocate, spare = (paddle.zeros, 1) if current_device().is_accelerator else (paddle.empty, 0)
        return allocate([blocks + spare, shape.kv_heads, shape.block_size, shape.head_dim], shape.dtype)

    def copy_blocks(self, source_of: Mapping[int, int]) -> None:
        """`source_of` has, for each block to be written, the block to read."""
        source = to_tensor(list(source_of.values()), "int64")
        destination = to_tensor(list(source_of), "int64")
        for layer in self.layers:
            for stored in layer:
                put_rows(stored, destination, paddle.gather(stored, source))

    def release(self) -> None:
        self.layers.clear()
        current_device().release_cached_memory()


@dataclass(frozen=True, eq=False)
class PagedBatch:
    """Sequences whose last `new_rows` tokens are the rows of a forward pass. The rest is in the cache."""

    tables: Ints  # [sequences, most blocks]; entries past a sequence's length mean nothing
    lengths: Ints  # [sequences], the new tokens included
    new_rows: Ints  # [sequences]
    block_size: int
    is_decoding: bool = False  # one row each, after a cached context, and none reads what another one writes

    @cached_property
    def owners(self) -> Ints:
        """[rows]: the sequence of each."""
        return np.repeat(np.arange(len(self.lengths)), self.new_rows)

    @cached_property
    def positions(self) -> Ints:
        return np.arange(len(self.owners)) + (self.lengths - np.cumsum(self.new_rows))[self.owners]

    def addresses(self, sequences: Ints, positions: Ints, kv_heads: int) -> Ints:
        """Where these tokens lie in a layer of the cache seen as vectors of `head_dim`: [..., kv_heads]."""
        block, offset = np.divmod(positions, self.block_size)
        first_head = self.tables[sequences, block] * kv_heads * self.block_size + offset
        return first_head[..., None] + np.arange(kv_heads) * self.block_size
