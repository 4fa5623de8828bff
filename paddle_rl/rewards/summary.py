"""The metrics of a set of scores."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from paddle_rl.records import Score


def summarise(scores: Sequence[Score], prefix: str) -> dict[str, float]:
    """Each mean is over the scored samples that have the figure. A key without data is left out."""
    figures: dict[str, list[float]] = defaultdict(list)
    for score in scores:
        if score.value is None or not score.is_rewarded:
            continue
        figures["mean"].append(score.value)
        for key, flag in ("accuracy", score.correct), ("format_rate", score.well_formed):
            if flag is not None:
                figures[key].append(flag)
        for kind, named in ("parts", score.parts), ("metrics", score.metrics):
            for name, value in named.items():
                figures[f"{kind}/{name}"].append(value)
    summary = {key: _mean(values) for key, values in figures.items()}
    if values := figures.get("mean"):
        summary["std"] = math.hypot(*(value - summary["mean"] for value in values)) / math.sqrt(len(values))
    summary["unscored"] = sum(score.value is None for score in scores)
    return {f"{prefix}/{key}": value for key, value in summary.items()}


def _mean(values: list[float]) -> float:
    """A reward's metrics may be any finite numbers, whose sum need not be. A power of two scales exactly."""
    return fmean(value / 2**64 for value in values) * 2**64
