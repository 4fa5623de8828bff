"""What distillation asks of a teacher."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from paddle_rl.config.distill import DistillConfig
from paddle_rl.kernels.divergence import NO_TOKEN, Divergence, TeacherDistribution, TopDistribution
from paddle_rl.records import Episode, EpisodeSummary, Floats, Ints, SharedVocabulary
from paddle_rl.rollout.exchange import EpisodeExchange

_PADDING_PENALTY = 10.0  # nats, for a drawn id that the teacher does not have


class Scored(NamedTuple):
    """What a teacher says of some trained tokens. Which of the last three it gives depends on the form."""

    logprobs: Floats  # [tokens]
    top_ids: Ints | None = None  # [tokens, k]
    top_logprobs: Floats | None = None  # [tokens, k]
    hidden: Floats | None = None  # [tokens, hidden], from which its head makes the whole distribution

    def part(self, tokens: slice) -> "Scored":
        return Scored._make(None if one is None else one[tokens] for one in self)

    @staticmethod
    def joined(parts: Sequence["Scored"]) -> "Scored":
        return Scored._make(None if one[0] is None else np.concatenate(one) for one in zip(*parts, strict=True))


class Teacher(ABC):
    def __init__(self, config: DistillConfig, vocabulary: SharedVocabulary) -> None:
        self.config, self.vocabulary = config, vocabulary

    @abstractmethod
    def score(self, episodes: Sequence[EpisodeSummary], exchange: EpisodeExchange) -> None:
        """Collective. Attach the teacher's numbers to each episode, on the rank that then holds it."""

    def divergence(self, episodes: Sequence[Episode]) -> Divergence:
        """For their trained tokens, end to end. For no episode, it has the one row that filler runs."""
        return Divergence(self._distribution(episodes), self.vocabulary, self.config.beta)

    def _distribution(self, episodes: Sequence[Episode]) -> TeacherDistribution:
        if not episodes:
            return TopDistribution(np.full((1, 1), NO_TOKEN), np.zeros((1, 1), np.float32))
        ids = [one.teacher_top_ids for one in episodes if one.teacher_top_ids is not None]
        logprobs = [one.teacher_top_logprobs for one in episodes if one.teacher_top_logprobs is not None]
        return TopDistribution(np.concatenate(ids), np.concatenate(logprobs))

    def during_update(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:  # noqa: B027 (a role holds nothing)
        """End connections."""

    def _attach(self, episode: Episode, scored: Scored) -> None:
        sample = episode.sample
        is_padding = sample.token_ids >= self.vocabulary.size
        episode.teacher_logprobs = np.where(
            is_padding, sample.logprobs - _PADDING_PENALTY, sample.spread(scored.logprobs)
        )
        episode.teacher_top_ids, episode.teacher_top_logprobs = scored.top_ids, scored.top_logprobs
        episode.teacher_hidden = scored.hidden
