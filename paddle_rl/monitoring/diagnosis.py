"""Recognise a run that is going wrong from its metrics, and say what to do about it."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import NamedTuple

from paddle_rl.monitoring.flatness import Flatness
from paddle_rl.monitoring.trend import Trend

Metrics = Mapping[str, float | None]

CODE_CHANGED = "code/changed"  # in the row of the first step after a resume with other code
_WINDOW = 5  # steps, so that one odd batch raises no alarm
_FLAT_FROM = 50  # steps; a shorter run is judged when it ends
_EVALUATED = re.compile(r"eval/([^/]+/)?accuracy")


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    finding: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.finding} {self.remedy}"


def diagnose_leak(name: str, count: int) -> Diagnosis:
    which = f"the evaluation set '{name}'" if name else "the evaluation set"
    return Diagnosis(
        f"leak {name}",
        f"The training data holds {count:,} of the prompts of {which}, so its results will look better than they are.",
        "Remove them from one side, or evaluate on a separate split or with data.holdout.",
    )


class _BestEvaluation(NamedTuple):
    accuracy: float
    reward: float | None  # in training at that time; None before the first step
    step: int


class Diagnoser:
    """Takes a run's metrics one step at a time, at a cost that does not grow with the run."""

    def __init__(self) -> None:
        self._first: dict[str, list[float]] = {}
        self._recent: dict[str, list[float]] = {}
        self._best: dict[str, _BestEvaluation] = {}
        self._flatness, self._chosen = Flatness(), Trend()

    def examine(self, row: Metrics) -> list[Diagnosis]:
        """What is wrong as of this step."""
        for key in "reward/signal_groups", "response/truncated", "policy/entropy", "policy/kl", "reward/mean":
            if (value := row.get(key)) is not None:
                self._first[key] = [*self._first.get(key, []), value][:_WINDOW]
                self._recent[key] = [*self._recent.get(key, []), value][-_WINDOW:]
        self._flatness.add(row)
        found = [self._no_signal(row), self._cut_off(), self._entropy(), self._kl(), *self._overfitting(row)]
        found += [self._falling_likelihood(row), self.flat() if self._flatness.steps >= _FLAT_FROM else None]
        return [diagnosis for diagnosis in found if diagnosis]

    def flat(self) -> Diagnosis | None:
        cause = self._flatness.finding()
        return cause and Diagnosis(*cause)

    def _falling_likelihood(self, row: Metrics) -> Diagnosis | None:
        if (logprob := row.get("chosen_logprob")) is None:
            return None
        trend = self._chosen
        trend.add(row.get("step") or 0, logprob)
        if trend.count < 2 * _WINDOW or -trend.change < max(0.1, 4 * trend.noise):
            return None
        return Diagnosis(
            "chosen falls",
            f"The chosen answers keep getting less likely: by {-trend.change:.2f} nats a token in {trend.count} steps. "
            "The margin then grows only because the rejected ones fall faster, and the model may write neither.",
            "Set preference.likelihood_coef (try 0.2 to 1), lower optimizer.lr, or first train on the chosen answers "
            "with method sft.",
        )

    def _last(self, key: str, steps: int) -> list[float]:
        values = self._recent.get(key, [])
        return values[-steps:] if len(values) >= steps else []

    def _no_signal(self, row: Metrics) -> Diagnosis | None:
        shares = self._last("reward/signal_groups", 3)
        if not shares or any(shares):
            return None
        finding = "No group has given a signal for 3 steps: all responses to a prompt get the same reward."
        if (row.get("reward/accuracy") or 0) > 0.9:
            return Diagnosis("no signal", finding, "The model solves these prompts already, so use harder ones.")
        return Diagnosis(
            "no signal",
            finding,
            "Read samples.jsonl to check that the reward accepts the model's answer format. Then try easier prompts, "
            "a format reward, or a higher rollout.temperature or rollout.samples_per_prompt.",
        )

    def _cut_off(self) -> Diagnosis | None:
        shares = self._last("response/truncated", 3)
        if not shares or min(shares) <= 0.5:
            return None
        return Diagnosis(
            "cut off",
            f"Most responses ({fmean(shares):.0%}) are cut off before they end.",
            "Raise rollout.max_new_tokens, or ask for shorter answers. If they run on after the answer, "
            "set rollout.stop or tokenizer.stop_tokens.",
        )

    def _entropy(self) -> Diagnosis | None:
        values = self._last("policy/entropy", _WINDOW)
        if not values:
            return None
        start, now = fmean(self._first["policy/entropy"]), fmean(values)
        if now >= 0.05 or now >= start / 10:
            return None
        return Diagnosis(
            "entropy",
            f"Entropy has collapsed from {start:.2f} to {now:.3f} nats a token, so the model hardly explores.",
            "Unless the task is solved, lower optimizer.lr, or add an entropy bonus or a KL term under 'algorithm'.",
        )

    def _kl(self) -> Diagnosis | None:
        values = self._last("policy/kl", _WINDOW)
        if not values:
            return None
        if min(values[-2:]) <= 1 or fmean(values[-2:]) < 1.5 * fmean(values[:2]):
            return None
        return Diagnosis(
            "kl",
            f"KL from the reference model is running away: from {values[0]:.2f} to {values[-1]:.2f} nats a token "
            f"in {_WINDOW} steps.",
            "Raise algorithm.kl_coef or lower optimizer.lr, and resume from a checkpoint before the rise.",
        )

    def _overfitting(self, row: Metrics) -> Iterator[Diagnosis]:
        rewards = self._recent.get("reward/mean", [])
        for key, accuracy in row.items():
            if accuracy is None or not _EVALUATED.fullmatch(key):
                continue
            step = int(row.get("step") or 0)
            reward = fmean(rewards) if rewards else None
            best = self._best.get(key)
            if best is None or accuracy >= best.accuracy:
                self._best[key] = _BestEvaluation(accuracy, reward, step)
                continue
            if reward is None:
                continue
            reward_then = best.reward
            if reward_then is None or math.isnan(reward_then):
                reward_then = fmean(self._first["reward/mean"])
            noise = pstdev(rewards) / len(rewards) ** 0.5
            count = row.get(key.replace("accuracy", "count"))
            accuracy_fell = best.accuracy - accuracy >= _clear_drop(best.accuracy, count)
            reward_rose = reward - reward_then > 2 * noise
            if accuracy_fell and reward_rose:
                yield Diagnosis(
                    f"overfitting {key}",
                    f"Reward has risen from {reward_then:.3g} to {reward:.3g} while {key} has fallen from "
                    f"{best.accuracy:.1%} (step {best.step}) to {accuracy:.1%}.",
                    "The model may be exploiting the reward or memorising the prompts. Read the best-rewarded "
                    "samples, then tighten the reward, add data or raise algorithm.kl_coef.",
                )


def _clear_drop(accuracy: float, count: float | None) -> float:
    """The least fall in accuracy that is not noise: five points, or two standard errors on a small set."""
    if not count:
        return 0.05
    standard_error = (accuracy * (1 - accuracy) / count) ** 0.5
    return max(0.05, 2 * standard_error)


def diagnose(rows: Sequence[Metrics], *, has_ended: bool = False) -> list[tuple[int, int, Diagnosis]]:
    """Each kind of trouble in a run, with the first and the last step at which it was seen."""
    diagnoser = Diagnoser()
    first_steps: dict[str, int] = {}
    found: dict[str, tuple[int, int, Diagnosis]] = {}
    for row in rows:
        step = int(row.get("step") or 0)
        for diagnosis in diagnoser.examine(row):
            first_step = first_steps.setdefault(diagnosis.kind, step)
            found[diagnosis.kind] = first_step, step, diagnosis
    if has_ended and (flat := diagnoser.flat()) and flat.kind not in found:
        found[flat.kind] = step, step, flat
    return list(found.values())
