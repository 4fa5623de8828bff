"""The figures of a set of scored responses."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean
from typing import get_args

from paddle_rl.records import Ending, EpisodeSummary
from paddle_rl.rewards import summarise

_Z = NormalDist().inv_cdf(0.975)


def step_metrics(episodes: Sequence[EpisodeSummary]) -> dict[str, float]:
    metrics = (
        score_metrics(episodes, "reward") | length_metrics(episodes, "response") | agent_metrics(episodes, "agent")
    )
    for name, own in _sources(episodes, "response").items():
        metrics |= length_metrics(own, name)
    for name, own in _sources(episodes, "agent").items():
        metrics |= agent_metrics(own, name)
    return metrics


def score_metrics(episodes: Sequence[EpisodeSummary], prefix: str) -> dict[str, float]:
    """Overall, by level and by source."""
    metrics = summarise([episode.score for episode in episodes], prefix)
    for name, own in _levels(episodes, prefix).items():
        figures = summarise([episode.score for episode in own], name)
        metrics |= {key: figures[key] for key in (f"{name}/accuracy", f"{name}/mean") if key in figures}
        metrics[f"{name}/count"] = len(own)
    for name, own in _sources(episodes, prefix).items():
        metrics |= summarise([episode.score for episode in own], name) | {f"{name}/count": len(own)}
    return metrics


def length_metrics(episodes: Sequence[EpisodeSummary], prefix: str) -> dict[str, float]:
    episodes = [episode for episode in episodes if episode.length] or episodes  # a failed one keeps no tokens
    if not episodes:
        return {}
    return {
        f"{prefix}/length": fmean(episode.length for episode in episodes),
        f"{prefix}/truncated": fmean(episode.finish == "length" for episode in episodes),
    }


def agent_metrics(episodes: Sequence[EpisodeSummary], prefix: str) -> dict[str, float]:
    """Means for an episode, and the share of each ending. Single replies have none."""
    activities = [episode.activity for episode in episodes if episode.activity]
    if not activities:
        return {}
    counts = "turns", "tool_calls", "malformed_calls", "tool_errors", "retries"
    metrics = {f"{prefix}/{name}": fmean(getattr(one, name) for one in activities) for name in counts}
    metrics[f"{prefix}/tokens"] = fmean(one.added_tokens for one in activities)
    return metrics | {
        f"{prefix}/ended/{how}": fmean(one.ending == how for one in activities) for how in get_args(Ending)
    }


def staleness_metrics(episodes: Sequence[EpisodeSummary], step: int) -> dict[str, float]:
    """By how many steps the weights that drew a token precede those that `step` starts from."""
    tokens = sum(episode.length for episode in episodes)
    behind = sum(one.length * (step - 1 - one.mean_version) for one in episodes if one.mean_version is not None)
    oldest = min((one.oldest_version for one in episodes if one.oldest_version is not None), default=step - 1)
    return {"rollout/staleness": behind / max(tokens, 1), "rollout/max_staleness": step - 1 - oldest}


def prompt_metrics(drawn: Sequence[EpisodeSummary], trained: Sequence[EpisodeSummary]) -> dict[str, float]:
    """What became of each prompt whose group has ended."""
    ended, in_update = {episode.group for episode in drawn}, {episode.group for episode in trained}
    scored = {episode.group for episode in drawn if episode.score.value is not None}
    return {
        "prompts/trained": len(in_update),
        "prompts/filtered": len(scored - in_update),
        "prompts/unscored": len(ended - scored),
    }


def evaluation_metrics(episodes: Sequence[EpisodeSummary], prefix: str, pass_at: Iterable[int]) -> dict[str, float]:
    """Counts are of prompts here, and so is the interval: a prompt's responses are not independent."""
    metrics = score_metrics(episodes, prefix) | agent_metrics(episodes, f"{prefix}/agent")
    for name, own in {prefix: episodes, **_levels(episodes, prefix), **_sources(episodes, prefix)}.items():
        verdicts = defaultdict(list)
        for episode in own:
            if episode.score.value is not None and episode.score.correct is not None:
                verdicts[episode.group].append(episode.score.correct)
        metrics |= length_metrics(own, name) | {f"{name}/count": len({episode.group for episode in own})}
        if formats := [episode.score.well_formed for episode in own if episode.score.well_formed is not None]:
            metrics[f"{name}/format_rate"] = fmean(formats)
        if verdicts:
            metrics |= accuracy_interval(metrics[f"{name}/accuracy"], len(verdicts), name)
        for k in pass_at:
            if chances := [_pass_at(k, len(one), sum(one)) for one in verdicts.values() if len(one) >= k]:
                metrics[f"{name}/pass@{k}"] = fmean(chances)
    return metrics


def accuracy_interval(accuracy: float, count: int, prefix: str) -> dict[str, float]:
    """Wilson's 95% interval, which stays sensible at 0% and 100%."""
    centre = accuracy + _Z**2 / (2 * count)
    half = _Z * math.sqrt(accuracy * (1 - accuracy) / count + _Z**2 / (4 * count**2))
    low, high = (min(1.0, max(0.0, bound / (1 + _Z**2 / count))) for bound in (centre - half, centre + half))
    return {f"{prefix}/accuracy_low": low, f"{prefix}/accuracy_high": high}


def _pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _sources(episodes: Sequence[EpisodeSummary], prefix: str) -> dict[str, list[EpisodeSummary]]:
    sources = defaultdict(list)
    for episode in episodes:
        if episode.prompt.source.name is not None:
            sources[f"{prefix}/source/{episode.prompt.source.name}"].append(episode)
    return dict(sorted(sources.items()))


def _levels(episodes: Sequence[EpisodeSummary], prefix: str) -> dict[str, list[EpisodeSummary]]:
    levels = defaultdict(list)
    for episode in episodes:
        if episode.prompt.level is not None:
            levels[episode.prompt.level].append(episode)
    # Levels without numbers stay in the order of their rows.
    ordered = sorted(levels, key=lambda level: [int(number) for number in re.findall(r"\d+", level)])
    return {f"{prefix}/level/{level}": levels[level] for level in ordered}
