"""The updates made from a rollout, in real runs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from paddle_rl.algorithms import Algorithm
from paddle_rl.errors import RunStopped
from paddle_rl.training.optimizers.optimizer import Optimizer
from paddle_rl.training.role import Role
from tests.adapters.support import changed
from tests.support.runs import SENSITIVE_OPTIMIZER, final_weights, merged, read_metrics, read_weights, settings, train


def rarely_varied(completion_ids, label, **_):
    return [sum(ids) % 7 * (int(own) % 5 == 0) for ids, own in zip(completion_ids, label, strict=True)]


@pytest.fixture
def passes(monkeypatch):
    """(role, whether with a backward pass, responses) for each pass over a batch."""
    seen, run = [], Role.run

    def watched(self, continuations, wanted, visit, *, backward, **options):
        seen.append((self.plan.name, backward, len(continuations)))
        run(self, continuations, wanted, visit, backward=backward, **options)

    monkeypatch.setattr(Role, "run", watched)
    return seen


def test_skipping_zero_advantages_saves_work_and_changes_no_result(tmp_path, tiny_model, passes, monkeypatch):
    changes = {
        "algorithm": {"kl_coef": 0, "clip_low": 0.01, "clip_high": 0.01},
        "rewards": [{"type": "python", "function": f"{__file__}:rarely_varied", "workers": 0}],
        "optimizer": SENSITIVE_OPTIMIZER,
        "train": {"steps": 4, "mini_batch_prompts": 2, "epochs_per_rollout": 2},
    }
    skipping = train(settings(tmp_path / "skipping", tiny_model, **changes))
    work = sum(responses for _, _, responses in passes)
    passes.clear()
    monkeypatch.setattr(Algorithm, "has_gradient", lambda self, episode: True)
    thorough = train(settings(tmp_path / "thorough", tiny_model, **changes))
    assert work < 0.7 * sum(responses for _, _, responses in passes)
    for key in "policy/loss", "policy/clip_fraction", "grad_norm":
        ours, expected = ([row[key] for row in read_metrics(run)] for run in (skipping, thorough))
        assert np.abs(expected).max() > 1e-4
        assert_allclose(ours, expected, rtol=1e-4, atol=1e-6, err_msg=key)
    for name, weight in final_weights(thorough).items():
        assert_allclose(final_weights(skipping)[name], weight, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(True, 12)]),
        ({"epochs_per_rollout": 2}, [(True, 12), (True, 12)]),
        ({"mini_batch_prompts": 3}, [(False, 3), (True, 9), (True, 3)]),
    ],
    ids=str,
)
def test_an_old_policy_pass_runs_only_for_responses_that_miss_the_first_update(
    options, expected, tmp_path, tiny_model, passes
):
    (row,) = read_metrics(train(settings(tmp_path / "run", tiny_model, train={"steps": 1, **options})))
    assert [(backward, responses) for role, backward, responses in passes if role == "actor"] == expected
    assert row["policy/logprob_gap"] < 1e-4  # the old log-probabilities are those of the weights that sampled
    assert (row["policy/update_kl"] > 1e-5) == bool(options)


def poisoned(tmp_path, model, calls, steps):
    """A config whose loss has a NaN gradient, though a finite value, in the given updates."""
    code = f"""
import itertools
updates = itertools.count(1)
def loss(tokens, config):
    return -tokens.advantages * tokens.ratio + ((0 * tokens.logprobs).sqrt() if next(updates) in {calls} else 0)
"""
    (tmp_path / "poison.py").write_text(code)
    algorithm = {"loss": f"{tmp_path}/poison.py:loss"}
    schedule = {"steps": steps, "save_every": 1, "keep_checkpoints": 3}
    return settings(tmp_path / "run", model, algorithm=algorithm, optimizer={"weight_decay": 0.1}, train=schedule)


def test_a_non_finite_gradient_touches_neither_weights_nor_moments(tmp_path, tiny_model):
    run = train(poisoned(tmp_path, tiny_model, [2], steps=3))
    assert [row["policy/skipped_updates"] for row in read_metrics(run)] == [0, 1, 0]
    first, second, third = (read_weights(run / "checkpoints" / f"step-{step}" / "actor") for step in (1, 2, 3))
    assert not changed(second, first)
    assert changed(third, second) == third.keys()
    assert all(np.isfinite(array).all() for array in third.values())


def test_lasting_non_finite_gradients_stop_the_run(tmp_path, tiny_model):
    with pytest.raises(RunStopped, match="non-finite gradient"):
        train(poisoned(tmp_path, tiny_model, range(100), steps=9))


@pytest.mark.parametrize("limit", [None, 0.05])
def test_the_reported_norm_and_the_clip_are_those_of_the_applied_gradient(limit, tmp_path, tiny_model):
    plain_descent = {"lr": 1e4, "eps": 1e4, "max_grad_norm": limit}  # AdamW's first step is then the gradient
    run = train(settings(tmp_path / "run", tiny_model, optimizer=plain_descent, train={"steps": 1}))
    before, norm = read_weights(tiny_model), read_metrics(run)[0]["grad_norm"]
    moved = np.sqrt(sum(((weight - before[name]) ** 2).sum() for name, weight in final_weights(run).items()))
    assert norm > 1
    assert moved == pytest.approx(limit or norm, rel=1e-3)


def test_the_scheduled_rate_is_reported_and_used_by_all_updates_of_its_step(tmp_path, tiny_model, monkeypatch):
    used, step = [], Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda self, rate, scale: (used.append(rate), step(self, rate, scale)))
    optimizer = {"lr": 0.01, "warmup_ratio": 0.5, "schedule": "cosine", "min_lr_ratio": 0.2}
    run = train(
        settings(tmp_path / "run", tiny_model, optimizer=optimizer, train={"steps": 4, "mini_batch_prompts": 2})
    )
    assert_allclose([row["lr"] for row in read_metrics(run)], [0.005, 0.01, 0.01, 0.006])
    assert_allclose(used, np.repeat([0.005, 0.01, 0.01, 0.006], 2))


@pytest.fixture(scope="module")
def default_run(tmp_path_factory, tiny_model):
    return train(settings(tmp_path_factory.mktemp("default") / "run", tiny_model, train={"steps": 2}))


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer": {"betas": [0.5, 0.999]}},
        {"optimizer": {"betas": [0.9, 0.5]}},
        {"optimizer": {"weight_decay": 1}},
        {"optimizer": {"name": "adafactor"}},
        {"algorithm": {"kl_coef": 1}},
        {"algorithm": {"entropy_coef": 0.1}},
    ],
    ids=str,
)
def test_an_option_reaches_the_weights(change, default_run, tmp_path, tiny_model):
    ours = final_weights(train(settings(tmp_path / "run", tiny_model, **merged({"train": {"steps": 2}}, change))))
    assert max(np.abs(ours[name] - weight).max() for name, weight in final_weights(default_run).items()) > 1e-5


def test_a_step_in_which_every_response_is_masked_is_a_reported_no_op(tmp_path, tiny_model):
    changes = {"algorithm": {"name": "ppo", "mask_truncated": True}, "rollout": {"min_new_tokens": 6}}
    run = train(settings(tmp_path / "run", tiny_model, train={"steps": 1}, optimizer={"weight_decay": 1}, **changes))
    (row,) = read_metrics(run)
    assert (row["policy/trained_samples"], row["grad_norm"]) == (0, 0)
    assert not changed(read_weights(run / "final"), read_weights(tiny_model))
