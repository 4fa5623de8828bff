"""Advantage estimators, as pure float64 functions. Some compare a group's rewards, and some follow one trajectory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_rl.algorithms.groups import differ, places_by_group
from paddle_rl.config.algorithm import AlgorithmConfig
from paddle_rl.records import Episode, Floats, Score


@dataclass(frozen=True, eq=False)
class Trajectory:
    """A response as an estimator sees it: only the tokens that the policy chose, so a tool's output changes nothing."""

    group: int
    rewards: Floats  # [actions], the score on the last one, less each one's KL if that is in the reward
    values: Floats | None  # [actions], with a critic
    greedy_reward: float | None
    episode: Episode

    @property
    def reward(self) -> float:
        return float(self.rewards.sum())


# From the total rewards of a group, which are not all equal, to the advantage of each response.
GroupEstimator = Callable[[Floats], Floats]
# From one trajectory to the advantage of each of its actions.
TrajectoryEstimator = Callable[[Trajectory, AlgorithmConfig], Floats]


def group_normalized(rewards: Floats) -> Floats:
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)


def group_mean(rewards: Floats) -> Floats:
    return rewards - rewards.mean()


def leave_one_out(rewards: Floats) -> Floats:
    return rewards - (rewards.sum() - rewards) / (len(rewards) - 1)


def reward_to_go(trajectory: Trajectory, config: AlgorithmConfig) -> Floats:
    return _discounted_sums(trajectory.rewards, config.gamma)


def greedy_baseline(trajectory: Trajectory, config: AlgorithmConfig) -> Floats:
    rewards = trajectory.rewards.copy()
    rewards[-1] -= trajectory.greedy_reward
    return _discounted_sums(rewards, config.gamma)


def gae(trajectory: Trajectory, config: AlgorithmConfig) -> Floats:
    assert trajectory.values is not None
    td_errors = trajectory.rewards + config.gamma * np.append(trajectory.values[1:], 0.0) - trajectory.values
    return _discounted_sums(td_errors, config.gamma * config.gae_lambda)


def constant(trajectory: Trajectory, config: AlgorithmConfig) -> Floats:
    return np.ones(len(trajectory.rewards))


GROUP_ESTIMATORS: dict[str, GroupEstimator] = {
    estimator.__name__: estimator for estimator in (group_normalized, group_mean, leave_one_out)
}
TRAJECTORY_ESTIMATORS: dict[str, TrajectoryEstimator] = {
    estimator.__name__: estimator for estimator in (reward_to_go, greedy_baseline, gae, constant)
}


def within_groups(estimator: GroupEstimator, rewards: Floats, groups: Sequence[int]) -> Floats:
    """One advantage for each reward: exactly 0 in a group whose rewards are all equal."""
    advantages = np.zeros(len(rewards))
    for places in places_by_group(groups):
        if differ(rewards[places]):
            advantages[places] = estimator(rewards[places])
    return advantages


def gdpo(scores: Sequence[Score], groups: Sequence[int]) -> Floats:
    """Each reward is normalised within its group before they are weighed, so that none drowns the others."""
    advantages = np.zeros(len(scores))
    for places in places_by_group(groups):
        for name in sorted({name for place in places for name in scores[place].parts}):
            rated = [place for place in places if name in scores[place].parts]
            rewards = np.array([scores[place].parts[name] for place in rated], np.float64)
            if differ(rewards):
                advantages[rated] += scores[rated[0]].weights.get(name, 1.0) * group_normalized(rewards)
    # Their mean is 0 already. Rewards that cancel each other leave only rounding, which must not be blown up.
    return advantages / advantages.std(ddof=1) if np.abs(advantages).max() > 1e-5 else np.zeros(len(scores))


def _discounted_sums(terms: Floats, discount: float) -> Floats:
    """For each place, its term plus the discounted later ones."""
    if discount == 1:
        return np.cumsum(terms[::-1])[::-1]
    # Doubling the reach takes log n passes, and unlike dividing by powers of the discount it cannot overflow.
    sums, reach = terms.copy(), 1
    while reach < len(sums):
        sums[:-reach] += discount**reach * sums[reach:]
        reach *= 2
    return sums
