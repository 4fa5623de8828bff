"""Ranks that are blocked on their device, and so can run no Python of their own."""

import signal
import sys
import time

import psutil
import pytest

from tests.accelerator.late_clock import with_late_clock
from tests.accelerator.support import HARNESS, simulate, train_on_devices, training
from tests.support.layouts import rare, slow
from tests.support.nodes import kill_with_children, launched, wait_until
from tests.support.runs import ROOT, assert_identical_runs, read_metrics, settings, write_config
from tests.support.tiny import write_tiny_model

STALL_SECONDS = 8


def job(folder, model, reward, parallel, **arguments):
    function = f"tests.accelerator.rewards:{reward}"
    arguments["checkpoint"] = str(folder / "checkpoints" / "step-1")
    rewards = [{"type": "python", "function": function, "workers": 0, "arguments": arguments}]
    return settings(folder, model, rewards=rewards, parallel=parallel, train={"save_every": 1})


def test_a_peer_killed_on_another_node_ends_a_rank_that_is_blocked_in_a_copy(nodes, tmp_path, tiny_model):
    config = write_config(job(tmp_path / "run", tiny_model, "stalling", {"pipeline": 2}))
    (tmp_path / "other").mkdir()
    stalling = ["env", "SIM_STALL_FILE=stall", *HARNESS]  # in each node's own folder, so only rank 0 stalls
    with launched(nodes, config, [tmp_path, tmp_path / "other"], stalling) as (first, second):
        wait_until(lambda: "a copy is stalled" in (tmp_path / "node-0.txt").read_text(), 300)
        kill_with_children(second)
        assert first.wait(60) != 0  # it takes about 5 s
    for shown in tmp_path / "node-0.txt", tmp_path / "run/train.log":
        assert "Rank 1 died or cannot be reached. Run the same command again" in shown.read_text()


@pytest.mark.parametrize("ranks", [rare(1), slow(2)])
def test_a_job_that_makes_no_progress_ends_and_the_same_command_resumes(ranks, tmp_path, tiny_model):
    config = job(tmp_path / "run", tiny_model, "stalling_on_the_clock", {"stall_seconds": STALL_SECONDS})
    status, output = simulate(with_late_clock(training(ranks, config)), SIM_STALL_FILE=tmp_path / "stall")
    assert status != 0 and output.count(f"no progress for {STALL_SECONDS} s: rank") == 1, output
    assert "parallel.stall_seconds" in (tmp_path / "run/train.log").read_text()
    assert len(read_metrics(tmp_path / "run")) == 1
    config["parallel"]["stall_seconds"] = None
    assert_identical_runs(*train_on_devices(ranks, config, config | {"output_dir": str(tmp_path / "unbroken")}))


@pytest.mark.exhaustive
@pytest.mark.parametrize("parallel", [{}, {"tensor": 2}], ids=["each rank scores", "one rank scores"])
def test_a_slow_reward_is_progress(parallel, tmp_path, tiny_model):
    parallel = {**parallel, "stall_seconds": STALL_SECONDS}
    config = job(tmp_path / "run", tiny_model, "slow", parallel, seconds=2 * STALL_SECONDS)
    status, output = simulate(with_late_clock(training(2, config)))
    assert status == 0, output
    assert (tmp_path / "waited").exists() and len(read_metrics(tmp_path / "run")) == 3


@pytest.mark.exhaustive
def test_running_out_of_memory_in_a_reshard_names_it_once(tmp_path):
    """A rank's half of the model's 50 MB fits, and the whole copy for rollout does not."""
    model = write_tiny_model(tmp_path / "model", hidden_size=256, intermediate_size=1024, num_hidden_layers=13)
    parallel = {"tensor": 2, "rollout_tensor": 1, "offload": ["optimizer"]}
    config = settings(tmp_path / "run", model, dtype="float32", parallel=parallel, algorithm={"kl_coef": 0})
    status, output = simulate(training(2, config), SIM_MEMORY_MB=55)
    assert status != 0 and "Traceback" not in output, output
    assert output.count("Out of memory in the reshard phase. Raise parallel.rollout_tensor") == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("paused", [True, False])
def test_a_single_process_may_be_paused_for_any_time(paused):
    """It does nothing else while it is watched. Without the pause it only sleeps, and is ended."""
    program = (
        "import os, signal, time\n"
        "from paddle_rl.parallel.watchdog import Watchdog\n"
        "watchdog = Watchdog(0, 1)\n"
        "watchdog.start()\n"
        f"watchdog.configure({STALL_SECONDS})\n"
        "with watchdog.watching('at rest'):\n"
        f"    os.kill(os.getpid(), signal.SIGSTOP) if {paused} else time.sleep(600)\n"
    )
    with psutil.Popen([sys.executable, "-c", program], cwd=ROOT) as process:
        if paused:
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED, 300)
            time.sleep(2 * STALL_SECONDS)
            process.send_signal(signal.SIGCONT)
        assert process.wait() == (0 if paused else 1)


@pytest.mark.exhaustive
def test_an_error_in_the_users_own_script_ends_the_other_nodes(nodes, tmp_path, tiny_model):
    (tmp_path / "script.py").write_text(
        "import os, sys, paddle_rl\n"
        "paddle_rl.Trainer(paddle_rl.load_config(sys.argv[1])).train()\n"
        "assert os.environ['PADDLE_TRAINER_ID'] == '0', 'the script is at fault'\n"
        "paddle_rl.Trainer(paddle_rl.load_config(sys.argv[1], ['train.steps=4'])).train()\n"
    )
    config = write_config(settings(tmp_path / "run", tiny_model))
    with launched(nodes, config, [tmp_path] * 2, HARNESS, "script.py") as (first, second):
        assert second.wait(300) != 0 and first.wait(300) != 0
    assert "Rank 1 failed: AssertionError('the script is at fault')" in (tmp_path / "node-0.txt").read_text()


def test_a_device_that_loses_writes_through_views_is_refused(tmp_path, tiny_model):
    config = settings(tmp_path / "run", tiny_model)
    status, output = simulate(training(1, config), SIM_FAULTS="missing:set_value_with_tensor")
    assert status == 2 and "would train wrong weights" in output, output
