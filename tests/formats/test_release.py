"""Today's code against the release itself, which `make test-release` installs in an environment of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_rl.config.algorithm import PRESETS
from tests.support.answering import DEMONSTRATIONS, PAIRS
from tests.support.runs import SENSITIVE_OPTIMIZER, final_weights, merged, read_metrics, read_rows, settings
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.exhaustive

SIDE = Path(__file__).with_name("release_side.py")
OFF_POLICY = {"train": {"mini_batch_prompts": 2, "epochs_per_rollout": 2}}
RECIPE_REWARD = {"type": "python", "function": "paddle_rl.tasks.word_problems:working", "workers": 0, "name": "working"}
RL_JOBS = {name: {"algorithm": {"name": name}, **OFF_POLICY} for name in PRESETS if name != "gdpo"} | {
    "on_policy": {"algorithm": {"kl_coef": 0.05}, "scoring": {"normalize": True}},
    "lora": {"actor": {"lora": {"rank": 4}}, "algorithm": {"kl_coef": 0.05}},
    "4bit": {"actor": {"lora": {"rank": 4}, "quantization": "nf4"}},
    "adafactor": {"optimizer": {"name": "adafactor"}},
    "shared_critic": {"algorithm": {"name": "ppo"}, "critic": {"shared": True}},
    "own_parts": {
        "algorithm": {
            "estimator": f"{SIDE}:noting_estimator",
            "estimator_uses_critic": True,
            "loss": f"{SIDE}:noting_loss",
            "kl_coef": 0.05,
        }
    },
}
SUPERVISED_JOBS = {"sft": DEMONSTRATIONS, "reward_model": PAIRS}
JOBS = [*RL_JOBS, "model_reward", *SUPERVISED_JOBS]


@pytest.fixture(scope="module")
def release():
    if "PADDLE_RL_RELEASE_PYTHON" not in os.environ:
        pytest.skip("PADDLE_RL_RELEASE_PYTHON is not set")
    return os.environ["PADDLE_RL_RELEASE_PYTHON"]


def side(python, *arguments):
    """The release must not find this checkout on its path."""
    isolated = ["-I"] if python != sys.executable else []
    result = subprocess.run([python, *isolated, SIDE, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def job(name, folder, model, classifier):
    config = settings(folder / name, model, train={"steps": 4})
    if name in SUPERVISED_JOBS:
        del config["rewards"], config["rollout"]
        changes = {"method": name, "data": {"train": SUPERVISED_JOBS[name]}, "train": {"batch_size": 4}}
    elif name == "model_reward":
        changes = {
            "data": {"train": "task:word_problems"},
            "rewards": [{"type": "model", "path": str(classifier)}, RECIPE_REWARD],
        }
    else:
        changes = RL_JOBS[name]
    return merged(config, {"optimizer": SENSITIVE_OPTIMIZER} | changes)


@pytest.fixture(scope="module")
def runs(release, tiny_model, tmp_path_factory):
    """Each job is run whole by each version, and half by the release with the rest here."""
    root = tmp_path_factory.mktemp("release")
    classifier = write_tiny_model(root / "classifier", seed=2, classifier=True)

    def train(python, stop_after):
        jobs = [[job(name, root / kind, tiny_model, classifier), stop] for kind, stop in stop_after for name in JOBS]
        (root / "jobs.json").write_text(json.dumps(jobs))
        side(python, "train", root / "jobs.json")

    train(release, [("released", None), ("continued", 2)])
    assert {len(read_metrics(root / "continued" / name)) for name in JOBS} == {2}
    train(sys.executable, [("today", None), ("continued", None)])
    return root


@pytest.mark.parametrize("kind", ["today", "continued"])
@pytest.mark.parametrize("name", JOBS)
def test_samples_metrics_and_weights_are_the_releases(runs, name, kind):
    ours, theirs = runs / kind / name, runs / "released" / name
    responses = [[row["response"] for row in read_rows(run, "samples.jsonl")] for run in (ours, theirs)]
    assert responses[0] == responses[1]
    assert any(row["grad_norm"] > 0 for row in read_metrics(theirs))
    for row, expected in zip(read_metrics(ours), read_metrics(theirs), strict=True):
        # Where rewards cancel, an advantage is the KL's rounding error, whose sign decides what counts as clipped.
        for key in expected.keys() - {"policy/logprob_gap", "policy/clip_fraction"}:
            slack = 0 if key.endswith("grad_norm") else 1e-4
            np.testing.assert_allclose(row[key], expected[key], rtol=1e-3, atol=slack, err_msg=key)
    weights = final_weights(ours)
    for key, expected in final_weights(theirs).items():
        np.testing.assert_allclose(weights[key], expected, atol=1e-4, err_msg=key)


def test_a_users_estimator_and_loss_get_every_field_that_they_got(runs):
    ours, theirs = (read_rows(runs / kind, "own_parts.seen") for kind in ("today", "released"))
    assert [kind for kind, _ in ours] == [kind for kind, _ in theirs]
    assert "trajectory.episode.sample.token_ids" in theirs[0][1]
    for (_, fields), (_, expected) in zip(ours, theirs, strict=True):
        for path, value in expected.items():
            if np.asarray(value).dtype.kind == "f":
                np.testing.assert_allclose(fields[path], value, atol=1e-4, err_msg=path)
            else:
                assert fields[path] == value, path


def test_every_name_argument_flag_key_and_default_is_still_there(release):
    ours, theirs = (set(json.loads(side(python, "surface"))) for python in (sys.executable, release))
    widened = {entry for entry in theirs if entry.startswith("choice Config.device")}  # now any name, for plug-ins
    assert len(theirs) > 200 and theirs - ours == widened
