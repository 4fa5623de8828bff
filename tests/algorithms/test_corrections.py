"""Corrections for stale samples, against formulas in float64 with gradients worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.algorithms.episodes import algorithm, loss_and_gradients, random_episodes, summary

SETTINGS = [
    {},
    {"correction": "decoupled"},
    {"correction": "decoupled", "importance_cap": 1.2},
    {"correction": "token_mask", "importance_low": 0.8, "importance_high": 1.5, "importance_cap": 1.2},
    {"correction": "response_mask"},
    {"correction": "response_mask", "importance_low": 0.7, "importance_high": 2},
    {"loss": "dppo"},
    {"loss": "dppo", "dppo_delta": 0.05, "dppo_coef": 0.3},
]


def stale_episodes():
    episodes, current = random_episodes(count=24)
    for one in episodes:
        one.sample = replace(one.sample, versions=np.zeros(len(one.sample), np.int64))
    return episodes, current


def naive(settings, one, current):
    """For each token of a response: its loss, that loss's derivative by log π, and whether it is masked or capped."""
    mask = one.sample.train_mask
    pi, pi_0, mu = (
        np.exp(logs[mask], dtype=np.float64) for logs in (current[0], one.old_logprobs, one.sample.logprobs)
    )
    advantage = one.advantages[mask]
    if settings.get("loss") == "dppo":
        delta, tau = settings.get("dppo_delta", 0.2), settings.get("dppo_coef", 1e-3)
        masked = np.where(advantage > 0, pi - mu, mu - pi) > delta
        gain = -advantage * pi / mu * ~masked
        return gain + tau * np.log(pi / mu) ** 2, gain + 2 * tau * np.log(pi / mu), masked, masked & False
    correction, weight = settings.get("correction", "token_mask"), pi_0 / mu
    if correction == "response_mask":
        weight = np.full(len(weight), weight.prod())
    low, high = {"decoupled": (0, np.inf), "token_mask": (0.5, 5), "response_mask": (0, 3)}[correction]
    masked = (weight < settings.get("importance_low", low)) | (weight > settings.get("importance_high", high))
    weight, cap = weight * ~masked, settings.get("importance_cap", np.inf)
    plain, held = pi / pi_0 * advantage, np.clip(pi / pi_0, 0.8, 1.2) * advantage
    used = np.minimum(weight, cap)
    return -used * np.minimum(plain, held), -used * plain * (plain <= held), masked, weight > cap


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_loss_gradient_and_logged_shares_equal_the_formula(settings):
    episodes, current = stale_episodes()
    by_response = [naive(settings, one, own) for one, own in zip(episodes, current, strict=True)]
    losses, slopes, masked, capped = map(np.concatenate, zip(*by_response, strict=True))
    trained = np.concatenate([one.sample.train_mask for one in episodes])
    log_ratios = np.concatenate([one.old_logprobs - one.sample.logprobs for one in episodes])[trained]
    assert masked.any() == (settings.get("correction") != "decoupled") and not masked.all()
    for size in 1, 7:
        loss, gradients, metrics = loss_and_gradients(algorithm(kl_coef=0, **settings), episodes, current, size=size)
        assert loss == pytest.approx(losses.mean(), rel=1e-4)
        assert_allclose(gradients[0, trained], slopes / len(slopes), rtol=1e-4, atol=1e-7)
        assert metrics["importance/ratio"] == pytest.approx(np.exp(log_ratios).mean(), rel=1e-5)
        assert metrics["importance/log_ratio"] == pytest.approx(np.abs(log_ratios).mean(), rel=1e-5)
        assert (metrics["importance/masked"], metrics["importance/capped"]) == (masked.mean(), capped.mean())


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_fresh_samples_give_the_plain_gradient(settings):
    episodes, current = stale_episodes()
    for one, own in zip(episodes, current, strict=True):
        own[0], one.old_logprobs = one.sample.logprobs, None
    expected = np.concatenate([-one.advantages * one.sample.train_mask for one in episodes])
    gradients = loss_and_gradients(algorithm(kl_coef=0, **settings), episodes, current)[1]
    assert_allclose(gradients[0], expected / np.count_nonzero(expected), rtol=1e-5)


@pytest.mark.parametrize("name", ["grpo", "cispo", "gspo", "raft"])
def test_by_default_no_loss_follows_a_token_that_the_policy_has_left_far_behind(name):
    episodes, current = stale_episodes()
    for one, own in zip(episodes, current, strict=True):
        own[0], one.old_logprobs = one.sample.logprobs - 1, None
    _, gradients, metrics = loss_and_gradients(algorithm(name, kl_coef=0), episodes, current)
    assert not gradients.any() and metrics["importance/masked"] == 1


@pytest.mark.parametrize("settings", [{"correction": "decoupled"}, {"loss": "dppo", "dppo_coef": 0}], ids=str)
def test_a_kl_term_that_is_weighted_by_the_ratio_gets_the_correction_too(settings):
    episodes, current = stale_episodes()
    for one in episodes:
        one.advantages = np.zeros(len(one.sample))
    subject = algorithm(kl_coef=1, kl_estimator="k1", **settings)
    terms = [
        ((own[0] - one.reference_logprobs) * np.exp(own[0] - one.sample.logprobs))[one.sample.train_mask]
        for one, own in zip(episodes, current, strict=True)
    ]
    assert loss_and_gradients(subject, episodes, current)[0] == pytest.approx(np.concatenate(terms).mean(), rel=1e-4)


def test_dppo_runs_responses_without_an_advantage_for_its_pull_towards_the_sampler():
    one = stale_episodes()[0][0]
    one.advantages = np.zeros(len(one.sample))
    assert algorithm(loss="dppo", kl_coef=0).has_gradient(summary(one))
    assert not algorithm(loss="dppo", kl_coef=0, dppo_coef=0).has_gradient(summary(one))
