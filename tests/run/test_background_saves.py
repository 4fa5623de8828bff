"""Checkpoints that are written while training goes on."""

import re
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from paddle_rl import RunStopped, Trainer, load_config
from paddle_rl.parallel.pieces import ParameterLayout, Piece
from paddle_rl.run import checkpoint_writer
from paddle_rl.run.checkpoint_writer import CheckpointWriter
from paddle_rl.weights.checkpoint import Entry
from tests.support.layouts import rare, slow
from tests.support.runs import (
    ROWS,
    RUN_RL,
    assert_identical_runs,
    fork_ranks,
    read_metrics,
    run_command,
    settings,
    train,
    varied_reward,
    write_config,
)


def job(folder, model, reward="tests.run.slow_disk:reward", **more):
    rewards = [{"type": "python", "function": reward, "workers": 0}]
    training = {"steps": 12, "save_every": 4, "keep_checkpoints": 1, **more}
    return settings(folder, model, data={"train": ROWS[:8]}, rewards=rewards, train=training)


def run_on(ranks, config, **environment):
    command = [sys.executable, RUN_RL, write_config(config)] if ranks == 1 else fork_ranks(ranks, [config])
    return run_command(command, 300, **environment)


def reported(run):
    return [int(step) for step in re.findall(r"Saved .*step-(\d+)", (run / "train.log").read_text())]


@pytest.mark.parametrize(
    ("ranks", "rank", "moments"),
    [
        (1, 0, [2, 30]),
        slow(2, 1, [1]),
        rare(1, 0, range(1, 60, 2)),
        rare(2, 0, range(1, 60, 5)),
        rare(2, 1, range(2, 9)),
    ],
)
def test_a_kill_during_a_background_save_resumes_bit_for_bit(ranks, rank, moments, tmp_path, tiny_model):
    def config(name):
        return {**job(tmp_path / name, tiny_model, steps=16), "parallel": {"sharding": ranks}}

    assert run_on(ranks, config("unbroken"))[0] == 0
    killed = 0
    for moment in moments:
        run = tmp_path / f"held-at-{moment}"
        status, output = run_on(ranks, config(run.name), HOLD_AT=moment, HOLD_RANK=rank)
        killed += status != 0
        assert status != 0 or moment > 30, output
        saved = reported(run)
        if status != 0:  # it had trained on beyond the save that was held up
            assert max(row["step"] for row in read_metrics(run)) > max(saved, default=0) + 4
        assert all((run / f"checkpoints/step-{step}").is_dir() for step in saved[-1:])
        status, output = run_on(ranks, config(run.name))
        assert status == 0, output
        assert_identical_runs(run, tmp_path / "unbroken")
        assert not list(run.glob(".d*"))
    assert killed


@pytest.mark.parametrize("failing", [slow(1), rare(0)])
def test_a_rank_that_fails_waits_for_the_checkpoint_that_another_is_writing(failing, tmp_path, tiny_model):
    run = tmp_path / "run"
    config = {**job(run, tiny_model), "parallel": {"sharding": 2}}
    status, output = run_on(2, config, HOLD_AT=1, HOLD_RANK=1 - failing, FAIL_RANK=failing, RUN=run)
    assert status != 0 and "Out of memory" in output and read_metrics(run)[-1]["step"] == 4
    assert (run / "checkpoints/step-4/state.json").exists()


@pytest.fixture
def gate(monkeypatch):
    """The checkpoint's thread writes no tensor while it is closed."""
    gate, write_rank = threading.Event(), checkpoint_writer.write_rank
    monkeypatch.setattr(checkpoint_writer, "write_rank", lambda *given: gate.wait(60) and write_rank(*given))
    yield gate
    gate.set()


class Reward:
    __name__ = __qualname__ = "varied_reward"

    def __init__(self, on_step):
        self.calls, self.on_step = 0, on_step

    def __call__(self, completion_ids, **_):
        self.on_step(self.calls // 4 + 1)
        self.calls += 1
        return varied_reward(completion_ids)


def test_a_late_checkpoint_holds_its_own_step(gate, tmp_path, tiny_model):
    run, seen = tmp_path / "run", {}

    def on_step(step):
        seen[step] = (run / "checkpoints/step-4").exists()
        if step == 7:
            gate.set()

    train(job(run, tiny_model, Reward(on_step), steps=8, keep_checkpoints=2))
    assert not any(seen[step] for step in range(1, 7))
    waited = train(job(tmp_path / "waited", tiny_model, Reward(int), steps=8, keep_checkpoints=2, save_buffer_gib=0))
    files = [folder / "checkpoints/step-4/actor/rank-0.safetensors" for folder in (run, waited)]
    assert files[0].read_bytes() == files[1].read_bytes() and reported(run) == [4, 8]


def test_without_a_buffer_and_for_a_callback_earlier_checkpoints_are_there(gate, tmp_path, tiny_model):
    def opening_late(step):
        if step == 4:
            threading.Timer(1, gate.set).start()

    seen, run = {}, tmp_path / "callback"
    config = load_config(job(run, tiny_model, Reward(opening_late), steps=6))
    Trainer(config, callbacks=[lambda step, _: seen.update({step: reported(run)})]).train()
    assert seen[5] == [4]

    def looking(step):
        opening_late(step)
        seen[step] = reported(tmp_path / "run")

    gate.clear()
    train(job(tmp_path / "run", tiny_model, Reward(looking), steps=6, save_buffer_gib=0))
    assert seen[5] == [4]


def test_a_disk_that_fills_up_in_the_background_stops_the_run_at_the_next_step(tmp_path, tiny_model, monkeypatch):
    write_rank = checkpoint_writer.write_rank

    def failing(folder, *rest):
        if "step-8" in str(folder):
            raise OSError(28, "No space left on device")
        return write_rank(folder, *rest)

    config = job(tmp_path / "run", tiny_model, "tests.support.runs:varied_reward")
    with monkeypatch.context() as patched, pytest.raises(RunStopped, match=r"No space left.*step 4 is whole"):
        patched.setattr(checkpoint_writer, "write_rank", failing)
        train(config)
    assert read_metrics(tmp_path / "run")[-1]["step"] == 9 and not list((tmp_path / "run").glob(".d*"))
    assert "checkpoint" not in {thread.name for thread in threading.enumerate()}
    assert_identical_runs(train(config), train({**config, "output_dir": str(tmp_path / "unbroken")}))


@pytest.mark.parametrize(("buffer_bytes", "copied"), [(0, 1), (1000, 2), (1200, 3), (10**6, 8)])
def test_copies_stay_within_the_buffer(gate, buffer_bytes, copied, tmp_path):
    reads, published = [], []

    def entry(name):
        layout = ParameterLayout((10, 10), (Piece(name, (10, 10), range(10), range(10)),))
        return Entry(name, "", layout, lambda: reads.append(name) or np.zeros((10, 10), np.float32))

    entries, writer = [entry(f"w{number}") for number in range(8)], CheckpointWriter(tmp_path, 0, 1, buffer_bytes)
    (tmp_path / "actor").mkdir()
    writer.start({"actor": entries}, published.append)
    training = threading.Thread(target=writer.copy, args=(entries,))
    training.start()
    while len(reads) < copied:
        time.sleep(0.01)
    training.join(0.2)
    assert len(reads) == copied and training.is_alive() == (copied < 8)
    gate.set()
    training.join()
    writer.wait_until_written()
    writer.finish(writer.sums)
    assert [Path(name).name for name in published[0]] == ["rank-0.safetensors", "rank-0.json"]
