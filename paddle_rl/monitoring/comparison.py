"""Is one model better than another? Their responses to the same prompts, pair by pair."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any, Literal, NamedTuple

from paddle_rl.monitoring.display import excerpt
from paddle_rl.monitoring.files import Row, evaluation_files, read_rows

_Z = NormalDist().inv_cdf(0.975)
_ROUNDING = 1e-9
_SHOWN = 3  # won and lost prompts, each, in the terminal

Measure = Literal["accuracy", "reward"]


class Pair(NamedTuple):
    """The scored responses of two models to one prompt."""

    first: list[Row]
    second: list[Row]

    def means(self, measure: Measure) -> tuple[float, float]:
        key = "correct" if measure == "accuracy" else "reward"
        return fmean(row[key] for row in self.first), fmean(row[key] for row in self.second)

    def gain(self, measure: Measure) -> float:
        first, second = self.means(measure)
        return 0.0 if math.isclose(first, second, rel_tol=_ROUNDING) else second - first


def paired_interval(gains: Sequence[float], *, unit: float = 0.0) -> tuple[float, float]:
    """The 95% interval of the mean gain.

    Between equal models each gain is as likely to have the other sign, so the sum has the variance Σ gain². One more
    typical gain, or `unit` if there is none, keeps a handful of prompts from settling the matter.
    """
    squares = [gain**2 for gain in gains if gain]
    half = _Z * math.sqrt(sum(squares) + (fmean(squares) if squares else unit**2))
    return (math.fsum(gains) - half) / len(gains), (math.fsum(gains) + half) / len(gains)


@dataclass(frozen=True)
class Comparison:
    """The second model against the first, on one evaluation set."""

    set_name: str
    first: str
    second: str
    measure: Measure
    pairs: list[Pair]
    left_out: int  # prompts that only one of them has a score for

    @property
    def won(self) -> list[Pair]:
        """The clearest first."""
        return sorted(
            (one for one in self.pairs if one.gain(self.measure) > 0), key=lambda one: -one.gain(self.measure)
        )

    @property
    def lost(self) -> list[Pair]:
        return sorted((one for one in self.pairs if one.gain(self.measure) < 0), key=lambda one: one.gain(self.measure))

    def figures(self) -> dict[str, Any]:
        gains = [pair.gain(self.measure) for pair in self.pairs]
        low, high = paired_interval(gains, unit=float(self.measure == "accuracy"))
        if self.measure == "accuracy":
            low, high = max(low, -1.0), min(high, 1.0)
        first, second = map(fmean, zip(*(pair.means(self.measure) for pair in self.pairs), strict=True))
        return {
            "set": self.set_name or "eval",
            "first": self.first,
            "second": self.second,
            "measure": self.measure,
            "prompts": len(self.pairs),
            "left_out": self.left_out,
            "first_mean": first,
            "second_mean": second,
            "difference": fmean(gains),
            "low": low,
            "high": high,
            "beyond_noise": low > 0 or high < 0,
            "won": len(self.won),
            "lost": len(self.lost),
        }

    def title(self) -> str:
        return f"{self.second} against {self.first}" + (f", on {self.set_name}" if self.set_name else "")

    def sentences(self) -> list[str]:
        """The figures, the verdict and the counts."""
        figures = self.figures()
        level, scale, change = ("{:.1%}", 100, "{:+.1f}") if self.measure == "accuracy" else ("{:.3g}", 1, "{:+.3g}")
        first, second = (level.format(figures[key]) for key in ("first_mean", "second_mean"))
        difference, low, high = (change.format(scale * figures[key]) for key in ("difference", "low", "high"))
        unit = " points" if self.measure == "accuracy" else ""
        if figures["beyond_noise"]:
            verdict = f"{self.second} is {'better' if figures['difference'] > 0 else 'worse'}, beyond noise."
        elif figures["won"] or figures["lost"]:
            verdict = "The difference is within noise: these prompts do not show that either is better."
        else:
            verdict = "They score the same on every prompt."
        counts = f"Of {len(self.pairs)} prompts, {figures['won']} were won and {figures['lost']} lost."
        if self.left_out:
            counts += f" {self.left_out} more are left out, because only one of the two has a score for them."
        measured = f"{self.measure.capitalize()} {second} against {first}: {difference}{unit}"
        return [f"{measured} (95% interval {low} to {high}).", verdict, counts]

    def lines(self) -> list[str]:
        lines = [f"{self.title()}:", *(f"  {sentence}" for sentence in self.sentences())]
        for outcome, pairs in ("Won", self.won), ("Lost", self.lost):
            for pair in pairs[:_SHOWN]:
                lines.append(f"  {outcome}: {excerpt(pair.first[0]['question'])}")
                for name, rows in (self.first, pair.first), (self.second, pair.second):
                    lines.append(f"    {name}: {excerpt(rows[0]['response'])}")
        return lines


def compare(set_name: str, first: tuple[str, Iterable[Row]], second: tuple[str, Iterable[Row]]) -> Comparison | None:
    """Each is a model's name and the rows of its evaluation. None if no prompt has a score from both."""
    ours, theirs = _by_prompt(first[1]), _by_prompt(second[1])
    pairs = [Pair(rows, theirs[key]) for key, rows in ours.items() if key in theirs]
    if not pairs:
        return None
    is_judged = all(row["correct"] is not None for pair in pairs for rows in pair for row in rows)
    measure: Measure = "accuracy" if is_judged else "reward"
    return Comparison(set_name, first[0], second[0], measure, pairs, len(ours.keys() ^ theirs.keys()))


def _by_prompt(rows: Iterable[Row]) -> dict[tuple[Any, ...], list[Row]]:
    """By what was asked: chat templates differ between models, and so may the prompts that were too long."""
    groups: dict[int, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["group"], []).append(row)
    seen: Counter[tuple[Any, ...]] = Counter()
    scored = {}
    for group in groups.values():
        asked = group[0]["question"], group[0]["label"]
        seen[asked] += 1
        if own := [row for row in group if row["reward"] is not None]:
            scored[(*asked, seen[asked])] = own
    return scored


def compare_models(folders: dict[str, Path]) -> list[Comparison]:
    """Each model against the first. `folders` has their evaluations, by the models' names."""
    (first, first_files), *others = ((name, evaluation_files(folder)) for name, folder in folders.items())
    found = (
        compare(name, (first, _last_rows(by_step)), (second, _last_rows(files[name])))
        for second, files in others
        for name, by_step in first_files.items()
    )
    return list(filter(None, found))


def _last_rows(by_step: dict[int, Path]) -> Iterable[Row]:
    return read_rows(by_step[max(by_step)])


def compare_steps(run: Path) -> list[Comparison]:
    """A run's last evaluation against its first."""
    found = []
    for name, by_step in evaluation_files(run).items():
        if len(by_step) > 1:
            first, last = ((f"Step {step}", read_rows(by_step[step])) for step in (min(by_step), max(by_step)))
            found.append(compare(name, first, last))
    return list(filter(None, found))
