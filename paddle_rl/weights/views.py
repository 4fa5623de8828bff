"""Stored tensors that are derived from others: transposed, a part of one, or computed."""

from dataclasses import dataclass

import numpy as np

from paddle_rl.weights.tensor_files import Stored


@dataclass(frozen=True)
class Transposed:
    source: Stored

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[::-1]

    @property
    def kind(self) -> str:
        return self.source.kind

    def read(self, *slices: slice) -> np.ndarray:
        return self.source.read(*slices[::-1]).T


@dataclass(frozen=True, eq=False)
class Columns:
    source: Stored
    columns: np.ndarray  # ascending

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.source.shape[:-1], len(self.columns))

    @property
    def kind(self) -> str:
        return self.source.kind

    def read(self, *slices: slice) -> np.ndarray:
        wanted = self.columns[slices[-1]]
        return self.source.read(*slices[:-1], slice(int(wanted[0]), int(wanted[-1]) + 1))[..., wanted - wanted[0]]


@dataclass(frozen=True)
class ExpertRows:
    """Some rows of one matrix in an [experts, out, in] tensor."""

    source: Stored
    expert: int
    rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), self.source.shape[2]

    @property
    def kind(self) -> str:
        return self.source.kind

    def read(self, *slices: slice) -> np.ndarray:
        rows = self.rows[slices[0]]
        return self.source.read(slice(self.expert, self.expert + 1), slice(rows.start, rows.stop), slices[1])[0]


@dataclass(frozen=True, eq=False)
class Computed:
    values: np.ndarray
    kind: str = "F32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self, *slices: slice) -> np.ndarray:
        return self.values[slices]


def read_whole(stored: Stored) -> np.ndarray:
    return stored.read(*(slice(None) for _ in stored.shape)).astype(np.float32)
