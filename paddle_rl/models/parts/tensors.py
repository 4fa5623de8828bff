"""The kinds of weight that parts have: projections with their biases and adapters, norms' scales, and small ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from paddle_rl.config.models import LoraConfig
from paddle_rl.parallel.layout import Place
from paddle_rl.parallel.pieces import ParameterLayout, Piece, share
from paddle_rl.weights.adapters import module_kind
from paddle_rl.weights.names import EXPERTS

Layouts = dict[str, ParameterLayout]


@dataclass(frozen=True)
class Tuning:
    """Which weights train, and which get an adapter."""

    trained: bool
    lora: LoraConfig | None = None

    def trains_whole(self, module: str) -> bool:
        """`module` is a name in `lora.modules_to_save`."""
        return self.trained and (self.lora is None or module in self.lora.modules_to_save)

    def adapts(self, linear: str) -> bool:
        if self.lora is None:
            return False
        return self.lora.target_modules == "all-linear" or module_kind(linear) in self.lora.target_modules

    def trains_bias(self, linear: str) -> bool:
        if self.lora is None or self.lora.bias == "all":
            return self.trained
        return self.trained and self.lora.bias == "lora_only" and self.adapts(linear)


def copied_vector(name: str, width: int, place: Place, *, partial: bool, trainable: bool) -> ParameterLayout:
    """A vector of which every tensor rank holds a copy. With `partial`, each computes a part of its gradient."""
    counted, partial = place.tensor_rank == 0, partial and place.tensor > 1
    piece = Piece(name, (1, width), range(1), range(width), counted=counted, partial=partial, is_vector=True)
    return ParameterLayout((width,), (piece,), trainable)


@dataclass(frozen=True)
class NormScale:
    """The weight of a norm."""

    name: str
    width: int
    per_head: bool = False

    def __post_init__(self) -> None:
        if not self.name.endswith("norm"):  # by which an adapter's files show that it trains the norms
            raise ValueError(f"The name of the norm '{self.name}' must end in 'norm'. Map it in `weight_names`.")

    def layouts(self, prefix: str, place: Place, tuning: Tuning) -> Layouts:
        # A norm sees a share of the rows under sequence parallelism, and a per-head one a share of the heads.
        name, partial = f"{prefix}{self.name}.weight", place.sequence_parallel or self.per_head
        return {name: copied_vector(name, self.width, place, partial=partial, trainable=tuning.trains_whole("norm"))}


def _column_shares(sections: Sequence[int], shares: int, own: int) -> Iterator[range]:
    """One share of each run of columns."""
    start = 0
    for width in sections:
        columns = share(width, shares, own)
        yield range(start + columns.start, start + columns.stop)
        start += width


@dataclass(frozen=True)
class SmallWeight:
    """A weight that is neither adapted nor quantised. Under LoRA it is frozen.

    Tensor ranks share out each of its `sections`. Without any, each rank has a copy and a part of its gradient.
    """

    name: str
    shape: tuple[int] | tuple[int, int]
    sections: tuple[int, ...] = ()  # the widths of runs of columns
    is_filter: bool = False
    is_float32: bool = False
    is_frozen: bool = False

    def layouts(self, prefix: str, place: Place, tuning: Tuning) -> Layouts:
        name, (height, width) = prefix + self.name, (1, *self.shape)[-2:]
        whole = Piece(name, (height, width), range(height), range(width), is_vector=len(self.shape) == 1)
        whole = whole._replace(is_filter=self.is_filter, is_float32=self.is_float32)
        pieces, left = [], 0
        for columns in _column_shares(self.sections, place.tensor, place.tensor_rank):
            pieces.append(whole._replace(columns=columns, local_column=left))
            left += len(columns)
        if not self.sections:
            pieces, left = [whole._replace(counted=place.tensor_rank == 0, partial=place.tensor > 1)], width
        trainable = tuning.trained and tuning.lora is None and not self.is_frozen
        return {name: ParameterLayout((*self.shape[:-1], left), tuple(pieces), trainable)}


class Linear(NamedTuple):
    """One linear layer of a model's files."""

    name: str
    outputs: int
    most_shares: int | None = None  # beyond this many, tensor ranks hold copies of each other's columns
    sections: tuple[int, ...] = ()  # the widths of runs of columns that are each shared out, if there are several


@dataclass(frozen=True)
class Projection:
    """Linear layers with the same input, side by side in one [in, out] matrix.

    Tensor ranks split either its columns, and each has its own outputs, or its rows, and their outputs are summed.
    """

    name: str
    inputs: int
    linears: tuple[Linear, ...]
    split: Literal["columns", "rows"]
    bias: bool = False

    @classmethod
    def by_rows(cls, name: str, inputs: int, outputs: int, bias: bool) -> "Projection":
        """A single linear layer that sums what the tensor ranks have computed."""
        return cls(name, inputs, (Linear(name, outputs),), "rows", bias)

    @property
    def flops_per_row(self) -> int:
        return 2 * self.inputs * sum(linear.outputs for linear in self.linears)

    @property
    def modules(self) -> list[str]:
        """Its own name, and those of the linear layers in it."""
        return [self.name, *(linear.name for linear in self.linears)]

    def layouts(self, prefix: str, place: Place, tuning: Tuning) -> Layouts:
        key, matrices = prefix + self.name, self._matrices(prefix, place)
        height, width = len(matrices[0].rows), sum(len(matrix.columns) for matrix in matrices)
        weights = tuple(matrix._replace(name=f"{matrix.name}.weight") for matrix in matrices)
        layouts = {f"{key}.weight": ParameterLayout((height, width), weights, tuning.trained and tuning.lora is None)}
        if self.bias:
            biases = tuple(self._bias(matrix, place) for matrix in matrices)
            trainable = any(tuning.trains_bias(matrix.name) for matrix in matrices)
            layouts[f"{key}.bias"] = ParameterLayout((width,), biases, trainable)
        adapted = [matrix for matrix in matrices if tuning.adapts(matrix.name)]
        if tuning.lora and adapted:
            rank = tuning.lora.rank
            by_linear = {matrix.name: matrix for matrix in adapted}.values()
            downs = tuple(self._lora_a(matrix, place, rank, index) for index, matrix in enumerate(by_linear))
            ups = tuple(self._lora_b(matrix, place, rank) for matrix in adapted)
            layouts[f"{key}.lora_A"] = ParameterLayout((height, rank * len(downs)), downs, tuning.trained)
            layouts[f"{key}.lora_B"] = ParameterLayout((rank, width), ups, tuning.trained)
        return layouts

    def _matrices(self, prefix: str, place: Place) -> list[Piece]:
        """This rank's rectangles of each linear layer, under the name of its module."""
        pieces, left = [], 0
        for linear in self.linears:
            whole = (self.inputs, linear.outputs)
            piece = Piece(prefix + linear.name, whole, range(self.inputs), range(linear.outputs), local_column=left)
            if self.split == "rows":
                pieces.append(piece._replace(rows=share(self.inputs, place.tensor, place.tensor_rank)))
                continue
            shares = min(place.tensor, linear.most_shares or place.tensor)
            own_share, copy = divmod(place.tensor_rank, place.tensor // shares)
            piece = piece._replace(counted=copy == 0, partial=shares < place.tensor)
            for columns in _column_shares(linear.sections or [linear.outputs], shares, own_share):
                pieces.append(piece._replace(columns=columns, local_column=left))
                left += len(columns)
        return pieces

    def _bias(self, matrix: Piece, place: Place) -> Piece:
        """A bias follows the columns. After a sum over ranks, each adds its copy to the rows that it holds."""
        _, outputs = matrix.whole
        bias = matrix._replace(name=f"{matrix.name}.bias", whole=(1, outputs), rows=range(1), is_vector=True)
        if self.split == "columns":
            return bias
        return bias._replace(counted=place.tensor_rank == 0, partial=place.sequence_parallel and place.tensor > 1)

    def _lora_a(self, matrix: Piece, place: Place, rank: int, index: int) -> Piece:
        """The first factor, [in, rank], follows the rows. Ranks that split the columns each have all of it."""
        name = f"{matrix.name}.lora_A.weight"
        down = Piece(name, (self.inputs, rank), matrix.rows, range(rank), local_column=index * rank)
        if self.split == "rows":
            return down
        return down._replace(counted=place.tensor_rank == 0, partial=place.tensor > 1)

    def _lora_b(self, matrix: Piece, place: Place, rank: int) -> Piece:
        """The second factor, [rank, out], follows the columns. Ranks that split the rows each have all of it."""
        _, outputs = matrix.whole
        up = matrix._replace(name=f"{matrix.name}.lora_B.weight", whole=(rank, outputs), rows=range(rank))
        if self.split == "columns":
            return up
        return up._replace(counted=place.tensor_rank == 0, partial=place.tensor > 1)


@dataclass(frozen=True)
class ExpertProjection(Projection):
    """The same projection in each expert, one above the other in an [experts × in, out] matrix.

    An expert's linear layers share the first factor of one adapter, as in PEFT. It is named after the first of them.
    """

    experts: int = 1

    @property
    def modules(self) -> list[str]:
        own = (f"{EXPERTS}.{expert}.{linear.name}" for expert in range(self.experts) for linear in self.linears)
        return [self.name, *own]

    def layouts(self, prefix: str, place: Place, tuning: Tuning) -> Layouts:
        key, own = prefix + self.name, share(self.experts, place.expert, place.expert_rank)
        by_expert = [self._matrices(f"{prefix}{EXPERTS}.{expert}.", place) for expert in own]
        weights = [[matrix._replace(name=f"{matrix.name}.weight") for matrix in matrices] for matrices in by_expert]
        layouts = {f"{key}.weight": _stack(weights, tuning.trained and tuning.lora is None)}
        if tuning.lora and tuning.adapts(self.linears[0].name):
            rank = tuning.lora.rank
            downs = [[self._lora_a(matrices[0], place, rank, 0)] for matrices in by_expert]
            ups = [[self._lora_b(matrix, place, rank) for matrix in matrices] for matrices in by_expert]
            layouts |= {f"{key}.lora_A": _stack(downs, tuning.trained), f"{key}.lora_B": _stack(ups, tuning.trained)}
        return layouts


def _stack(by_expert: Sequence[Sequence[Piece]], trainable: bool) -> ParameterLayout:
    height, width = len(by_expert[0][0].rows), sum(len(piece.columns) for piece in by_expert[0])
    pieces = (piece._replace(local_row=slot * height) for slot, own in enumerate(by_expert) for piece in own)
    return ParameterLayout((len(by_expert) * height, width), tuple(pieces), trainable, of_experts=True)


Weight = NormScale | SmallWeight | Projection
