"""Small training runs, in this process or on several real ranks."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401 - teaches numpy bfloat16
import numpy as np
import yaml
from safetensors.numpy import load_file

from paddle_rl import Trainer, load_config

ROOT = Path(__file__).resolve().parents[2]
RUN_RL = str(ROOT / "tools" / "run_rl.py")
ROWS = [{"prompt": f"Say {number} {'x' * (number % 5)}", "label": str(number)} for number in range(14)]


def varied_reward(completion_ids, **_):
    """Differs within nearly every group."""
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def merged(base, changes):
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result


def settings(output_dir, model, **changes):
    """A complete, JSON-ready config of three quick steps. Sections in `changes` are merged into it."""
    base = {
        "output_dir": str(output_dir),
        "actor": {"path": str(model)},
        "data": {"train": ROWS},
        "rewards": [{"type": "python", "function": f"{__file__}:varied_reward", "workers": 0}],
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 3, "max_new_tokens": 6},
        "optimizer": {"lr": 1e-3},
        "train": {"steps": 3},
        "logging": {"loggers": [], "samples_per_step": 1000},
    }
    return merged(base, changes)


def train(config, *overrides, **options):
    """Train in this process, and return the run's folder."""
    loaded = load_config(config, overrides)
    Trainer(loaded, **options).train()
    return Path(loaded.output_dir)


def write_config(config):
    path = Path(config["output_dir"]).with_suffix(".yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(config))
    return str(path)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fork_ranks(ranks, configs):
    """The command that trains the configs in turn on real ranks."""
    return [sys.executable, "-m", "tests.support.fork_ranks", str(ranks), *map(write_config, configs)]


def run_ranks(ranks, configs, timeout=300):
    return run_command(fork_ranks(ranks, configs), timeout)


def run_command(command, timeout=300, **environment):
    """Returns (status, output)."""
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **options) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + "\n(timed out)"
    return process.returncode, output


def train_on_ranks(ranks, *configs):
    status, output = run_ranks(ranks, configs)
    assert status == 0, output[-6000:]
    return [Path(config["output_dir"]) for config in configs]


def read_rows(run, name="metrics.jsonl"):
    return [json.loads(line) for line in (Path(run) / name).read_text(encoding="utf-8").splitlines()]


def read_metrics(run):
    """Without the figures that depend on the machine."""
    timed = ("time/", "memory/", "tokens/per_second")
    return [{key: value for key, value in row.items() if not key.startswith(timed)} for row in read_rows(run)]


def read_weights(folder):
    return {name: array for file in Path(folder).glob("*.safetensors") for name, array in load_file(file).items()}


def final_weights(run):
    critic = {f"critic/{name}": array for name, array in read_weights(Path(run) / "final" / "critic").items()}
    weights = read_weights(Path(run) / "final") | critic
    assert weights
    return weights


def assert_identical_runs(run, expected):
    ours, theirs = final_weights(run), final_weights(expected)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not np.array_equal(ours[name], theirs[name])] == []
    assert read_metrics(run) == read_metrics(expected)
    assert read_rows(run, "samples.jsonl") == read_rows(expected, "samples.jsonl")


# Adam's update hardly depends on the gradient's scale unless eps dominates, and the norm must be above the clip.
SENSITIVE_OPTIMIZER = {"lr": 0.02, "eps": 1e-2, "max_grad_norm": 0.02, "weight_decay": 0.01}


def assert_equivalent_runs(run, expected, start, stored_steps=-1):
    """The same samples, and gradient norms and weight changes (from the model in `start`) equal up to rounding.

    An earlier release wrote the first `stored_steps` of `run`, and knew fewer metrics.
    """
    ours, theirs = read_rows(run, "samples.jsonl"), read_rows(expected, "samples.jsonl")
    assert [row["response"] for row in ours] == [row["response"] for row in theirs]
    np.testing.assert_allclose(
        *(np.array([row["reward"] for row in rows], float) for rows in (ours, theirs)), atol=1e-4
    )
    for row, wanted in zip(read_metrics(run), read_metrics(expected), strict=True):
        assert row.keys() <= wanted.keys() if row["step"] <= stored_steps else row.keys() == wanted.keys()
        for key in row.keys() - {"policy/logprob_gap"}:
            slack = 0 if key.endswith("grad_norm") else 1e-4
            np.testing.assert_allclose(row[key], wanted[key], rtol=1e-4, atol=slack, err_msg=key)
    ours, theirs, before = final_weights(run), final_weights(expected), read_weights(start)
    assert ours.keys() == theirs.keys()
    changes = {name: np.abs(theirs[name] - before.get(name.removeprefix("critic/"), 0)).max() for name in theirs}
    assert max(changes.values()) > 1e-4
    for name, change in changes.items():
        np.testing.assert_allclose(ours[name], theirs[name], rtol=3e-7, atol=1e-3 * change + 1e-8, err_msg=name)


# Against an eps this large, Adam's first update is minus the gradient.
REVEALING_OPTIMIZER = {"lr": 1e8, "eps": 1e8, "max_grad_norm": None}


def first_gradients(run, start):
    """Of a run that has taken one step with REVEALING_OPTIMIZER."""
    before = read_weights(start)
    return {name: before[name] - after for name, after in final_weights(run).items()}
