"""Generation that runs ahead, on simulated devices."""

import pytest

from tests.accelerator.support import simulate, train_on_devices, training
from tests.support.ahead import every_schedule, job, model, saved_buffer  # noqa: F401
from tests.support.layouts import EVERYTHING, rare, sharded, slow
from tests.support.runs import assert_equivalent_runs, train


@pytest.mark.parametrize("generating", [rare(0), slow(1), rare(2)])
def test_every_schedule_with_delays_equals_one_process_on_the_cpu(generating, tmp_path, model):  # noqa: F811
    configs = every_schedule(tmp_path / "devices", model, parallel={"rollout_ranks": generating})
    runs = train_on_devices(1 + generating, *configs, AHEAD_DELAY_reward=0.05, AHEAD_DELAY_loss=0.2)
    for run, config in zip(runs, every_schedule(tmp_path / "cpu", model), strict=True):
        assert_equivalent_runs(run, train(config), model)


@pytest.mark.parametrize(
    ("ranks", "before", "after"),
    [
        slow(3, {"rollout_ranks": 2, "rollout_tensor": 2, "bucket_mb": 0.01}, {"tensor": 2, "rollout_ranks": 1}),
        rare(4, {"pipeline": 2, "rollout_ranks": 2}, sharded(3, offload=EVERYTHING)),
    ],
)
def test_a_round_that_failed_is_drawn_by_its_own_weights_in_another_layout(ranks, before, after, tmp_path, model):  # noqa: F811
    failing = training(ranks, job(tmp_path / "run", model, parallel=before))
    status, output = simulate(failing, AHEAD_AT_reward=7, AHEAD_DO="fail")
    assert status == 3 and saved_buffer(tmp_path / "run")["older_weights"], output
    (run,) = train_on_devices(ranks, job(tmp_path / "run", model, parallel=after))
    assert_equivalent_runs(run, train(job(tmp_path / "cpu", model)), model)
