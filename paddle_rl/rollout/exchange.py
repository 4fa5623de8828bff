"""Where a step's episodes are. Every rank has the summary of each, and one rank holds its tokens."""

from collections.abc import Mapping, Sequence

from paddle_rl.parallel.balance import Replica
from paddle_rl.parallel.transfer import Arrays, Route, transfer
from paddle_rl.parallel.world import World
from paddle_rl.records import Episode, EpisodeSummary, Prompt, Sample
from paddle_rl.rollout.encoding import sample_arrays, sample_from, summary_fields, summary_from

_ATTACHED = (
    *("old_logprobs", "reference_logprobs", "values", "advantages", "returns"),
    *("teacher_logprobs", "teacher_top_ids", "teacher_top_logprobs", "teacher_hidden"),
)


class EpisodeExchange:
    """Every rank calls each method with the same summaries in the same order.

    An episode is first held where it was scored. With `keeps_text`, its text goes along when it moves from there.
    """

    def __init__(self, world: World, *, keeps_text: bool = False) -> None:
        self._world, self._keeps_text = world, keeps_text
        self._holders: dict[EpisodeSummary, int] = {}
        self.held: dict[EpisodeSummary, Episode] = {}  # by this rank

    def announce(self, own: Sequence[Episode], prompts: Mapping[int, Prompt]) -> list[EpisodeSummary]:
        """The summaries of all ranks' new episodes, by group and index. `prompts` has each group's."""
        message = [summary_fields(EpisodeSummary.of(episode)) for episode in own]
        summaries = []
        for rank, announced in enumerate(self._world.gather(message)):
            for place, fields in enumerate(announced):
                summary = summary_from(fields, prompts[fields["group"]])
                summaries.append(summary)
                self._holders[summary] = rank
                if rank == self._world.rank:
                    self.held[summary] = own[place]
        return sorted(summaries, key=lambda summary: (summary.group, summary.index))

    def adopt(self, summaries: Sequence[EpisodeSummary], own: Mapping[int, Sample]) -> None:
        """Take in episodes that were announced elsewhere. `own` has this rank's, by their place in `summaries`."""
        for rank, places in enumerate(self._world.gather(list(own))):
            self._holders |= {summaries[place]: rank for place in places}
        self.held |= {summaries[place]: Episode(sample, summaries[place].score) for place, sample in own.items()}

    def fetch(self, summaries: Sequence[EpisodeSummary], ranks: Sequence[int]) -> list[Episode]:
        """The whole episodes on `ranks`, and none on the others. Each stays with its holder."""
        episodes = self._send(summaries, [ranks] * len(summaries), with_text=True)
        return list(episodes.values())

    def move(self, summaries: Sequence[EpisodeSummary], replicas: Sequence[Replica]) -> list[Episode]:
        """Give each episode to all ranks of its replica, and return this rank's. The reporting rank then holds it."""
        episodes = self._send(summaries, [replica.ranks for replica in replicas], with_text=self._keeps_text)
        for summary, replica in zip(summaries, replicas, strict=True):
            self._holders[summary] = replica.reporting_rank
            if replica.reporting_rank == self._world.rank:
                self.held[summary] = episodes[summary]
            else:
                self.held.pop(summary, None)
        return list(episodes.values())

    def _send(
        self, summaries: Sequence[EpisodeSummary], receivers: Sequence[Sequence[int]], *, with_text: bool
    ) -> dict[EpisodeSummary, Episode]:
        routes = [Route(self._holders[summary], ranks) for summary, ranks in zip(summaries, receivers, strict=True)]
        received = transfer(self._world, routes, lambda place: _to_arrays(self.held[summaries[place]], with_text))
        episodes = {}
        for place, (summary, route) in enumerate(zip(summaries, routes, strict=True)):
            if self._world.rank not in route.receivers:
                continue
            sample_is_here = route.sender == self._world.rank
            episode = self.held[summary] if sample_is_here else _from_arrays(summary, received[place])
            # Normalisation and the greedy baseline come after the announcement, and change only the summary.
            episode.score, episode.greedy_reward = summary.score, summary.greedy_reward
            episodes[summary] = episode
        return episodes


def _to_arrays(episode: Episode, with_text: bool) -> Arrays:
    attached = {name: getattr(episode, name) for name in _ATTACHED if getattr(episode, name) is not None}
    return sample_arrays(episode.sample, with_text=with_text) | attached


def _from_arrays(summary: EpisodeSummary, arrays: Arrays) -> Episode:
    episode = Episode(sample_from(arrays, summary), summary.score)
    for name in _ATTACHED:
        setattr(episode, name, arrays.get(name))
    return episode
