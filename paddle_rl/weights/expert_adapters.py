"""The adapters of experts as PEFT stores them: one pair of factors for all of a layer's fused projection.

A is [experts × rank, in] and B is [out, rank × experts]. Where both of a layer's projections are adapted, PEFT wraps
the module twice, and the factors of the first lie under `base_layer`.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from paddle_rl.parallel.pieces import Piece, WeightSource
from paddle_rl.weights.experts import FUSED, FusedName, by_fused_name
from paddle_rl.weights.names import EXPERTS, WeightNames
from paddle_rl.weights.tensor_files import Stored
from paddle_rl.weights.views import read_whole
from paddle_rl.weights.writing import FileTensor

_FACTOR = re.compile(rf"(.*\.{re.escape(EXPERTS)})\.(base_layer\.)?(lora_[AB]\.weight)")


@dataclass(frozen=True, eq=False)
class _Part:
    whole: Callable[[], np.ndarray]
    part: tuple[slice, slice]
    shape: tuple[int, ...]
    kind: str

    def read(self, *slices: slice) -> np.ndarray:
        return self.whole()[self.part][slices]


def separated_factors(tensors: Mapping[str, Stored], rank: int, targets: Collection[str]) -> dict[str, Stored]:
    """`tensors` with each such factor cut into those of single experts. `targets` are PEFT's `target_parameters`."""
    recent = lru_cache(maxsize=2)(
        lambda name: read_whole(tensors[name])
    )  # an expert's part of B is spread over all of it
    projections = [name for name in FUSED if any(target.endswith(name) for target in targets)]
    result: dict[str, Stored] = {}
    for name, stored in tensors.items():
        match = _FACTOR.fullmatch(name)
        if not (match and projections and len(stored.shape) == 2):
            result[name] = stored
            continue
        module, is_inner, kind = match.groups()
        linears, (height, width) = FUSED[projections[0 if is_inner else -1]], stored.shape
        whole = partial(recent, name)
        if kind.startswith("lora_A"):
            for expert in range(height // rank):
                part = slice(expert * rank, (expert + 1) * rank), slice(None)
                result[f"{module}.{expert}.{linears[0]}.{kind}"] = _Part(whole, part, (rank, width), stored.kind)
            continue
        experts, outputs = width // rank, height // len(linears)
        for expert in range(experts):
            for place, linear in enumerate(linears):
                part = slice(place * outputs, (place + 1) * outputs), slice(expert, None, experts)
                result[f"{module}.{expert}.{linear}.{kind}"] = _Part(whole, part, (outputs, rank), stored.kind)
    return result


def fused_factors(weights: Collection[Piece], source: WeightSource, names: WeightNames) -> Iterator[FileTensor]:
    """The tensors that hold the experts' factors among `weights`."""
    groups = by_fused_name(weights)
    for (module, projection, kind), factors in groups.items():
        is_inner = projection != "down_proj" and FusedName(module, "down_proj", kind) in groups
        name = names.in_file(f"{module}.base_layer.{kind}" if is_inner else f"{module}.{kind}")
        (height, width), linears = factors[0].whole, len(FUSED[projection])
        if kind.startswith("lora_A"):
            yield FileTensor(name, (len(factors) * width, height), partial(_in_file_order, factors, source))
        else:
            shape = linears * width, height * len(factors) // linears
            yield FileTensor(name, shape, partial(_interleaved, factors, source, linears))


def _in_file_order(factors: Sequence[Piece], source: WeightSource) -> Iterator[np.ndarray]:
    return (source.read(one.name, one.rows, one.columns).T.astype(np.float32) for one in factors)


def _interleaved(factors: Sequence[Piece], source: WeightSource, linears: int) -> Iterator[np.ndarray]:
    for place in range(linears):
        yield np.stack(list(_in_file_order(factors[place::linears], source)), axis=2)  # [out, rank, experts]
