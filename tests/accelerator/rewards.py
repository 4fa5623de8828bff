"""Rewards that interfere with the simulated device."""

import os
import time
from pathlib import Path

from tests.support.runs import varied_reward


def stalling(completion_ids, checkpoint, **_):
    """Once `checkpoint` exists, makes every later copy to or from a device wait, as behind a stuck collective."""
    if os.path.exists(checkpoint) and "SIM_STALL_FILE" in os.environ:
        Path(os.environ["SIM_STALL_FILE"]).touch()
    return varied_reward(completion_ids)


def slow(completion_ids, checkpoint, seconds, **_):
    """Takes that long once, on rank 0, after `checkpoint` has been written."""
    waited = Path(checkpoint).parents[2] / "waited"
    if os.path.exists(checkpoint) and not waited.exists() and os.environ.get("PADDLE_TRAINER_ID", "0") == "0":
        waited.touch()
        time.sleep(seconds)
    return varied_reward(completion_ids)
