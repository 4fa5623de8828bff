import asyncio
import threading
import time
import types
import weakref

import pytest

from paddle_rl.rewards import pool


class Clock:
    """The rewards' time, which a test moves on. Time-outs can then be too long for healthy work ever to meet them."""

    def __init__(self):
        self.ahead = 0.0
        self.loops = weakref.WeakSet()
        self.ended = threading.Event()

    def now(self):
        return time.monotonic() + self.ahead

    def advance(self, seconds):
        self.ahead += seconds
        for loop in list(self.loops):
            if loop.is_running():
                loop.call_soon_threadsafe(lambda: None)  # it may be asleep until its next timer

    def advance_once(self, condition, seconds):
        def watch():
            while not self.ended.wait(0.01):
                if condition():
                    return self.advance(seconds)

        threading.Thread(target=watch, daemon=True).start()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()

    def loop_time(loop):
        clock.loops.add(loop)
        return clock.now()

    monkeypatch.setattr(asyncio.BaseEventLoop, "time", loop_time)
    monkeypatch.setattr(pool, "time", types.SimpleNamespace(monotonic=clock.now))
    yield clock
    clock.ended.set()
