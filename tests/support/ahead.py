"""Runs whose generation goes ahead of training, and the user's code that delays, stops or kills them."""

import json
import os
import random
import signal
import time
from pathlib import Path

import pytest

from paddle_rl.algorithms.losses import clipped
from tests.support.agents import write_calling_model
from tests.support.runs import ROWS, SENSITIVE_OPTIMIZER, merged, read_rows, settings, varied_reward

CLOCK = random.SystemRandom()
SCHEDULES = [(staleness, partial) for staleness in (0, 1, 2) for partial in (None, 3)]
calls = {"reward": 0, "loss": 0}


def meddle(place):
    """AHEAD_DELAY_<place> is the longest wait. At its AHEAD_AT_<place>th call in a process, AHEAD_DO is done once."""
    time.sleep(CLOCK.random() * float(os.environ.get(f"AHEAD_DELAY_{place}", 0)))
    if f"AHEAD_AT_{place}" not in os.environ:
        return True
    calls[place] += 1
    if calls[place] < int(os.environ[f"AHEAD_AT_{place}"]):
        return True
    if os.environ["AHEAD_DO"] == "fail":
        return False
    del os.environ[f"AHEAD_AT_{place}"]
    os.kill(os.getpid(), signal.Signals[os.environ["AHEAD_DO"]])
    time.sleep(0.3)
    return True


def reward(completion_ids, **_):
    if not meddle("reward"):
        raise ConnectionError("the grader is down")
    return varied_reward(completion_ids)


def loss(tokens, config):
    meddle("loss")
    return clipped(tokens, config)


seen = []


def watching_estimator(trajectories, config):
    seen.append([one.episode.sample for one in trajectories])
    return [one.reward - 0.4 for one in trajectories]


def picky_reward(completion_ids, label, **_):
    """Some prompts cannot be scored, and some give no signal."""
    if label[0] == "3":
        raise ValueError("no verdict on 3")
    return [0.5] * len(label) if int(label[0]) % 3 == 1 else varied_reward(completion_ids)


def python_reward(name):
    return [{"type": "python", "function": f"tests.support.ahead:{name}", "workers": 0}]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """One token in four ends its response, so lengths vary widely."""
    return write_calling_model(tmp_path_factory.mktemp("ahead-model"))


def job(folder, model, staleness=1, partial=3, **changes):
    base = {
        "dtype": "float32",
        "algorithm": {"loss": "tests.support.ahead:loss"},
        "data": {"train": ROWS[:11], "eval": ROWS[11:]},
        "rewards": python_reward("reward"),
        "rollout": {"max_new_tokens": 10, "temperature": 0.9, "staleness": staleness, "partial_tokens": partial},
        "optimizer": SENSITIVE_OPTIMIZER,
        "train": {"steps": 5, "eval_every": 3},
    }
    return settings(folder, model, **merged(base, changes))


def every_schedule(folder, model, **changes):
    return [
        job(folder / f"{staleness}-{partial}", model, staleness, partial, **changes) for staleness, partial in SCHEDULES
    ]


def steps(run):
    return [row for row in read_rows(run) if row["step"]]


def last_checkpoint(run):
    return max(Path(run).glob("checkpoints/step-*"), key=lambda path: int(path.name.removeprefix("step-")))


def saved_buffer(run):
    return json.loads((last_checkpoint(run) / "buffer/buffer.json").read_text())


def assert_accounted(run):
    """Each prompt that the stream gave out has ended in one step, or waits in the last checkpoint."""
    rows, buffer = steps(run), saved_buffer(run)
    drawn = json.loads((last_checkpoint(run) / "state.json").read_text())["progress"]["parts"]["data"]["cursor"]
    ended = sum(row[f"prompts/{fate}"] for row in rows for fate in ("trained", "filtered", "unscored"))
    assert ended == len({(row["step"], row["group"]) for row in read_rows(run, "samples.jsonl")})
    assert sum(row["prompts/drawn"] for row in rows) == ended + rows[-1]["prompts/open"]
    waiting = sum(len({episode["group"] for episode in one["drawn"]}) for one in buffer["rounds"])
    assert drawn == ended + waiting + len(buffer["open_groups"])
