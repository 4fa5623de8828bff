"""Which responses a step draws: dynamic sampling, resampling of short ones, and the greedy baseline."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from paddle_rl.algorithms.groups import differ, grouped, is_usable, rewards_differ
from paddle_rl.config.algorithm import AlgorithmConfig
from paddle_rl.config.rewards import PENALTY_NAMES
from paddle_rl.records import EpisodeSummary

logger = logging.getLogger(__name__)


class EpisodeSource(Protocol):
    def new_groups(self, count: int) -> list[int]:
        """Take prompts from the stream. Their group ids are unique within the step."""

    def draw(self, wanted: Mapping[int, range], *, greedy: bool = False) -> list[EpisodeSummary]:
        """Sample and score, for each group, the responses with these indices. Each index is a random stream."""


class Collected(NamedTuple):
    episodes: list[EpisodeSummary]  # to train on; unscored and empty ones are still in it
    drawn: list[EpisodeSummary]  # all that were sampled, discarded ones too, but not the greedy ones
    metrics: dict[str, float]


def collect(source: EpisodeSource, prompt_count: int, samples_per_prompt: int, config: AlgorithmConfig) -> Collected:
    drawn: list[EpisodeSummary] = []
    kept: list[list[EpisodeSummary]] = []
    prompts = rounds = 0
    while len(kept) < prompt_count and rounds <= config.dynamic_sampling_rounds:
        # As many as should fill the step, going by the share that had a signal so far.
        expected = math.ceil((prompt_count - len(kept)) * prompts / len(kept)) if kept else prompt_count
        groups = source.new_groups(min(expected, prompt_count))
        episodes, short = _draw_long_enough(source, groups, samples_per_prompt, config)
        drawn += episodes + short
        kept += [group for group in grouped(episodes) if not config.dynamic_sampling_rounds or has_signal(group)]
        prompts += len(groups)
        rounds += 1
    episodes = [episode for group in kept[:prompt_count] for episode in group]
    metrics: dict[str, float] = {}
    if config.resample_below is not None:
        metrics["sampling/resampled"] = len(drawn) - prompts * samples_per_prompt
    if config.dynamic_sampling_rounds:
        metrics |= {"sampling/rounds": rounds, "sampling/prompts": prompts, "sampling/useful": len(kept) / prompts}
        if len(kept) < prompt_count:
            logger.warning(
                f"Dynamic sampling found {len(kept)} of {prompt_count} groups with unequal rewards among {prompts} "
                "prompts, and this step trains on those. If that persists, the prompts are too easy or too hard: "
                "change them, or raise rollout.samples_per_prompt or algorithm.dynamic_sampling_rounds."
            )
    if config.estimator == "greedy_baseline" and episodes:
        metrics |= _add_greedy_rewards(source, episodes)
    return Collected(episodes, drawn, metrics)


def has_signal(group: list[EpisodeSummary]) -> bool:
    """Judged before the length penalties, which alone would keep a group of wrong answers."""
    scores = [episode.score for episode in group if is_usable(episode)]
    earned = [(score.value or 0.0) - sum(score.parts.get(name, 0.0) for name in PENALTY_NAMES) for score in scores]
    return differ(earned) and rewards_differ(group)


def _draw_long_enough(
    source: EpisodeSource, groups: list[int], size: int, config: AlgorithmConfig
) -> tuple[list[EpisodeSummary], list[EpisodeSummary]]:
    """Full groups, and the short responses that were replaced in them."""
    episodes = source.draw(dict.fromkeys(groups, range(size)))
    replaced: list[EpisodeSummary] = []
    least = config.resample_below or 0
    for attempt in range(1, config.resample_rounds + 1):
        short = [episode for episode in episodes if episode.length < least]
        if not short:
            break
        missing = Counter(episode.group for episode in short)
        again = source.draw({group: range(attempt * size, attempt * size + n) for group, n in missing.items()})
        episodes = [episode for episode in episodes if episode.length >= least] + again
        replaced += short
    return sorted(episodes, key=lambda episode: (episode.group, episode.index)), replaced


def _add_greedy_rewards(source: EpisodeSource, episodes: list[EpisodeSummary]) -> dict[str, float]:
    greedy = source.draw({episode.group: range(1) for episode in episodes}, greedy=True)
    rewards = {episode.group: episode.score.training_value for episode in greedy}
    for episode in episodes:
        episode.greedy_reward = rewards[episode.group]
    scored = [episode.score.value for episode in greedy if episode.score.value is not None]
    metrics: dict[str, float] = {"sampling/greedy_unscored": len(greedy) - len(scored)}
    if scored:
        metrics["sampling/greedy_reward"] = sum(scored) / len(scored)
    return metrics
