"""Turn a checkpoint into model folders. Needs no Paddle, and little memory."""

import shutil
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from paddle_rl.config.models import LoraConfig
from paddle_rl.errors import UserError
from paddle_rl.hub import resolve_model
from paddle_rl.models.adapters import write_adapter
from paddle_rl.models.folder import FileLayout, ModelFolder
from paddle_rl.models.paddlenlp.folder import (
    Outline,
    PaddleNLPFolder,
    PaddleNLPSpec,
    PaddleNLPWeights,
    outlined_settings,
    write_outlined_model,
)
from paddle_rl.models.paddlenlp.writing import name_tokenizer_for_paddlenlp, write_paddlenlp_model
from paddle_rl.models.spec import ModelSpec
from paddle_rl.models.starting_weights import RoundedWeights, StartingWeights
from paddle_rl.models.writing import model_settings, write_model
from paddle_rl.parallel.pieces import WeightSource
from paddle_rl.text.tokenizer import Tokenizer
from paddle_rl.training.plan import RolePlan
from paddle_rl.weights.checkpoint import Checkpoint, RoleCheckpoint, write_json
from paddle_rl.weights.names import EMBEDDING, LM_HEAD, VALUE_BIAS, VALUE_WEIGHT
from paddle_rl.weights.settings_file import Settings, read_json
from paddle_rl.weights.writing import make_tokenizer_portable

Library = Literal["transformers", "paddlenlp"]


def describe_role(plan: RolePlan) -> dict[str, Any]:
    """What an export must know of a role, for the checkpoint's state."""
    spec, is_local = plan.spec, Path(plan.path).expanduser().is_dir()
    stored, used = plan.folder.weights.tensors, spec.whole_weights().keys() - {VALUE_WEIGHT, VALUE_BIAS}
    return {
        "base": str(plan.folder.path.resolve()) if is_local else plan.path,
        "revision": plan.revision,
        "base_fingerprint": plan.folder.weights.fingerprint,
        "base_shapes": {name: tensor.shape for name, tensor in stored.items() if name in used},
        "lm_head": spec.lm_head,
        "value_head": spec.value_head,
        "scores_sequences": spec.scores_sequences,
        "lora": spec.lora.model_dump(mode="json") if spec.lora else None,
        "quantization": spec.quantization,
        "frozen_layers": spec.frozen_layers,
        "paddlenlp": spec.outline._asdict() if isinstance(spec, PaddleNLPSpec) else None,
        "file_layout": asdict(plan.folder.file_layout),
        "carries_weights": bool(plan.folder.carried),
    }


def write_model_files(folder: Path, plan: RolePlan, tokenizer: Tokenizer, dtype: str) -> None:
    """Writes the tokenizer and config.json into a checkpoint, for an export that has no base at hand."""
    tokenizer.save(folder)
    write_json(folder / "config.json", _settings(plan.folder.settings, plan.spec, dtype))


def _settings(original: Settings, spec: ModelSpec, dtype: str) -> dict[str, Any]:
    if isinstance(spec, PaddleNLPSpec):
        return outlined_settings(original, dtype)
    return model_settings(original, spec, dtype)


def export_checkpoint(
    checkpoint: Checkpoint,
    destination: Path,
    *,
    base: str | None = None,
    dtype: str | None = None,
    library: Library | None = None,
) -> None:
    """Writes the actor to `destination`, its adapter to adapter/ and the critic to critic/.

    `base` replaces a base model that has moved.
    """
    actor, critic = checkpoint.role("actor"), checkpoint.role("critic")
    assert actor is not None
    if actor.state["paddlenlp"] and library == "transformers":
        raise UserError("This model runs only in PaddleNLP's own class, and has only its format. Remove --format.")
    _RoleExport(actor, base, as_critic=not actor.state["lm_head"]).write(destination, dtype, library)
    if critic is not None:
        same_base = critic.state["base"] == actor.state["base"]
        _RoleExport(critic, base if same_base else None, as_critic=True).write(destination / "critic", dtype, library)
    elif actor.state["value_head"] and actor.state["lm_head"]:
        _RoleExport(actor, base, as_critic=True).write(destination / "critic", dtype, library)


@dataclass
class _RoleExport:
    saved: RoleCheckpoint
    base: str | None
    as_critic: bool

    def __post_init__(self) -> None:
        state = self.saved.state
        self.spec = self._open(self.saved.path).spec(
            lm_head=not self.as_critic,
            value_head=self.as_critic,
            scores_sequences=state["scores_sequences"],
            lora=LoraConfig.model_validate(state["lora"]) if state["lora"] else None,
            quantization=state["quantization"],
            frozen_layers=state["frozen_layers"],
        )
        self._trained = self.spec.trained_weights()

    def write(self, folder: Path, dtype: str | None, library: Library | None) -> None:
        spec, original = self.spec, read_json(self.saved.path / "config.json")
        settings = _settings(original, spec, dtype or original["dtype"])
        for_paddlenlp = isinstance(spec, PaddleNLPSpec) or library == "paddlenlp"
        if isinstance(spec, PaddleNLPSpec):
            write_outlined_model(folder, spec, self, settings)
        elif for_paddlenlp:
            write_paddlenlp_model(folder, spec, self, settings)
        else:
            layout = FileLayout(**self.saved.state.get("file_layout", {}))
            carried = self._base.carried if self.saved.state.get("carries_weights") else {}
            write_model(folder, spec, self, settings, layout, carried)
        self._compare_with_base(folder)
        self._copy_tokenizer(folder)
        if for_paddlenlp:
            name_tokenizer_for_paddlenlp(folder)
        elif spec.lora:
            state, adapter = self.saved.state, folder / "adapter"
            has_grown = spec.architecture.vocab_size > state["base_shapes"][EMBEDDING][0]
            write_adapter(adapter, spec, self, state["base"], revision=state["revision"], has_grown=has_grown)
            self._copy_tokenizer(adapter)

    def _copy_tokenizer(self, folder: Path) -> None:
        for file in self.saved.path.iterdir():
            if not file.name.startswith("rank-") and file.name != "config.json":
                shutil.copyfile(file, folder / file.name)
        make_tokenizer_portable(folder)

    def read(self, name: str, rows: range, columns: range) -> np.ndarray:
        """What trained comes from the checkpoint, and the rest from the model that the run started from."""
        source = self.saved if name in self._trained else self._starting
        return source.read(name, rows, columns)

    def _open(self, path: Path) -> ModelFolder:
        outline = self.saved.state["paddlenlp"]
        return PaddleNLPFolder(path, Outline.from_json(outline)) if outline else ModelFolder(path)

    @cached_property
    def _base(self) -> ModelFolder:
        state = self.saved.state
        path, revision = (self.base, None) if self.base else (state["base"], state["revision"])
        folder = self._open(resolve_model(path, key="--base", revision=revision))
        if folder.weights.fingerprint != state["base_fingerprint"]:
            raise UserError(f"{path} is not the model that {self.saved.path} was trained from. Name that with --base.")
        return folder

    @cached_property
    def _starting(self) -> WeightSource:
        if isinstance(self.spec, PaddleNLPSpec):
            return PaddleNLPWeights(self._base, self.spec)
        return RoundedWeights(StartingWeights(self._base, self.spec), self.spec)

    def _compare_with_base(self, folder: Path) -> None:
        """The files as written must have each weight of the starting model, in its shape but for added tokens."""
        written, is_native = self._open(folder).weights.tensors, not isinstance(self.spec, PaddleNLPSpec)
        for name, shape in self.saved.state["base_shapes"].items():
            if is_native and name == LM_HEAD and self.as_critic:
                continue
            if is_native and name in (EMBEDDING, LM_HEAD):
                shape = [max(shape[0], self.spec.architecture.vocab_size), *shape[1:]]
            if name not in written or list(written[name].shape) != shape:
                raise UserError(
                    f"The export would lack the starting model's {name} of shape {shape}, so {self.saved.path} has "
                    "been changed. Restore its config.json, or use another checkpoint."
                )
