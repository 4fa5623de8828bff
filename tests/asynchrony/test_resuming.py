"""The buffer in checkpoints."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from paddle_rl import RunStopped, UserError
from tests.support.ahead import assert_accounted, job, last_checkpoint, python_reward, saved_buffer, steps
from tests.support.layouts import rare, slow
from tests.support.players import agent_job, ours
from tests.support.runs import (
    ROOT,
    assert_identical_runs,
    fork_ranks,
    merged,
    read_rows,
    train,
    train_on_ranks,
    write_config,
)

EVERY_STEP = {"steps": 7, "save_every": 1}


def job_of(kind, folder, model, **changes):
    if kind == "reply":
        own = {"rewards": python_reward("picky_reward"), "scoring": {"max_unscored": 0.6}, "train": EVERY_STEP}
        return job(folder, model, 2, algorithm={"dynamic_sampling_rounds": 1}, **merged(own, changes))
    own = {"rollout": {"staleness": 1, "partial_tokens": 2}, "train": EVERY_STEP}
    if kind == "program":
        own["agent"] = {"program": ours("spell")}
    return agent_job(folder, model, kind, **merged(own, changes))


@pytest.mark.parametrize("kind", ["reply", "environment", slow("tool"), slow("program")])
def test_a_run_that_stops_after_every_step_equals_the_unbroken_one(kind, tmp_path, model):
    expected = train(job_of(kind, tmp_path / "unbroken", model))
    for stop in range(1, 8):
        run = train(job_of(kind, tmp_path / "run", model), callbacks=[lambda step, _, stop=stop: step >= stop])
        assert saved_buffer(run)["open_groups"]
        assert_accounted(run)
    assert_identical_runs(run, expected)
    assert "start again" not in (run / "train.log").read_text()


@pytest.mark.exhaustive
def test_a_kill_at_any_file_operation_loses_nothing(tmp_path, model):
    config = job_of("reply", tmp_path / "unbroken", model)
    expected = train(config)
    command = [sys.executable, "-m", "tests.support.faults", write_config(config), str(tmp_path), "5", "17"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    killed = list(tmp_path.glob("killed-at-*"))
    assert any(list(run.glob(".draft-step-*")) for run in killed), "no kill fell inside a save"
    for run in killed:
        assert_identical_runs(train({**config, "output_dir": str(run)}), expected)
        assert_accounted(run)


@pytest.mark.parametrize("kind", [rare("reply"), slow("environment")])
def test_a_job_with_a_generating_rank_that_is_killed_at_random_moments(kind, tmp_path, model):
    config = job_of(kind, tmp_path / "run", model, parallel={"rollout_ranks": 1}, train={"steps": 16})
    (expected,) = train_on_ranks(2, config | {"output_dir": str(tmp_path / "unbroken")})
    chance, metrics, kills = random.Random(0), tmp_path / "run/metrics.jsonl", 0
    for step in 2, 6, 10:
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
        with subprocess.Popen(fork_ranks(2, [config]), cwd=ROOT, **options) as process:
            while process.poll() is None and not (metrics.exists() and f'"step": {step},' in metrics.read_text()):
                time.sleep(0.005)
            time.sleep(chance.random() * 0.15)
            os.killpg(process.pid, signal.SIGKILL)
        kills += not (tmp_path / "run/final").exists()
        assert saved_buffer(tmp_path / "run")["open_groups"]
    (run,) = train_on_ranks(2, config)
    assert kills == 3
    assert_identical_runs(run, expected)
    assert_accounted(run)


@pytest.mark.parametrize("action", ["SIGTERM", "fail"])
def test_a_stop_inside_a_round_saves_the_buffer_as_it_was_before(action, tmp_path, model, meddling):
    expected = train(job(tmp_path / "unbroken", model))
    meddling("reward", 11, action)
    with pytest.raises(RunStopped):
        train(job(tmp_path / "run", model))
    assert saved_buffer(tmp_path / "run")["open_groups"]
    meddling()
    assert_identical_runs(train(job(tmp_path / "run", model)), expected)


def test_more_steps_go_on_as_if_they_had_been_planned(tmp_path, model):
    train(job(tmp_path / "run", model, 2, train={"steps": 3}))
    assert_identical_runs(train(job(tmp_path / "run", model, 2)), train(job(tmp_path / "planned", model, 2)))


def test_a_resume_may_change_the_schedule_and_loses_no_prompt(tmp_path, model):
    for count, staleness, partial in (2, 0, None), (5, 2, 2), (9, 0, None), (11, 1, 4):
        run = train(job(tmp_path / "run", model, staleness, partial, train={"steps": count}))
        assert (last_checkpoint(run) / "buffer").exists() == bool(staleness)
    assert steps(run)[8]["prompts/open"] == steps(run)[8]["rollout/staleness"] == 0
    assert_accounted(run)


class Moody:
    def reset(self, seed):
        return "1"

    def step(self, text):
        return os.environ["MOOD"], 1.0, False


def test_an_episode_whose_observations_differ_on_replay_starts_again(tmp_path, model, monkeypatch):
    config = job_of("environment", tmp_path / "run", model, rollout={"staleness": 0})
    config["agent"] = {"environment": Moody, "max_turns": 3}
    monkeypatch.setenv("MOOD", "calm")
    train(config, "train.steps=2")
    monkeypatch.setenv("MOOD", "wild")
    run = train(config, "train.steps=9")
    assert "open episodes went otherwise when their turns were replayed" in (run / "train.log").read_text()
    later = [row for row in read_rows(run, "samples.jsonl") if row["step"] > 2]
    assert later and "calm" not in json.dumps([row["messages"] for row in later])
    assert_accounted(run)


def test_an_open_response_beyond_a_lowered_limit_starts_again(tmp_path, model):
    train(job(tmp_path / "run", model, 0, rollout={"min_new_tokens": 8}, train={"steps": 2}))
    run = train(job(tmp_path / "run", model, 0, rollout={"max_new_tokens": 5}))
    assert "12 of the checkpoint's open episodes" in (run / "train.log").read_text()
    assert max(row["tokens"] for row in read_rows(run, "samples.jsonl")) == 5


def test_a_branch_takes_the_buffer_along_unless_it_is_another_experiment(tmp_path, model):
    start = str(last_checkpoint(train(job(tmp_path / "start", model, train={"steps": 3}))))
    planned = read_rows(train(job(tmp_path / "planned", model)), "samples.jsonl")
    same = train(job(tmp_path / "same", model, resume_from=start))
    assert read_rows(same, "samples.jsonl") == [row for row in planned if row["step"] > 3]
    other = train(job(tmp_path / "other", model, resume_from=start, rollout={"temperature": 0.5}, train={"steps": 8}))
    assert "leaves out the prompts" in (other / "train.log").read_text()
    assert min(min(map(int, row["tokens_by_version"])) for row in read_rows(other, "samples.jsonl")) == 3


def test_a_damaged_buffer_is_noticed(tmp_path, model):
    checkpoint = last_checkpoint(train(job(tmp_path / "run", model, train={"steps": 2})))
    (checkpoint / "buffer/part-0.safetensors").unlink()
    with pytest.raises(UserError, match=r"part-0\.safetensors is missing"):
        train(job(tmp_path / "branch", model, resume_from=str(checkpoint)))
