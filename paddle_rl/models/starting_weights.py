"""The weights that a role starts from: a model's files, an adapter over them, and whatever is new."""

import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from paddle_rl.config.models import LoraConfig
from paddle_rl.errors import UserError
from paddle_rl.models.adapters import Adapter
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.spec import ModelSpec
from paddle_rl.parallel.pieces import READ_ELEMENTS, WeightSource
from paddle_rl.weights.adapters import module_kind
from paddle_rl.weights.model_files import WeightFiles
from paddle_rl.weights.names import EMBEDDING, LM_HEAD, VALUE_BIAS, VALUE_WEIGHT
from paddle_rl.weights.rounding import read_rounded


class StartingWeights:
    """Reads a role's first weights. New ones depend only on the seed and the name, and so not on the layout."""

    def __init__(self, folder: ModelFolder, spec: ModelSpec, seed: int = 0, adapter: Adapter | None = None) -> None:
        self.folder, self.spec, self.seed, self.adapter = folder, spec, seed, adapter
        self._whole = spec.whole_weights()
        self._mean_row = cache(self._compute_mean_row)

    def check(self) -> None:
        """Refuse missing or misshapen weights before any is loaded."""
        files, stored_rows = self.folder.weights, self.folder.architecture.vocab_size
        for name, weight in self._whole.items():
            if name in (EMBEDDING, LM_HEAD):
                files.check([weight._replace(whole=(stored_rows, self.spec.architecture.hidden_size))])
            elif name in files or not self._may_be_new(name):
                files.check([weight])
        if not self.spec.trained:  # an adapter is checked with the role that trains it
            return
        if self.spec.lora:
            self._check_lora_targets(self.spec.lora)
        if self.adapter:
            self.adapter.check(self.spec, max(stored_rows, self.adapter.vocab_size))
        elif self.spec.lora:
            self._check_lora_options(self.spec.lora)

    def _check_lora_targets(self, lora: LoraConfig) -> None:
        if lora.target_modules == "all-linear":
            return
        if self.spec.architecture.mixture and ("gate_proj" in lora.target_modules) != (
            "up_proj" in lora.target_modules
        ):
            raise UserError(
                "'lora.target_modules' must name both or neither of gate_proj and up_proj: in an expert they share one "
                "adapter."
            )
        parts = self.spec.architecture.parts
        kinds = {module_kind(linear.name) for part in parts for one in part.projections for linear in one.linears}
        if absent := [kind for kind in lora.target_modules if kind not in kinds]:
            raise UserError(f"'lora.target_modules' names {absent[0]}, which {self.folder.path} lacks. Remove it.")

    def _check_lora_options(self, lora: LoraConfig) -> None:
        trained = self.spec.trained_weights()
        if lora.bias != "none" and not any(self.spec.architecture.is_projection(name, "bias") for name in trained):
            raise UserError(f"'lora.bias: {lora.bias}' has no effect: {self.folder.path} has no such bias. Remove it.")
        if "lm_head" in lora.modules_to_save and not {EMBEDDING, LM_HEAD} & trained.keys():
            raise UserError(
                "'lora.modules_to_save' names lm_head, but this model has none, or it is tied to the embeddings that "
                "frozen_layers freezes. Remove it."
            )

    def _may_be_new(self, name: str) -> bool:
        return ".lora_" in name or name == VALUE_BIAS or (name == VALUE_WEIGHT and self.spec.trained)

    def read(self, name: str, rows: range, columns: range) -> np.ndarray:
        files = self.adapter.weights if self.adapter and name in self.adapter.weights else self.folder.weights
        if name in (EMBEDDING, LM_HEAD) and rows.stop > files.tensors[name].shape[0]:
            return self._with_added_tokens(files, name, rows, columns)
        if name in files:
            return files.read(name, rows, columns)
        if ".lora_A." not in name:
            return np.zeros((len(rows), len(columns)), np.float32)
        inputs, rank = self._whole[name].whole
        random = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        whole = random.uniform(-(inputs**-0.5), inputs**-0.5, (inputs, rank)).astype(np.float32)
        return whole[rows.start : rows.stop, columns.start : columns.stop]

    def _with_added_tokens(self, files: WeightFiles, name: str, rows: range, columns: range) -> np.ndarray:
        """A token that the files lack starts as the mean of the others, which keeps its probability small."""
        values = np.tile(self._mean_row(files, name)[columns.start : columns.stop], (len(rows), 1))
        stored = range(rows.start, files.tensors[name].shape[0])
        if stored:
            values[: len(stored)] = files.read(name, stored, columns)
        return values

    def _compute_mean_row(self, files: WeightFiles, name: str) -> np.ndarray:
        stored = self._whole[name]._replace(rows=range(files.tensors[name].shape[0]))
        parts = (files.read(name, part.rows, part.columns) for part in stored.split(READ_ELEMENTS))
        total = np.sum([part.astype(np.float64).sum(axis=0) for part in parts], axis=0)
        return (total / len(stored.rows)).astype(np.float32)


class RoundedWeights:
    """`source` as a model with the quantisation of `spec` computes with it."""

    def __init__(self, source: WeightSource, spec: ModelSpec) -> None:
        self._source, self._spec, self._whole = source, spec, spec.whole_weights()

    def read(self, name: str, rows: range, columns: range) -> np.ndarray:
        kind = self._spec.quantization
        if kind is None or not self._spec.is_quantized(name):
            return self._source.read(name, rows, columns)
        return read_rounded(self._whole[name]._replace(rows=rows, columns=columns), self._source, kind)


def open_adapter(path: Path, folder: ModelFolder) -> Adapter:
    """The adapter in `path`, for the model in `folder`.

    Embeddings that it holds only because its vocabulary grew stay frozen, if we would start from the same. Any others
    train on, since a checkpoint holds only what trains.
    """
    adapter = Adapter(path, folder.declared.family)
    if adapter.vocab_size <= folder.architecture.vocab_size:
        return adapter
    same = [name for name in adapter.untrained_embeddings if not folder.has_weights or _is_base(adapter, folder, name)]
    return Adapter(path, folder.declared.family, without=same)


def _is_base(adapter: Adapter, folder: ModelFolder, name: str) -> bool:
    model, own = folder.architecture, EMBEDDING if folder.architecture.tied else name
    shape = (adapter.vocab_size, model.hidden_size)
    adapter.weights.check_shapes({name: shape})
    if own not in folder.weights:  # a classifier has no language head
        return False
    folder.weights.check_shapes({own: (model.vocab_size, model.hidden_size)})
    spec = ModelSpec(replace(model, vocab_size=adapter.vocab_size))
    base = StartingWeights(folder, spec)
    return all(
        np.allclose(
            adapter.weights.read(name, part.rows, part.columns).astype(np.float32),
            base.read(own, part.rows, part.columns).astype(np.float32),
            rtol=1e-6,
            atol=1e-9,
        )
        for part in spec.whole_weights()[own].split(READ_ELEMENTS)
    )
