"""What the watchdog counts as progress. Its clock is turned by hand."""

import json
import socket

import pytest

from paddle_rl.parallel.watchdog import Watchdog
from paddle_rl.parallel.watchdog_process import Watcher
from tests.support.runs import settings, train


def test_a_report_from_any_rank_restarts_the_clock():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        watcher = Watcher(theirs)
        watcher.from_own_rank("start", 0, 2, -1, False)  # no process has this id, so none is ended
        watcher.from_own_rank("configure", 10, None)
        watcher.from_any_rank(0, "progress", "waiting")
        for _ in range(100):
            watcher.from_any_rank(1, "progress", "decoding")
            watcher.check_progress(9)
        with pytest.raises(SystemExit):
            watcher.check_progress(2)
        kind, message, _ = json.loads(ours.makefile().readline())
    assert kind == "end" and "no progress for 10 s: rank 0 is waiting; rank 1 is decoding" in message


def test_every_decoding_step_is_reported(tmp_path, tiny_model, monkeypatch):
    beat, activities = Watchdog.beat, []

    def recorded(watchdog):
        activities.append(watchdog._activity)
        beat(watchdog)

    monkeypatch.setattr(Watchdog, "beat", recorded)
    rollout = {"prompts_per_step": 1, "samples_per_prompt": 2, "min_new_tokens": 60, "max_new_tokens": 60}
    train(settings(tmp_path / "run", tiny_model, rollout=rollout, train={"steps": 1}))
    assert activities.count("in the rollout phase") >= 60
