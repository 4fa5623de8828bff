"""Which experts the rows of one forward pass visit."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from paddle_rl.records import NO_ROUTE, Ints, Routes


class LayerLoad(NamedTuple):
    visits: Ints  # [experts]
    replayed: int  # choices
    differing: int  # of those, the ones that the router itself would not have made


class Routing:
    """Mixtures go by their number among the model's. A layer that is recomputed gets its first choices again."""

    def __init__(self, replayed: Routes | None = None) -> None:
        """`replayed` is [rows, mixtures, choices], and NO_ROUTE in the rows that choose for themselves."""
        self._replayed = replayed
        self._is_replayed = np.zeros(1, bool) if replayed is None else replayed[:, 0, 0] != NO_ROUTE
        self._own: dict[int, Tensor] = {}
        self.chosen: dict[int, Ints] = {}  # [rows, choices], ascending

    def choose(self, number: int, own_choice: Callable[[], Tensor]) -> Ints:
        if number in self.chosen:
            return self.chosen[number]
        self._own[number] = own = own_choice()
        if self._replayed is None:
            chosen = np.sort(own.numpy(), axis=1)
        elif self._is_replayed.all():  # which needs no wait for the device
            chosen = self._replayed[:, number]
        else:
            chosen = np.where(self._is_replayed[:, None], self._replayed[:, number], np.sort(own.numpy(), axis=1))
        self.chosen[number] = chosen.astype(np.int64)
        return self.chosen[number]

    def routes(self) -> Routes:
        """[rows, mixtures, choices], after a pass through the whole model."""
        return np.stack([self.chosen[number] for number in range(len(self.chosen))], axis=1)

    def load(self, number: int, rows: Ints, experts: int) -> LayerLoad:
        """Of some rows, each as often as it is listed."""
        chosen = self.chosen[number][rows]
        visits = np.bincount(chosen.ravel(), minlength=experts)
        if self._replayed is None:
            return LayerLoad(visits, 0, 0)
        is_own = (chosen[:, :, None] == self._own[number].numpy()[rows, None, :]).any(2)
        return LayerLoad(visits, int(self._is_replayed[rows].sum()) * chosen.shape[1], int((~is_own).sum()))
