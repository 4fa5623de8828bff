"""LoRA adapters of a native model: check one against the model, and write one."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, get_args

import numpy as np

from paddle_rl.config.models import LinearName
from paddle_rl.errors import UserError
from paddle_rl.models.families import Family
from paddle_rl.models.spec import ModelSpec
from paddle_rl.parallel.pieces import Piece, WeightSource
from paddle_rl.weights.adapters import (
    SETTINGS_FILE,
    adapted_modules,
    lora_config,
    module_kind,
    read_adapter_settings,
    scan_adapter,
    whole_modules,
    write_adapter_weights,
)
from paddle_rl.weights.experts import by_fused_name, fused_name
from paddle_rl.weights.model_files import WeightFiles
from paddle_rl.weights.names import EMBEDDING, LM_HEAD, VALUE_BIAS, VALUE_WEIGHT


class Adapter:
    """A folder written by PEFT or by `write_adapter`."""

    def __init__(self, path: Path, family: Family, without: Collection[str] = ()) -> None:
        """`family` is the base model's, and `without` lists stored weights to pass over."""
        settings, names = read_adapter_settings(path), family.loaded_names
        found = scan_adapter(path, settings, family.standard_name)
        kept = {name: stored for name, stored in found.items() if name not in without}
        self.weights = WeightFiles(kept, path, names=names)
        self.config = lora_config(path, settings, kept)
        embeddings = [name for name in (EMBEDDING, LM_HEAD) if name in found and found[name].shape]
        self.vocab_size = max((found[name].shape[0] for name in embeddings), default=0)
        # PEFT also saves embeddings that did not train, when the vocabulary has grown.
        trained = tuple(f"{module}.weight" for module in settings.get("modules_to_save") or [])
        self.untrained_embeddings = [name for name in embeddings if not names.in_file(name).endswith(trained)]

    def check(self, spec: ModelSpec, vocab_size: int) -> None:
        """Refuse an adapter of which any part would be misread or lost. Its embeddings need `vocab_size` rows."""
        weights, stored = spec.whole_weights(), self.weights.tensors
        for name in {EMBEDDING, LM_HEAD} & weights.keys():
            whole = (vocab_size, spec.architecture.hidden_size)
            weights[name] = weights[name]._replace(whole=whole, rows=range(vocab_size))
        factors = tuple(f"{module}.lora_" for module in adapted_modules(stored))
        self.weights.check(weight for name, weight in weights.items() if name in stored or name.startswith(factors))
        if spec.architecture.tied and spec.lm_head and {EMBEDDING, LM_HEAD} & stored.keys():
            self._require_tied(weights[EMBEDDING])
        # The head of another task is rightly left out, as when a critic starts from the actor's adapter.
        unused = stored.keys() - spec.trained_weights().keys() - {LM_HEAD, VALUE_WEIGHT, VALUE_BIAS}
        if unused:
            raise UserError(
                f"{self.weights.where}: {self.weights.names.in_file(min(unused))} is not among the weights that this "
                "model trains. Check the base model, and that frozen_layers does not cover it."
            )

    def _require_tied(self, whole: Piece) -> None:
        present = [name for name in (EMBEDDING, LM_HEAD) if name in self.weights]
        values = {name: self.weights.read(name, whole.rows, whole.columns) for name in present}
        if len(values) < 2 or not np.array_equal(values[EMBEDDING], values[LM_HEAD]):
            raise UserError(
                f"{self.weights.where}: the adapter trains the embeddings and the head apart, but the model ties "
                "them. Merge it with PEFT first."
            )

    def missing_projections(self, spec: ModelSpec) -> int:
        """How many projections `spec` adapts that this adapter has no factors for."""
        return len(adapted_modules(spec.whole_weights()) - adapted_modules(self.weights.tensors))


def write_adapter(
    folder: Path, spec: ModelSpec, source: WeightSource, base: str, *, revision: str | None, has_grown: bool
) -> None:
    """Writes everything that `spec` trains, but for a value head that rides on a language model.

    Where the vocabulary `has_grown` past the base's, the embeddings are written even if frozen, as PEFT does.
    """
    assert spec.lora is not None
    folder.mkdir(parents=True, exist_ok=True)
    names, weights = spec.architecture.family.loaded_names, spec.trained_weights()
    if spec.lm_head:
        weights = {name: weight for name, weight in weights.items() if name not in (VALUE_WEIGHT, VALUE_BIAS)}
        if spec.architecture.tied and EMBEDDING in weights:
            weights[LM_HEAD] = weights[EMBEDDING]  # PEFT gives each of a tied pair its own copy
    trained_whole = [names.in_file(module) for module in whole_modules(weights)]
    if has_grown:
        weights |= {name: piece for name, piece in spec.whole_weights().items() if name in (EMBEDDING, LM_HEAD)}
        if spec.lm_head:
            weights.setdefault(LM_HEAD, weights[EMBEDDING])
    write_adapter_weights(folder, weights, source, names)
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _task_type(spec),
        "base_model_name_or_path": base,
        "revision": revision,
        "r": spec.lora.rank,
        "lora_alpha": spec.lora.alpha,
        "lora_dropout": spec.lora.dropout,
        "bias": spec.lora.bias,
        "target_modules": _target_modules(spec, adapted_modules([name for name in weights if not fused_name(name)])),
        "modules_to_save": trained_whole or None,
    }
    if of_experts := by_fused_name(weights.values()):
        targets = {names.in_file(f"{fused.module}.{fused.projection}") for fused in of_experts}
        settings.update(target_parameters=sorted(targets), lora_dropout=0.0)  # PEFT refuses dropout beside them
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _task_type(spec: ModelSpec) -> str:
    if spec.lm_head:
        return "CAUSAL_LM"
    return "SEQ_CLS" if spec.scores_sequences else "TOKEN_CLS"


def _target_modules(spec: ModelSpec, adapted: Collection[str]) -> list[str]:
    """The kinds of projection where those say it all, and otherwise each one's path in the family's files."""
    names, kinds = spec.architecture.family.loaded_names, {module_kind(module) for module in adapted}
    # In a mixture, PEFT would take an MLP's kinds for the experts', at another rank.
    if spec.frozen_layers or names.modules or spec.architecture.mixture or not kinds <= set(get_args(LinearName)):
        return sorted(map(names.in_file, adapted))
    return [kind for kind in get_args(LinearName) if kind in kinds]
