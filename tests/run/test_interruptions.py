"""Kills, signals and full disks: the same command must end with the unbroken run's result."""

import os
import resource
import signal
import subprocess
import sys
import time

import pytest

from paddle_rl import RunStopped, Trainer, UserError, load_config
from tests.support.runs import (
    ROOT,
    ROWS,
    RUN_RL,
    assert_identical_runs,
    read_metrics,
    settings,
    train,
    varied_reward,
    write_config,
)


def job(folder, model, name="grpo", reward=None, **more):
    return settings(
        folder,
        model,
        algorithm={"name": name},
        data={"train": ROWS[:8], "eval": ROWS[8:10]},  # a checkpoint falls on the end of an epoch
        rewards=[reward or {"type": "python", "function": "tests.support.runs:varied_reward", "workers": 0}],
        train={"steps": 4, "save_every": 1, "keep_checkpoints": 1, "eval_every": 2, "mini_batch_prompts": 2, **more},
        optimizer={"schedule": "cosine", "warmup_steps": 1},
    )


@pytest.mark.parametrize(
    ("name", "stride"),
    [("grpo", 13), ("ppo", 19), *(pytest.param(name, 1, marks=pytest.mark.exhaustive) for name in ("grpo", "ppo"))],
)
def test_a_kill_at_any_file_operation_loses_nothing(name, stride, tmp_path, tiny_model):
    config = job(tmp_path / "unbroken", tiny_model, name)
    expected = train(config)
    command = [sys.executable, "-m", "tests.support.faults", write_config(config), str(tmp_path), "3", str(stride)]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    killed = list(tmp_path.glob("killed-at-*"))
    assert any(list(run.glob(".draft-step-*")) for run in killed), "no kill fell inside a save"
    assert any(list(run.glob(".draft-final")) for run in killed) or stride > 1
    for run in killed:
        assert_identical_runs(train({**config, "output_dir": str(run)}), expected)
        assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-4"]
        assert not list(run.glob(".d*"))


class Signalling:
    """A reward that sends this process a signal while it scores its nth group."""

    __name__ = __qualname__ = "varied_reward"

    def __init__(self, nth=0, number=signal.SIGTERM):
        self.left, self.number = nth, number

    def __call__(self, completion_ids, **_):
        self.left -= 1
        if self.left == 0:
            os.kill(os.getpid(), self.number)
            time.sleep(0.1)
        return varied_reward(completion_ids)


# Groups 1-2 are the first evaluation, 3-6 and 7-10 two steps, and 11-12 the second evaluation.
@pytest.mark.parametrize(("nth", "saved"), [(1, []), (8, ["step-1"]), (11, ["step-2"])])
def test_a_signal_saves_the_last_complete_step(nth, saved, tmp_path, tiny_model):
    def config(name, nth=0):
        return job(tmp_path / name, tiny_model, reward={"type": "python", "function": Signalling(nth)}, save_every=50)

    with pytest.raises(RunStopped, match="SIGTERM") as stop:
        train(config("run", nth))
    assert stop.value.exit_status == 143
    assert [path.name for path in (tmp_path / "run").glob("checkpoints/*")] == saved
    assert_identical_runs(train(config("run")), train(config("unbroken")))


def test_ctrl_c_saves_and_a_second_process_is_refused(tmp_path, tiny_model):
    config = job(tmp_path / "run", tiny_model, steps=100_000, save_every=100_000)
    command = [sys.executable, RUN_RL, write_config(config)]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("Step 2/") for line in process.stderr)
            with pytest.raises(UserError, match="another process is training"):
                train(config)
            process.send_signal(signal.SIGINT)
            rest = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert "The same command continues" in rest
    assert "Traceback" not in rest
    (checkpoint,) = (tmp_path / "run" / "checkpoints").iterdir()
    assert int(checkpoint.name.removeprefix("step-")) >= 2


def test_a_full_disk_leaves_the_previous_checkpoint_whole(tmp_path, tiny_model):
    config = job(tmp_path / "run", tiny_model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(step, metrics):
        if step == 3:  # the kernel then refuses to let a file grow to a checkpoint's size
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))

    try:
        with pytest.raises(RunStopped, match="checkpoint of step 2 is whole"):
            Trainer(load_config(config), callbacks=[fill_disk]).train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "run").glob("**/*step-?") if path.is_dir()] == ["step-2"]
    assert len(read_metrics(tmp_path / "run")) == 5  # step 4 ran while step 3 was being written
    assert_identical_runs(train(config), train(job(tmp_path / "unbroken", tiny_model)))
