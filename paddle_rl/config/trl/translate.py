"""A TRL script's settings as native ones. Defaults are TRL's wherever they shape the result."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from paddle_rl.config.methods import METHODS
from paddle_rl.config.translation import Translation, split_arguments
from paddle_rl.config.trl import keys, methods
from paddle_rl.errors import UserError

_MODEL = "model_name_or_path"
_NO_LIMIT = 1_000_000
_HELD_OUT = 0.02


class _Script(NamedTuple):
    translate: Callable[..., int]
    learning_rate: float
    disables_dropout: bool = False


_SCRIPTS = {
    "rl": _Script(methods.grpo, 1e-6),
    "sft": _Script(methods.sft, 2e-5),
    "dpo": _Script(methods.dpo, 1e-6, True),
}


def is_trl(settings: Mapping[str, Any], arguments: Iterable[str]) -> bool:
    names = {argument.partition("=")[0].removeprefix("--").replace("-", "_") for argument in arguments}
    return _MODEL in {*settings, *names} and not settings.keys() & {"actor", "data", "stages"}


def translate(
    settings: Mapping[str, Any], origins: Mapping[str, str], arguments: Iterable[str], ranks: int | None
) -> tuple[Translation, list[str]]:
    """Also returns the native overrides among the arguments."""
    options, overrides = split_arguments(arguments, keys.DIALECT)
    native = dict(override.partition("=")[::2] for override in overrides)
    flat = Translation(keys.DIALECT, settings, origins, options)
    method = native.get("method") or _method_of(flat)
    if method not in _SCRIPTS:
        raise UserError(
            f"method={method} is none of TRL's scripts. Write method=rl for GRPO, method=sft or method=dpo."
        )
    script = _SCRIPTS[method]
    flat.put("method", method)
    flat.copy("output_dir", "output_dir")
    flat.copy("seed", "seed")
    _model(flat, script.disables_dropout, samples=METHODS[method].generates)
    _data(flat)
    if ranks is None:
        flat.differs("per_device_train_batch_size", how="the batch is that of one device; convert with --ranks N for N")
    batch = flat.positive("per_device_train_batch_size") * (ranks or 1)
    updates = script.translate(flat, batch, has_rewards="rewards" in native)
    _optimizer(flat, script.learning_rate, updates)
    _schedule(flat, updates)
    flat.finish()
    return flat, overrides


def _method_of(flat: Translation) -> str:
    if any(map(flat.is_given, keys.GRPO)):
        return "rl"
    if any(map(flat.is_given, keys.SFT)):
        return "sft"
    if any(map(flat.is_given, [*keys.DPO, "beta"])) or {"sigmoid", "ipo"} & set(flat.peek("loss_type") or []):
        return "dpo"
    raise UserError("These settings suit several of TRL's scripts. Add method=sft, method=dpo or, for GRPO, method=rl.")


def _model(flat: Translation, disables_dropout: bool, *, samples: bool) -> None:
    flat.put("actor.path", flat.required(_MODEL), _MODEL)
    if flat["model_revision"] != "main":
        flat.copy("actor.revision", "model_revision")
    flat.copy("actor.recompute", "gradient_checkpointing")
    if flat["use_cpu"]:
        flat.put("device", "cpu")
    bf16, fp16, of_weights = flat["bf16"], flat["fp16"], flat["dtype"]
    if bf16 and fp16:
        flat.refuse("fp16", "and bf16 are both set. Choose one.")
    if bf16 or fp16 or bf16 is False or of_weights.endswith("16"):  # otherwise bfloat16 where there is any
        flat.put("dtype", "bfloat16" if bf16 else "float16" if fp16 else of_weights)
    for key, kind in ("load_in_4bit", "nf4"), ("load_in_8bit", "int8"):
        if flat[key]:
            flat.put("actor.quantization", kind, key)
    has_dropout = not (disables_dropout if flat["disable_dropout"] is None else flat["disable_dropout"])
    if flat["use_peft"]:
        modules = flat["lora_target_modules"]
        flat.copy("actor.lora.rank", "lora_r")
        flat.copy("actor.lora.alpha", "lora_alpha")
        flat.put(
            "actor.lora.target_modules", modules[0] if modules == ["all-linear"] else modules, "lora_target_modules"
        )
        if flat["lora_modules_to_save"]:
            flat.copy("actor.lora.modules_to_save", "lora_modules_to_save")
        if has_dropout and not samples:
            flat.copy("actor.lora.dropout", "lora_dropout")
        elif has_dropout and flat["lora_dropout"]:
            flat.differs("lora_dropout", how="RL runs without dropout, to train what it sampled")
        flat.ignore("lora_dropout", because="disable_dropout turns it off")
    flat.ignore(*(key for key in keys.COMMON if key.startswith("lora_")), because="use_peft is off")


def _data(flat: Translation) -> None:
    evaluates = flat["eval_strategy"] != "no"
    if mixture := flat["dataset_mixture"]:
        _mixture(flat, "dataset_mixture", mixture.datasets, mixture.test_split_size if evaluates else 0)
    elif flat["datasets"]:
        _mixture(flat, "datasets", flat["datasets"], flat["test_split_size"] if evaluates else 0)
    else:
        source = {"path": flat.required("dataset_name")} | (
            {"subset": name} if (name := flat["dataset_config"]) else {}
        )
        flat.put("data.train", source | {"split": flat["dataset_train_split"]}, "dataset_name")
        if evaluates:
            flat.put("data.eval", source | {"split": flat["dataset_test_split"]}, "dataset_test_split")
    flat.ignore("dataset_test_split", "test_split_size", because="no evaluation uses them")
    flat.ignore("dataset_name", "dataset_config", "dataset_train_split", because="'datasets' takes their place")
    flat.copy("data.system_prompt", "system_prompt")
    flat.copy("tokenizer.chat_template", "chat_template")
    flat.differs("dataset_name", how="prompts in plain text go through the chat template, unless data.chat=false")


def _mixture(flat: Translation, key: str, datasets: list[keys.Dataset], held_out: float | None) -> None:
    sources = []
    for one in datasets:
        part = f"[:{100 * one.fraction:.10g}%]" if one.fraction and one.fraction < 1 else ""
        sources.append({"path": one.path, "split": one.split + part} | ({"subset": one.name} if one.name else {}))
    flat.put("data.train", sources, key)
    flat.differs(key, how="all columns are read, a fraction is the first rows, and other rows are held out")
    if held_out is None:
        flat.refuse(key, "has no test_split_size, so there is nothing to evaluate on. Add one.")
    if held_out >= 1:
        flat.put("data.eval_limit", int(held_out))
        flat.differs(key, how=f"{_HELD_OUT:.0%} of the rows are held out (data.holdout), not a number of them")
    if held_out:
        flat.put("data.holdout", _HELD_OUT if held_out >= 1 else held_out, key)


def _optimizer(flat: Translation, learning_rate: float, updates: int) -> None:
    rate = learning_rate if flat["learning_rate"] is None else flat["learning_rate"]
    flat.put("optimizer.lr", rate, "learning_rate")
    flat.copy("optimizer.weight_decay", "weight_decay")
    flat.put("optimizer.max_grad_norm", flat["max_grad_norm"] or None, "max_grad_norm")
    if flat["optim"] == "adafactor":
        flat.put("optimizer.name", "adafactor")
        flat.ignore("adam_beta1", "adam_beta2", "adam_epsilon", because="the optimiser is Adafactor")
    elif "adamw" in flat["optim"] and not flat["optim"].startswith(("galore", "apollo", "schedule_free", "stable")):
        flat.put("optimizer.betas", [flat["adam_beta1"], flat["adam_beta2"]], "adam_beta2")
        flat.copy("optimizer.eps", "adam_epsilon")
        if flat["optim"].endswith(("8bit", "4bit")):
            flat.differs("optim", how="AdamW's state is float32; parallel.offload can move it off the device")
    else:
        flat.refuse("optim", "is not supported. Choose AdamW or adafactor.")
    schedule, floor = flat["lr_scheduler_type"], dict(flat["lr_scheduler_kwargs"])
    flat.put("optimizer.schedule", schedule.partition("_")[0], "lr_scheduler_type")
    if schedule == "cosine_with_min_lr":
        ratio = floor.pop("min_lr_rate", None) or float(floor.pop("min_lr", 0)) / (rate or 1)
        flat.put("optimizer.min_lr_ratio", ratio, "lr_scheduler_kwargs")
    if floor:
        flat.refuse("lr_scheduler_kwargs", f"has '{next(iter(floor))}', which has no equivalent. Remove it.")
    if schedule == "constant":
        flat.ignore("warmup_steps", "warmup_ratio", because="as there, the constant schedule has no warm-up")
    elif flat["warmup_steps"] >= 1:
        flat.put("optimizer.warmup_steps", math.ceil(flat["warmup_steps"] / updates), "warmup_steps")
        flat.ignore("warmup_ratio", because="warmup_steps decides the warm-up")
    elif ratio := max(flat["warmup_steps"], flat["warmup_ratio"]):
        flat.put("optimizer.warmup_ratio", ratio, "warmup_ratio")


def _schedule(flat: Translation, updates: int) -> None:
    def every(path: str, key: str) -> None:
        if flat[key] < 1:
            flat.differs(key, how=f"a share of the run is not known in advance, so set {path}")
        else:
            flat.put(path, math.ceil(flat[key] / updates), key)

    if flat["max_steps"] > 0:
        every("train.steps", "max_steps")
        flat.ignore("num_train_epochs", because="max_steps decides the run's length")
    else:
        flat.copy("train.epochs", "num_train_epochs")
    if updates > 1:
        counts = filter(flat.is_given, ("max_steps", "save_steps", "eval_steps", "logging_steps", "warmup_steps"))
        flat.differs(*counts, how=f"a step here is a rollout with its {updates} updates, so counts are divided by that")
    if flat["eval_strategy"] == "steps":
        every("train.eval_every", "eval_steps" if flat["eval_steps"] else "logging_steps")
    if flat["save_strategy"] == "steps":
        every("train.save_every", "save_steps")
    elif flat["save_strategy"] == "no":
        flat.put("train.save_every", _NO_LIMIT)
    by_epoch = [key for key in ("eval_strategy", "save_strategy") if flat[key] == "epoch"]
    flat.differs(*by_epoch, how="these are counted in steps (train.eval_every, train.save_every), not in epochs")
    flat.ignore("eval_steps", "save_steps", because="their strategy is not 'steps'")
    flat.put("train.keep_checkpoints", flat["save_total_limit"] or _NO_LIMIT, "save_total_limit")
    flat.put("train.save_optimizer", not flat["save_only_model"])
    flat.put_loggers("report_to", silent=["none"])
    every("logging.every", "logging_steps")
    flat.copy("logging.name", "run_name")
    flat.put("logging.progress_bar", not flat["disable_tqdm"])
