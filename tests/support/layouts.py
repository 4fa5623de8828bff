"""A GRPO job and a PPO job, and their results in one CPU process, which every layout on any device must equal."""

import sys
from pathlib import Path

import pytest

from tests.support.runs import (
    ROWS,
    SENSITIVE_OPTIMIZER,
    merged,
    read_metrics,
    run_command,
    settings,
    train,
    write_config,
)
from tests.support.tiny import write_tiny_model

EVERYTHING = ["frozen", "trained", "optimizer"]
ADAFACTOR = {"name": "adafactor", "lr": 0.003, "weight_decay": 0.1}


def sharded(stage, **more):
    return {"sharding": 2, "sharding_stage": stage, **more}


def rare(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Three layers and an odd vocabulary split unevenly.

    The first model's MLP is wide enough for gloo itself to carry it. The second has one KV head, which ranks must copy.
    """
    folder = tmp_path_factory.mktemp("models")
    shape = {"num_hidden_layers": 3, "vocab_size": 261}
    second = {"model_type": "qwen3", "num_key_value_heads": 1, "tie_word_embeddings": False}
    return {
        "grpo": write_tiny_model(folder / "tied", intermediate_size=2400, scale=0.1, **shape),
        "ppo": write_tiny_model(folder / "untied", seed=1, **shape, **second),
        "reward": write_tiny_model(folder / "reward", seed=2, classifier=True),
    }


def job(name, folder, models, **changes):
    common = {
        "optimizer": SENSITIVE_OPTIMIZER,
        "data": {"train": ROWS[:11], "eval": ROWS[11:]},
        "rollout": {"temperature": 0.8},
        "algorithm": {"name": name, "kl_coef": 0.05, "entropy_coef": 0.01},
        "train": {"save_every": 1, "keep_checkpoints": 3},
    }
    if name == "ppo":
        common["rewards"] = [{"type": "model", "path": str(models["reward"])}]
        common["train"] |= {"mini_batch_prompts": 3, "epochs_per_rollout": 2}  # the second mini-batch starves a rank
    return settings(folder / name, models[name], **merged(common, changes))


def starved_job(folder, models, **changes):
    """PPO with a value head on the actor, and one sample a step, so that all replicas but one run filler."""
    own = {
        "algorithm": {"name": "ppo", "entropy_coef": 0.01},
        "critic": {"shared": True, "warmup_steps": 1},
        "rollout": {"prompts_per_step": 1, "samples_per_prompt": 1},
        "optimizer": SENSITIVE_OPTIMIZER,
    }
    return settings(folder, models["ppo"], **merged(own, changes))


def sliced_jobs(folder, model, **changes):
    """One job for each update rule, with a checkpoint at every step."""
    saving = {"train": {"save_every": 1, "keep_checkpoints": 3, "micro_batch_tokens": 100}}
    rules = {"adafactor": ADAFACTOR, "adamw": SENSITIVE_OPTIMIZER}
    return [settings(folder / name, model, optimizer=rule, **saving, **changes) for name, rule in rules.items()]


@pytest.fixture(scope="session")
def expected(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("one-process")
    runs = {name: train(job(name, folder, models, device="cpu")) for name in ("grpo", "ppo")}
    for run in runs.values():
        assert all(row["grad_norm"] > SENSITIVE_OPTIMIZER["max_grad_norm"] for row in read_metrics(run)[1:])
    return runs


def train_through(module, ranks, *configs):
    """`train_on_ranks`, started by a module that wraps `fork_ranks`."""
    status, output = run_command([sys.executable, "-m", module, str(ranks), *map(write_config, configs)])
    assert status == 0, output[-6000:]
    return [Path(config["output_dir"]) for config in configs]


def layout_id(value):
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "+".join(map(layout_id, value))
    if isinstance(value, dict):
        return "-".join(f"{key}={one}" for key, one in value.items()) or "data"


def jobs_under(parallel, folder, models):
    changes = {"parallel": {**parallel, "bucket_mb": 0.02}, "train": {"micro_batch_tokens": 80}}
    grpo = job("grpo", folder, models, **changes, actor={"recompute": True})
    return grpo, job("ppo", folder, models, **changes, critic={"recompute": True})
