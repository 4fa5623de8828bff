import json
from statistics import mean, stdev

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from paddle_rl.config.algorithm import PRESETS
from tests.algorithms.episodes import algorithm, episode, group_of, summary, weigh

GROUPED = ["grpo", "dr_grpo", "rloo", "reinforce_plus_plus_baseline"]


def first_advantages(subject, episodes):
    return [one.advantages[0] for one in weigh(subject, episodes).episodes]


def random_step(seed, groups=4):
    random = np.random.default_rng(seed)
    episodes = []
    for group in range(groups):
        greedy = random.normal()
        for index in range(random.integers(2, 6)):
            length = int(random.integers(1, 40))
            arrays = {"kl": random.normal(size=length), "values": random.normal(size=length)}
            episodes.append(
                episode(random.normal(), group=group, index=index, length=length, greedy_reward=greedy, **arrays)
            )
    return [episodes[place] for place in random.permutation(len(episodes))]


@pytest.mark.parametrize(
    ("name", "rewards", "expected"),
    [
        ("grpo", [1, 0, 0, 0], [1.5, -0.5, -0.5, -0.5]),
        ("grpo", [1, 1, 0, 0], [0.8660, 0.8660, -0.8660, -0.8660]),
        ("dr_grpo", [1, 0, 0, 0], [0.75, -0.25, -0.25, -0.25]),
        ("rloo", [1, 0, 0, 0], [1, -1 / 3, -1 / 3, -1 / 3]),
    ],
)
def test_worked_group_examples(name, rewards, expected):
    assert_allclose(first_advantages(algorithm(name), group_of(rewards)), expected, atol=1e-4)


def test_worked_token_examples():
    (reinforce,) = weigh(algorithm("reinforce", whiten_advantages=False), [episode(1, length=3)]).episodes
    assert_allclose(reinforce.advantages, [1, 1, 1])
    (remax,) = weigh(algorithm("remax"), [episode(0.7, greedy_reward=0.4)]).episodes
    assert_allclose(remax.advantages, [0.3, 0.3])
    (ppo,) = weigh(algorithm("ppo", whiten_advantages=False), [episode(1, values=[0.5, 0.5])]).episodes
    assert_allclose([ppo.advantages, ppo.returns], [[0.475, 0.5], [0.975, 1]])


def naive_advantages(config, episodes):
    scores = [one.score.value for one in episodes]
    centre, spread = (mean(scores), stdev(scores)) if config.whiten_rewards else (0, 1)

    def token_rewards(one):
        d = one.sample.logprobs - one.reference_logprobs
        kl = {"k1": d, "k2": d**2 / 2, "k3": np.exp(-d) + d - 1}[config.kl_estimator]
        rewards = -config.kl_coef * np.clip(kl, -(config.kl_max or np.inf), config.kl_max) * (config.kl_in == "reward")
        rewards[-1] += (one.score.value - centre) / spread
        return rewards

    result = []
    for one in episodes:
        rewards, length = token_rewards(one), len(one.sample)
        own = sum(rewards)
        others = [sum(token_rewards(e)) for e in episodes if e.sample.group == one.sample.group and e is not one]
        if config.estimator in ("reward_to_go", "greedy_baseline", "gae"):
            discount = config.gamma
            if config.estimator == "greedy_baseline":
                rewards[-1] -= (one.greedy_reward - centre) / spread
            if config.estimator == "gae":
                values, discount = [*one.values, 0], config.gamma * config.gae_lambda
                rewards = [rewards[t] + config.gamma * values[t + 1] - values[t] for t in range(length)]
            result.append([sum(discount ** (u - t) * rewards[u] for u in range(t, length)) for t in range(length)])
        else:
            by_estimator = {
                "group_normalized": (own - mean([own, *others])) / stdev([own, *others]),
                "group_mean": own - mean([own, *others]),
                "leave_one_out": own - mean(others),
                "constant": 1,
            }
            by_estimator["gdpo"] = by_estimator["group_normalized"]  # of one reward
            result.append([by_estimator[config.estimator]] * length)
    flat = np.concatenate(result) / (stdev(one[0] for one in result) if config.estimator == "gdpo" else 1)
    return (flat - flat.mean()) / stdev(flat) if config.whiten_advantages else flat


@pytest.mark.parametrize(
    "settings",
    [
        *({"name": name} for name in PRESETS),
        {"name": "ppo", "gamma": 0.9, "gae_lambda": 0.5, "kl_coef": 0.3, "kl_estimator": "k3"},
        {"name": "ppo", "gae_lambda": 0, "whiten_rewards": True, "whiten_advantages": False},
        {"name": "remax", "gamma": 0.8, "whiten_rewards": True, "kl_coef": 0.3, "kl_estimator": "k2"},
        {"name": "reinforce", "gamma": 0.95, "kl_coef": 0.3, "kl_max": 0.5},
        {"name": "grpo", "kl_in": "reward", "kl_coef": 0.3},
        {"name": "rloo", "kl_in": "loss", "kl_coef": 0.3},
    ],
    ids=str,
)
def test_advantages_equal_the_naive_formula_on_shuffled_uneven_groups(settings):
    subject, episodes = algorithm(**settings), random_step(0)
    weigh(subject, episodes)
    actual = np.concatenate([one.advantages for one in episodes])
    assert actual.dtype == np.float64
    assert_allclose(actual, naive_advantages(subject.config, episodes), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.parametrize("rewards", [[0.2] * 7, [0.1 + 0.2, 0.3, 0.3], [1e9 + 0.1] * 3, [0.7]])
def test_equal_rewards_and_lone_samples_give_exactly_zero(name, rewards):
    assert first_advantages(algorithm(name), group_of(rewards)) == [0] * len(rewards)


def test_whitening_does_not_blow_up_equal_advantages():
    episodes = [episode(0.2, group=group, length=group + 1) for group in range(7)]
    assert first_advantages(algorithm("reinforce"), episodes) == [0] * 7
    assert first_advantages(algorithm("reinforce"), [episode(1.0, length=1)]) == [0]


@pytest.mark.parametrize("name", GROUPED)
def test_unscored_and_empty_samples_leave_the_baseline(name):
    intruders = [episode(None, index=7), episode(100.0, index=8, mask=[0, 0])]
    expected = first_advantages(algorithm(name), group_of([1, 0, 0]))
    assert first_advantages(algorithm(name), intruders + group_of([1, 0, 0])) == expected


@pytest.mark.parametrize("name", ["ppo", "reinforce", "remax"])
def test_observations_between_actions_change_nothing(name):
    mask = np.array([1, 0, 0, 1, 1, 0], bool)
    plain = episode(1, length=3, kl=[0.1, 0.2, 0.3], values=[0.3, 0.1, 0.6], greedy_reward=0.5)
    junk = np.nan
    interrupted = episode(
        1, mask=mask, kl=[0.1, junk, junk, 0.2, 0.3, junk], values=[0.3, junk, 9, 0.1, 0.6, 9], greedy_reward=0.5
    )
    for one in plain, interrupted:
        weigh(algorithm(name, gamma=0.9, kl_coef=0.5), [one])
    assert plain.advantages.all()
    assert_array_equal(interrupted.advantages[mask], plain.advantages)
    assert not interrupted.advantages[~mask].any()


def test_the_score_lands_on_the_last_sampled_token_even_when_cut_off():
    subject = algorithm("reinforce", gamma=0, whiten_advantages=False)
    (one,) = weigh(subject, [episode(2.0, length=3, finish="length")]).episodes
    assert_array_equal(one.advantages, [0, 0, 2])


def test_returns_are_not_whitened_and_measure_the_critic():
    episodes = [episode(1.0, values=[1, 1]), episode(3.0, group=1, values=[3, 3])]
    metrics = weigh(algorithm("ppo"), episodes).metrics
    assert_allclose([one.returns for one in episodes], [[1, 1], [3, 3]])
    assert metrics["critic/explained_variance"] == 1
    assert weigh(algorithm("ppo", gae_lambda=1), group_of([1, 3])).metrics["critic/explained_variance"] == 0


def test_raft_keeps_the_best_of_each_group_after_the_kl():
    episodes = [*group_of([0.1, 0.9, 0.3, 0.2]), episode(1, group=1, kl=9.0), episode(0.9, group=1, index=1)]
    assert weigh(algorithm("raft"), episodes).episodes == [episodes[1], episodes[5]]


def test_rounding_in_the_kl_does_not_break_raft_s_ties():
    episodes = [episode(1, index=index, kl=kl) for index, kl in enumerate([1e-6, -1e-6])]
    assert weigh(algorithm("raft"), episodes[::-1]).episodes == episodes[:1]


def test_sparse_grpo_keeps_one_random_response_unless_its_advantage_is_zero():
    episodes = group_of([1, 0, 0, 0]) + group_of([1, 1, 1, 1], group=1)

    def chosen(step, seed=0, order=1):
        (one,) = weigh(algorithm("sparse_grpo", seed=seed), episodes[::order], step).episodes
        assert one.advantages[0] == pytest.approx(1.5 if one is episodes[0] else -0.5, abs=1e-4)
        return one.sample.index

    picks = [chosen(step) for step in range(1, 2001)]
    assert_allclose(np.bincount(picks), 500, atol=75)
    assert picks[:20] == [chosen(step, order=-1) for step in range(1, 21)]
    assert picks[:20] != [chosen(step, seed=1) for step in range(1, 21)]
    assert len(weigh(algorithm("sparse_grpo", drop_zero_advantage=False), episodes).episodes) == 2


def test_truncated_responses_leave_the_update_and_its_denominator_but_not_the_baseline():
    subject = algorithm("dr_grpo", mask_truncated=True, aggregation="token_mean")
    episodes = [episode(1.0, length=3), episode(0.0, index=1, length=10, finish="length")]
    kept = weigh(subject, episodes).episodes
    assert (kept, kept[0].advantages[0], subject.denominator([summary(one) for one in kept])) == ([episodes[0]], 0.5, 3)
    assert weigh(algorithm(), episodes).episodes == episodes


@pytest.mark.parametrize("name", PRESETS)
def test_a_step_with_nothing_to_train_on_is_a_reported_no_op(name):
    subject = algorithm(name, mask_truncated=True)
    for episodes in [], group_of([None, None]), group_of([0, 1], finish="length", greedy_reward=0):
        kept, metrics = weigh(subject, episodes)
        assert (kept, metrics["policy/trained_samples"], subject.denominator([summary(one) for one in kept])) == (
            [],
            0,
            1,
        )
        assert np.isfinite(list(metrics.values())).all()
    assert subject.summarise({}) == {}


def test_signal_is_measured_against_the_method_s_own_baseline():
    def share(name, episodes):
        return weigh(algorithm(name), episodes).metrics["reward/signal_groups"]

    assert share("grpo", group_of([1, 0]) + group_of([1, 1], group=1) + group_of([1, None], group=2)) == 1 / 3
    singles = [episode(reward, group=group, greedy_reward=0) for group, reward in enumerate([1, 0, 0, 0])]
    assert (share("ppo", singles), share("ppo", singles[1:]), share("remax", singles)) == (1, 0, 0.25)


@pytest.mark.parametrize(("kl", "expected"), [(12, 0.200004), (6.6, 0.200002), (0, 0.199996)])
def test_adaptive_kl_follows_the_worked_example_from_the_next_step_on(kl, expected):
    subject = algorithm("ppo", kl_coef=0.2, kl_target=6)
    first, second = (weigh(subject, [episode(0, kl=kl / 2)], step).metrics for step in (1, 2))
    assert (first["policy/kl_coef"], first["policy/response_kl"]) == (0.2, pytest.approx(kl))
    assert second["policy/kl_coef"] == pytest.approx(expected, abs=1e-10)


def test_the_adaptive_coefficient_is_used_stays_positive_and_is_restored():
    settings = {"kl_coef": 0.2, "kl_target": 6, "kl_horizon": 1, "whiten_advantages": False}
    subject, resumed, fixed = algorithm("reinforce", **settings), algorithm("reinforce", **settings), algorithm("ppo")
    weigh(subject, group_of([0] * 50))
    for other in resumed, fixed:
        other.restore(json.loads(json.dumps(subject.state())))
    for one in subject, resumed:
        assert first_advantages(one, [episode(0, kl=0.5)]) == [pytest.approx(-0.2 * 0.8)]
    assert weigh(fixed, [episode(0)]).metrics["policy/kl_coef"] == fixed.config.kl_coef


@pytest.mark.parametrize("name", ["rloo", "reinforce"])
def test_a_nan_is_not_mistaken_for_a_lack_of_signal(name):
    assert np.isnan(first_advantages(algorithm(name), group_of([0, 1], kl=np.nan))).all()
