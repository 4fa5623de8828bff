"""verl's overrides as native settings. Defaults are verl's wherever they shape the result."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import yaml

from paddle_rl.config.schema import Config
from paddle_rl.config.translation import COMMAND_LINE, Translation
from paddle_rl.config.verl import objective
from paddle_rl.config.verl.keys import ACTOR, DIALECT, FREE_FORM, MODEL, OVERLONG, REF, ROLLOUT
from paddle_rl.config.yaml_text import parse_yaml
from paddle_rl.errors import UserError

_NO_LIMIT = 1_000_000
_MATH = ["lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"]
_MATH_DAPO = ["math_dapo", "math", "math_dapo_reasoning", "aime", "aime24", "aime25", "aime_2024", "aime_2025"]


def is_verl(settings: Mapping[str, Any], arguments: Iterable[str]) -> bool:
    """A native config stays native, even with a key of theirs by mistake."""
    names = {*settings, *(argument.lstrip("+").partition(".")[0] for argument in arguments)}
    return "actor_rollout_ref" in names and not settings.keys() & {"actor", "output_dir", "stages"}


def translate(
    settings: Mapping[str, Any], origins: Mapping[str, str], arguments: Iterable[str], ranks: int | None
) -> tuple[Translation, list[str]]:
    """Also returns the native overrides among the arguments."""
    options, overrides = _split(arguments)
    flat = Translation(DIALECT, dict(_flattened(settings)), origins, options)
    names = flat["trainer.project_name"], flat["trainer.experiment_name"]
    flat.put("output_dir", flat["trainer.default_local_dir"] or "checkpoints/{}/{}".format(*names))
    flat.copy("seed", "data.seed")
    objective.translate_model(flat, MODEL, "actor")
    if flat[f"{MODEL}.lora_adapter_path"]:
        flat.put("actor.lora", {"path": flat[f"{MODEL}.lora_adapter_path"]})
    flat.copy("tokenizer.path", f"{MODEL}.tokenizer_path")
    flat.copy("tokenizer.chat_template", f"{MODEL}.custom_chat_template")
    _data(flat)
    _sampling(flat)
    _evaluation(flat)
    if any(override.startswith("rewards=") for override in overrides):
        of_rewards = (
            key
            for key in DIALECT.read
            if key.startswith(("custom_reward", "reward_model.enable", "reward_model.model"))
        )
        flat.ignore(*of_rewards, because="'rewards' replaces them")
    else:
        _rewards(flat)
    _overlong_penalty(flat)
    objective.translate_objective(flat)
    _layout(flat, ranks)
    _trainer(flat)
    flat.finish()
    return flat, overrides


def _split(arguments: Iterable[str]) -> tuple[dict[str, Any], list[str]]:
    """verl's keys with their values, and the native overrides."""
    given: dict[str, Any] = {}
    overrides = []
    for argument in arguments:
        key, equals, text = argument.lstrip("+").partition("=")
        if not equals:
            raise UserError(f"'{argument:.80}' is not an override. Give verl's key.path=value, without its command.")
        if not DIALECT.knows(key) and not key.startswith(FREE_FORM) and _is_native(key):
            overrides.append(argument)
            continue
        try:
            value, _ = parse_yaml(text)
        except yaml.YAMLError:
            raise UserError(f"{COMMAND_LINE}: the value of {key} cannot be read. Quote it.") from None
        section, _, name = key.rpartition(".")
        if section in FREE_FORM:
            given.setdefault(section, {})[name] = value
        else:
            given |= dict(_flattened({key: value}))
    return given, overrides


def _is_native(key: str) -> bool:
    """verl shares the names of three sections with us."""
    section, _, rest = key.partition(".")
    if section not in ("data", "algorithm", "critic") or not rest:
        return section in Config.model_fields
    return rest.partition(".")[0] in getattr(Config.model_fields[section].annotation, "model_fields", {})


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict) and f"{prefix}{key}" not in FREE_FORM:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _data(flat: Translation) -> None:
    flat.put("data.train", [{"path": path} for path in flat.required("data.train_files")], "data.train_files")
    flat.copy("data.prompt_key", "data.prompt_key")
    flat.copy("data.shuffle", "data.shuffle")
    flat.copy("data.max_prompt_tokens", "data.max_prompt_length")
    if flat["data.filter_overlong_prompts"]:
        flat.put("data.overlong", "drop")
        flat.ignore("data.truncation", because="no longer prompt is left")
    else:
        flat.put("data.overlong", "error" if flat["data.truncation"] == "error" else "truncate")
        if flat["data.truncation"] in ("left", "right"):
            flat.differs("data.truncation", how="a longer prompt loses its middle, and keeps its chat markers")
    if flat["data.apply_chat_template_kwargs"]:
        flat.copy("tokenizer.template_arguments", "data.apply_chat_template_kwargs")


def _sampling(flat: Translation) -> None:
    flat.copy("rollout.prompts_per_step", "data.train_batch_size")
    flat.copy("rollout.samples_per_prompt", f"{ROLLOUT}.n")
    flat.copy("rollout.max_new_tokens", "data.max_response_length")
    flat.copy("rollout.temperature", f"{ROLLOUT}.temperature")
    flat.copy("rollout.top_p", f"{ROLLOUT}.top_p")
    flat.copy("rollout.max_sequences", f"{ROLLOUT}.max_num_seqs")
    if flat[f"{ROLLOUT}.top_k"] > 0:
        flat.copy("rollout.top_k", f"{ROLLOUT}.top_k")
    if flat[f"{ACTOR}.ppo_mini_batch_size"] != flat["data.train_batch_size"]:
        flat.copy("train.mini_batch_prompts", f"{ACTOR}.ppo_mini_batch_size")
    flat.copy("train.epochs_per_rollout", f"{ACTOR}.ppo_epochs")
    if flat[f"{ACTOR}.use_dynamic_bsz"]:
        flat.copy("train.micro_batch_tokens", f"{ACTOR}.ppo_max_token_len_per_gpu")
    elif sequences := flat[f"{ACTOR}.ppo_micro_batch_size_per_gpu"]:
        flat.put_micro_batch(sequences * (flat["data.max_prompt_length"] + flat["data.max_response_length"]))


def _evaluation(flat: Translation) -> None:
    own = {name: f"{ROLLOUT}.val_kwargs.{name}" for name in ("do_sample", "n", "temperature", "top_p", "top_k")}
    if not flat["data.val_files"]:
        flat.ignore("trainer.test_freq", "data.val_max_samples", *own.values(), because="there are no data.val_files")
        return
    flat.put("data.eval", [{"path": path} for path in flat["data.val_files"]], "data.val_files")
    for path, key in ("data.eval_limit", "data.val_max_samples"), ("train.eval_every", "trainer.test_freq"):
        if flat[key] > 0:
            flat.copy(path, key)
    if flat[own["do_sample"]] and flat[own["temperature"]] > 0:
        for ours, theirs in ("samples", "n"), ("temperature", "temperature"), ("top_p", "top_p"):
            flat.copy(f"evaluation.{ours}", own[theirs])
        if flat[own["top_k"]] != flat[f"{ROLLOUT}.top_k"]:
            flat.differs(own["top_k"], how="evaluation samples with rollout.top_k")
    flat.ignore(*own.values(), because="evaluation is greedy")


def _rewards(flat: Translation) -> None:
    rewards: list[dict[str, Any]]
    if flat["reward_model.enable"]:
        source = "reward_model.model.path"
        rewards = [{"type": "model", "path": flat.required(source)}]
    elif flat["custom_reward_function.path"]:
        source = "custom_reward_function.path"
        function = f"{flat[source]}:{flat['custom_reward_function.name']}"
        rewards = [{"type": "python", "function": function, "arguments": flat["custom_reward_function.reward_kwargs"]}]
    else:
        source, column = "data.reward_fn_key", flat["data.reward_fn_key"]
        rewards = [
            {"type": "gsm8k", "strict": True, "only": {column: "openai/gsm8k"}},
            {"type": "math", "only": {column: _MATH}},
            {"type": "math", "name": "math_dapo", "weight": 2, "only": {column: _MATH_DAPO}},
        ]
        flat.differs(
            source,
            how="our own rules score GSM8K and the math sets, those of DAPO with 2 or 0 in place of 1 or -1. Rows of "
            "any other source need 'rewards'",
        )
    flat.put("rewards", rewards, source)
    unused = (key for key in DIALECT.read if key.startswith(("custom_reward", "reward_model.model", "data.reward")))
    flat.ignore(*unused, because=f"the reward comes from {source}")


def _overlong_penalty(flat: Translation) -> None:
    length = "reward_model.reward_kwargs.max_resp_len"
    if flat["reward_model.reward_manager"] == "dapo" and flat[f"{OVERLONG}.enable"]:
        if flat[length] not in (None, flat["data.max_response_length"]):
            flat.refuse(length, "must equal data.max_response_length, at which the penalty is full. Change it.")
        flat.put("scoring.overlong_buffer", flat.required(f"{OVERLONG}.len"), f"{OVERLONG}.len")
        flat.copy("scoring.overlong_penalty", f"{OVERLONG}.penalty_factor")
    flat.ignore(length, *(key for key in DIALECT.read if key.startswith(OVERLONG)), because="DAPO's penalty is off")


def _layout(flat: Translation, ranks: int | None) -> None:
    """Like FSDP over all ranks, as far as the weights allow."""
    tensor = f"{ROLLOUT}.tensor_model_parallel_size"
    if ranks is None:
        flat.differs(tensor, how="the layout is that of one device; convert with --ranks N to shard over N")
    elif ranks > 1:
        has_adapters = any("lora" in flat.settings.get(role, {}) for role in ("actor", "critic"))
        flat.put("parallel.sharding", ranks)
        flat.put("parallel.sharding_stage", 2 if has_adapters else 3)
        flat.put("parallel.rollout_tensor", math.gcd(flat.positive(tensor), ranks), tensor)
    flat.ignore(tensor, because="there is one rank")
    kinds = {"frozen": f"{REF}.fsdp_config.param_offload", "trained": f"{ACTOR}.fsdp_config.param_offload"}
    kinds["optimizer"] = f"{ACTOR}.fsdp_config.optimizer_offload"
    if offload := [kind for kind, key in kinds.items() if flat[key]]:
        flat.put("parallel.offload", offload)


def _trainer(flat: Translation) -> None:
    flat.copy("train.epochs", "trainer.total_epochs")
    flat.copy("train.steps", "trainer.total_training_steps")
    if flat["trainer.save_freq"] > 0:
        flat.copy("train.save_every", "trainer.save_freq")
        flat.put("train.keep_checkpoints", flat["trainer.max_actor_ckpt_to_keep"] or _NO_LIMIT)
    elif flat.is_given("trainer.save_freq"):
        flat.differs("trainer.save_freq", how="checkpoints are still written, as train.save_every says")
    flat.ignore("trainer.max_actor_ckpt_to_keep", because="trainer.save_freq is off")
    flat.copy("logging.name", "trainer.experiment_name")
    if "wandb" in flat.put_loggers("trainer.logger", silent=["console", "file"]):
        flat.copy("logging.project", "trainer.project_name")
