"""The parts that a config names, behind the methods that the training loop calls."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from paddle_rl.algorithms import collection, objective
from paddle_rl.algorithms.advantages import (
    GROUP_ESTIMATORS,
    TRAJECTORY_ESTIMATORS,
    Trajectory,
    gae,
    gdpo,
    within_groups,
)
from paddle_rl.algorithms.filters import kept_places
from paddle_rl.algorithms.groups import differ, grouped, is_usable, rewards_differ
from paddle_rl.algorithms.kl import adaptation, token_kl
from paddle_rl.algorithms.losses import LOSSES
from paddle_rl.algorithms.moments import TokenMoments
from paddle_rl.algorithms.objective import Loss, MicroBatch
from paddle_rl.config.algorithm import ESTIMATORS, AlgorithmConfig
from paddle_rl.errors import UserError
from paddle_rl.records import Episode, EpisodeSummary, Floats
from paddle_rl.user_code import load_object

Gather = Callable[[Any], list[Any]]  # from this rank's JSON value to those of all ranks


class Weighed(NamedTuple):
    episodes: list[EpisodeSummary]  # those that stay in the update; there may be none
    metrics: dict[str, float]


class Algorithm:
    """Every rank calls all methods but the two losses with the summaries of all episodes, and gets the same results."""

    def __init__(self, config: AlgorithmConfig, *, max_new_tokens: int, seed: int, teacher_coef: float = 0.0) -> None:
        if config.resample_below is not None and config.resample_below > max_new_tokens:
            raise UserError("algorithm.resample_below is above rollout.max_new_tokens, which no response is. Lower it.")
        self.config = config
        self._max_new_tokens = max_new_tokens
        self._seed = seed
        self._teacher_coef = teacher_coef
        self._own_estimator = None
        if config.estimator not in ESTIMATORS:
            self._own_estimator = _own_function(config.estimator, "algorithm.estimator")
        self._loss = LOSSES.get(config.loss) or _own_function(config.loss, "algorithm.loss")
        self._kl_coef = config.kl_coef  # of the step under way
        self._kl_factor = 1.0  # what adaptation has made of config.kl_coef, for the next step

    def collect(
        self, source: collection.EpisodeSource, prompt_count: int, samples_per_prompt: int
    ) -> collection.Collected:
        return collection.collect(source, prompt_count, samples_per_prompt, self.config)

    @property
    def needs_whole_episodes(self) -> bool:
        """Whether `weigh` must hold every episode on every rank, as a user's estimator may read all their tokens."""
        return self._own_estimator is not None

    def trainable(self, episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
        """Those with a score, a token to train on and, if one is needed, a scored greedy response."""
        usable = [episode for episode in episodes if is_usable(episode)]
        if self.config.estimator == "greedy_baseline":
            return [episode for episode in usable if episode.greedy_reward is not None]
        return usable

    def weigh(
        self, episodes: Sequence[EpisodeSummary], held: Mapping[EpisodeSummary, Episode], gather: Gather, step: int
    ) -> Weighed:
        """Collective. Fill in the advantages and returns of the `held` episodes, and choose those of the update.

        Each episode is held by one of the ranks that `gather` reaches. They share a few numbers of each, and no array.
        """
        config = self.config
        self._kl_coef = config.kl_coef * self._kl_factor
        rewarded = [episode for episode in episodes if episode.score.is_rewarded]
        metrics = {"reward/signal_groups": self._signal_share(rewarded), "policy/trained_samples": 0.0}
        if not episodes:
            return Weighed([], metrics)
        own = {place: held[episode] for place, episode in enumerate(episodes) if episode in held}
        kls = {place: self._sampled_kl(episode) for place, episode in own.items()}
        trajectories = self._trajectories(episodes, own, kls)
        rewards = np.array(_from_all_ranks(gather, {place: one.reward for place, one in trajectories.items()}))

        advantages = self._advantages(episodes, trajectories, rewards)
        moments = _moments_from_all_ranks(gather, advantages)
        kept = kept_places(episodes, rewards, config, seed=self._seed, step=step)
        if config.drop_zero_advantage:
            kept = [place for place in kept if moments[place].any_after()]
        shift, factor = TokenMoments.merge(moments).whitening() if config.whiten_advantages else (0.0, 1.0)
        for place, episode in own.items():
            episode.advantages = episode.sample.spread((advantages[place] - shift) * factor)
        for summary, its_moments in zip(episodes, moments, strict=True):
            summary.has_advantage = its_moments.any_after(shift, factor)

        metrics["policy/trained_samples"] = len(kept)
        if config.needs_critic:
            metrics |= self._fill_returns(trajectories, gather)
        if config.needs_reference:
            kl = float(np.mean(_from_all_ranks(gather, {place: float(one.sum()) for place, one in kls.items()})))
            metrics |= {"policy/response_kl": kl, "policy/kl_coef": self._kl_coef}
            metrics |= self._pulls(episodes, own, advantages, gather)
            if config.kl_target is not None and np.isfinite(kl):
                self._kl_factor *= adaptation(kl, len(episodes), target=config.kl_target, horizon=config.kl_horizon)
        return Weighed([episodes[place] for place in kept], metrics)

    def denominator(self, episodes: Sequence[EpisodeSummary]) -> float:
        """Of a whole mini-batch, over all ranks. Never 0."""
        lengths = [episode.trained_tokens for episode in episodes]
        return max(objective.count(lengths, self.config.aggregation, self._max_new_tokens), 1.0)

    def has_gradient(self, episode: EpisodeSummary) -> bool:
        """If not, the episode need not be run, though it stays in the denominator."""
        config = self.config
        if self._teacher_coef or (config.loss == "dppo" and config.dppo_coef):
            return True
        return config.needs_critic or config.needs_entropy_gradient or config.needs_reference or episode.has_advantage

    def skipped_sums(self, episodes: Sequence[EpisodeSummary]) -> dict[str, float]:
        """What episodes that were not run add to the `sums`: no loss, and no clipped token."""
        lengths = [episode.trained_tokens for episode in episodes]
        return objective.skipped_sums(lengths, self.config.aggregation, self._max_new_tokens)

    def policy_loss(
        self,
        episodes: Sequence[Episode],
        logprobs: Tensor,
        entropy: Tensor,
        denominator: float,
        divergence: Tensor | None = None,
    ) -> Loss:
        """The tensors hold the trained tokens of the episodes, end to end."""
        batch = MicroBatch(episodes, self.config.aggregation, self._max_new_tokens)
        total, sums = objective.policy_objective(
            batch, logprobs, entropy, self._loss, self.config, self._kl_coef, self._teacher_coef, divergence
        )
        return Loss(total / denominator, sums)

    def value_loss(self, episodes: Sequence[Episode], values: Tensor, denominator: float) -> Loss:
        batch = MicroBatch(episodes, self.config.aggregation, self._max_new_tokens)
        total, sums = objective.value_objective(batch, values, self.config)
        return Loss(total / denominator, sums)

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        """Metrics from the total of the losses' `sums`. Those that nothing was measured for are left out."""
        return objective.summarise(sums)

    def state(self) -> dict[str, Any]:
        return {"kl_factor": self._kl_factor}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._kl_factor = 1.0 if self.config.kl_target is None else float(state["kl_factor"])

    def _sampled_kl(self, episode: Episode) -> Floats:
        sample = episode.sample
        if not self.config.needs_reference:
            return np.zeros(np.count_nonzero(sample.train_mask))
        log_ratio = _actions(episode, sample.logprobs) - _actions(episode, episode.reference_logprobs)
        return token_kl(log_ratio, self.config, np)

    def _pulls(
        self,
        episodes: Sequence[EpisodeSummary],
        own: Mapping[int, Episode],
        advantages: Mapping[int, Floats],
        gather: Gather,
    ) -> dict[str, float]:
        """Collective. How hard the KL term and the rewards pull on a response, in the same unit."""
        squares = {}
        for place, episode in own.items():
            log_ratio = _actions(episode, episode.sample.logprobs) - _actions(episode, episode.reference_logprobs)
            squares[place] = [float(np.square(log_ratio).sum()), float(np.square(advantages[place]).mean())]
        of_kl, of_rewards = np.sqrt(np.mean(_from_all_ranks(gather, squares), axis=0)).tolist()
        if self.config.kl_in == "reward":  # the advantages hold both
            scores = np.array([episode.score.training_value for episode in episodes], np.float64)
            of_rewards = float(scores.any() if self.config.whiten_rewards else scores.std())
        return {"policy/kl_pull": self._kl_coef * of_kl, "policy/reward_pull": of_rewards}

    def _trajectories(
        self, episodes: Sequence[EpisodeSummary], own: Mapping[int, Episode], kls: Mapping[int, Floats]
    ) -> dict[int, Trajectory]:
        """Of this rank's episodes, by their place in `episodes`."""
        config = self.config
        scores = np.array([episode.score.training_value for episode in episodes], np.float64)
        shift, factor = TokenMoments.of(scores).whitening() if config.whiten_rewards else (0.0, 1.0)
        trajectories = {}
        for place, episode in own.items():
            summary, kl = episodes[place], kls[place]
            rewards = -self._kl_coef * kl if config.kl_in == "reward" else np.zeros(len(kl))
            rewards[-1] += (scores[place] - shift) * factor
            values = _actions(episode, episode.values) if config.needs_critic else None
            greedy = None if summary.greedy_reward is None else (summary.greedy_reward - shift) * factor
            trajectories[place] = Trajectory(summary.group, rewards, values, greedy, episode)
        return trajectories

    def _advantages(
        self, episodes: Sequence[EpisodeSummary], trajectories: Mapping[int, Trajectory], rewards: Floats
    ) -> dict[int, Floats]:
        """One for each action of each of `trajectories`."""
        name = self.config.estimator
        if name in TRAJECTORY_ESTIMATORS:
            return {place: TRAJECTORY_ESTIMATORS[name](one, self.config) for place, one in trajectories.items()}
        if self._own_estimator is not None:
            return dict(enumerate(self._own_advantages([trajectories[place] for place in range(len(episodes))])))
        # An episode without a reward is compared with no other.
        groups = [one.group if one.score.is_rewarded else -1 - place for place, one in enumerate(episodes)]
        if name == "gdpo":
            advantages = gdpo([episode.score for episode in episodes], groups)
        else:
            advantages = within_groups(GROUP_ESTIMATORS[name], rewards, groups)
        return {place: np.full(len(one.rewards), advantages[place]) for place, one in trajectories.items()}

    def _own_advantages(self, trajectories: Sequence[Trajectory]) -> list[Floats]:
        assert self._own_estimator is not None
        estimates = self._own_estimator(trajectories, self.config)
        try:
            advantages: list[Floats] = [
                np.broadcast_to(np.asarray(estimate, np.float64), trajectory.rewards.shape)
                for trajectory, estimate in zip(trajectories, estimates, strict=True)
            ]
        except (TypeError, ValueError) as error:
            raise UserError(
                f"algorithm.estimator: {self.config.estimator} must return, for each trajectory, a number or an array "
                f"shaped like its rewards ({error})."
            ) from error
        if not all(np.isfinite(own).all() for own in advantages):
            raise UserError(
                f"algorithm.estimator: {self.config.estimator} returned NaN or infinity. Make it handle groups whose "
                "rewards are all equal, and groups of one."
            )
        return advantages

    def _fill_returns(self, trajectories: Mapping[int, Trajectory], gather: Gather) -> dict[str, float]:
        errors, returns = {}, {}
        for place, trajectory in trajectories.items():
            episode = trajectory.episode
            errors[place] = gae(trajectory, self.config)
            returns[place] = errors[place] + _actions(episode, episode.values)
            episode.returns = episode.sample.spread(returns[place])
        of_errors = TokenMoments.merge(_moments_from_all_ranks(gather, errors))
        of_returns = TokenMoments.merge(_moments_from_all_ranks(gather, returns))
        if not of_returns.differ:
            return {}
        return {"critic/explained_variance": float(1 - np.divide(of_errors.squares, of_returns.squares))}

    def _signal_share(self, episodes: Sequence[EpisodeSummary]) -> float:
        """The share of groups whose rewards differ. Without groups, the step is one, as it is for the baseline."""
        groups = grouped(episodes)
        if not groups:
            return 0.0
        if self.config.estimator == "greedy_baseline":
            rewards = [[group[0].greedy_reward, *(e.score.training_value for e in group)] for group in groups]
            return float(np.mean([differ(np.array(own, np.float64)) for own in rewards]))
        if self.config.estimator == "gdpo":
            return float(np.mean([gdpo([one.score for one in group], [0] * len(group)).any() for group in groups]))
        if len(groups) == len(episodes) and self.config.default_samples_per_prompt == 1:
            return float(rewards_differ(episodes))
        return float(np.mean([rewards_differ(group) for group in groups]))


def _own_function(spec: str, key: str) -> Any:
    function = load_object(spec, key=key)
    try:
        inspect.signature(function).bind(None, None)
    except TypeError as error:
        raise UserError(f"{key}: {spec} must be a function of two arguments, the data and the config.") from error
    return function


def _actions(episode: Episode, numbers: Floats | None) -> Floats:
    assert numbers is not None
    return numbers[episode.sample.train_mask].astype(np.float64)


def _from_all_ranks(gather: Gather, own: Mapping[int, Any]) -> list[Any]:
    """Collective. Each rank gives a JSON value for some places, and all get the values in the order of the places."""
    by_place = {place: value for share in gather(list(own.items())) for place, value in share}
    return [by_place[place] for place in range(len(by_place))]


def _moments_from_all_ranks(gather: Gather, own: Mapping[int, Floats]) -> list[TokenMoments]:
    shared = _from_all_ranks(gather, {place: TokenMoments.of(numbers) for place, numbers in own.items()})
    return [TokenMoments(*moments) for moments in shared]
