"""PaddleNLP's batch sizes, sampling, objective and optimiser as native settings."""

import math
from typing import Any, NamedTuple

from paddle_rl.config.optimizer import OptimizerConfig
from paddle_rl.config.translation import Translation

_UNLIMITED_ROUNDS = 1000
_CRITIC_OVERRIDES = ("learning_rate", "min_learning_rate", "weight_decay", "lr_scheduler_type", "warmup_ratio")


class _Setting(NamedTuple):
    value: Any
    source: str | None  # the flat key that it came from


def translate_batches(flat: Translation, replicas: int) -> int:
    """Translates batch sizes, and returns the updates in one rollout, each of which PaddleNLP counts as a step."""
    prompts = flat.positive("global_batch_size")
    if flat.is_given("per_device_prompt_batch_size") and not flat.is_given("global_batch_size"):
        prompts = flat.positive("per_device_prompt_batch_size") * replicas
        flat.differs(
            "per_device_prompt_batch_size", how=f"read as in early versions, it gives {prompts} prompts a step"
        )
    flat.ignore("per_device_prompt_batch_size", because="global_batch_size decides the prompts of a step")
    flat.put("rollout.prompts_per_step", prompts, "global_batch_size")
    mini = flat["global_mini_batch_size"] if flat["global_mini_batch_size"] > 0 else prompts
    if mini > prompts:
        flat.refuse("global_mini_batch_size", f"is above global_batch_size ({prompts}). Lower it.")
    updates = math.ceil(prompts / mini)
    # There the rollout is repeated update_iters times and then cut into as many updates as without the repeats.
    repeats = flat.peek("update_iters")
    if updates == 1 and repeats > 1:
        flat.ignore("update_iters", because="there it only recomputes the same gradient (see train.epochs_per_rollout)")
    elif flat.positive("update_iters") > 1:
        if prompts % (mini * repeats) and mini * repeats % prompts:
            flat.refuse("update_iters", "gives overlapping updates. Set it to 1, and see train.epochs_per_rollout.")
        flat.put("train.epochs_per_rollout", min(repeats, updates), "update_iters")
        mini = min(mini * repeats, prompts)
    if mini < prompts:
        flat.put("train.mini_batch_prompts", mini, "global_mini_batch_size")
    tokens = flat.positive("per_device_train_batch_size") * (flat["max_prompt_len"] + flat["max_dec_len"])
    flat.put_micro_batch(tokens)
    return updates


def translate_sampling(flat: Translation) -> None:
    flat.copy("rollout.samples_per_prompt", "rollout_n")
    flat.copy("rollout.max_new_tokens", "max_dec_len")
    flat.put("rollout.min_new_tokens", min(flat["min_dec_len"], flat["max_dec_len"]), "min_dec_len")
    for key in "temperature", "top_p", "repetition_penalty":
        flat.copy(f"rollout.{key}", key)
    flat.copy("rollout.max_sequences", "rollout_max_num_seqs")
    if flat["rollout_quant_type"]:
        flat.refuse(
            "rollout_quant_type", "is not supported: samples come from the weights that are trained. Remove it."
        )
    if flat["eos_token"]:
        flat.put("tokenizer.stop_tokens", [flat["eos_token"]], "eos_token")
        flat.differs("eos_token", how="the model's own stop tokens end a response too")


def translate_objective(flat: Translation) -> None:
    flat.copy("algorithm.name", "rl_algorithm")
    for side in "low", "high":
        own = f"clip_range_ratio_{side}"
        flat.copy(f"algorithm.clip_{side}", own if flat.is_given(own) else "clip_range_ratio")
    flat.ignore("clip_range_ratio", because="both of its bounds are set")
    flat.copy("algorithm.policy_coef", "pg_loss_coeff")
    flat.copy("algorithm.entropy_coef", "entropy_coeff")
    if flat["ptx_coeff"]:
        flat.refuse("ptx_coeff", "is not supported: there is no pre-training loss. Set it to 0.")
    one_by_one = flat["per_device_train_batch_size"] == 1
    flat.put("algorithm.aggregation", "sequence_mean" if one_by_one else "token_mean")
    if not one_by_one:
        flat.differs("per_device_train_batch_size", how="losses are averaged over the tokens of a whole update")
    if flat["rl_algorithm"] == "grpo":
        _kl_in_loss(flat)
    else:
        _kl_in_reward(flat)
    if flat["enable_overlong_reward_buffer"] and flat["overlong_penalty_factor"]:
        flat.copy("scoring.overlong_buffer", "overlong_reward_buffer")
        flat.copy("scoring.overlong_penalty", "overlong_penalty_factor")
    flat.ignore("overlong_reward_buffer", "overlong_penalty_factor", because="the length penalty is off")
    if flat["dynamic_sampling"]:
        prompts = flat.settings["rollout"]["prompts_per_step"]
        each = flat["global_gen_batch_size"] if flat["global_gen_batch_size"] > 0 else prompts
        rounds = _UNLIMITED_ROUNDS
        if flat["max_gen_batches"] > 0:
            rounds = math.ceil(flat["max_gen_batches"] * each / prompts)
        flat.put("algorithm.dynamic_sampling_rounds", max(1, rounds - 1), "dynamic_sampling")
        flat.differs("dynamic_sampling", how=f"after {max(2, rounds)} rounds a step trains on the groups that it has")
    flat.ignore("max_gen_batches", "global_gen_batch_size", because="dynamic_sampling is off")


def _kl_in_loss(flat: Translation) -> None:
    flat.copy("algorithm.kl_coef", "kl_loss_coeff")
    if flat["kl_loss_coeff"]:
        flat.copy("algorithm.kl_max", "clip_range_score")
    flat.ignore("clip_range_score", because="under GRPO it bounds only the KL term, which is off")
    flat.ignore("kl_coeff", "normalize_reward", "normalize_advantage", because="unused in PaddleNLP's GRPO too")


def _kl_in_reward(flat: Translation) -> None:
    flat.copy("algorithm.kl_coef", "kl_coeff")
    flat.copy("scoring.clip", "clip_range_score")
    if flat["normalize_reward"]:
        flat.put("scoring.normalize", True, "normalize_reward")
        flat.differs("normalize_reward", how="scores are clipped before they are normalised, not after")
    flat.ignore("kl_loss_coeff", because="it is for GRPO only")
    if flat["rl_algorithm"] == "ppo":
        flat.put("algorithm.gae_lambda", 1.0)
        flat.copy("algorithm.value_clip", "clip_range_value")
        flat.copy("algorithm.whiten_advantages", "normalize_advantage")
    flat.ignore("normalize_advantage", because="REINFORCE++ always whitens its advantages")


def translate_optimizers(flat: Translation, updates: int) -> None:
    actor = _optimizer(flat, updates, {})
    for name, (value, key) in actor.items():
        flat.put(f"optimizer.{name}", value, key)
    if flat["rl_algorithm"] == "ppo":
        own = {key: f"critic_{key}" for key in _CRITIC_OVERRIDES if flat.is_given(f"critic_{key}")}
        critic = _optimizer(flat, updates, own)
        unset = _Setting(None, None)
        if any(critic.get(name, unset).value != actor.get(name, unset).value for name in actor | critic):
            # The critic inherits what it leaves out, so it must undo each setting that only the actor has.
            defaults = {name: _Setting(OptimizerConfig.model_fields[name].default, None) for name in actor}
            for name, (value, source) in (defaults | critic).items():
                flat.put(f"critic.optimizer.{name}", value, source)
    else:
        critic_keys = (f"critic_{key}" for key in (*_CRITIC_OVERRIDES, "model_name_or_path", "recompute"))
        flat.ignore(*critic_keys, "clip_range_value", because="only PPO has a critic")
    flat.ignore(
        *(prefix + key for key in ("warmup_ratio", "min_learning_rate") for prefix in ("", "critic_")),
        "warmup_steps",
        "decay_steps",
        because="the schedule has no such phase, or warmup_steps takes precedence",
    )


def _optimizer(flat: Translation, updates: int, own: dict[str, str]) -> dict[str, _Setting]:
    """The native keys of one optimiser. `own` names the flat keys that replace the actor's."""

    def read(key: str) -> _Setting:
        source = own.get(key, key)
        return _Setting(flat[source], source)

    schedule = read("lr_scheduler_type")
    lr = read("learning_rate")
    result = {
        "lr": lr,
        "schedule": _Setting(schedule.value.removesuffix("_with_warmup"), schedule.source),
        "betas": _Setting([flat["adam_beta1"], flat["adam_beta2"]], "adam_beta1"),
        "eps": read("adam_epsilon"),
        "weight_decay": read("weight_decay"),
        "max_grad_norm": _Setting(flat["max_grad_norm"] if flat["max_grad_norm"] > 0 else None, "max_grad_norm"),
    }
    if schedule.value != "constant":  # which has no warm-up there
        if flat["warmup_steps"] > 0:
            result["warmup_steps"] = _Setting(math.ceil(flat["warmup_steps"] / updates), "warmup_steps")
        else:
            result["warmup_ratio"] = read("warmup_ratio")
    if schedule.value in ("linear", "cosine"):
        floor = read("min_learning_rate")
        if floor.value and lr.value:
            result["min_lr_ratio"] = _Setting(floor.value / lr.value, floor.source)
        if flat["decay_steps"] > 0:
            result["decay_steps"] = _Setting(math.ceil(flat["decay_steps"] / updates), "decay_steps")
    return result
