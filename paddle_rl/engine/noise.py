"""The noise of a draw, which is a pure function of the sample and the position."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from paddle_rl.records import Floats, Ints

Words = NDArray[np.uint64]

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_ELEMENTS_AT_ONCE = 1 << 15  # which stay in the processor's cache through all the passes


def splitmix(seeds: Words, counters: Ints) -> Words:
    """Output number `counters` of SplitMix64, which needs none of the outputs before it."""
    return _mix(seeds + (counters.astype(np.uint64) + np.uint64(1)) * _INCREMENT)


def _mix(state: Words) -> Words:
    """In place."""
    state ^= state >> np.uint64(30)
    state *= np.uint64(0xBF58476D1CE4E5B9)
    state ^= state >> np.uint64(27)
    state *= np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return state


def race_noise(seeds: Words, positions: Ints, width: int) -> Floats:
    """[sequences, width] reciprocals of exponential variates."""
    return _noise_of(splitmix(seeds, positions), width)


def _noise_of(streams: Words, width: int) -> Floats:
    noise = np.empty((len(streams), width), np.float32)
    steps, rows = np.arange(1, width + 1, dtype=np.uint64) * _INCREMENT, max(1, _ELEMENTS_AT_ONCE // width)
    for start in range(0, len(streams), rows):
        bits = _mix(streams[start : start + rows, None] + steps)
        bits >>= np.uint64(12)
        uniform = bits.view(np.int64) + 0.5
        uniform *= 2.0**-52
        noise[start : start + rows] = np.divide(-1, np.log(uniform, out=uniform), out=uniform)
    return noise


class NoiseAhead:
    """`race_noise`, which meanwhile makes that of the next position on a thread, in case the sequences go on."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "noise")
        self._next: tuple[Words, Future[Floats]] | None = None

    def __call__(self, seeds: Words, positions: Ints, width: int) -> Floats:
        noise = self._taken(splitmix(seeds, positions), width)
        following = splitmix(seeds, positions + 1)
        self._next = following, self._thread.submit(_noise_of, following, width)
        return noise

    def _taken(self, streams: Words, width: int) -> Floats:
        if self._next is None:
            return _noise_of(streams, width)
        expected, made = self._next[0], self._next[1].result()
        if np.array_equal(streams, expected):
            return made
        order = np.argsort(expected)
        rows = order[np.minimum(np.searchsorted(expected, streams, sorter=order), len(order) - 1)]
        noise, is_new = made[rows], expected[rows] != streams
        noise[is_new] = _noise_of(streams[is_new], width)
        return noise

    def close(self) -> None:
        self._thread.shutdown()
