"""Where the elements of a rank's tensors sit in the whole, unfused weights.

Loading, resharding, checkpoints and the gradient norm all work from this one description. Whole weights have their
standard names and Paddle's orientation: a projection is [in, out], an embedding [vocabulary, hidden], and a vector
counts as one row.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

READ_ELEMENTS = 1 << 22


class Piece(NamedTuple):
    """A rectangle of one whole weight, and the place of its first element in a local tensor."""

    name: str
    whole: tuple[int, int]
    rows: range
    columns: range
    local_row: int = 0
    local_column: int = 0
    counted: bool = True  # where several tensor or pipeline ranks hold a copy, true on exactly one
    partial: bool = False  # each tensor rank that holds a copy computes only a part of its gradient
    is_vector: bool = False  # files hold the weight with one axis
    is_filter: bool = False  # [taps, channels] of a convolution, which files hold as [channels, 1, taps]
    is_float32: bool = False  # whatever the dtype of the run or of the export

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def within(self, rows: range, columns: range) -> "Piece | None":
        """The part of this piece inside a rectangle of the whole weight."""
        top, bottom = max(rows.start, self.rows.start), min(rows.stop, self.rows.stop)
        left, right = max(columns.start, self.columns.start), min(columns.stop, self.columns.stop)
        if top >= bottom or left >= right:
            return None
        return self._replace(
            rows=range(top, bottom),
            columns=range(left, right),
            local_row=self.local_row + top - self.rows.start,
            local_column=self.local_column + left - self.columns.start,
        )

    def split(self, limit: int) -> Iterator["Piece"]:
        """Runs of whole rows with at most `limit` elements (but at least one row)."""
        step = max(1, limit // len(self.columns))
        for top in range(0, len(self.rows), step):
            yield self._replace(rows=self.rows[top : top + step], local_row=self.local_row + top)


class WeightSource(Protocol):
    def read(self, name: str, rows: range, columns: range) -> np.ndarray:
        """A rectangle of a whole weight."""


@dataclass(frozen=True)
class ParameterLayout:
    """A local tensor. Elements that no piece covers are padding and stay zero."""

    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    trainable: bool = True
    flat: range | None = None  # sharding stage 3 stores only this range of the flattened tensor
    of_experts: bool = False  # expert ranks hold different ones

    @property
    def is_float32(self) -> bool:
        return any(piece.is_float32 for piece in self.pieces)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape if self.flat is None else (len(self.flat),)

    @property
    def size(self) -> int:
        return math.prod(self.stored_shape)

    def view(self, stored: Any, piece: Piece) -> Any:
        """`piece` as a [rows, columns] view of the stored array or tensor."""
        height, columns = len(piece.rows), slice(piece.local_column, piece.local_column + len(piece.columns))
        if self.flat is None and self.is_matrix:
            return stored[piece.local_row : piece.local_row + height, columns]
        width = self.shape[-1]
        start = piece.local_row * width - (self.flat.start if self.flat else 0)
        if height == 1:
            return stored[start + columns.start : start + columns.stop].reshape([1, len(piece.columns)])
        return stored[start : start + height * width].reshape([height, width])[:, columns]

    def flattened(self, flat: range) -> "ParameterLayout":
        """What remains in a range of the flattened tensor: a row's end, whole rows and a row's start."""
        width = self.shape[-1]
        (first, left), (last, right) = divmod(flat.start, width), divmod(flat.stop, width)
        if first == last:
            boxes = [(first, first + 1, left, right)]
        elif left:
            boxes = [(first, first + 1, left, width), (first + 1, last, 0, width), (last, last + 1, 0, right)]
        else:
            boxes = [(first, last, 0, width), (last, last + 1, 0, right)]
        parts = []
        for piece in self.pieces:
            down, across = piece.rows.start - piece.local_row, piece.columns.start - piece.local_column
            for top, bottom, start, stop in boxes:
                parts.append(piece.within(range(top + down, bottom + down), range(start + across, stop + across)))
        return replace(self, pieces=tuple(part for part in parts if part), flat=flat)

    def stacked(self) -> list["ParameterLayout"]:
        """The matrices that lie one above the other in a whole tensor: one for each expert, or else only itself."""
        by_top: dict[int, list[Piece]] = {}
        for piece in self.pieces:
            by_top.setdefault(piece.local_row, []).append(piece._replace(local_row=0))
        shape = self.shape[0] // len(by_top), self.shape[1]
        return [replace(self, shape=shape, pieces=tuple(pieces)) for pieces in by_top.values()]

    def assemble(self, source: WeightSource, dtype: Any, prefix: str = "") -> np.ndarray:
        """Read the stored array from `source`, which names the weights `prefix` + name."""
        stored = np.zeros(self.stored_shape, dtype)
        for piece in self.pieces:
            for part in piece.split(READ_ELEMENTS):
                self.view(stored, part)[...] = source.read(prefix + part.name, part.rows, part.columns)
        return stored

    def to_json(self) -> dict[str, Any]:
        pieces = [
            {
                "name": piece.name,
                "whole": piece.whole,
                "rows": (piece.rows.start, piece.rows.stop),
                "columns": (piece.columns.start, piece.columns.stop),
                "at": (piece.local_row, piece.local_column),
            }
            for piece in self.pieces
        ]
        flat = None if self.flat is None else (self.flat.start, self.flat.stop)
        return {"shape": self.shape, "flat": flat, "pieces": pieces}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "ParameterLayout":
        pieces = tuple(
            Piece(one["name"], tuple(one["whole"]), range(*one["rows"]), range(*one["columns"]), *one["at"])
            for one in saved["pieces"]
        )
        flat = None if saved["flat"] is None else range(*saved["flat"])
        return cls(tuple(saved["shape"]), pieces, flat=flat)


def share(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive ranges whose lengths differ by at most one, the longer ones first."""
    length, longer = divmod(total, parts)
    start = index * length + min(index, longer)
    if index < longer:
        length += 1
    return range(start, start + length)
