"""Ranks that only generate give the run that one process gives."""

from pathlib import Path

import pytest

from paddle_rl.config.models import LoraConfig
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.spec import ModelSpec
from paddle_rl.parallel.layout import Layout
from paddle_rl.parallel.reshard_plan import plan_reshard
from tests.support.ahead import every_schedule, job, last_checkpoint, python_reward, saved_buffer, steps
from tests.support.layouts import EVERYTHING, rare, sharded, slow
from tests.support.players import agent_job
from tests.support.runs import (
    ROWS,
    SENSITIVE_OPTIMIZER,
    assert_equivalent_runs,
    assert_identical_runs,
    fork_ranks,
    merged,
    read_rows,
    run_command,
    train,
    train_on_ranks,
)
from tests.support.tiny import write_tiny_model

ONE = {"rollout_ranks": 1}


def launch(ranks, *configs, **environment):
    return run_command(fork_ranks(ranks, configs), **environment)


def alone(config):
    """The same run in this process."""
    return train(config | {"output_dir": config["output_dir"] + "-alone", "parallel": {}})


@pytest.mark.parametrize("generating", [1, rare(2)])
def test_every_schedule_equals_one_process(generating, tmp_path, model):
    configs = every_schedule(tmp_path, model, parallel={"rollout_ranks": generating})
    for config, run in zip(configs, train_on_ranks(1 + generating, *configs), strict=True):
        assert_equivalent_runs(run, alone(config), model)
        assert all(row["time/trainer_idle"] > 0 < row["time/generator_idle"] for row in steps(run))


@pytest.mark.exhaustive
def test_delays_on_either_side_change_no_bit(tmp_path, model):
    runs = {}
    for side in "none", "reward", "loss":
        configs = [job(tmp_path / f"{side}-{k}", model, k, parallel={"rollout_ranks": 2}) for k in (1, 2)]
        status, output = launch(3, *configs, **{f"AHEAD_DELAY_{side}": 0.4 if side == "loss" else 0.2})
        assert status == 0, output
        runs[side] = [config["output_dir"] for config in configs]
    for side in "reward", "loss":
        for run, expected in zip(runs[side], runs["none"], strict=True):
            assert_identical_runs(run, expected)


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [
        rare(4, {"tensor": 2, "sequence": True, "rollout_ranks": 2, "rollout_tensor": 1, "bucket_mb": 0.004}),
        slow(4, {"pipeline": 2, "rollout_ranks": 2, "rollout_tensor": 2, "offload": EVERYTHING}),
        rare(3, sharded(3, rollout_ranks=1)),
        rare(3, sharded(2, rollout_ranks=1, offload=EVERYTHING)),
        rare(5, {"rollout_ranks": 3}),
        rare(6, {"tensor": 2, "rollout_ranks": 4}),
    ],
)
def test_each_side_may_have_any_layout(ranks, parallel, tmp_path, model):
    reward_model = write_tiny_model(tmp_path / "reward", seed=2, classifier=True)
    ppo = {
        "algorithm": {"name": "ppo", "loss": "clipped"},
        "critic": {"shared": True},
        "rewards": [{"type": "model", "path": str(reward_model)}],
        "scoring": {"normalize": True},
        "train": {"mini_batch_prompts": 2},
    }
    rollout = {"staleness": 1, "partial_tokens": 3}
    configs = [
        job(tmp_path / "ppo", model, parallel=parallel, **ppo),
        agent_job(tmp_path / "agent", model, "environment", rollout=rollout, optimizer=SENSITIVE_OPTIMIZER),
    ]
    configs[1] = merged(configs[1], {"parallel": parallel, "train": {"steps": 5}})
    if parallel.get("sharding_stage") != 3:
        configs.append(job(tmp_path / "lora", model, 2, parallel=parallel, actor={"lora": {"rank": 2}}))
    for config, run in zip(configs, train_on_ranks(ranks, *configs), strict=True):
        assert_equivalent_runs(run, alone(config), model)


def test_under_lora_only_adapters_travel_and_no_message_exceeds_the_bucket(model):
    spec = ModelSpec(ModelFolder(model).architecture, lora=LoraConfig(rank=2))
    plan = plan_reshard(spec.layouts, Layout(data=2), 2, bucket_elements=200, rollout_ranks=4)
    for rank in range(6):
        exchanges = plan.exchanges(rank)
        assert not any(one.copies or (one.receives if rank < 2 else one.sends) for one in exchanges)
        messages = [transfers for one in exchanges for _, transfers in (*one.sends, *one.receives)]
        assert all(".lora_" in transfer.source.name for transfers in messages for transfer in transfers)
        assert 0 < max(sum(transfer.source.size for transfer in transfers) for transfers in messages) <= 200


@pytest.mark.slow
def test_stages_and_a_curriculum_work_across_the_split(tmp_path, model):
    rows = [row | {"level": number % 2, "response": "ab"} for number, row in enumerate(ROWS)]
    stages = [
        {"name": "first", "data": {"curriculum": {"name": "adaptive"}}, "rewards": python_reward("picky_reward")},
        {"name": "sft", "method": "sft", "actor": {"path": "stage:first"}, "train": {"steps": 1, "batch_size": 4}},
        {"name": "last", "actor": {"path": "stage:sft"}},
    ]
    changes = {"data": {"train": rows, "eval": rows[:2]}, "scoring": {"max_unscored": 0.6}}
    config = job(tmp_path / "run", model, parallel=ONE, stages=stages, **changes)
    (run,), expected = train_on_ranks(3, config), alone(config)
    for stage in "first", "last":
        ours, theirs = ([row["response"] for row in read_rows(one / stage, "samples.jsonl")] for one in (run, expected))
        assert ours == theirs
    assert_equivalent_runs(run / "last", expected / "last", model)
    assert len({row["curriculum/0"] for row in steps(run / "first")}) > 1
    assert "no verdict on 3" in (run / "first/train.log").read_text(), "the generating rank's messages are logged"


@pytest.mark.parametrize(
    ("place", "action", "status", "ranks_after"),
    [("reward", "fail", 3, 1), rare("reward", "SIGTERM", 143, 3), slow("loss", "SIGTERM", 143, 2)],
)
def test_a_stop_in_the_middle_of_a_round_keeps_the_step_and_the_older_weights(
    place, action, status, ranks_after, tmp_path, model
):
    """The update has been made by then, so only the generating rank has the weights that were drawing that round."""
    config = job(tmp_path / "run", model, parallel=ONE, train={"eval_every": None})
    meddling = {f"AHEAD_AT_{place}": 11 if place == "reward" else 2, "AHEAD_DO": action}
    ended_with, output = launch(2, config, **meddling, AHEAD_DELAY_reward=0.8 * (place == "loss"))
    run = Path(config["output_dir"])
    assert ended_with == status, output
    assert ("the grader is down" if action == "fail" else "Stopped by SIGTERM") in output
    step = steps(run)[-1]["step"]
    assert last_checkpoint(run).name == f"step-{step}"
    assert saved_buffer(run)["older_weights"] == {"version": step - 1, "last_round": step + 1}
    assert saved_buffer(run)["open_groups"]

    resumed = config | {"parallel": {"rollout_ranks": ranks_after - 1}}
    train(resumed) if ranks_after == 1 else train_on_ranks(ranks_after, resumed)
    assert_equivalent_runs(run, alone(config), model)
    if ranks_after == 2:
        assert_identical_runs(run, *train_on_ranks(2, config | {"output_dir": str(tmp_path / "unbroken")}))
    assert not list(run.glob(".draft*"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("parallel", [{}, sharded(2), sharded(3), {"tensor": 2, "offload": EVERYTHING}], ids=str)
def test_older_weights_serve_under_any_layout(parallel, tmp_path, model):
    config = job(tmp_path / "run", model, parallel={"rollout_ranks": 2, "rollout_tensor": 2})
    status, output = launch(3, config, AHEAD_AT_reward=11, AHEAD_DO="fail")
    assert status == 3 and saved_buffer(tmp_path / "run")["older_weights"], output
    (run,) = train_on_ranks(2, config | {"parallel": parallel})
    assert_equivalent_runs(run, alone(config), model)


def sabotaged(tmp_path, code):
    """Rewards whose file, when the generating rank imports it, spoils the third transfer of weights."""
    (tmp_path / "sabotage.py").write_text(
        "import os, time\n"
        "from paddle_rl.parallel.reshard import ReshardController\n"
        "from tests.support.runs import varied_reward as reward\n"
        "fill, calls = ReshardController.fill, []\n"
        "def spoiled(self):\n"
        "    calls.append(1)\n"
        f"    if len(calls) == 3: {code}\n"
        "    fill(self)\n"
        "if os.environ['PADDLE_TRAINER_ID'] == '1': ReshardController.fill = spoiled\n"
    )
    return [{"type": "python", "function": f"{tmp_path}/sabotage.py:reward", "workers": 0}]


@pytest.mark.slow
def test_a_transfer_that_hangs_ends_the_job_and_is_named(tmp_path, model):
    changes = {"rewards": sabotaged(tmp_path, "time.sleep(600)"), "train": {"save_every": 1}}
    status, output = launch(2, job(tmp_path / "run", model, parallel=ONE | {"stall_seconds": 5}, **changes), timeout=90)
    assert status == 1 and "no progress for 5 s" in output and "in the reshard phase" in output, output
    assert last_checkpoint(tmp_path / "run").name == "step-2"


@pytest.mark.slow
def test_weights_that_arrive_damaged_are_caught_before_they_draw_a_sample(tmp_path, model):
    code = "write = self._write; self._write = lambda transfer, values: write(transfer, values * 1.1)"
    status, output = launch(2, job(tmp_path / "run", model, 2, parallel=ONE, rewards=sabotaged(tmp_path, code)))
    assert status == 3 and "Sampler and trainer disagree" in output, output
    assert last_checkpoint(tmp_path / "run").name == "step-2"
    assert max(row["step"] for row in read_rows(tmp_path / "run", "samples.jsonl")) <= 2
