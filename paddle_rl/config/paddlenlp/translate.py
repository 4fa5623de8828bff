"""A flat PaddleNLP config as native settings. Its defaults are PaddleNLP's wherever they shape the result."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from paddle_rl.config.paddlenlp import keys, objective
from paddle_rl.config.schema import Config
from paddle_rl.config.translation import Translation, split_arguments

_CORRECT_SCORE = 3  # what PaddleNLP counts as a right answer from a server
_NO_LIMIT = 1_000_000
_OFFLOADS = {"freeze_model": "frozen", "train_model": "trained", "optimizer": "optimizer"}
_STAGES = {"stage1": 1, "stage2": 2, "stage3": 3}


def is_paddlenlp(settings: Mapping[str, Any], arguments: Iterable[str]) -> bool:
    """A config with our sections stays native, even with a key of theirs by mistake."""
    given, ours = (settings or split_arguments(arguments, keys.DIALECT)[0]).keys(), Config.model_fields.keys()
    return "stages" not in given and bool(given & (keys.ALL - ours)) and not given & (ours - keys.ALL)


def translate(
    settings: Mapping[str, Any], origins: Mapping[str, str], arguments: Iterable[str], ranks: int | None
) -> tuple[Translation, list[str]]:
    """Also returns the native overrides among the arguments. `ranks` is the size of the job, where that is known."""
    options, overrides = split_arguments(arguments, keys.DIALECT)
    flat = Translation(keys.DIALECT, settings, origins, options)
    _run(flat)
    _precision(flat)
    _models(flat)
    _data(flat)
    _rewards(flat)
    replicas = _layout(flat, ranks)
    _offload(flat)
    updates = objective.translate_batches(flat, replicas)
    objective.translate_sampling(flat)
    objective.translate_objective(flat)
    objective.translate_optimizers(flat, updates)
    _length_and_saving(flat, updates)
    _evaluation(flat, updates)
    _logging(flat, updates)
    flat.finish()
    return flat, overrides


def _run(flat: Translation) -> None:
    flat.put("output_dir", flat.required("output_dir"), "output_dir")
    flat.copy("seed", "seed")
    flat.copy("resume_from", "resume_from_checkpoint")
    if flat["overwrite_output_dir"]:
        flat.put("overwrite", True)
    if flat["device"] != "auto":
        flat.copy("device", "device")
    if not flat["do_train"]:
        flat.refuse("do_train", "is false. Set it to true, or evaluate with `paddle-rl eval`.")
    if flat["autotuner_benchmark"]:
        flat.refuse("autotuner_benchmark", "is not supported. Run `paddle-rl check CONFIG --steps 5` instead.")


def _precision(flat: Translation) -> None:
    if flat["bf16"] and flat["fp16"]:
        flat.refuse("fp16", "and bf16 are both set. Choose one.")
    if flat["bf16"]:
        flat.put("dtype", "bfloat16")
    elif flat["fp16"]:
        flat.put("dtype", "float16")
    else:
        flat.put("dtype", "float32")
    details = "use_fp32_compute", "amp_master_grad", "amp_custom_black_list", "amp_custom_white_list"
    if flat["bf16"] or flat["fp16"]:
        if flat["fp16_opt_level"] != "O2":
            flat.differs("fp16_opt_level", how="as under O2, the model runs in 16 bits and has float32 master weights")
        how = "log-probabilities, losses and updates are always float32, and the model 16-bit"
        flat.differs(*filter(flat.is_given, details), how=how)
    flat.ignore("fp16_opt_level", *details, because="without bf16 or fp16 everything is float32")


def _models(flat: Translation) -> None:
    flat.put("actor.path", flat.required("actor_model_name_or_path"), "actor_model_name_or_path")
    flat.copy("actor.recompute", "recompute")
    if flat["rl_algorithm"] == "ppo":
        flat.copy("critic.path", "critic_model_name_or_path")
        flat.copy("critic.recompute", "critic_recompute" if flat.is_given("critic_recompute") else "recompute")
    for role in "actor", "reward", "critic":
        if flat[f"{role}_tokenizer_alpha"]:
            flat.refuse(f"{role}_tokenizer_alpha", "is not supported: text is always tokenised one way. Remove it.")


def _data(flat: Translation) -> None:
    flat.put("data.train", flat.required("train_datasets"), "train_datasets")
    flat.copy("data.prompt_key", "prompt_key")
    flat.put("data.chat", False)
    flat.copy("data.shuffle", "dataloader_shuffle")
    room = flat["max_length"] - flat["max_dec_len"]
    if room < 1:
        flat.refuse("max_length", f"({flat['max_length']}) leaves no room for a prompt beside max_dec_len. Raise it.")
    if room < flat["max_prompt_len"]:
        flat.differs("max_length", how=f"prompts are held to {room} tokens, so that every response has max_dec_len")
    flat.put("data.max_prompt_tokens", min(room, flat["max_prompt_len"]), "max_prompt_len")
    flat.put("data.overlong", "truncate")
    flat.differs("max_prompt_len", how="a longer prompt loses its middle, not the assistant's header at its end")
    if flat.is_given("dataloader_drop_last"):
        flat.differs("dataloader_drop_last", how="every step is full, and an epoch's last prompts open the next one")


def _rewards(flat: Translation) -> None:
    reward: dict[str, Any]
    if flat["use_rule_reward"]:
        reward, source = {"type": "gsm8k", "strict": True}, "use_rule_reward"
        flat.differs(source, how="answers are compared as numbers, so '#### 18.0' and '#### $18' match 18")
    elif flat["use_rm_server"]:
        source = "reward_server"
        reward = {"type": "server", "url": flat.required(source), "correct_at": _CORRECT_SCORE}
    else:
        source = "reward_model_name_or_path"
        if not flat[source]:
            flat.refuse(source, "is empty, and use_rule_reward and use_rm_server are false. Choose a reward.")
        reward = {"type": "model", "path": flat[source], "split": flat["eval_mode"] != "single"}
        flat.differs(source, how="the model scores the conversation in its own chat template, if it has one")
    flat.put("rewards", [reward], source)
    if reward["type"] != "model":
        flat.copy("data.label_key", "response_key")
    unused = "use_rm_server", "reward_server", "reward_model_name_or_path", "response_key"
    flat.ignore(*unused, because=f"the reward comes from {source}")
    flat.ignore("eval_mode", because="the critic scores in its training layout")


def _layout(flat: Translation, ranks: int | None) -> int:
    """Translates the parallel layout, and returns the number of data-parallel replicas."""
    tensor, pipeline = max(1, flat["tensor_parallel_degree"]), max(1, flat["pipeline_parallel_degree"])
    replicas = max(1, (ranks or 1) // (tensor * pipeline))
    flat.put("parallel.tensor", tensor, "tensor_parallel_degree")
    flat.put("parallel.pipeline", pipeline, "pipeline_parallel_degree")
    if tensor > 1:
        flat.copy("parallel.sequence", "sequence_parallel")
    flat.ignore("sequence_parallel", because="there is no tensor parallelism")
    if flat["rollout_tensor_parallel_degree"] > 0:
        flat.copy("parallel.rollout_tensor", "rollout_tensor_parallel_degree")
    stages = [_STAGES[word] for word in flat.words("sharding", [*_STAGES, "offload"]) if word in _STAGES]
    if len(stages) > 1:
        flat.refuse("sharding", "names several stages. Choose one.")
    if not stages:
        flat.ignore("sharding_parallel_degree", because="'sharding' names no stage")
        return replicas
    degree = flat["sharding_parallel_degree"]
    if degree < 1 and ranks is None:
        flat.differs("sharding_parallel_degree", how="-1 depends on the job's size, so convert with --ranks N to shard")
    if degree < 1:
        degree = replicas
    if degree > 1:
        flat.put("parallel.sharding", degree, "sharding_parallel_degree")
        flat.put("parallel.sharding_stage", stages[0], "sharding")
    return replicas


def _offload(flat: Translation) -> None:
    # PaddleNLP's help names the last two, and they match nothing there.
    words = flat.words("offload_level", [*_OFFLOADS, "eval", "reward"])
    if flat["offload_optim"] or "offload" in flat["sharding"]:
        words = [*words, "optimizer"]
    flat.put("parallel.offload", [ours for theirs, ours in _OFFLOADS.items() if theirs in words], "offload_level")
    if {"eval", "reward"} & set(words):
        flat.differs("offload_level", how="'eval' and 'reward' offload nothing, as there; 'freeze_model' does")


def _steps(flat: Translation, key: str, updates: int) -> int:
    return math.ceil(flat.positive(key) / updates)


def _length_and_saving(flat: Translation, updates: int) -> None:
    if flat["max_steps"] > 0:
        flat.put("train.steps", _steps(flat, "max_steps", updates), "max_steps")
        flat.ignore("num_train_epochs", because="max_steps decides the run's length")
    else:
        flat.copy("train.epochs", "num_train_epochs")
    if updates > 1:
        counts = filter(flat.is_given, ("max_steps", "save_steps", "eval_steps", "logging_steps", "warmup_steps"))
        flat.differs(*counts, how=f"a step here is a rollout with its {updates} updates, so counts are divided by that")
    if flat["save_strategy"] == "steps":
        flat.put("train.save_every", _steps(flat, "save_steps", updates), "save_steps")
    elif flat["save_strategy"] == "no":
        flat.put("train.save_every", _NO_LIMIT)
    else:
        flat.differs("save_strategy", how="checkpoints are counted in steps (train.save_every), not in epochs")
    flat.ignore("save_steps", because="save_strategy is not 'steps'")
    limit = flat["save_total_limit"] or 0
    flat.put("train.keep_checkpoints", limit if limit > 0 else _NO_LIMIT, "save_total_limit")
    flat.put("train.save_optimizer", not flat["ignore_save_lr_and_optim"])


def _evaluation(flat: Translation, updates: int) -> None:
    strategy = flat.peek("evaluation_strategy")
    evaluates = strategy != "no" if flat["do_eval"] is None else flat["do_eval"]
    if evaluates:
        strategy = flat["evaluation_strategy"] if flat.is_given("evaluation_strategy") else "steps"
        flat.put("data.eval", flat.required("eval_datasets"), "eval_datasets")
        if strategy == "steps":
            key = "eval_steps"
            if flat.is_given("logging_steps") and not flat.is_given("eval_steps"):
                key = "logging_steps"
            every = _steps(flat, key, updates) if flat[key] else math.ceil(500 / updates)
            flat.put("train.eval_every", every, key)
        elif strategy == "epoch":
            flat.differs("evaluation_strategy", how="evaluations are counted in steps (train.eval_every), not epochs")
    flat.ignore("eval_datasets", "evaluation_strategy", "eval_steps", because="no evaluation uses them")
    stops_early, loads_best = flat["early_stopping"], flat["load_best_model_at_end"]  # read, so both are mapped
    if stops_early or loads_best:
        if not evaluates or strategy != "steps":
            key = "early_stopping" if stops_early else "load_best_model_at_end"
            flat.refuse(key, "needs evaluations during training. Set do_eval, and evaluation_strategy to steps.")
        metric = flat["metric_for_best_model"] or "reward"
        flat.put("train.best.metric", "eval/accuracy" if metric.endswith("accuracy") else "eval/mean")
        flat.put("train.best.mode", "max" if flat["greater_is_better"] else "min")
        flat.copy("train.best.as_final", "load_best_model_at_end")
    if stops_early:
        flat.copy("train.best.patience", "early_stopping_patience")
        flat.copy("train.best.threshold", "early_stopping_threshold")
    unused = "early_stopping_patience", "early_stopping_threshold", "metric_for_best_model", "greater_is_better"
    flat.ignore(*unused, because="early_stopping is off")


def _logging(flat: Translation, updates: int) -> None:
    flat.words("report_to", ["visualdl", "tensorboard", "wandb", "all", "none"])
    if flat.put_loggers("report_to", silent=["none"]):
        flat.copy("logging.dir", "logging_dir")
    flat.ignore("logging_dir", because="there is no logger")
    flat.copy("logging.name", "run_name")
    if flat["logging_steps"]:
        flat.put("logging.every", _steps(flat, "logging_steps", updates), "logging_steps")
    flat.put("logging.progress_bar", not flat["disable_tqdm"])
