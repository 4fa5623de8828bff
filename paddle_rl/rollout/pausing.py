"""Episodes that get a number of tokens in each round, and wait for the next once those are spent."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from paddle_rl.agents import Agent, Policy
from paddle_rl.agents.base import Key
from paddle_rl.background_loop import BackgroundLoop
from paddle_rl.engine import Request
from paddle_rl.records import Completion, Ints, Routes, Sampling
from paddle_rl.rollout.playing import Episodes, Group, GroupRequest, OnGroup, Paused
from paddle_rl.rollout.turns import NOT_BEGUN, Turns
from paddle_rl.text.tokenizer import shared_length

logger = logging.getLogger(__name__)

EpisodeTurns = Mapping[tuple[int, int], Turns]  # by group and index


class PausingEpisodes(Episodes):
    """They stay alive between rounds, each inside its call of the model, so agents need not know of rounds."""

    def __init__(self, agent: Agent, loop: BackgroundLoop, max_positions: int | None) -> None:
        super().__init__(agent, loop, max_positions)
        self.budget = self.version = 0
        self._models: dict[Key, _PausingModel] = {}
        self._replayed: EpisodeTurns = {}
        self._has_warned_of_overlap = False

    def allow(self, tokens: int, version: int) -> None:
        """Before a round: the tokens that each episode gets, and the version of the weights that draw them."""
        self.budget, self.version = tokens, version

    def start(self, requests: Sequence[GroupRequest], sampling: Sampling, on_group: OnGroup) -> None:
        for group in self._groups:
            if not group.unfinished:  # all of it failed when it was started again after a replay
                on_group(group.samples())
        super().start(requests, sampling, on_group)

    def turns(self) -> EpisodeTurns:
        """After a round: what would rebuild the open groups. It forgets those that have ended."""
        self._groups = [group for group in self._groups if group.unfinished]
        self._models = {one.episode: self._models[one.episode] for group in self._groups for one in group.policies}
        return {
            (group.request.group, policy.index): Turns(
                dict(self._models[policy.episode].completions), has_ended=policy.episode not in group.unfinished
            )
            for group in self._groups
            for policy in group.policies
        }

    def replay(self, requests: Sequence[GroupRequest], sampling: Sampling, turns: EpisodeTurns) -> int:
        """Rebuild open groups without the model. Returns how many episodes went otherwise, and so start again."""
        self.allow(0, 0)
        self._replayed = turns
        self.start(requests, sampling, lambda samples: None)
        self.settle()
        self._replayed = {}
        diverged = [
            (group, place)
            for group in self._groups
            for place, policy in enumerate(group.policies)
            if self._models[policy.episode].has_diverged
            or turns[group.request.group, policy.index].has_ended == (policy.episode in group.unfinished)
        ]
        self._loop.submit(self._start_again(diverged, sampling)).result()
        self.settle()
        return len(diverged)

    async def _start_again(self, episodes: Sequence[tuple[Group, int]], sampling: Sampling) -> None:
        for group, place in episodes:
            policy = group.policies[place]
            task = group.tasks[policy.episode]
            if task.done():
                await self.agent.release([task.result()])
            task.cancel()
            self._models[policy.episode].close()
            await asyncio.wait([task])
            group.policies[place] = self._policy(group.request, policy.index, sampling)
            self._launch(group, group.policies[place])

    def _policy(self, request: GroupRequest, index: int, sampling: Sampling) -> Policy:
        policy = super()._policy(request, index, sampling)
        recorded = self._replayed.get((request.group, index), Turns())
        model = self._models[policy.episode] = _PausingModel(self, policy, recorded)
        return replace(policy, generator=model)

    def _wake(self) -> None:
        for group in self._groups:
            self._running |= group.unfinished
            self._may_ask |= group.unfinished
            for policy in group.policies:
                self._models[policy.episode].wake()

    def note_pause(self, episode: Key) -> None:
        self._events.put(Paused(episode, self._round))

    def warn_of_overlap(self) -> None:
        if not self._has_warned_of_overlap:
            self._has_warned_of_overlap = True
            logger.warning(
                "The program calls the model several times at once. Under rollout.partial_tokens such calls take "
                "turns in the order in which they arrive, so this run cannot be repeated exactly."
            )

    async def _cancel(self) -> None:
        for model in self._models.values():
            model.close()
        await super()._cancel()


class _PausingModel:
    """One episode's generator. It answers from its record where it can, as on a replay or a retry."""

    def __init__(self, episodes: PausingEpisodes, policy: Policy, recorded: Turns) -> None:
        self._episodes, self._slot = episodes, policy.slot
        self.max_positions = episodes.max_positions
        self.completions = dict(recorded.completions)
        self._not_replayed = set(self.completions)
        self._contexts: dict[Key, Ints] = {}
        self._routed: list[tuple[Ints, Routes]] = []  # what earlier rounds have computed
        self._budget = episodes.budget
        self._drawing = asyncio.Lock()
        self._next_round: asyncio.Future[None] | None = None
        self._is_closed = False

    @property
    def has_diverged(self) -> bool:
        return bool(self._not_replayed)

    async def generate(
        self, token_ids: Ints, sampling: Sampling, key: Key, *, episode: Key, is_last: bool
    ) -> Completion:
        completion = self.completions.setdefault(key, NOT_BEGUN)
        self._contexts[key] = token_ids
        # A resume may have lowered the limit below what an open turn has already.
        if not completion.is_paused or len(completion.token_ids) < sampling.max_new_tokens:
            self._not_replayed.discard(key)
        if not completion.is_paused:
            return completion
        if self._drawing.locked():
            self._episodes.warn_of_overlap()
        async with self._drawing:
            while (completion := self.completions[key]).is_paused:
                if self._is_closed:
                    raise asyncio.CancelledError
                if self._budget == 0:
                    await self._pause(episode)
                    continue
                pause_at = len(completion.token_ids) + self._budget
                routes = self._earlier_routes(np.concatenate([token_ids, completion.token_ids]))
                request = Request(token_ids, sampling, key, is_last, episode, completion.token_ids, pause_at, routes)
                self.completions[key] = self._extended(completion, await self._episodes.complete(request))
        return completion

    def _earlier_routes(self, token_ids: Ints) -> Routes | None:
        """Newer weights send a context to the experts that it had, so that an episode stays one path."""
        known = (routes[: shared_length(earlier, token_ids[:-1])] for earlier, routes in self._routed)
        return max(known, key=len, default=None)

    def _extended(self, before: Completion, now: Completion) -> Completion:
        assert before.versions is not None
        added = len(now.token_ids) - len(before.token_ids)
        self._budget -= added
        logprobs = np.concatenate([before.logprobs, now.logprobs[-added:]])
        versions = np.concatenate([before.versions, np.full(added, self._episodes.version)])
        return replace(now, logprobs=logprobs, versions=versions)

    async def _pause(self, episode: Key) -> None:
        self._next_round = asyncio.get_running_loop().create_future()
        self._slot.give_up()
        self._episodes.note_pause(episode)
        await self._next_round
        await self._slot.take()

    def wake(self) -> None:
        self._budget = self._episodes.budget
        drawn = [(context, self.completions[key]) for key, context in self._contexts.items()]
        self._routed = [
            (np.concatenate([context, one.token_ids]), one.routes) for context, one in drawn if one.routes is not None
        ]
        if self._next_round and not self._next_round.done():
            self._next_round.set_result(None)

    def close(self) -> None:
        """A program's calls have tasks of their own, which outlive the episode's."""
        self._is_closed = True
        if self._next_round:
            self._next_round.cancel()
