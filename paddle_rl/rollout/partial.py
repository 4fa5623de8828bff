"""Partial rollout: each round extends all open groups, and hands on those whose last episode has ended."""

import logging
from collections.abc import Callable, Sequence

from paddle_rl.algorithms.collection import has_signal
from paddle_rl.algorithms.groups import grouped
from paddle_rl.config.schema import Config
from paddle_rl.parallel.stopping import AgreedStop
from paddle_rl.parallel.transfer import Arrays, by_prefix, prefixed
from paddle_rl.parallel.world import Mesh
from paddle_rl.records import EpisodeSummary, Prompt
from paddle_rl.rewards import Scorer
from paddle_rl.rollout.buffer import OpenGroup, OpenWork, PromptOf, Round
from paddle_rl.rollout.episodes import Rollout
from paddle_rl.rollout.exchange import EpisodeExchange
from paddle_rl.rollout.generator import sampling_of
from paddle_rl.rollout.pausing import PausingEpisodes
from paddle_rl.rollout.playing import GroupRequest
from paddle_rl.rollout.turns import Turns

logger = logging.getLogger(__name__)


def plays(mesh: Mesh, group: int) -> bool:
    """Whether this rank plays the group's episodes."""
    return group % mesh.rollout_replicas == mesh.rollout_replica and mesh.rollout_place.tensor_rank == 0


class PartialRollout:
    """All ranks know which groups are open. A group's episodes live on one."""

    def __init__(
        self,
        rollout: Rollout,
        episodes: PausingEpisodes,
        mesh: Mesh,
        config: Config,
        stage: int,
        prompt_of: PromptOf,
        open_work: OpenWork,
    ) -> None:
        """The groups of `open_work` are rebuilt at the first round."""
        self._rollout, self._episodes, self._mesh = rollout, episodes, mesh
        self._config, self._stage, self._sampling = config, stage, sampling_of(config.rollout)
        self._prompts = {one.group: prompt_of(one.item, one.level) for one in open_work.groups}
        self._needs_replay = bool(open_work.groups)
        self.open_work = open_work

    def round(self, number: int, version: int, scorer: Scorer, take: Callable[[int], list[Prompt]]) -> Round:
        """Collective."""
        config, world = self._config, self._mesh.world
        if self._needs_replay:
            self._replay()
        admitted = self._admit(number, take(config.rollout.prompts_per_step + self.open_work.replacements))

        self._episodes.allow(config.rollout.partial_tokens or config.max_episode_tokens, version)
        try:
            judged = self._rollout.play(self._episodes, self._own_requests(admitted), self._sampling, scorer)
        except AgreedStop:
            self.close()  # an evaluation may follow, and needs the slots that they hold
            raise
        exchange = EpisodeExchange(world)
        drawn = self._rollout.score(judged, self._prompts, scorer, exchange, training=True, step=number)

        kept, replacements, metrics = self._filter(drawn)
        ended = {episode.group for episode in drawn}
        self._carry([one for one in (*self.open_work.groups, *admitted) if one.group not in ended], replacements)
        metrics |= {
            "tokens/generated": sum(world.gather(sum(self._episodes.new_tokens()))),
            "prompts/drawn": len(admitted),
            "prompts/open": len(self.open_work.groups),
        }
        return Round.of(number, drawn, kept, exchange, metrics)

    def _admit(self, number: int, prompts: Sequence[Prompt]) -> list[OpenGroup]:
        first = max((one.group + 1 for one in self.open_work.groups), default=0)
        admitted = []
        for place, prompt in enumerate(prompts):
            assert prompt.item is not None
            admitted.append(OpenGroup(first + place, number, place, prompt.item, prompt.level))
            self._prompts[first + place] = prompt
        return admitted

    def _own_requests(self, groups: Sequence[OpenGroup]) -> list[GroupRequest]:
        samples, seed = range(self._config.rollout.samples_per_prompt), self._config.seed
        return [
            GroupRequest(self._prompts[one.group], one.group, samples, (seed, self._stage, one.round), one.place)
            for one in groups
            if plays(self._mesh, one.group)
        ]

    def _filter(self, drawn: list[EpisodeSummary]) -> tuple[list[EpisodeSummary], int, dict[str, float]]:
        """Dynamic sampling. The next round replaces what it drops, since drawing again now would make this one wait."""
        rounds, groups = self._config.algorithm.dynamic_sampling_rounds, grouped(drawn)
        if not rounds or not groups:
            return drawn, 0, {}
        useful = [group for group in groups if has_signal(group)]
        config = self._config.rollout
        replacements = min(len(groups) - len(useful), rounds * config.prompts_per_step) if config.partial_tokens else 0
        metrics = {"sampling/prompts": len(groups), "sampling/useful": len(useful) / len(groups)}
        return [episode for group in useful for episode in group], replacements, metrics

    def _carry(self, groups: Sequence[OpenGroup], replacements: int) -> None:
        self._prompts = {one.group: self._prompts[one.group] for one in groups}
        arrays: Arrays = {}
        for (group, index), turns in self._episodes.turns().items():
            arrays |= prefixed(f"{group}/{index}", turns.to_arrays())
        self.open_work = OpenWork(groups, replacements, arrays)

    def _replay(self) -> None:
        """Collective."""
        self._needs_replay = False
        turns = {
            (int(group), int(index)): Turns.from_arrays(arrays)
            for group, of_group in by_prefix(self.open_work.turns).items()
            for index, arrays in by_prefix(of_group).items()
        }
        world = self._mesh.world
        with world.watchdog.excused():  # tools may take any time
            own = self._episodes.replay(self._own_requests(self.open_work.groups), self._sampling, turns)
        if diverged := sum(world.gather(own)):
            logger.warning(
                "%d of the checkpoint's open episodes went otherwise when their turns were replayed, and start again. "
                "From here on the run differs from one that never stopped. Tools and environments must answer alike "
                "for the same seed and actions, and the bounds on an episode must stay as they were.",
                diverged,
            )

    def close(self) -> None:
        self._episodes.close()
