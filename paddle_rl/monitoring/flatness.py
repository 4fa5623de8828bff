"""Why is it flat? When the reward has not moved beyond its noise, the likeliest cause that the metrics support."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from paddle_rl.monitoring.trend import Trend

FEWEST_STEPS = 8
_WATCHED = (
    *("reward/mean", "reward/accuracy", "reward/signal_groups", "response/truncated"),
    *("policy/kl", "policy/kl_pull", "policy/reward_pull", "lr"),
)
_STANDARD_ERRORS = 2.5  # a short run has few degrees of freedom
_MOST_CUT_OFF, _FEW_GROUPS = 0.5, 0.25
_KL_PULL = 0.25  # of the rewards' pull, most of which is noise that the KL term need not undo
_STILL_KL = 1e-5  # nats a token
_STILL_DISTANCE = 1e-4  # the sum of the learning rates, which bounds how far Adam moves a weight


class Cause(NamedTuple):
    kind: str
    finding: str
    remedy: str


class Flatness:
    def __init__(self) -> None:
        self._trends: defaultdict[str, Trend] = defaultdict(Trend)
        self._has_other_aim = False

    @property
    def steps(self) -> int:
        return self._trends["reward/mean"].count

    def add(self, row: Mapping[str, float | None]) -> None:
        for key in _WATCHED:
            if (value := row.get(key)) is not None:
                self._trends[key].add(row.get("step") or 0, value)
        # A curriculum holds the reward level by design, and a teacher need not care for it.
        self._has_other_aim |= any(key.startswith(("curriculum/", "distill/")) for key in row)

    def finding(self) -> Cause | None:
        reward = self._trends["reward/mean"]
        if self._has_other_aim or self.steps < FEWEST_STEPS:
            return None
        noise = _STANDARD_ERRORS * reward.noise
        if abs(reward.change) > max(noise, 1e-9 * abs(reward.mean)) or reward.persistence > _STANDARD_ERRORS:
            return None
        kind, why, remedy = self._cause()
        flat = f"The reward has not moved beyond its noise in {self.steps} steps ({reward.change:+.2g} ± {noise:.2g})."
        return Cause(f"flat: {kind}", f"{flat} {why}", remedy)

    def _cause(self) -> Cause:
        """Cut-off answers leave no signal, and a heavy KL term keeps updates small, so those are asked first."""
        means = {key: trend.mean for key, trend in self._trends.items() if trend.count}
        if (cut_off := means.get("response/truncated", 0)) > _MOST_CUT_OFF:
            return Cause(
                "cut off",
                f"Likeliest cause: {cut_off:.0%} of the answers are cut off.",
                "Raise rollout.max_new_tokens, or ask for shorter answers.",
            )
        if (signal := means.get("reward/signal_groups", 1)) < _FEW_GROUPS:
            remedy = "Raise rollout.samples_per_prompt, or use easier prompts or a reward with partial credit."
            if means.get("reward/accuracy", 0) > 0.8:
                remedy = "The model solves these prompts already, so put harder ones in data.train."
            return Cause("few groups", f"Likeliest cause: only {signal:.0%} of the groups give a signal.", remedy)
        of_kl, of_rewards = means.get("policy/kl_pull", 0), means.get("policy/reward_pull", 0)
        if of_kl > _KL_PULL * of_rewards:
            return Cause(
                "kl",
                f"Likeliest cause: the KL term dominates, with a pull of {of_kl:.2g} beside the rewards' "
                f"{of_rewards:.2g}.",
                "Lower algorithm.kl_coef.",
            )
        distance = means.get("lr", 0) * self._trends["lr"].count
        if means["policy/kl"] < _STILL_KL if "policy/kl" in means else distance < _STILL_DISTANCE:
            sign = f"the learning rates add up to {distance:.1g}"
            if "policy/kl" in means:
                sign = f"its KL from the reference is {means['policy/kl']:.1g} nats a token"
            return Cause(
                "small updates",
                f"Likeliest cause: the updates are too small to move the policy; {sign}.",
                "Raise optimizer.lr, by 3 to 10 times at first. LoRA needs about 10 times the rate of full training.",
            )
        return Cause(
            "unexplained",
            "The metrics show no single cause: groups give a signal, and the policy is being updated.",
            "Check in samples.jsonl that better answers get higher rewards. Then raise rollout.prompts_per_step or "
            "train.steps, so that a small gain can show.",
        )
