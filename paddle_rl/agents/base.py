"""What an agent is, and what it is given."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

from paddle_rl.records import Completion, Ints, Prompt, Sample, Sampling

Key = tuple[int, ...]


class Generator(Protocol):
    max_positions: int | None  # the longest sequence that it can run, if it has a limit

    async def generate(
        self, token_ids: Ints, sampling: Sampling, key: Key, *, episode: Key, is_last: bool
    ) -> Completion:
        """Continue `token_ids`. The same weights, settings and key give the same completion.

        The cache is kept for the `episode`, unless `is_last` says that the episode will ask for nothing more.
        """


class Slot:
    """An episode's place among those that may run at once. It gives that up while it waits for the next round."""

    def __init__(self) -> None:
        self._slots: asyncio.Semaphore | None = None
        self.is_held = False

    @asynccontextmanager
    async def among(self, slots: asyncio.Semaphore) -> AsyncIterator[None]:
        self._slots = slots
        await self.take()
        try:
            yield
        finally:
            self.give_up()
            self._slots = None

    async def take(self) -> None:
        if self._slots and not self.is_held:
            await self._slots.acquire()
            self.is_held = True

    def give_up(self) -> None:
        if self._slots and self.is_held:
            self.is_held = False
            self._slots.release()


@dataclass(frozen=True)
class Policy:
    """The model as one episode sees it."""

    generator: Generator
    sampling: Sampling
    step_key: Key
    group: int
    index: int
    slot: Slot = field(default_factory=Slot)

    @property
    def episode(self) -> Key:
        return *self.step_key, self.group, self.index

    @property
    def group_seed(self) -> int:
        """The same for all episodes of a group, and small enough for any library."""
        spelled = repr([int(part) for part in (*self.step_key, self.group)]).encode()
        return int.from_bytes(hashlib.blake2b(spelled, digest_size=4).digest(), "little") >> 1

    async def generate(
        self,
        token_ids: Ints,
        *,
        turn: Key = (),
        at_most: int | None = None,
        stop: tuple[str, ...] = (),
        is_last: bool = False,
    ) -> Completion:
        """`turn` gives each of an episode's requests randomness of its own. `stop` is left out of the text."""
        sampling = self.sampling
        if at_most is not None and at_most < sampling.max_new_tokens:
            sampling = replace(sampling, max_new_tokens=at_most, min_new_tokens=min(at_most, sampling.min_new_tokens))
        if stop:
            sampling = replace(sampling, stop=(*sampling.stop, *stop), keep_stop_string=False)
        key = *self.episode, *turn
        return await self.generator.generate(token_ids, sampling, key, episode=self.episode, is_last=is_last)


class Agent:
    """Plays episodes. The async methods run on one event loop, which they must not block for long."""

    @property
    def gives_rewards(self) -> bool:
        """Whether episodes come with a reward of their own. Known after `open`."""
        return False

    def check_row(self, prompt: Prompt) -> None:
        """Raise UserError if no episode could be played on this row. Quick, and safe on any thread."""

    def check_prompt(self, prompt: Prompt) -> None:
        """The same for a row that has been rendered."""

    def reads_column(self, name: str) -> bool:
        return False

    async def open(self) -> None:
        """Reach the servers and try the parts. Raises UserError with the remedy."""

    async def preview(self, prompt: Prompt) -> Prompt:
        """The prompt as the model first sees it."""
        return prompt

    async def run(self, prompt: Prompt, policy: Policy) -> Sample:
        """Play one episode. The rewards score it afterwards."""
        raise NotImplementedError

    async def release(self, samples: Sequence[Sample] | None = None) -> None:
        """Close what these samples, or all, have kept open for the rewards."""

    async def close(self) -> None:
        """End connections and processes."""
