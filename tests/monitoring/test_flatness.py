"""Why is it flat? Real runs, each made flat in one way."""

import numpy as np
import pytest

from paddle_rl.monitoring.diagnosis import diagnose
from paddle_rl.monitoring.trend import Trend
from tests.support.runs import settings, train
from tests.support.tiny import write_tiny_model


def starts_with_a(completions, **_):
    return [float(str(one[0]["content"] if isinstance(one, list) else one).startswith("a")) for one in completions]


def starts_with_a_in_one_prompt(completions, label, **_):
    return [reward * (own == "0") for reward, own in zip(starts_with_a(completions), label, strict=True)]


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """Seven tokens, one of which stops."""
    return write_tiny_model(tmp_path_factory.mktemp("letters"), alphabet="abS", scale=0.05)


def learnable(folder, model, reward=starts_with_a):
    own = {"rewards": [{"type": "python", "function": reward}], "algorithm": {"kl_coef": 0}, "train": {"steps": 12}}
    return settings(
        folder, model, rollout={"samples_per_prompt": 12, "max_new_tokens": 16}, optimizer={"lr": 0.01}, **own
    )


@pytest.mark.parametrize(
    ("overrides", "cause", "setting"),
    [
        (["optimizer.lr=1e-7"], "too small to move the policy", "optimizer.lr"),
        (["optimizer.lr=1e-7", "algorithm.kl_coef=0.04"], "too small to move the policy", "optimizer.lr"),
        (["optimizer.lr=1e-3", "algorithm.kl_coef=100"], "the KL term dominates", "algorithm.kl_coef"),
        (["rollout.min_new_tokens=16", "algorithm.mask_truncated=true"], "are cut off", "rollout.max_new_tokens"),
    ],
)
def test_a_flat_run_is_told_its_cause(overrides, cause, setting, tmp_path, letters):
    run = train(learnable(tmp_path, letters), *overrides)
    (said,) = [line for line in (run / "train.log").read_text().splitlines() if "not moved beyond its noise" in line]
    assert cause in said and setting in said
    assert cause in (run / "report.html").read_text()


def test_a_run_in_which_few_groups_differ_is_told_so(tmp_path, letters, capsys):
    train(learnable(tmp_path, letters, starts_with_a_in_one_prompt))
    assert "of the groups give a signal. Raise rollout.samples_per_prompt" in capsys.readouterr().err


def test_the_same_run_learns_when_nothing_is_in_its_way(tmp_path, letters, capsys):
    train(learnable(tmp_path, letters))
    assert "not moved" not in capsys.readouterr().err


def test_a_long_run_is_told_before_it_ends_and_no_cause_is_made_up():
    rewards = [0.4, 0.6] * 30
    rows = [
        {"step": step, "reward/mean": one, "reward/signal_groups": 1, "lr": 1e-5} for step, one in enumerate(rewards, 1)
    ]
    ((first, _, diagnosis),) = diagnose(rows)
    assert first == 50 and "no single cause" in diagnosis.finding
    assert diagnose(rows[:20]) == diagnose([row | {"curriculum/easy": 1} for row in rows]) == []


@pytest.mark.parametrize("rewards", [[0.05, 0.5, *[1.0] * 98], [0.9 - abs(step - 50) / 60 for step in range(101)]])
def test_a_quick_success_and_a_collapse_are_not_flat(rewards):
    assert diagnose([{"step": step, "reward/mean": one} for step, one in enumerate(rewards, 1)], has_ended=True) == []


def test_the_trend_is_the_least_squares_line():
    steps, values, trend = np.arange(3, 40), np.random.default_rng(0).normal(size=37), Trend()
    for step, value in zip(steps, values, strict=True):
        trend.add(step, value)
    (slope, _), covariance = np.polyfit(steps, values, 1, cov=True)
    assert (trend.change, trend.noise) == pytest.approx((36 * slope, 36 * covariance[0, 0] ** 0.5))
