"""The experts that cached tokens visited. They lie beside the KV cache, so they are shared and copied with it."""

from collections.abc import Mapping, Sequence

import numpy as np

from paddle_rl.kernels import PagedBatch
from paddle_rl.records import Routes


class RouteCache:
    def __init__(self, block_size: int, mixtures: int, choices: int, experts: int) -> None:
        self._stored = np.zeros((0, block_size, mixtures, choices), np.min_scalar_type(experts - 1))

    def grow(self, blocks: int) -> None:
        larger = np.zeros((blocks, *self._stored.shape[1:]), self._stored.dtype)
        larger[: len(self._stored)] = self._stored
        self._stored = larger

    def write(self, batch: PagedBatch, routes: Routes) -> None:
        """`routes` are those of the batch's new rows."""
        block, offset = np.divmod(batch.positions, batch.block_size)
        self._stored[batch.tables[batch.owners, block], offset] = routes

    def read(self, blocks: Sequence[int], tokens: int) -> Routes:
        return self._stored[blocks].reshape(-1, *self._stored.shape[2:])[:tokens]

    def copy_blocks(self, source_of: Mapping[int, int]) -> None:
        self._stored[list(source_of)] = self._stored[list(source_of.values())]
