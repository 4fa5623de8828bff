"""A model as a user names it: a hub name, a folder, an adapter, a checkpoint or a run."""

from pathlib import Path
from typing import Any

from paddle_rl.config.methods import methods_leaving
from paddle_rl.errors import UserError
from paddle_rl.hub import resolve_model
from paddle_rl.run.folder import RunFolder
from paddle_rl.text.tokenizer import Tokenizer
from paddle_rl.weights.adapters import SETTINGS_FILE, LoraSettings
from paddle_rl.weights.checkpoint import STATE_FILE, Checkpoint
from paddle_rl.weights.settings_file import read_settings


def model_settings(model: str, key: str) -> dict[str, Any]:
    """The settings that select `model`, which was given as `key`."""
    model = str(RunFolder(model).newest_model() or model)
    path = RunFolder(model).path
    if not (path / STATE_FILE).exists():
        path = resolve_model(model, key=key, weights=False)
    if (path / STATE_FILE).exists():
        saved = Checkpoint(path).state["config"]
        if saved["method"] not in methods_leaving("language model"):
            raise UserError(f"{path} is a checkpoint of method {saved['method']}, which leaves no language model.")
        stop_tokens = sorted(Tokenizer.load(path / "actor").stop_tokens)  # with those that training has added
        return {
            "actor": {**saved["actor"], "recompute": False},
            "tokenizer": {**saved["tokenizer"], "stop_tokens": stop_tokens},
            "resume_from": str(path),
        }
    if (path / SETTINGS_FILE).exists() and not (path / "config.json").exists():
        adapter = read_settings(path / SETTINGS_FILE, LoraSettings)
        base = adapter.get("base_model_name_or_path")
        if not base:
            raise UserError(f"{path / SETTINGS_FILE} names no base model. Pass actor.path=BASE actor.lora.path={model}")
        revision = None if Path(base).expanduser().is_dir() else adapter.get("revision")
        return {"actor": {"path": base, "revision": revision, "lora": {"path": model}}}
    settings = read_settings(path / "config.json") if (path / "config.json").exists() else {}
    if any(kind.endswith("Classification") for kind in settings.get("architectures") or []):
        raise UserError(f"{model} is a reward model or a critic, which writes no text. Name a language model.")
    return {"actor": {"path": model}}
