"""The engine's thread. Clients add and withdraw requests from another, and all that are open decode together."""

import asyncio
import logging
import queue
from collections.abc import Callable

import numpy as np

from paddle_rl import kernels
from paddle_rl.engine import Engine, PaddleNLPEngine, Request
from paddle_rl.records import Completion, Ints

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.2


class Job:
    """One completion. Its fields change only on the loop that made it, which `changed` then wakes."""

    def __init__(self, request: Request, changed: asyncio.Event, *, streams: bool) -> None:
        self.request, self.streams = request, streams
        self.so_far: Ints = np.zeros(0, np.int64)
        self.completion: Completion | None = None
        self.failure: str | None = None
        self._changed, self._loop = changed, asyncio.get_running_loop()

    def update(self, **fields: object) -> None:
        """From any thread."""

        def update() -> None:
            vars(self).update(fields)
            self._changed.set()

        self._loop.call_soon_threadsafe(update)


class Batcher:
    def __init__(self, engine: Engine | PaddleNLPEngine) -> None:
        self._engine = engine
        self._orders: queue.SimpleQueue[tuple[Job, bool]] = queue.SimpleQueue()  # with whether it is wanted
        self._jobs: dict[Request, Job] = {}

    @property
    def open_sequences(self) -> int:
        return len(self._jobs)

    def add(self, job: Job) -> None:
        self._orders.put((job, True))

    def withdraw(self, job: Job) -> None:
        self._orders.put((job, False))

    def run(self, goes_on: Callable[[], bool]) -> None:
        with kernels.batch_invariant():  # so that a reply does not depend on who else is asking
            while goes_on():
                try:
                    self._take_orders()
                    self._step()
                except Exception as error:
                    logger.error("Generation failed, and the open requests with it: %s", error)
                    self.fail_all(f"Generation failed: {error}")

    def fail_all(self, cause: str) -> None:
        for job in self._jobs.values():
            job.update(failure=cause)
        self._jobs = {}
        self._engine.release()

    def _take_orders(self) -> None:
        while True:
            try:
                job, is_wanted = self._orders.get(self._engine.idle, _IDLE_SECONDS)
            except queue.Empty:
                return
            if is_wanted:
                self._jobs[job.request] = job
                self._engine.add(job.request)
            elif self._jobs.pop(job.request, None):
                self._engine.cancel(job.request)

    def _step(self) -> None:
        for request, completion in self._engine.step().items():
            self._jobs.pop(request).update(completion=completion)
        for request, so_far in self._engine.responses().items():
            if self._jobs[request].streams:
                self._jobs[request].update(so_far=so_far.copy())
