"""Time and peak memory of each phase of a step, and what to lower when one runs out of memory."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

from paddle_rl.device import current_device
from paddle_rl.errors import PaddleRLError, RunStopped
from paddle_rl.parallel.world import World

logger = logging.getLogger(__name__)

_SMALLER_PASS = "Lower train.micro_batch_tokens"
_SMALLER_MODEL = "Add to parallel.offload, split the models (parallel.tensor, pipeline, sharding) or set actor.lora"
REMEDIES = {
    "start-up": "End the other processes that use the device",
    "load": _SMALLER_MODEL,
    "reshard": "Raise parallel.rollout_tensor or lower parallel.bucket_mb",
    "rollout": "Lower rollout.max_sequences or rollout.kv_cache_tokens",
    "eval": _SMALLER_PASS,
    "reward": _SMALLER_PASS,
    "reference": _SMALLER_PASS,
    "teacher": f"{_SMALLER_PASS} or set teacher.quantization",
    "values": _SMALLER_PASS,
    "old_policy": _SMALLER_PASS,
    "update": f"{_SMALLER_PASS} or set actor.recompute=true",
    "save": _SMALLER_MODEL,
}


class Phases:
    """Measures the time and peak memory of each `with phases(name):` block. It is itself entered once, around them all.

    A phase inside another is measured as part of the outer one, but has its own remedy for running out of memory.
    """

    def __init__(self, world: World, on_phase: Callable[[str], None] = lambda name: None) -> None:
        self._world = world
        self.on_phase = on_phase
        self._device = current_device()
        self._entered: list[str] = []  # the outermost first
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._peaks: defaultdict[str, int] = defaultdict(int)
        self._process = psutil.Process()
        self._closed = threading.Event()
        self._is_entered = False

    def __enter__(self) -> "Phases":
        self._is_entered = True
        if not self._device.is_accelerator:
            threading.Thread(target=self._watch_memory, name="memory", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()

    @contextmanager
    def __call__(self, name: str, *, measured: bool = True) -> Iterator[None]:
        outermost = not self._entered
        if outermost:
            self.on_phase(name)
            if self._is_entered:  # if not, these are the phases of a thread beside those that use the device
                self._device.reset_peak()
        start = time.perf_counter()
        self._entered.append(name)
        try:
            with self._world.watchdog.watching(f"in the {self._entered[0]} phase"):
                yield
                if outermost and measured:
                    if self._is_entered:
                        self._peaks[name] = max(self._peaks[name], self._device.peak_bytes())
                    self._seconds[name] += time.perf_counter() - start
        except Exception as error:
            if not isinstance(error, PaddleRLError) and self._device.is_out_of_memory(error):
                message = f"Out of memory in the {self._entered[0]} phase. {REMEDIES[name]}, and run again."
                raise RunStopped(message) from error
            raise
        finally:
            self._entered.pop()

    def take_metrics(self) -> dict[str, float]:
        """Collective. The largest figure of any rank, for the phases since the last call."""
        own = {f"time/{name}": seconds for name, seconds in self._seconds.items()}
        own |= {f"memory/{name}": self._peaks[name] / 2**30 for name in self._seconds}
        self._seconds.clear()
        self._peaks.clear()
        everyones = self._world.gather(own)
        return {key: max(one.get(key, 0.0) for one in everyones) for key in own}

    def _watch_memory(self) -> None:
        """Samples the host's memory, and warns when it is nearly used up: the kernel kills without a word.

        The system's own record is the peak of the whole process, which hides the lower peak of a later phase.
        """
        warned = False
        while not self._closed.wait(0.05):
            entered = self._entered.copy()  # the main thread changes it
            if not entered:
                continue
            outermost = entered[0]
            innermost = entered[-1]
            self._peaks[outermost] = max(self._peaks[outermost], self._process.memory_info().rss)
            memory = psutil.virtual_memory()
            if not warned and memory.available < 0.03 * memory.total:
                warned = True
                logger.warning("Memory is nearly used up in the %s phase. %s.", outermost, REMEDIES[innermost])
