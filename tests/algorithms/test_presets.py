"""Every preset in real runs."""

import shutil
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import save_file

from paddle_rl.algorithms import Algorithm
from paddle_rl.config.algorithm import PRESETS, AlgorithmConfig
from tests.support.runs import (
    SENSITIVE_OPTIMIZER,
    assert_equivalent_runs,
    assert_identical_runs,
    merged,
    read_metrics,
    read_weights,
    settings,
    train,
    train_on_ranks,
)
from tests.support.tiny import write_tiny_model

ANSWERS = {"a": "aa", "b": "bb"}
SOLVED = 0.85
SAMPLE = ["dapo", "ppo"]  # between them, most parts and every kind of state
REST = [name for name in PRESETS if name not in SAMPLE]
each_preset = pytest.mark.parametrize(
    "name", [*SAMPLE, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in REST)]
)


def right_start(completion_ids, label, **_):
    """An answer that ignores the prompt gets at most a half."""
    spelt = ["".join("????abc"[token] for token in ids) for ids in completion_ids]
    return [(text[0] == wanted[0]) / 2 + (text == wanted) / 2 for text, wanted in zip(spelt, label, strict=True)]


def often_equal(completion_ids, **_):
    return [float(sum(ids) % 3 == 0) for ids in completion_ids]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With seven tokens, responses are of every length."""
    folder = tmp_path_factory.mktemp("letters")
    write_tiny_model(folder, alphabet="abc", num_hidden_layers=1, scale=0.1, tie_word_embeddings=False)
    weights = read_weights(folder)
    weights["model.embed_tokens.weight"] *= 100  # or training drowns the prompt, and ends with one answer for both
    save_file(weights, folder / "model.safetensors")
    return folder


def rewards_until_solved(folder, model, name, steps):
    size = min(AlgorithmConfig(name=name).default_samples_per_prompt, 4)
    samples = 96 if name == "sparse_grpo" else 32  # it trains on one in four at most
    config = settings(
        folder,
        model,
        algorithm={"name": name},
        data={"train": [{"prompt": prompt, "label": label} for prompt, label in ANSWERS.items()] * 16, "chat": False},
        rewards=[{"type": "python", "function": f"{__file__}:right_start", "workers": 0}],
        rollout={"prompts_per_step": samples // size, "samples_per_prompt": size, "max_new_tokens": 2},
        optimizer={"lr": 0.02},
        train={"steps": steps},
        logging={"samples_per_step": 1},
    )
    run = train(config, callbacks=[lambda step, metrics: metrics["reward/mean"] > SOLVED])
    return [row["reward/mean"] for row in read_metrics(run)]


@each_preset
def test_a_preset_solves_a_small_task_and_fails_it_with_the_sign_flipped(name, model, tmp_path, monkeypatch):
    rewards = rewards_until_solved(tmp_path / "run", model, name, 40)
    assert rewards[0] < 0.4 < SOLVED < rewards[-1]
    weigh = Algorithm.weigh

    def flipped(self, episodes, held, gather, step):
        weighed = weigh(self, episodes, held, gather, step)
        for episode in weighed.episodes:
            held[episode].advantages = -held[episode].advantages
        return weighed

    monkeypatch.setattr(Algorithm, "weigh", flipped)
    assert np.mean(rewards_until_solved(tmp_path / "flipped", model, name, len(rewards))[-3:]) < 0.3


def job(folder, model, name, **changes):
    """Off-policy updates, and every kind of state that the preset can have."""
    adaptive = {"kl_coef": 0.1, "kl_target": 1.0, "kl_horizon": 10} if AlgorithmConfig(name=name).kl_coef else {}
    common = {
        "algorithm": {"name": name, "resample_below": 2, **adaptive},
        "data": {"train": [{"prompt": "abcab"[: 1 + n % 5] + "c" * (n // 5)} for n in range(15)], "chat": False},
        "rewards": [{"type": "python", "function": f"{__file__}:often_equal", "workers": 0}],
        "scoring": {"normalize": name != "gdpo"},  # which refuses it, as it does not use the rewards' sum
        "optimizer": SENSITIVE_OPTIMIZER,
        "train": {"mini_batch_prompts": 3, "epochs_per_rollout": 2, "save_every": 1, "keep_checkpoints": 3},
    }
    return settings(folder / name, model, **merged(common, changes))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("unbroken")
    return cache(lambda name: train(job(folder, model, name)))


def test_those_runs_have_state_to_lose(unbroken):
    assert sum(row["sampling/prompts"] for row in read_metrics(unbroken("dapo"))[:2]) > 8
    assert len({row["policy/kl_coef"] for row in read_metrics(unbroken("ppo"))}) == 3
    assert all(row["policy/update_kl"] for row in read_metrics(unbroken("ppo")))


@each_preset
def test_a_preset_resumes_exactly(name, model, unbroken, tmp_path):
    shutil.copytree(unbroken(name), tmp_path / name, ignore=shutil.ignore_patterns("final", "step-3"))
    run = train(job(tmp_path, model, name))
    assert "Continuing from" in (run / "train.log").read_text()
    assert_identical_runs(run, unbroken(name))


@each_preset
def test_a_preset_makes_the_same_updates_with_each_response_in_a_pass_of_its_own(name, model, unbroken, tmp_path):
    run = train(job(tmp_path, model, name, train={"micro_batch_tokens": 1}))
    assert_equivalent_runs(run, unbroken(name), model)


@pytest.mark.parametrize("names", [SAMPLE, pytest.param(REST, marks=pytest.mark.exhaustive)], ids=["sample", "rest"])
def test_presets_make_the_same_updates_on_two_ranks_with_a_small_token_budget(names, model, unbroken, tmp_path):
    for run in train_on_ranks(2, *(job(tmp_path, model, name, train={"micro_batch_tokens": 14}) for name in names)):
        assert_equivalent_runs(run, unbroken(run.name), model)


@pytest.mark.parametrize("name", ["dr_grpo", "remax"])
def test_equal_rewards_from_different_draws_of_a_step_give_no_gradient(name, model, tmp_path):
    """The running moments move during a step, and must not set its redrawn or greedy responses apart."""
    (tmp_path / "reward.py").write_text("def score(prompts, **_): return [len(prompt) for prompt in prompts]")
    config = job(
        tmp_path, model, name, rewards=[{"type": "python", "function": f"{tmp_path}/reward.py:score", "workers": 0}]
    )
    rows = read_metrics(train(config | {"algorithm": {"name": name, "kl_coef": 0, "resample_below": 4}}))
    assert all(row["sampling/resampled"] for row in rows)
    assert [row["grad_norm"] for row in rows] == [0, 0, 0]


def test_a_run_says_when_a_key_replaces_what_its_preset_is_known_for(tmp_path, tiny_model):
    algorithm = {"name": "ppo", "estimator": "group_mean"}
    run = train(settings(tmp_path / "run", tiny_model, algorithm=algorithm, train={"steps": 1}))
    assert "algorithm.estimator is 'group_mean', in place of ppo's own 'gae'" in (run / "train.log").read_text()
