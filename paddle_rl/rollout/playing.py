"""The episodes that a rank plays. They run on the agents' loop, and only queues join them to the engine's thread."""

import asyncio
import queue
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from paddle_rl.agents import Agent, Policy
from paddle_rl.agents.base import Key
from paddle_rl.background_loop import BackgroundLoop
from paddle_rl.engine import Request
from paddle_rl.records import Completion, Ints, Prompt, Sample, Sampling
from paddle_rl.rollout.admissions import Admissions

_IDLE_SECONDS = 0.05  # between signs of life while every episode waits for a tool

OnGroup = Callable[[list[Sample]], None]


@dataclass(frozen=True)
class GroupRequest:
    """Some samples of one prompt. Their randomness depends on `key`, `group` and the sample's index alone."""

    prompt: Prompt
    group: int
    samples: range
    key: tuple[int, ...]
    place: int | None = None  # stands in for `group` in the randomness


@dataclass(eq=False)
class Group:
    request: GroupRequest
    policies: list[Policy]
    tasks: dict[Key, asyncio.Task[Sample]] = field(default_factory=dict)
    unfinished: set[Key] = field(default_factory=set)

    def samples(self) -> list[Sample]:
        samples = [self.tasks[policy.episode].result() for policy in self.policies]
        return samples if self.request.place is None else [replace(one, group=self.request.group) for one in samples]


class _Ended(NamedTuple):
    group: Group
    episode: Key
    task: asyncio.Task[Sample]


class Paused(NamedTuple):
    episode: Key
    round: int


class Episodes:
    """Each runs to its end in the round in which it starts."""

    def __init__(self, agent: Agent, loop: BackgroundLoop, max_positions: int | None) -> None:
        self.agent, self.max_positions, self._loop = agent, max_positions, loop
        self._events: queue.SimpleQueue[Request | _Ended | Paused] = queue.SimpleQueue()
        self._awaited: dict[Request, asyncio.Future[Completion]] = {}  # on the loop only
        self._groups: list[Group] = []
        self._running: set[Key] = set()  # neither ended nor paused
        self._may_ask: set[Key] = set()
        self._round = 0
        # Tokens in this round, by episode and request, so that a retry counts once.
        self._drawn: dict[tuple[Key | None, Key], int] = {}

    def start(self, requests: Sequence[GroupRequest], sampling: Sampling, on_group: OnGroup) -> None:
        """Returns once each episode has run up to its first wait: single replies are then all queued, in order."""

        async def start() -> None:
            self._event_loop = asyncio.get_running_loop()
            self._round += 1
            self._wake()
            for request in requests:
                group = Group(request, [self._policy(request, index, sampling) for index in request.samples])
                self._groups.append(group)
                for policy in group.policies:
                    self._launch(group, policy)
            await asyncio.sleep(0)

        self._on_group, self._drawn = on_group, {}
        self._loop.submit(start()).result()

    def _wake(self) -> None:
        """Let the episodes of earlier rounds go on. Here there are none."""

    def _policy(self, request: GroupRequest, index: int, sampling: Sampling) -> Policy:
        if limit := request.prompt.source.max_new_tokens:
            sampling = replace(sampling, max_new_tokens=limit)
        return Policy(self, sampling, request.key, request.group if request.place is None else request.place, index)

    def _launch(self, group: Group, policy: Policy) -> None:
        episode = policy.episode
        for episodes in group.unfinished, self._running, self._may_ask:
            episodes.add(episode)
        task = group.tasks[episode] = asyncio.create_task(self.agent.run(group.request.prompt, policy))
        task.add_done_callback(lambda _: self._events.put(_Ended(group, episode, task)))

    async def generate(
        self, token_ids: Ints, sampling: Sampling, key: Key, *, episode: Key, is_last: bool
    ) -> Completion:
        return await self.complete(Request(token_ids, sampling, key, is_last, episode))

    async def complete(self, request: Request) -> Completion:
        reply = self._awaited[request] = asyncio.get_running_loop().create_future()
        self._events.put(request)
        return await reply

    def take(self, *, waits: bool) -> Admissions:
        """Also hands on the groups that have ended, and raises an agent's error. `waits` a little for news."""
        admissions = Admissions()
        try:
            event = self._events.get(waits and bool(self._running), _IDLE_SECONDS)
            while True:
                self._note(event, admissions)
                event = self._events.get_nowait()
        except queue.Empty:
            admissions.is_final = not self._may_ask
        return admissions

    def _note(self, event: Request | _Ended | Paused, admissions: Admissions) -> None:
        if isinstance(event, Request):
            admissions.requests.append(event)
            if event.is_last:
                self._may_ask.discard(event.episode)
            return
        if isinstance(event, Paused) and event.round != self._round:
            return
        if isinstance(event, _Ended):
            group, episode, task = event
            if task is not group.tasks[episode]:  # it has been started again
                return
            task.result()
            group.unfinished.remove(episode)
            if not group.unfinished:
                self._on_group(group.samples())
        self._running.discard(event.episode)
        self._may_ask.discard(event.episode)
        admissions.ended.append(event.episode)

    def deliver(self, completions: Mapping[Request, Completion]) -> None:
        def deliver() -> None:
            for request, completion in completions.items():
                reply = self._awaited.pop(request, None)
                if reply is not None and not reply.done():
                    reply.set_result(completion)

        for request, completion in completions.items():
            self._drawn[request.episode, request.key] = len(completion.token_ids) - len(request.response)
        if completions:
            self._event_loop.call_soon_threadsafe(deliver)

    def settle(self) -> None:
        """Once the engine has nothing left to do, wait until each episode has ended or is paused."""
        while self._running:
            self.take(waits=True)

    def new_tokens(self) -> list[int]:
        """For each episode that has drawn any in this round."""
        tokens: Counter[Key | None] = Counter()
        for (episode, _), count in self._drawn.items():
            tokens[episode] += count
        return list(tokens.values())

    def samples(self) -> list[Sample]:
        return [sample for group in self._groups for sample in group.samples()]

    def close(self) -> None:
        """End the episodes that are still open, and let them clean up."""
        if self._groups:
            self._loop.submit(self._cancel()).result()

    async def _cancel(self) -> None:
        tasks = [task for group in self._groups for task in group.tasks.values()]
        for task in tasks:
            task.cancel()
        for reply in self._awaited.values():  # a program's requests have tasks of their own
            reply.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
