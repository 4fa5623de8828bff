"""A user's code that fails at a step which the test chooses, on one rank only."""

import os
from pathlib import Path

calls = 0


def estimator(trajectories, config):
    """At its third call in a process, while the file that FAIL_WHILE names exists."""
    global calls
    calls += 1
    last_rank = int(os.environ.get("PADDLE_TRAINER_ID", "0")) == int(os.environ.get("PADDLE_TRAINERS_NUM", "1")) - 1
    if calls == 3 and last_rank and Path(os.environ["FAIL_WHILE"]).exists():
        raise KeyError("of the estimator")
    return [one.rewards[::-1].cumsum()[::-1] for one in trajectories]
