"""The endless, resumable order of training prompts."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from paddle_rl.config.data import CurriculumConfig
from paddle_rl.config.rewards import PENALTY_NAMES
from paddle_rl.data.curriculum import Probabilities, level_probabilities
from paddle_rl.data.dataset import Dataset
from paddle_rl.errors import UserError
from paddle_rl.records import EpisodeSummary, Ints, Prompt

_ORDER, _POOL = 1, 2  # independent random streams
_ROUNDING = 1e-12  # left by adding a penalty and taking it off again


class PromptStream:
    """Each place draws a pool (a level, or a source of a weighted mix) and takes that pool's next prompt.

    A pool is shuffled anew each time it is used up. All draws are keyed by the seed and a count, so the order is the
    same on every rank, for any batch size, and after a restart.
    """

    def __init__(
        self,
        data: Dataset | None,  # None, without pools, for a run that only evaluates
        pools: Mapping[str, Ints],
        *,
        size: int,
        seed: int,
        shuffle: bool,
        weights: Sequence[float] | None = None,
        curriculum: CurriculumConfig | None = None,
    ) -> None:
        self._data = data
        self._names, self._pools = list(pools), list(pools.values())
        self._size = size
        self._seed = seed % 2**64
        self._shuffle = shuffle
        self._curriculum = curriculum
        self._probabilities: Probabilities = np.array(weights or [1.0] * len(pools))
        self._probabilities /= self._probabilities.sum()
        self._orders: dict[int, tuple[int, Ints]] = {}  # each pool's current epoch and its order
        self._cursor = 0
        self._skipped = 0
        self._taken = [0] * len(pools)
        self._signal = np.ones(len(pools))  # hopeful at first, so that every level gets tried

    def __len__(self) -> int:
        """The prompts of one epoch."""
        return self._size

    def take(self, count: int, *, step: int, total_steps: int) -> list[Prompt]:
        """The next prompts, for `step`, which counts from 1."""
        if self._curriculum is not None:
            done, total = max(step - 1, 0), max(total_steps, 1)
            self._probabilities = level_probabilities(self._curriculum, self._signal, done, total)
        return [self._next() for _ in range(count)]

    def again(self, item: int, level: str | None) -> Prompt:
        """A prompt that `take` has given, in this process or another."""
        assert self._data is not None
        prompt = self._data.prompt(item)
        if prompt is None:
            raise UserError(
                f"{self._data.where(item)} has been drawn and waits to be trained on, but is no longer usable. Undo "
                "the change to the rewards or the agent."
            )
        return replace(prompt, item=item, level=level)

    def preview(self, count: int) -> list[Prompt]:
        """Some prompts to try things on. The stream does not move."""
        other = copy.copy(self)
        other.restore(self.state())
        return [other._next() for _ in range(count if self._pools else 0)]

    def in_order(self) -> Iterator[Prompt]:
        """One epoch, in the order of the rows."""
        items = np.sort(np.concatenate(self._pools)).tolist() if self._pools else []
        return filter(None, map(self._data.prompt, items)) if self._data else iter(())

    def observe(self, episodes: Sequence[EpisodeSummary]) -> None:
        """Takes a step's episodes from all ranks, those of groups without a signal too."""
        if self._curriculum is None or self._curriculum.name != "adaptive":
            return
        groups: dict[str | None, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for episode in episodes:
            if episode.score.value is not None:  # before the penalties, which differ among wrong answers too
                earned = episode.score.value - sum(episode.score.parts.get(name, 0.0) for name in PENALTY_NAMES)
                groups[episode.prompt.level][episode.group].append(earned)
        for pool, name in enumerate(self._names):
            if name in groups:
                share = np.mean(
                    [np.ptp(earned) > _ROUNDING * max(1, *np.abs(earned)) for earned in groups[name].values()]
                )
                self._signal[pool] += (1 - self._curriculum.smoothing) * (share - self._signal[pool])

    def metrics(self) -> dict[str, float]:
        """The epoch, and the mix from which the last prompts were drawn."""
        metrics = {"data/epoch": self._cursor / self._size} if self._size else {}
        if self._skipped:
            metrics["data/skipped"] = self._skipped
        if self._curriculum is not None:
            for name, probability in zip(self._names, self._probabilities.tolist(), strict=True):
                metrics[f"curriculum/{name}"] = probability
        return metrics

    def state(self) -> dict[str, Any]:
        return {
            "cursor": self._cursor,
            "skipped": self._skipped,
            "taken": dict(zip(self._names, self._taken, strict=True)),
            "signal": dict(zip(self._names, self._signal.tolist(), strict=True)),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        if not self._pools:
            return
        if set(state["taken"]) != set(self._names):
            raise UserError(
                "The checkpoint drew its prompts from other levels or another mix. "
                "Put data.train and data.curriculum back as they were, or start a new run."
            )
        self._cursor, self._skipped = state["cursor"], state["skipped"]
        self._taken = [state["taken"][name] for name in self._names]
        self._signal = np.array([state["signal"][name] for name in self._names])

    def _next(self) -> Prompt:
        assert self._data is not None
        pool = 0
        if len(self._pools) > 1:
            random = np.random.default_rng([_POOL, self._seed, self._cursor])
            pool = int(random.choice(len(self._pools), p=self._probabilities))
        for _ in range(2 * len(self._pools[pool])):
            epoch, place = divmod(self._taken[pool], len(self._pools[pool]))
            self._taken[pool] += 1
            item = int(self._order(pool, epoch)[place])
            if (prompt := self._data.prompt(item)) is not None:
                self._cursor += 1
                return replace(prompt, item=item, level=self._names[pool] if self._curriculum else prompt.level)
            self._skipped += 1
        raise UserError(f"No prompt of '{self._names[pool]}' is usable and fits in {self._data.limit}. Raise it.")

    def _order(self, pool: int, epoch: int) -> Ints:
        if not self._shuffle:
            return self._pools[pool]
        if pool not in self._orders or self._orders[pool][0] != epoch:
            random = np.random.default_rng([_ORDER, self._seed, pool, epoch])
            self._orders[pool] = epoch, random.permutation(self._pools[pool])
        return self._orders[pool][1]
