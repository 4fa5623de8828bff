"""What is particular to each of TRL's scripts.

Each function is given the rows of one pass over all devices, and returns how many updates a step makes.
"""

from typing import Any

from paddle_rl.config.translation import Translation

_LONGEST_PROMPT = 4096  # TRL has no limit, and we need one
_AGGREGATIONS = {
    "dapo": "token_mean",
    "bnpo": "token_mean",
    "cispo": "token_mean",
    "grpo": "sequence_mean",
    "dr_grpo": "fixed_length",
}
_MATH = {"type": "math"}
_REWARDS: dict[str, dict[str, Any]] = {
    "accuracy_reward": _MATH,
    "reasoning_accuracy_reward": _MATH,
    "think_format_reward": {"type": "regex", "pattern": r"(?s)\A<think>(?!.*<think>).*?</think>"},
    # Open R1's
    "accuracy": _MATH,
    "format": {"type": "regex", "pattern": r"(?sm)\A<think>\n.*?\n</think>\n<answer>\n.*?\n</answer>$"},
    "tag_count": {"type": "tag_count", "weight": 2.0},  # ours is worth a half
}


def grpo(flat: Translation, batch: int, *, has_rewards: bool) -> int:
    flat.copy("rollout.samples_per_prompt", "num_generations")
    flat.copy("rollout.max_new_tokens", "max_completion_length")
    for key in "temperature", "top_p", "repetition_penalty":
        flat.copy(f"rollout.{key}", key)
    if flat["top_k"] > 0:
        flat.copy("rollout.top_k", "top_k")
    if flat["chat_template_kwargs"]:
        flat.copy("tokenizer.template_arguments", "chat_template_kwargs")
    flat.copy("data.prompt_key", "dataset_prompt_column")
    flat.copy("data.shuffle", "shuffle_dataset")
    flat.put("data.max_prompt_tokens", flat["max_prompt_length"] or _LONGEST_PROMPT, "max_prompt_length")
    flat.put("data.overlong", "truncate" if flat["max_prompt_length"] else "error")
    if flat["max_prompt_length"]:
        flat.differs("max_prompt_length", how="a longer prompt loses its middle, not its start")
    if has_rewards:
        flat.ignore("reward_funcs", "reward_weights", "reward_model_name_or_path", because="'rewards' replaces them")
    else:
        _rewards(flat)
    _objective(flat)
    flat.put_micro_batch(
        flat["per_device_train_batch_size"] * ((flat["max_prompt_length"] or 512) + flat["max_completion_length"])
    )
    return _batches(flat, batch)


def _batches(flat: Translation, batch: int) -> int:
    samples, in_update = flat.positive("num_generations"), batch * flat.positive("gradient_accumulation_steps")
    key = "generation_batch_size" if flat["generation_batch_size"] else "steps_per_generation"
    drawn = flat["generation_batch_size"] or batch * (flat["steps_per_generation"] or 0) or in_update
    if drawn % in_update:
        flat.refuse(key, f"gives {drawn} responses, which are not whole updates of {in_update}. Change it.")
    if in_update % samples:
        flat.refuse(
            "num_generations",
            f"({samples}) does not divide the {in_update} responses of an update. Change gradient_accumulation_steps, "
            "or run or convert (--ranks N) for the number of devices that the config was made for.",
        )
    flat.put("rollout.prompts_per_step", drawn // samples, key)
    if drawn > in_update:
        flat.put("train.mini_batch_prompts", in_update // samples, key)
    flat.put("train.epochs_per_rollout", flat.positive("num_iterations"), "num_iterations")
    return drawn // in_update * flat["num_iterations"]


def _rewards(flat: Translation) -> None:
    model = flat["reward_model_name_or_path"]
    rewards: list[dict[str, Any]] = [{"type": "model", "path": model}] if model else []
    for name in flat["reward_funcs"]:
        if name not in _REWARDS and "." not in name:
            flat.refuse("reward_funcs", f"has '{name}', which we lack. Add 'rewards=[…]' to name all rewards our way.")
        rewards.append(
            {"name": name, **_REWARDS[name]}
            if name in _REWARDS
            else {"type": "python", "function": ":".join(name.rsplit(".", 1))}
        )
    if not rewards:
        flat.refuse("reward_funcs", "is empty. Name some, or add 'rewards=[{type: python, function: FILE.py:NAME}]'.")
    if own := [reward["name"] for reward in rewards if reward["type"] in ("math", "tag_count")]:
        flat.differs(
            "reward_funcs", how=f"our own rules stand in for {' and '.join(own)}; try them with paddle-rl score"
        )
    if "math" in (reward["type"] for reward in rewards):
        flat.put("data.label_key", "solution")
    weights = flat["reward_weights"] or [1.0] * len(rewards)
    if len(weights) != len(rewards):
        flat.refuse("reward_weights", f"has {len(weights)} weights for {len(rewards)} rewards. Give one for each.")
    weighted = [one | {"weight": weight * one.get("weight", 1)} for one, weight in zip(rewards, weights, strict=True)]
    flat.put("rewards", weighted, "reward_funcs")


def _objective(flat: Translation) -> None:
    loss = " ".join(flat["loss_type"] or ["dapo"])
    if loss not in _AGGREGATIONS:
        flat.refuse("loss_type", f"cannot be '{loss}'. It can be {', '.join(_AGGREGATIONS)}, or see algorithm.loss.")
    flat.put("algorithm.aggregation", _AGGREGATIONS[loss], "loss_type")
    if loss == "bnpo":
        flat.differs("loss_type", how="tokens are averaged over the whole update, as for dapo")
    high = flat["epsilon"] if flat["epsilon_high"] is None else flat["epsilon_high"]
    if loss == "cispo":  # where epsilon_high is the bound itself
        flat.put("algorithm.loss", "cispo")
        flat.put("algorithm.clip_low", 1.0)
        flat.put("algorithm.clip_high", high - 1, "epsilon_high")
    else:
        flat.put("algorithm.loss", "gspo" if flat["importance_sampling_level"] == "sequence" else "clipped")
        flat.copy("algorithm.clip_low", "epsilon")
        flat.put("algorithm.clip_high", high, "epsilon_high")
        flat.copy("algorithm.dual_clip", "delta")
    if flat["multi_objective_aggregation"] == "normalize_then_sum":
        flat.put("algorithm.estimator", "gdpo")
        flat.ignore("scale_rewards", because="each reward is normalised on its own")
    else:
        flat.put(
            "algorithm.estimator", "group_normalized" if flat["scale_rewards"] in ("group", True) else "group_mean"
        )
        flat.put("algorithm.whiten_rewards", flat["scale_rewards"] == "batch")
    flat.put("algorithm.kl_coef", flat["beta"] or 0.0, "beta")
    if flat["beta"]:
        flat.copy("algorithm.kl_ratio_weighted", "use_bias_correction_kl")
    flat.ignore("use_bias_correction_kl", because="beta is 0")
    flat.copy("algorithm.entropy_coef", "entropy_coef")
    flat.copy("algorithm.mask_truncated", "mask_truncated_completions")


def sft(flat: Translation, batch: int, *, has_rewards: bool) -> int:
    _examples(flat, batch, sequences=1)
    if flat["loss_type"] not in (None, ["nll"], ["chunked_nll"]):
        flat.refuse("loss_type", "can only be nll. Remove it.")
    if flat["dataset_text_field"] != "text":
        flat.copy("data.response_key", "dataset_text_field")
    if flat["eos_token"]:
        flat.put("tokenizer.stop_tokens", [flat["eos_token"]], "eos_token")
    if flat["chat_template_path"] and not flat["chat_template_path"].endswith((".jinja", ".j2")):
        flat.refuse("chat_template_path", "must be a Jinja file. For another model's tokenizer, set tokenizer.path.")
    flat.copy("tokenizer.chat_template", "chat_template_path")
    if flat["completion_only_loss"] is False:
        flat.refuse("completion_only_loss", "is false, but prompts are never learnt. Join the two in a 'text' column.")
    if not flat["assistant_only_loss"]:
        flat.differs("assistant_only_loss", how="of a conversation, only the assistant's turns are learnt")
    if flat["packing"]:
        flat.differs("packing", how="a batch counts examples, not packed rows, so raise train.batch_size to match")
    flat.ignore("shuffle_dataset", because="as there, every epoch is shuffled")
    return 1


def dpo(flat: Translation, batch: int, *, has_rewards: bool) -> int:
    _examples(flat, batch, sequences=2)
    losses = flat["loss_type"] or ["sigmoid"]
    given = flat["loss_weights"] or [1.0] * len(losses)
    weights = dict(zip(losses, given, strict=False))
    likelihood = weights.pop("sft", 0) + (flat["rpo_alpha"] or 0)
    if weights not in ({"sigmoid": 1}, {"ipo": 1}) or len(given) != len(losses):
        flat.refuse("loss_type", "can be sigmoid or ipo with the weight 1, and sft beside it. See preference.loss.")
    flat.put("preference.loss", "ipo" if "ipo" in weights else "dpo")
    flat.put("preference.beta", 0.1 if flat["beta"] is None else flat["beta"], "beta")
    if likelihood:
        flat.put("preference.likelihood_coef", likelihood, "loss_weights")
    if flat["max_prompt_length"]:
        flat.differs("max_prompt_length", how="only a prompt and its answer together are limited, by max_length")
    return 1


def _examples(flat: Translation, batch: int, sequences: int) -> None:
    flat.put("train.batch_size", batch * flat.positive("gradient_accumulation_steps"), "gradient_accumulation_steps")
    flat.put("data.max_example_tokens", 2**20 if flat.is_null("max_length") else flat["max_length"], "max_length")
    flat.put("data.overlong", "truncate")
    flat.put_micro_batch(flat["per_device_train_batch_size"] * sequences * flat["max_length"])
