"""verl's models, objective and optimisers as native settings."""

from paddle_rl.config.translation import Translation
from paddle_rl.config.verl.keys import ACTOR, DIALECT

# With whether verl whitens the advantages.
_ESTIMATORS = {
    "gae": ("gae", True),
    "grpo": ("group_normalized", False),
    "rloo": ("leave_one_out", False),
    "remax": ("greedy_baseline", False),
    "reinforce_plus_plus": ("reward_to_go", True),
    "reinforce_plus_plus_baseline": ("group_mean", True),
}
_AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "fixed_length",
}
_KL = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
_K3_BOUND = 10.0


def translate_model(flat: Translation, section: str, role: str) -> None:
    flat.put(f"{role}.path", flat.required(f"{section}.path"), f"{section}.path")
    flat.copy(f"{role}.recompute", f"{section}.enable_gradient_checkpointing")
    if flat[f"{section}.lora_rank"] > 0:
        modules = flat[f"{section}.target_modules"]
        flat.copy(f"{role}.lora.rank", f"{section}.lora_rank")
        flat.copy(f"{role}.lora.alpha", f"{section}.lora_alpha")
        flat.put(f"{role}.lora.target_modules", modules[0] if modules == ["all-linear"] else modules)
    flat.ignore(f"{section}.lora_alpha", f"{section}.target_modules", because="lora_rank is 0")


def translate_objective(flat: Translation) -> None:
    estimator, whitens = _ESTIMATORS[flat["algorithm.adv_estimator"]]
    if estimator == "group_normalized" and not flat["algorithm.norm_adv_by_std_in_grpo"]:
        estimator = "group_mean"
    flat.put("algorithm.name", "ppo" if estimator == "gae" else "grpo")
    flat.put("algorithm.estimator", estimator, "algorithm.adv_estimator")
    flat.put("algorithm.whiten_advantages", whitens)
    if estimator in ("gae", "reward_to_go"):
        flat.copy("algorithm.gamma", "algorithm.gamma")
    _optimizer(flat, ACTOR, "optimizer")
    if estimator == "gae":
        flat.copy("algorithm.gae_lambda", "algorithm.lam")
        flat.copy("algorithm.value_clip", "critic.cliprange_value")
        # verl counts from step 1, and trains the actor once the step has reached this number.
        flat.put("critic.warmup_steps", max(0, flat["trainer.critic_warmup"] - 1), "trainer.critic_warmup")
        translate_model(flat, "critic.model", "critic")
        _optimizer(flat, "critic", "critic.optimizer")
    of_others = "algorithm.norm_adv_by_std_in_grpo", "algorithm.gamma", "algorithm.lam", "trainer.critic_warmup"
    of_critic = (key for key in DIALECT.read if key.startswith("critic."))
    flat.ignore(*of_others, *of_critic, because="they are for another algorithm.adv_estimator")
    _loss(flat)
    _kl(flat)


def _loss(flat: Translation) -> None:
    mode = flat[f"{ACTOR}.policy_loss.loss_mode"]
    flat.put("algorithm.loss", "clipped" if mode == "vanilla" else mode)
    flat.put("algorithm.aggregation", _AGGREGATIONS[flat[f"{ACTOR}.loss_agg_mode"]])
    if mode == "gspo":  # which verl averages so, whatever is set
        flat.put("algorithm.aggregation", "sequence_mean")
    flat.copy("algorithm.clip_low", f"{ACTOR}.clip_ratio_low")
    flat.copy("algorithm.clip_high", f"{ACTOR}.clip_ratio_high")
    if mode == "cispo":  # where a bound of 10 stands for none
        flat.put("algorithm.clip_low", min(1.0, flat[f"{ACTOR}.clip_ratio_low"]))
    if mode == "vanilla":
        flat.copy("algorithm.dual_clip", f"{ACTOR}.clip_ratio_c")
    flat.ignore(f"{ACTOR}.clip_ratio_c", because="only the vanilla loss has it")
    flat.copy("algorithm.entropy_coef", f"{ACTOR}.entropy_coeff")


def _kl(flat: Translation) -> None:
    places = {
        "loss": (f"{ACTOR}.use_kl_loss", f"{ACTOR}.kl_loss_coef", f"{ACTOR}.kl_loss_type"),
        "reward": ("algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef", "algorithm.kl_penalty"),
    }
    used = [place for place, (switch, coefficient, _) in places.items() if flat[switch] and flat.peek(coefficient)]
    if len(used) > 1:
        flat.refuse("algorithm.use_kl_in_reward", "is set beside use_kl_loss, and there is one KL term. Choose one.")
    flat.put("algorithm.kl_coef", 0.0)
    for place in used:
        _, coefficient, kind = places[place]
        estimator = _KL.get(flat[kind], flat[kind])
        flat.copy("algorithm.kl_coef", coefficient)
        flat.put("algorithm.kl_in", place)
        flat.put("algorithm.kl_estimator", estimator)
        if estimator == "k3":
            flat.put("algorithm.kl_max", _K3_BOUND)
        if (place, estimator) == ("loss", "k1"):
            flat.differs(kind, how="k1 is weighted by the probability ratio, or its gradient would average to zero")
    flat.ignore(*places["loss"][1:], *places["reward"][1:], because="that KL term is off")


def _optimizer(flat: Translation, section: str, ours: str) -> None:
    for name in "lr", "weight_decay", "betas":
        flat.copy(f"{ours}.{name}", f"{section}.optim.{name}")
    flat.copy(f"{ours}.max_grad_norm", f"{section}.grad_clip")
    flat.copy(f"{ours}.schedule", f"{section}.optim.lr_scheduler_type")
    steps, ratio, floor = (
        f"{section}.optim.{name}" for name in ("lr_warmup_steps", "lr_warmup_steps_ratio", "min_lr_ratio")
    )
    # Both are stated, so that the critic inherits neither from the actor.
    flat.put(f"{ours}.warmup_steps", max(0, flat[steps]), steps)
    flat.put(f"{ours}.warmup_ratio", flat[ratio] if flat[steps] < 0 else 0.0, ratio)
    if flat[f"{section}.optim.lr_scheduler_type"] == "cosine":
        flat.copy(f"{ours}.min_lr_ratio", floor)
    flat.ignore(ratio, floor, because="the other settings of the schedule leave them no part")
