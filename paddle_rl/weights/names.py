"""The standard names of weights, which are those of transformers' Llama, and how other files spell them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
VALUE_WEIGHT, VALUE_BIAS = "score.weight", "score.bias"
EXPERTS = "mlp.experts"  # within a block. An expert's number follows

_NUMBER = re.compile(r"(?<=\.)\d+\b")


@dataclass(frozen=True)
class WeightNames:
    """Translates between standard names and those in a family's files.

    `modules` maps a standard module to its name in the files, with `{layer}` and `{expert}` for their numbers. An entry
    covers everything inside its module, the longest entry that matches wins, and a name that none matches stays.
    """

    modules: Mapping[str, str] = field(default_factory=dict)

    def in_file(self, standard: str) -> str:
        return _renamed(standard, self.modules)

    def standard(self, in_file: str) -> str:
        return _renamed(in_file, {theirs: ours for ours, theirs in self.modules.items()})


STANDARD_NAMES = WeightNames()


def under(prefix: str) -> dict[str, str]:
    """The entries for a text model that lies within a larger one."""
    return {f"model.{module}": f"{prefix}.{module}" for module in ("embed_tokens", "layers", "norm")}


def _renamed(name: str, modules: Mapping[str, str]) -> str:
    layer, expert, *_ = *_NUMBER.findall(name), "", ""
    for pattern in sorted(modules, key=len, reverse=True):
        module = pattern.format(layer=layer, expert=expert)
        if name == module or name.startswith(f"{module}."):
            return modules[pattern].format(layer=layer, expert=expert) + name.removeprefix(module)
    return name
