"""Whole runs against rewards that fail."""

import shutil
import threading

import numpy as np
import pytest

from paddle_rl.errors import RunStopped, UserError
from tests.rewards.servers import FAULTS, TIMEOUT, Server
from tests.support.runs import assert_identical_runs, read_metrics, read_rows, settings, train

REQUESTS_BEFORE_STEP_2 = 1 + 4  # the probe, and one for each group


def varied(body):
    return {"error_code": 0, "score": [sum(text.encode()) % 7 / 7 for text in body["response"]]}


def config(folder, model, server, **client):
    reward = {"type": "server", "url": server.url, "backoff": 0.01, "timeout": TIMEOUT, **client}
    return settings(folder / "run", model, rewards=[reward], scoring={"normalize": True})


@pytest.fixture(scope="module")
def healthy(tmp_path_factory, tiny_model):
    with Server(varied) as server:
        return train(config(tmp_path_factory.mktemp("healthy"), tiny_model, server))


def test_passing_faults_of_every_kind_change_nothing(tmp_path, tiny_model, healthy, clock):
    remaining = list(FAULTS)

    def restart(handler, body):
        server.stop()
        threading.Timer(0.05, server.start).start()

    def fault(number):
        return restart if number == 3 else remaining.pop() if number % 4 and remaining else None

    with Server(varied, fault, clock) as server:
        run = train(config(tmp_path, tiny_model, server, backoff=0, retries=100_000))
    assert not remaining
    assert_identical_runs(run, healthy)


@pytest.mark.parametrize(
    "fault",
    [name if name in ("hang", "error code") else pytest.param(name, marks=pytest.mark.exhaustive) for name in FAULTS],
)
def test_a_lasting_fault_stops_the_run_which_then_resumes_on_another_server(
    tmp_path, tiny_model, healthy, fault, clock
):
    with (
        Server(varied, lambda number: number >= REQUESTS_BEFORE_STEP_2 + 2 and fault, clock) as broken,
        pytest.raises(RunStopped, match=broken.url),
    ):
        train(config(tmp_path, tiny_model, broken, retries=1))
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-1"]
    with Server(varied) as mended:
        run = train(config(tmp_path, tiny_model, mended))
    assert len(mended.requests) == 1 + 2 * 4
    assert_identical_runs(run, healthy)


def test_a_wrong_url_is_refused_before_the_weights_are_needed(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with Server() as gone:
        pass
    with pytest.raises(UserError, match=f"{gone.url}: cannot connect"):
        train(config(tmp_path, model, gone, retries=0))


def test_unscored_samples_leave_the_baseline_and_the_loss(tmp_path, tiny_model):
    def one_or_nothing(completion_ids):
        return [1.0 if ids[0] % 3 else float("nan") for ids in completion_ids]

    reward = {"type": "python", "function": one_or_nothing}
    changes = {"rewards": [reward], "scoring": {"max_unscored": 0.9}, "algorithm": {"kl_coef": 0}}
    run = train(settings(tmp_path / "run", tiny_model, **changes))
    metrics, samples = read_metrics(run), read_rows(run, "samples.jsonl")
    assert sum(row["reward/unscored"] for row in metrics) == sum(row["reward"] is None for row in samples) > 0
    assert {(row["reward/mean"], row["grad_norm"]) for row in metrics} == {(1, 0)}  # a zero would have made a gradient
    assert "not a finite number" in (run / "train.log").read_text(encoding="utf-8")


def test_the_normaliser_follows_every_step(tmp_path, tiny_model):
    def run(name, later_scale):
        steps = []

        def reward(completion_ids):
            steps.append(None)
            return [sum(ids) % 7 * (1 if len(steps) <= 4 else later_scale) for ids in completion_ids]

        changes = {"rewards": [{"type": "python", "function": reward}], "scoring": {"normalize": True}}
        config = settings(tmp_path / name, tiny_model, algorithm={"name": "dr_grpo"}, train={"steps": 2}, **changes)
        return read_metrics(train(config))[-1]["grad_norm"]

    # Against the first step's moments alone, the second gradient would be a thousand times larger.
    assert np.log10(run("large", 1000) / run("even", 1)) < 1


def test_evaluation_has_its_own_rewards_and_a_threshold_gives_its_accuracy(tmp_path, tiny_model):
    data = {"eval": [{"prompt": "a", "label": "3"}, {"prompt": "b", "label": "1"}]}
    with Server(lambda body: {"score": [int(label) for label in body["tgt"]]}) as server:
        rewards = [{"type": "server", "url": server.url, "correct_at": 3}]
        run = train(settings(tmp_path / "run", tiny_model, data=data, eval_rewards=rewards, train={"steps": 1}))
    last = read_metrics(run)[-1]
    assert (last["eval/accuracy"], last["eval/parts/server"], "reward/accuracy" in last) == (0.5, 2, False)
