"""Every layout on simulated devices against one CPU process."""

import json
import shutil
import sys

import pytest

from paddle_rl.selftest.runs import compare_gradients
from tests.accelerator.support import simulate, train_on_devices
from tests.support.answering import supervised
from tests.support.layouts import EVERYTHING, job, jobs_under, layout_id, rare, sharded, sliced_jobs, slow, starved_job
from tests.support.runs import assert_equivalent_runs, merged, read_metrics, settings, train, write_config

FLOAT32 = {"dtype": "float32"}


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [
        (1, {"offload": EVERYTHING}),
        rare(1, {}),
        rare(2, {}),
        rare(2, sharded(1)),
        (2, sharded(2, rollout_tensor=2)),
        rare(2, sharded(2)),
        rare(2, sharded(2, offload=EVERYTHING)),
        rare(2, sharded(3)),
        rare(2, sharded(3, offload=EVERYTHING)),
        rare(2, {"tensor": 2}),
        rare(2, {"tensor": 2, "sequence": True}),
        (2, {"tensor": 2, "sequence": True, "rollout_tensor": 1}),
        rare(2, {"pipeline": 2}),
        (3, {"pipeline": 3}),
        slow(4, {"tensor": 2, "pipeline": 2}),
        rare(4, {"tensor": 2, "pipeline": 2, "sequence": True, "offload": EVERYTHING}),
        rare(4, sharded(3, tensor=2)),
        rare(4, sharded(1, tensor=2, rollout_tensor=4)),
        rare(4, sharded(2, pipeline=2)),
        rare(4, sharded(3, pipeline=2)),
        rare(4, {"tensor": 4, "sequence": True, "rollout_tensor": 2}),
    ],
    ids=layout_id,
)
def test_layout_trains_as_one_cpu_process_does(ranks, parallel, tmp_path, models, expected):
    grpo, ppo = (merged(config, FLOAT32) for config in jobs_under(parallel, tmp_path, models))
    if parallel.get("pipeline") == 3:
        ppo["rewards"][0]["split"] = False  # it has two layers
    for run in train_on_devices(ranks, grpo, ppo):
        assert_equivalent_runs(run, expected[run.name], models[run.name])


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [
        rare(1, {"offload": EVERYTHING}),
        rare(2, sharded(1)),
        (2, sharded(2)),
        rare(2, sharded(3)),
        rare(2, {"tensor": 2, "sequence": True}),
        rare(3, {"pipeline": 3}),
        rare(4, sharded(3, tensor=2)),
        rare(4, {"tensor": 2, "sequence": True, "pipeline": 2}),
    ],
    ids=layout_id,
)
def test_bfloat16_gradients_have_the_direction_of_one_cpu_process(ranks, parallel, tmp_path, models):
    common = {"optimizer": {"max_grad_norm": None}, "train": {"steps": 1, "batch_size": 8, "micro_batch_tokens": 70}}
    exact = train(supervised("sft", tmp_path / "exact", models["grpo"], device="cpu", **common))
    tuning = supervised("sft", tmp_path / "sft", models["grpo"], parallel=parallel, **common)
    tuned, sampled = train_on_devices(ranks, tuning, settings(tmp_path / "rl", models["grpo"], parallel=parallel))
    assert "dtype bfloat16, fused SIM kernels, " in (tuned / "train.log").read_text()
    assert "cosine of at least" in compare_gradients(tuned, exact)
    assert all(row["grad_norm"] > 0 and row["policy/logprob_gap"] < 0.1 for row in read_metrics(sampled))


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [slow(2, sharded(2)), rare(2, sharded(3)), rare(4, sharded(2, tensor=2)), rare(4, sharded(2, pipeline=2))],
    ids=layout_id,
)
def test_a_shared_critic_trains_with_one_sample_for_two_replicas(ranks, parallel, tmp_path, models):
    alone = train(starved_job(tmp_path / "alone", models, device="cpu"))
    (run,) = train_on_devices(ranks, starved_job(tmp_path / "run", models, parallel=parallel, **FLOAT32))
    assert_equivalent_runs(run, alone, models["ppo"])


@pytest.mark.exhaustive
def test_both_update_rules_work_on_a_third_of_each_bucket(tmp_path, models):
    parallel = {"sharding": 3, "sharding_stage": 2}
    runs = train_on_devices(3, *sliced_jobs(tmp_path / "devices", models["ppo"], parallel=parallel, **FLOAT32))
    for run, alone in zip(runs, sliced_jobs(tmp_path / "alone", models["ppo"], device="cpu"), strict=True):
        assert_equivalent_runs(run, train(alone), models["ppo"])


@pytest.mark.exhaustive
def test_a_checkpoint_moves_between_the_cpu_and_devices(tmp_path, models, expected):
    for name, whole in expected.items():
        run = shutil.copytree(whole, tmp_path / name)
        for undone in "final", "checkpoints/step-3", "checkpoints/step-2":
            shutil.rmtree(run / undone)
    resumed = train_on_devices(2, *(job(name, tmp_path, models, parallel=sharded(3), **FLOAT32) for name in expected))
    for run in resumed:
        for undone in "final", "checkpoints/step-3":
            shutil.rmtree(run / undone)
        train(job(run.name, tmp_path, models, device="cpu"))
        assert (run / "train.log").read_text().count("Continuing from") == 2
        assert_equivalent_runs(run, expected[run.name], models[run.name])


def test_gradients_are_summed_while_the_backward_pass_goes_on(tmp_path, tiny_model):
    cases, two_passes = {"data": {}, "one": sharded(1), "two": sharded(2)}, {"batch_size": 4, "micro_batch_tokens": 1}
    jobs = [
        supervised("sft", tmp_path / name, tiny_model, parallel=parallel, train={"steps": 1, **two_passes})
        for name, parallel in cases.items()
    ]
    status, output = simulate(
        [sys.executable, "-m", "tests.accelerator.overlapping_ranks", 2, *map(write_config, jobs)]
    )
    assert status == 0, output[-6000:]
    for name in cases:
        noted = json.loads((tmp_path / f"{name}.passes.json").read_text())
        assert noted["buckets"] > 2 and noted["passes"] == [noted["buckets"] * (name == "two"), noted["buckets"]]
