"""Experts as files hold them: each under its own name, or all of a layer's in two fused tensors."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from paddle_rl.parallel.pieces import Piece
from paddle_rl.weights.names import EXPERTS
from paddle_rl.weights.tensor_files import Stored
from paddle_rl.weights.views import ExpertRows

# Each is [experts, out, in], with the outputs of its linear layers one after the other.
FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_OF_ONE_EXPERT = re.compile(rf"(.*\.{re.escape(EXPERTS)})\.\d+\.(gate_proj|up_proj|down_proj)\.(.*)")


class FusedName(NamedTuple):
    module: str  # that holds a layer's experts
    projection: str  # a key of FUSED
    kind: str  # such as "weight" or "lora_A.weight"


def fused_name(name: str) -> FusedName | None:
    """Where one expert's weight belongs. None for any other weight."""
    match = _OF_ONE_EXPERT.fullmatch(name)
    if match is None:
        return None
    return FusedName(match[1], next(fused for fused, linears in FUSED.items() if match[2] in linears), match[3])


def by_fused_name(weights: Iterable[Piece]) -> dict[FusedName, list[Piece]]:
    """The experts' weights among these, in their order."""
    groups: dict[FusedName, list[Piece]] = {}
    for weight in weights:
        if fused := fused_name(weight.name):
            groups.setdefault(fused, []).append(weight)
    return groups


def is_fused(name: str, stored: Stored) -> bool:
    module, _, projection = name.rpartition(".")
    return module.endswith(EXPERTS) and projection in FUSED and len(stored.shape) == 3


def separated(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """`tensors`, which have standard names, with each fused one as a weight for each expert and linear layer."""
    result = {}
    for name, stored in tensors.items():
        if not is_fused(name, stored):
            result[name] = stored
            continue
        module, _, projection = name.rpartition(".")
        (experts, height, _), linears = stored.shape, FUSED[projection]
        for expert in range(experts):
            for place, linear in enumerate(linears):
                rows = range(place * height // len(linears), (place + 1) * height // len(linears))
                result[f"{module}.{expert}.{linear}.weight"] = ExpertRows(stored, expert, rows)
    return result
