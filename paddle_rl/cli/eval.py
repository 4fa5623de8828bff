"""Evaluate models, adapters or checkpoints on a config's evaluation sets, and compare them."""

import argparse
import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_rl.errors import UserError

if TYPE_CHECKING:
    from paddle_rl.config.schema import Config

logger = logging.getLogger(__name__)

_OF_TRAINING = ("resume_from", "overwrite", "logging")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a config with data.eval and rewards; its training settings are passed over")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value", help="settings to change; values are YAML")
    parser.add_argument(
        "--model",
        action="append",
        help="a model, PEFT adapter, checkpoint or run folder (default: the config's actor); "
        "repeat it to compare others with the first",
    )
    parser.add_argument(
        "--output",
        help="the folder to write, or for several models the one that holds theirs "
        "(default: evaluations/MODEL in the config's output_dir)",
    )


def run(args: argparse.Namespace) -> int:
    from paddle_rl.config.files import read_settings
    from paddle_rl.config.pipeline import usable_by
    from paddle_rl.config.validation import validate
    from paddle_rl.run.named_model import model_settings
    from paddle_rl.run.trainer import Trainer

    given, origins, name = read_settings(args.config, args.overrides)
    own = _of_last_stage(given, origins, name) if "stages" in given else given
    settings = usable_by("eval", {key: value for key, value in own.items() if key not in _OF_TRAINING})
    if own.get("method") != "eval" and isinstance(settings.get("rollout"), dict):
        for key in "prompts_per_step", "samples_per_prompt":
            if origins.get(f"rollout.{key}") != "The command line":  # which gets a notice
                settings["rollout"].pop(key, None)
    parent = str(given.get("output_dir", "."))
    settings |= {"method": "eval", "output_dir": parent, "logging": {"loggers": []}}
    models = [model_settings(model, "--model") for model in args.model or []] or [{}]
    configs = [validate(settings | model, origins, name) for model in models]
    folder = Path(args.output or Path(parent) / "evaluations").expanduser()
    outputs = [folder / own for own in _distinct([_folder_name(config, parent) for config in configs], "{}-{}")]
    if args.output and len(configs) == 1:
        outputs = [folder]
    for config, output in zip(configs, outputs, strict=True):
        Trainer(config.model_copy(update={"output_dir": str(output)})).train()
    if len(configs) > 1 and os.environ.get("PADDLE_TRAINER_ID", "0") == "0":
        _compare(dict(zip(_distinct(args.model, "{} ({})"), outputs, strict=True)), folder)
    return 0


def _compare(evaluations: dict[str, Path], folder: Path) -> None:
    from paddle_rl.monitoring import log_to
    from paddle_rl.monitoring.comparison import compare_models
    from paddle_rl.monitoring.comparison_page import write_comparisons

    comparisons = compare_models(evaluations)
    if not comparisons:
        raise UserError(
            "No prompt has a score from two of the models. Raise data.max_prompt_tokens, or mend the rewards."
        )
    with log_to(None):
        for comparison in comparisons:
            logger.info("%s", "\n".join(comparison.lines()))
        logger.info("Comparison: %s", write_comparisons(comparisons, folder))


def _distinct(names: list[str], form: str) -> list[str]:
    return [name if name not in names[:place] else form.format(name, place + 1) for place, name in enumerate(names)]


def _of_last_stage(given: dict[str, Any], origins: dict[str, str], name: str) -> dict[str, Any]:
    """The data and rewards with which a pipeline evaluates last, and the model that it starts from."""
    from paddle_rl.config.files import settings_of
    from paddle_rl.config.pipeline import load_pipeline

    configs = [stage.config for stage in load_pipeline(given, origins, name).stages]
    evaluating = [config for config in configs if config.generates and config.data.evaluates]
    if not evaluating:
        raise UserError(f"{name}: no stage has both rewards and evaluation data. Set data.eval.")
    return settings_of(evaluating[-1]) | {"actor": configs[0].actor.model_dump(mode="json")}


def _folder_name(config: "Config", output_dir: str) -> str:
    """A folder's name for this model's evaluation, made of the part of its path that tells it from others."""
    lora = config.actor.lora
    path = Path(config.resume_from or (lora and lora.path) or config.actor.path).expanduser()
    run = Path(output_dir).expanduser().absolute()
    if path.absolute().is_relative_to(run):
        path = path.absolute().relative_to(run)
    return re.sub(r"[^\w.-]+", "-", str(path)).strip("-.")[-120:] or "model"
