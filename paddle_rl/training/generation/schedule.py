"""The fixed schedule. Round n is drawn by the weights that step n − 1 − staleness left, and step n trains on it."""

import logging
import shutil
from dataclasses import replace

from paddle_rl.parallel.stopping import AgreedStop
from paddle_rl.rollout.buffer import Buffer, OlderWeights, Round, read_buffer
from paddle_rl.training.generation.base import Generation
from paddle_rl.training.generation.remote import Remote
from paddle_rl.weights.checkpoint import RoleCheckpoint

logger = logging.getLogger(__name__)


class Schedule:
    """Rounds are drawn beyond the last step too, so that a run which is made longer goes on as if it had been.

    `begin`, `end` and `abandon` are collective. After `end`, `buffer` is all that a checkpoint of that step needs.
    """

    def __init__(self, generation: Generation) -> None:
        self._generation, context = generation, generation.context
        self._staleness = context.inputs.config.rollout.staleness
        self._kept_weights = context.folder / ".draft-sampler"
        self._under_way = range(0)
        self._failure: AgreedStop | None = None
        self.buffer = Buffer()
        if context.buffer_from:
            self.buffer = read_buffer(context.buffer_from, generation.world, context.inputs.prompts.train.again)

    def begin(self, step: int) -> Round:
        """The step's own round. The later ones that its starting weights draw are made now, or until `end`."""
        generation = self._generation
        if failure := self._failure:
            self._failure = None
            raise failure
        if older := self.buffer.older_weights:
            with generation.actor.holding(RoleCheckpoint(older.folder, {})):
                self._add(generation.rounds(self._missing(step, older.last_round), older.version))
            generation.take_metrics()  # that work was the last step's
        last = step + self._staleness
        if isinstance(generation, Remote) and generation.overlaps:
            if not self.buffer.rounds:
                self._add(generation.rounds(self._missing(step, step), step - 1))
            self._under_way = self._missing(step, last)
            if self._under_way:
                generation.start(self._under_way, step - 1)
        elif missing := self._missing(step, last):
            self._add(generation.rounds(missing, step - 1))
        own, *later = self.buffer.rounds
        self.buffer = replace(self.buffer, rounds=later)
        return own

    def end(self, step: int) -> None:
        """After the update. If generation has failed meanwhile, the step still counts, and the next one stops."""
        generation, numbers = self._generation, self._under_way
        self._under_way = range(0)
        if not numbers:
            return
        assert isinstance(generation, Remote)
        try:
            self._add(generation.finish())
        except AgreedStop as failure:
            self._failure = failure
            generation.keep_weights(self._kept_weights)
            self.buffer = replace(self.buffer, older_weights=OlderWeights(step - 1, numbers[-1], self._kept_weights))

    def abandon(self) -> None:
        """In place of `end`, when all trainers stop in the middle of a step."""
        if isinstance(self._generation, Remote):
            self._generation.abandon()

    def _missing(self, step: int, last: int) -> range:
        return range(step + len(self.buffer.rounds), last + 1)

    def _add(self, made: Buffer) -> None:
        self.buffer = Buffer([*self.buffer.rounds, *made.rounds], made.open_work)

    def close(self) -> None:
        """After the last checkpoint."""
        if self._failure and self._failure.exit_status < 128:  # a signal is reported already
            logger.warning("Generation for a later step has failed. %s", self._failure)
        if self._generation.world.rank == 0:
            shutil.rmtree(self._kept_weights, ignore_errors=True)
