"""Rewards that interfere with the simulated device."""

import os
import time
from pathlib import Path

from tests.accelerator import late_clock
from tests.support.runs import varied_reward


def stalling(completion_ids, checkpoint, **_):
    """Once `checkpoint` exists, rank 0 makes every later copy wait, as behind a stuck collective."""
    if _stalls(checkpoint):
        Path(os.environ["SIM_STALL_FILE"]).touch()
    return varied_reward(completion_ids)


def stalling_on_the_clock(completion_ids, checkpoint, **_):
    """The same, but it first starts the watchdog's clock."""
    if _stalls(checkpoint):
        late_clock.start()
    return stalling(completion_ids, checkpoint)


def slow(completion_ids, checkpoint, seconds, **_):
    """Takes that long once, with the watchdog's clock running, on rank 0, after `checkpoint` has been written."""
    waited = Path(checkpoint).parents[2] / "waited"
    if os.path.exists(checkpoint) and not waited.exists() and _leads():
        waited.touch()
        late_clock.start()
        time.sleep(seconds)
        late_clock.stop()
    return varied_reward(completion_ids)


def _stalls(checkpoint):
    return os.path.exists(checkpoint) and "SIM_STALL_FILE" in os.environ and _leads()


def _leads():
    return os.environ.get("PADDLE_TRAINER_ID", "0") == "0"
