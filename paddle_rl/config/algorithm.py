"""The algorithm: a preset, and the independent parts that it is made of."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from paddle_rl.config.section import Section
from paddle_rl.errors import did_you_mean

GROUP_ESTIMATORS = ("group_normalized", "group_mean", "leave_one_out", "gdpo")
DISCOUNTED_ESTIMATORS = ("reward_to_go", "greedy_baseline", "gae")
ESTIMATORS = (*GROUP_ESTIMATORS, *DISCOUNTED_ESTIMATORS, "constant")
CLIPPED_LOSSES = ("clipped", "sequence_clipped", "gspo")
LOSSES = (*CLIPPED_LOSSES, "cispo", "likelihood", "dppo")
_IMPORTANCE_BOUNDS = {"token_mask": (0.5, 5.0), "response_mask": (0.0, 3.0)}

_KL_IN_REWARD = {"kl_in": "reward", "kl_estimator": "k1"}

# How each preset differs from the fields' defaults, which are GRPO's.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"estimator": "group_mean", "aggregation": "fixed_length", "kl_coef": 0.0},
    "dapo": {"clip_high": 0.28, "dual_clip": 10.0, "dynamic_sampling_rounds": 10, "kl_coef": 0.0},
    "gspo": {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "aggregation": "sequence_mean", "kl_coef": 0.0},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0, "kl_coef": 0.0},
    "gdpo": {"estimator": "gdpo"},
    "sparse_grpo": {"keep": "random", "drop_zero_advantage": True, "kl_coef": 0.0},
    "rloo": {
        "estimator": "leave_one_out",
        "loss": "sequence_clipped",
        "aggregation": "sequence_mean",
        "kl_coef": 0.01,
        **_KL_IN_REWARD,
    },
    "raft": {
        "estimator": "constant",
        "keep": "best",
        "loss": "likelihood",
        "aggregation": "sequence_sum",
        "kl_coef": 0.01,
        **_KL_IN_REWARD,
    },
    "remax": {"estimator": "greedy_baseline", "kl_coef": 0.01, **_KL_IN_REWARD},
    "reinforce": {"estimator": "reward_to_go", "whiten_advantages": True, "kl_coef": 0.01, **_KL_IN_REWARD},
    "reinforce_plus_plus": {"estimator": "reward_to_go", "whiten_advantages": True, **_KL_IN_REWARD},
    "reinforce_plus_plus_baseline": {"estimator": "group_mean", "whiten_advantages": True, "kl_estimator": "k2"},
    "ppo": {"estimator": "gae", "whiten_advantages": True, **_KL_IN_REWARD},
}


class AlgorithmConfig(Section):
    """A preset and changes to it. The defaults here are those of `grpo`; docs/algorithms.md has the other presets'."""

    name: str = "grpo"
    """The preset: grpo, dr_grpo, dapo, gspo, cispo, gdpo, sparse_grpo, rloo, raft, remax, reinforce,
    reinforce_plus_plus, reinforce_plus_plus_baseline or ppo."""

    estimator: str = "group_normalized"
    """How rewards become advantages: group_normalized, group_mean, leave_one_out, gdpo, reward_to_go,
    greedy_baseline, gae, constant, or your own as `file.py:name`."""
    estimator_uses_critic: bool = False
    """Train a critic and hand its values to your own estimator. `gae` always has one."""
    gamma: float = Field(1.0, ge=0, le=1)
    """Discount per token, for reward_to_go, greedy_baseline and gae."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """GAE's λ: at 0 the critic is trusted after one token, at 1 it is only a baseline."""
    whiten_rewards: bool = False
    """Bring the step's scores to mean 0 and deviation 1, before any KL is taken off."""
    whiten_advantages: bool = False
    """Bring advantages to mean 0 and deviation 1 over all tokens of the step."""

    loss: str = "clipped"
    """The policy loss: clipped, sequence_clipped, gspo, cispo, likelihood, dppo, or your own as `file.py:name`."""
    clip_low: float = Field(0.2, ge=0, le=1)
    """The probability ratio is clipped from below at 1 − clip_low."""
    clip_high: float = Field(0.2, ge=0)
    """The probability ratio is clipped from above at 1 + clip_high."""
    dual_clip: float | None = Field(None, gt=1)
    """Where the advantage is negative, a ratio above this gives no gradient."""
    dppo_delta: float = Field(0.2, gt=0, le=1)
    """dppo: a token gives no gradient once its probability is this far from the sampler's, the way its advantage
    points."""
    dppo_coef: float = Field(0.001, ge=0)
    """dppo: the weight of the squared log-ratio to the sampler."""
    correction: Literal["decoupled", "token_mask", "response_mask", "none"] | None = None
    """How tokens that older weights drew are weighed: by the trainer's probability over the sampler's (decoupled), or
    by that ratio of the token or of the response, and zero outside the bounds. By default token_mask if samples can
    be stale. `none` is for a loss of your own."""
    importance_low: float | None = Field(None, ge=0, lt=1)
    """The lower bound: by default 0.5 for a token, and 0 for a response."""
    importance_high: float | None = Field(None, gt=1)
    """The upper bound: by default 5 for a token, and 3 for a response."""
    importance_cap: float | None = Field(None, ge=1)
    """Weigh each token by the trainer's probability over the sampler's, up to this cap. For low precision."""
    aggregation: Literal["token_mean", "sequence_mean", "sequence_sum", "fixed_length"] = "token_mean"
    """How token losses become one number: their mean; the mean of each response's mean, or of its sum; or that sum
    over `rollout.max_new_tokens`."""
    policy_coef: float = Field(1.0, gt=0)
    """Weight of the policy loss."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
    value_coef: float = Field(1.0, gt=0)
    """Weight of the critic's loss."""
    value_clip: float | None = Field(0.2, gt=0)
    """How far a value may move from its estimate at the time of the rollout before it gives no gradient."""

    kl_coef: float = Field(0.001, ge=0)
    """Weight of the KL divergence from the reference model. At 0 no reference is loaded."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Whether the KL is a term of the loss or is taken off each token's reward."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """With d = log π − log π_ref: d, d²/2, or exp(−d) + d − 1."""
    kl_max: float | None = Field(None, gt=0)
    """Bound on the size of one token's KL estimate."""
    kl_ratio_weighted: bool = False
    """Multiply KL in the loss by the probability ratio, as TRL's `use_bias_correction_kl` does. k1 always is."""
    kl_target: float | None = Field(None, gt=0)
    """Adapt the coefficient, starting from `kl_coef`, until a response's summed KL is this on average."""
    kl_horizon: int = Field(10_000, ge=1)
    """Responses over which the adaptive coefficient changes by about a fifth, at most."""

    keep: Literal["all", "best", "random"] = "all"
    """Which responses of a group are trained on: all, the one with the best reward, or a random one."""
    drop_zero_advantage: bool = False
    """Take responses whose advantage is zero out of the update, its denominator included."""
    mask_truncated: bool = False
    """Take responses that were cut off out of the update. Their rewards still count in baselines."""
    dynamic_sampling_rounds: int = Field(0, ge=0)
    """Replace groups whose rewards, penalties aside, are all equal with new prompts, in at most this many rounds."""
    resample_below: int | None = Field(None, ge=2)
    """Draw a response again if it has fewer tokens than this, its stop token included."""
    resample_rounds: int = Field(3, ge=1)
    """How often a short response is drawn again before it is accepted."""

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def needs_critic(self) -> bool:
        return self.estimator == "gae" or self.estimator_uses_critic

    @property
    def needs_entropy_gradient(self) -> bool:
        return self.entropy_coef != 0 or self.loss not in LOSSES  # a user's loss is handed the entropy

    @property
    def importance_bounds(self) -> tuple[float, float]:
        low, high = _IMPORTANCE_BOUNDS[self.correction or "token_mask"]
        return low if self.importance_low is None else self.importance_low, self.importance_high or high

    def correction_for(self, *, may_be_stale: bool) -> str:
        if self.correction:
            return self.correction
        return "token_mask" if may_be_stale and self.loss != "dppo" else "none"

    @property
    def default_samples_per_prompt(self) -> int:
        return 8 if self._part_that_compares() or self.estimator not in ESTIMATORS else 1

    def check_group_size(self, samples_per_prompt: int) -> None:
        if samples_per_prompt < 2 and (part := self._part_that_compares()):
            raise ValueError(
                f"algorithm '{self.name}' ({part}: {getattr(self, part)}) compares the responses to one prompt, so "
                "with only one it learns nothing. Set rollout.samples_per_prompt to 2 or more."
            )

    def _part_that_compares(self) -> str | None:
        """The key, if any, whose setting needs several responses to one prompt."""
        if self.estimator in GROUP_ESTIMATORS:
            return "estimator"
        if self.keep != "all":
            return "keep"
        return "dynamic_sampling_rounds" if self.dynamic_sampling_rounds else None

    def refuse_changed(self, *keys: str, because: str) -> None:
        """As for any section, but the default is the preset's."""
        for key in keys:
            if getattr(self, key) != PRESETS[self.name].get(key, type(self).model_fields[key].default):
                raise ValueError(f"'{key}' has no effect {because}. Remove it.")

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"name": given}
        if not isinstance(given, Mapping) or not isinstance(given.get("name"), str):
            return given
        name = given["name"].lower()
        return {**PRESETS.get(name, {}), **given, "name": name}

    @field_validator("name")
    @classmethod
    def _known_preset(cls, name: str) -> str:
        if name not in PRESETS:
            raise ValueError(f"'{name}' is not one of {', '.join(PRESETS)}.{did_you_mean(name, PRESETS)}")
        return name

    @field_validator("estimator", "loss")
    @classmethod
    def _known_function(cls, name: str, info: ValidationInfo) -> str:
        known = ESTIMATORS if info.field_name == "estimator" else LOSSES
        if name not in known and ":" not in name:
            raise ValueError(f"'{name}' is not one of {', '.join(known)}, or file.py:name.{did_you_mean(name, known)}")
        return name

    @model_validator(mode="after")
    def _check_estimator(self) -> "AlgorithmConfig":
        because = f"with the estimator '{self.estimator}'"
        if self.estimator in ESTIMATORS:
            self.refuse_changed("estimator_uses_critic", because=because)
            if self.estimator != "gae":
                self.refuse_changed("gae_lambda", because=because)
            if self.estimator not in DISCOUNTED_ESTIMATORS:
                self.refuse_changed("gamma", because=because)
        if not self.needs_critic:
            self.refuse_changed("value_coef", "value_clip", because="without a critic")
        if self.estimator in ("gae", "constant"):
            self.refuse_changed("drop_zero_advantage", because=because)
        if self.estimator in ("group_normalized", "constant") and not (self.kl_coef and self.kl_in == "reward"):
            self.refuse_changed("whiten_rewards", because=because)
        if self.estimator == "gdpo":
            self.refuse_changed("whiten_rewards", "kl_in", because=because)
        if self.drop_zero_advantage and self.kl_coef and self.kl_in == "reward":
            raise ValueError("With KL in the reward no advantage is zero. Set drop_zero_advantage: false.")
        if self.estimator == "constant" and self.keep != "best":
            raise ValueError("The estimator 'constant' ignores rewards, so nothing would be learnt. Set keep: best.")
        if self.estimator == "constant" and self.whiten_advantages:
            raise ValueError("Whitening makes constant advantages zero. Set whiten_advantages: false.")
        return self

    @model_validator(mode="after")
    def _check_loss(self) -> "AlgorithmConfig":
        because = f"with the loss '{self.loss}'"
        if self.loss == "dppo":
            keys = "correction", "importance_low", "importance_high", "importance_cap"
            self.refuse_changed(*keys, because=f"{because}, whose ratio is to the sampler already")
        else:
            self.refuse_changed("dppo_delta", "dppo_coef", because=because)
        if self.correction == "none" and self.loss in LOSSES:
            raise ValueError(
                f"Without a correction, nothing would hold the loss '{self.loss}' near the policy that drew stale "
                "samples. Remove 'correction'."
            )
        if self.loss in ("likelihood", "dppo"):
            self.refuse_changed("clip_low", "clip_high", because=because)
        if self.loss in ("likelihood", "cispo", "dppo"):
            self.refuse_changed("dual_clip", because=because)
        if not self.kl_coef:
            of_kl = "kl_in", "kl_estimator", "kl_max", "kl_ratio_weighted", "kl_target"
            self.refuse_changed(*of_kl, because="while kl_coef is 0")
        if self.kl_in == "reward" or self.kl_estimator == "k1":
            self.refuse_changed("kl_ratio_weighted", because="unless k2 or k3 is in the loss")
        if self.kl_target is None:
            self.refuse_changed("kl_horizon", because="without 'kl_target'")
        if self.resample_below is None:
            self.refuse_changed("resample_rounds", because="without 'resample_below'")
        return self
