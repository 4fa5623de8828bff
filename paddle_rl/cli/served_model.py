"""The arguments with which `serve` and `chat` name a model and change how it runs."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_rl.errors import UserError

if TYPE_CHECKING:
    from paddle_rl.config.schema import Config
    from paddle_rl.serving.model import ServedModel

_SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "stop", "keep_stop_string")
_KEYS = (
    *("device", "dtype", "actor.revision", "actor.quantization", "tokenizer"),
    *(f"rollout.{key}" for key in (*_SAMPLING, "max_sequences", "kv_cache_tokens")),
)
# What a config of method eval must have besides the model. Nothing reads them.
_STAND_INS = {"output_dir": ".", "data": {"eval": [{"prompt": "?"}]}, "rewards": [{"type": "length", "target": 0}]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a model's folder, a PEFT adapter, a checkpoint or a run")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value", help=f"any of {', '.join(_KEYS)}")
    parser.add_argument(
        "--max-context", type=int, help="tokens of a prompt and its reply (default: the model's, up to 32768)"
    )


def trained_with(model: str) -> dict[str, Any]:
    """The settings, by their dotted keys, of the run that `model` is or lies in."""
    from paddle_rl.monitoring.report import read_run_config
    from paddle_rl.run.folder import RunFolder

    path = (
        Path(RunFolder(model).newest_model() or model).expanduser().resolve()
    )  # a pipeline's is a link to its stage's
    run = next((folder for folder in path.parents[:2] if (folder / "run.json").is_file()), None)
    return read_run_config(run) if run and path.exists() else {}


def read_config(args: argparse.Namespace) -> "Config":
    from paddle_rl.config.files import read_settings
    from paddle_rl.config.validation import validate
    from paddle_rl.run.named_model import model_settings

    for override in args.overrides:
        key = override.partition("=")[0]
        if key not in _KEYS and not key.startswith("tokenizer."):
            raise UserError(f"'{key:.80}' has no effect here. The keys are {', '.join(_KEYS)}.")
    base = {"method": "eval", **_STAND_INS, "rollout": {"max_new_tokens": 1024}, **model_settings(args.model, "MODEL")}
    prefix = "tokenizer.template_arguments."  # which an exported model does not hold
    of_run = [f"{key}={json.dumps(value)}" for key, value in trained_with(args.model).items() if key.startswith(prefix)]
    settings, origins, _ = read_settings(base, [*of_run, *args.overrides])
    if settings["actor"].get("quantization") and not settings["actor"].get("lora"):
        settings["actor"]["lora"] = {"rank": 1}  # which quantisation asks for; a new adapter changes nothing
    return validate(settings, origins, args.model)


def load(args: argparse.Namespace, config: "Config") -> "ServedModel":
    from paddle_rl.device import select_device

    device = select_device(config.device)
    from paddle_rl.serving.model import load_model  # only now, so that a missing Paddle is one clear line

    return load_model(args.model, config, device, args.max_context)
