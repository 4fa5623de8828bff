"""A model folder, as transformers or PaddleNLP wrote it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from paddle_rl.models.architecture import Architecture
from paddle_rl.models.families import Family
from paddle_rl.models.paddlenlp.reading import standard_settings, standard_weights
from paddle_rl.models.spec import ModelSpec
from paddle_rl.parallel.pieces import READ_ELEMENTS
from paddle_rl.weights.experts import is_fused, separated
from paddle_rl.weights.float8 import widened
from paddle_rl.weights.model_files import WeightFiles, scan_folder, weight_files, weight_map
from paddle_rl.weights.names import EMBEDDING, LM_HEAD, WeightNames
from paddle_rl.weights.reward_heads import HEAD_FILE, with_standard_head
from paddle_rl.weights.settings_file import read_settings, refuse
from paddle_rl.weights.tensor_files import DTYPES, Stored, scan_safetensors


@dataclass(frozen=True)
class FileLayout:
    """How a folder spells its weights, which an export repeats."""

    loaded_names: bool = False  # those of a model that transformers 5 has loaded, and not the family's own
    fused_experts: bool = False

    def names(self, family: Family) -> WeightNames:
        return family.loaded_names if self.loaded_names else family.weight_names


class ModelFolder:
    """Whoever wrote it, its settings appear as transformers writes them, and its weights under standard names."""

    def __init__(self, path: Path) -> None:
        self.path, where = path, str(path / "config.json")
        given = read_settings(path / "config.json")
        self.settings, self._quantization = standard_settings(given, where), given.get("quantization_config") or {}
        self.declared = Architecture.from_settings(self.settings, where)
        self.text_settings = self.declared.family.text_settings(self.settings)
        width = self.declared.attention.head_dim
        if width % 2 or not width:  # RoPE turns pairs
            refuse(where, f"'head_dim', by default 'hidden_size' ÷ 'num_attention_heads', must be even, not {width}")

    def spec(self, **options: Any) -> ModelSpec:
        return ModelSpec(self.architecture, **options)

    @cached_property
    def architecture(self) -> Architecture:
        """As declared, except that a head which differs from the embeddings is not tied to them."""
        return replace(self.declared, tied=False) if self.has_weights and self._has_own_head() else self.declared

    @property
    def has_weights(self) -> bool:
        files = weight_files(self.path)
        return bool(files) and all(file.exists() for file in files)  # an index arrives before the files that it lists

    def weight_names(self) -> list[str] | None:
        """The weights' standard names, or None while neither they nor an index of them have been downloaded."""
        if self.has_weights:
            return list(self.weights.tensors)
        index = self.path / "model.safetensors.index.json"
        return list(map(self.declared.family.standard_name, weight_map(index))) if index.exists() else None

    def _has_own_head(self) -> bool:
        if not self.declared.tied or LM_HEAD not in self.weights:
            return False
        head, embedding = self.weights.tensors[LM_HEAD], self.weights.tensors[EMBEDDING]
        if head is embedding:
            return False
        if head.shape != embedding.shape or len(head.shape) != 2:
            return True
        height, step = head.shape[0], max(1, READ_ELEMENTS // head.shape[1])
        parts = ((slice(top, min(top + step, height)), slice(None)) for top in range(0, height, step))
        return not all(np.array_equal(head.read(*part), embedding.read(*part)) for part in parts)

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        """By the names in the files."""
        return widened(scan_folder(self.path), self._quantization, str(self.path))

    @cached_property
    def carried(self) -> dict[str, Stored]:
        """The weights for vision and for predicting several tokens, which only an export reads."""
        family = self.declared.family
        prefixes = family.carried(family.complete(self.settings))
        return {name: one for name, one in self._stored.items() if name.startswith(prefixes) and one.kind in DTYPES}

    @cached_property
    def _standard_names(self) -> dict[str, str]:
        return {name: self.declared.family.standard_name(name) for name in self._stored if name not in self.carried}

    @cached_property
    def file_layout(self) -> FileLayout:
        own, names = self.declared.family.weight_names, self._standard_names
        return FileLayout(
            loaded_names=any(own.in_file(standard) != name for name, standard in names.items()),
            fused_experts=any(is_fused(standard, self._stored[name]) for name, standard in names.items()),
        )

    @cached_property
    def weights(self) -> WeightFiles:
        found = separated({standard: self._stored[name] for name, standard in self._standard_names.items()})
        tensors = standard_weights(found, weight_files(self.path)[0], self.declared, self.settings)
        if self.declared.tied and LM_HEAD in tensors:
            tensors.setdefault(EMBEDDING, tensors[LM_HEAD])  # some writers keep the other name of a tied pair
        beside = scan_safetensors(self.path / HEAD_FILE) if (self.path / HEAD_FILE).exists() else {}
        standard = with_standard_head(beside | tensors, self.settings, str(self.path / "config.json"))
        # Checkpoints know their base by the names that its head was stored under.
        return WeightFiles(
            standard, self.path, identified_by=tensors, names=self.file_layout.names(self.declared.family)
        )

    def unused_weights(self) -> list[str]:
        """Weights in the files for which the config leaves no place, heads and cached frequencies aside."""
        known = {*self.spec(value_head=True).whole_weights(), LM_HEAD}
        unused = [name for name in self.weights.tensors if name not in known and not name.endswith("inv_freq")]
        return sorted(map(self.weights.names.in_file, unused))
