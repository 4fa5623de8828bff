"""Ranks that are blocked on their device, and so can run no Python of their own."""

import signal
import subprocess
import time

import pytest

from tests.accelerator.support import HARNESS, simulate, train_on_devices, training
from tests.support.layouts import rare, slow
from tests.support.nodes import kill_with_children, launched, wait_until
from tests.support.runs import ROOT, assert_identical_runs, read_metrics, read_rows, settings, write_config
from tests.support.tiny import write_tiny_model

STALL_SECONDS = 8


def job(folder, model, reward, parallel, **arguments):
    function = f"tests.accelerator.rewards:{reward}"
    arguments["checkpoint"] = str(folder / "checkpoints" / "step-1")
    rewards = [{"type": "python", "function": function, "workers": 0, "arguments": arguments}]
    return settings(folder, model, rewards=rewards, parallel=parallel, train={"save_every": 1})


def test_a_peer_killed_on_another_node_ends_a_rank_that_is_blocked_in_a_copy(nodes, tmp_path, tiny_model):
    config = write_config(job(tmp_path / "run", tiny_model, "stalling", {"pipeline": 2}))
    stalling = ["env", f"SIM_STALL_FILE={tmp_path / 'stall'}", *HARNESS]
    with launched(nodes, config, [tmp_path] * 2, stalling) as (first, second):
        wait_until(lambda: "a copy is stalled" in (tmp_path / "node-0.txt").read_text(), 300)
        kill_with_children(second)
        assert first.wait(60) != 0
    for shown in tmp_path / "node-0.txt", tmp_path / "run/train.log":
        assert "Rank 1 died or cannot be reached. Run the same command again" in shown.read_text()


@pytest.mark.parametrize("ranks", [rare(1), slow(2)])
def test_a_job_that_makes_no_progress_ends_and_the_same_command_resumes(ranks, tmp_path, tiny_model):
    config = job(tmp_path / "run", tiny_model, "stalling", {"stall_seconds": STALL_SECONDS})
    status, output = simulate(training(ranks, config), SIM_STALL_FILE=tmp_path / "stall")
    assert status != 0 and output.count(f"no progress for {STALL_SECONDS} s: rank") == 1, output
    assert "parallel.stall_seconds" in (tmp_path / "run/train.log").read_text()
    assert len(read_metrics(tmp_path / "run")) == 1
    config["parallel"]["stall_seconds"] = None
    assert_identical_runs(*train_on_devices(ranks, config, config | {"output_dir": str(tmp_path / "unbroken")}))


@pytest.mark.exhaustive
@pytest.mark.parametrize("parallel", [{}, {"tensor": 2}], ids=["each rank scores", "one rank scores"])
def test_a_slow_reward_is_progress(parallel, tmp_path, tiny_model):
    parallel = {**parallel, "stall_seconds": STALL_SECONDS}
    (run,) = train_on_devices(2, job(tmp_path / "run", tiny_model, "slow", parallel, seconds=2 * STALL_SECONDS))
    assert (tmp_path / "waited").exists() and len(read_metrics(run)) == 3


@pytest.mark.exhaustive
def test_a_long_rollout_is_progress(tmp_path, tiny_model):
    rollout = {"prompts_per_step": 1, "samples_per_prompt": 2, "max_sequences": 1, "min_new_tokens": 3000}
    config = settings(tmp_path / "run", tiny_model, rollout=rollout | {"max_new_tokens": 3000}, train={"steps": 1})
    (run,) = train_on_devices(2, config | {"parallel": {"stall_seconds": 5}})  # rank 1 has no prompt, and waits
    assert read_metrics(run)[0]["response/length"] == 3000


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
def test_a_single_process_may_be_paused_for_any_time(tmp_path, tiny_model):
    rollout = {"min_new_tokens": 300, "max_new_tokens": 300}  # so that the pause falls into a phase that is watched
    config = settings(tmp_path / "run", tiny_model, rollout=rollout, parallel={"stall_seconds": STALL_SECONDS})
    with subprocess.Popen([*HARNESS, *training(1, config)], cwd=ROOT) as process:
        wait_until(lambda: (tmp_path / "run/samples.jsonl").exists() and read_rows(tmp_path / "run"), 300)
        time.sleep(0.2)
        process.send_signal(signal.SIGSTOP)
        time.sleep(2 * STALL_SECONDS)
        process.send_signal(signal.SIGCONT)
    assert process.returncode == 0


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
        assert second.wait(300) != 0 and first.wait(60) != 0
    assert "Rank 1 failed: AssertionError('the script is at fault')" in (tmp_path / "node-0.txt").read_text()


def test_a_device_that_loses_writes_through_views_is_refused(tmp_path, tiny_model):
    config = settings(tmp_path / "run", tiny_model)
    status, output = simulate(training(1, config), SIM_FAULTS="missing:set_value_with_tensor")
    assert status == 2 and "would train wrong weights" in output, output
