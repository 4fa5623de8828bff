"""The files of a LoRA adapter, in PEFT's format."""

import re
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from paddle_rl.config.models import LoraConfig
from paddle_rl.errors import UserError
from paddle_rl.parallel.pieces import Piece, WeightSource
from paddle_rl.weights.expert_adapters import fused_factors, separated_factors
from paddle_rl.weights.experts import FUSED, fused_name
from paddle_rl.weights.model_files import WeightFiles, file_shape
from paddle_rl.weights.names import WeightNames
from paddle_rl.weights.settings_file import KnownKeys, Positive, Settings, Width, read_settings
from paddle_rl.weights.tensor_files import Stored, write_tensors
from paddle_rl.weights.writing import file_chunks

SETTINGS_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
# The others (PiSSA, OLoRA, LoftQ…) also change the base weights, which the adapter's files do not hold.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


class LoraSettings(KnownKeys):
    r: Width = 8
    lora_alpha: Positive = 8
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None


def read_adapter_settings(folder: Path) -> dict[str, Any]:
    """adapter_config.json. Refuses anything but plain LoRA."""
    file = folder / SETTINGS_FILE
    settings = read_settings(file, LoraSettings)
    unsupported: list[Any] = [key for key in _UNSUPPORTED if settings.get(key)]
    targets = settings.get("target_parameters") or []
    unsupported += [f"target_parameters: {target}" for target in targets if module_kind(target) not in FUSED]
    if settings.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
        unsupported.append(f"init_lora_weights: {settings['init_lora_weights']}")
    if settings.get("peft_type") != "LORA":
        unsupported.append(settings.get("peft_type"))
    if unsupported:
        raise UserError(f"{file}: '{unsupported[0]}' is not supported. Merge the adapter with PEFT first.")
    return settings


def scan_adapter(folder: Path, settings: Settings, standard_name: Callable[[str], str]) -> dict[str, Stored]:
    """The adapter's tensors by their standard names."""
    if not (folder / WEIGHTS_FILE).exists():
        raise UserError(f"{folder} has no {WEIGHTS_FILE}. Load the adapter with PEFT and call save_pretrained.")
    tensors = {}
    for key, stored in WeightFiles.scan([folder / WEIGHTS_FILE]).items():
        name = re.sub(r"\.(base_layer|modules_to_save)\.(?!lora_)", ".", key.removeprefix(_PREFIX))
        if ".lora_" in name and name.count(".") < 2:
            raise UserError(f"{folder}: {name} is not a weight of a LoRA adapter. Merge it with PEFT first.")
        tensors[standard_name(name)] = stored
    return separated_factors(tensors, settings.get("r", 8), settings.get("target_parameters") or [])


def adapted_modules(weights: Collection[str]) -> set[str]:
    """The paths of the modules that have LoRA factors among these weights."""
    return {name.partition(".lora_")[0] for name in weights if ".lora_" in name}


def whole_modules(weights: Collection[str]) -> list[str]:
    """The paths of the modules that are among these weights in full."""
    return [name.removesuffix(".weight") for name in weights if name.endswith(".weight") and ".lora_" not in name]


def module_kind(path: str) -> str:
    """The last word of a module's path, such as q_proj."""
    return path.rpartition(".")[2]


def lora_config(folder: Path, settings: Settings, weights: Collection[str]) -> LoraConfig:
    """The options under which a run trains exactly the adapter's `weights`."""
    rank, alpha = settings.get("r", 8), settings.get("lora_alpha", 8)
    whole = {module_kind(path) for path in whole_modules(weights)} - {"score"}
    try:
        return LoraConfig.model_validate(
            {
                "rank": rank,
                "alpha": alpha * rank**0.5 if settings.get("use_rslora") else alpha,
                "dropout": settings.get("lora_dropout", 0.0),
                "bias": settings.get("bias", "none"),
                "target_modules": sorted({module_kind(path) for path in adapted_modules(weights)}),
                "modules_to_save": sorted({"norm" if "norm" in kind else kind for kind in whole}),
            }
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"{folder}: the adapter's {problem['loc'][0]} ({problem['input']}) is not supported. "
            "Merge it with PEFT first."
        ) from None


def write_adapter_weights(folder: Path, weights: Mapping[str, Piece], source: WeightSource, names: WeightNames) -> None:
    """Writes `weights`, which are given by their standard names, in float32 under PEFT's."""
    adapted, header = adapted_modules(weights), {}
    plain = {name: weight for name, weight in weights.items() if not fused_name(name)}
    fused = list(fused_factors(weights.values(), source, names))
    for name, weight in plain.items():
        module, _, kind = name.rpartition(".")
        wrapped = f"{module}.base_layer.{kind}" if module in adapted else name
        header[_PREFIX + names.in_file(wrapped)] = (file_shape(weight), np.float32)
    header |= {_PREFIX + tensor.name: (tensor.shape, np.float32) for tensor in fused}
    by_tensor = [
        *(file_chunks(weight, source, np.float32) for weight in plain.values()),
        *(one.chunks() for one in fused),
    ]
    write_tensors(folder / WEIGHTS_FILE, header, chain.from_iterable(by_tensor))


class MergedWeights:
    """Reads `source` with the product of each pair of LoRA factors among `weights` added to its matrix."""

    def __init__(self, source: WeightSource, weights: Mapping[str, Piece], scale: float) -> None:
        self.source, self.weights, self.scale = source, weights, scale

    def read(self, name: str, rows: range, columns: range) -> np.ndarray:
        base = self.source.read(name, rows, columns)
        down, up = (name.removesuffix("weight") + f"lora_{side}.weight" for side in "AB")
        if not name.endswith(".weight") or up not in self.weights:
            return base
        if down not in self.weights:  # an expert's up projection, which shares the gate's
            down = down.replace(".up_proj.", ".gate_proj.")
        ranks = self.weights[down].columns
        delta = self.source.read(down, rows, ranks).astype(np.float32) @ self.source.read(up, ranks, columns)
        return base.astype(np.float32) + self.scale * delta
