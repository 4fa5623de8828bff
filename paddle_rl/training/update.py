"""The optimiser updates made from one rollout."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean

import numpy as np
from paddle import Tensor

from paddle_rl.algorithms import Algorithm
from paddle_rl.config.schema import Config
from paddle_rl.kernels import Divergence
from paddle_rl.models.decoder import OutputOptions, Outputs
from paddle_rl.parallel.phases import Phases
from paddle_rl.records import Episode, EpisodeSummary, Floats
from paddle_rl.rollout.exchange import EpisodeExchange
from paddle_rl.training.agreement import check_agreement
from paddle_rl.training.learner import Learner
from paddle_rl.training.optimizers import learning_rate
from paddle_rl.training.passes import own_episodes, token_outputs
from paddle_rl.training.role import by_member
from paddle_rl.training.roles import Roles

_METRIC_PREFIX = {"actor": "", "critic": "critic/"}

DivergenceOf = Callable[[Sequence[Episode]], Divergence]


class Update:
    """One step's update. Nothing is changed before sampler and trainer have been seen to agree."""

    def __init__(
        self,
        config: Config,
        roles: Roles,
        algorithm: Algorithm,
        exchange: EpisodeExchange,
        phases: Phases,
        step: int,
        steps: int,
    ) -> None:
        self._config, self._roles, self._algorithm, self._phases, self._step = config, roles, algorithm, phases, step
        self._exchange, self._world = exchange, roles.mesh.world
        self._has_old_logprobs: set[EpisodeSummary] = set()
        self._rates = {}
        warmup = config.critic.warmup_steps
        if step > warmup:  # the actor's schedule starts when it does
            self._rates["actor"] = learning_rate(config.optimizer, step - warmup, steps - warmup)
        if roles.critic:
            self._rates["critic"] = learning_rate(config.critic_optimizer, step, steps)
        self._sums: Counter[str] = Counter()
        self._norms: defaultdict[str, list[float]] = defaultdict(list)
        self._metrics = {"policy/skipped_updates": 0.0}

    def run(
        self,
        episodes: Sequence[EpisodeSummary],
        drawn: Sequence[EpisodeSummary],
        divergence_of: DivergenceOf | None = None,
    ) -> dict[str, float]:
        """Collective. `drawn` serves for the agreement check when no episode is left to train on."""
        mini_batches = self._mini_batches(episodes)
        if mini_batches and "actor" in self._rates:
            # The first update's own forward pass gives its episodes' old log-probabilities.
            first = set(self._with_gradient(mini_batches[0]))
            later = dict.fromkeys(
                one for batch in mini_batches[1:] for one in self._with_gradient(batch) if one not in first
            )
            self._recompute_logprobs(list(later))
        else:
            self._recompute_logprobs(_first_group([episode for episode in drawn if episode.length]))
        if mini_batches:
            self._train(mini_batches, divergence_of)
        return self._summary()

    def _train(self, mini_batches: Sequence[Sequence[EpisodeSummary]], divergence_of: DivergenceOf | None) -> None:
        """One model after the other, so that offloading needs room for only one."""
        for learner in self._roles.learners:
            if self._rates.keys() & learner.optimizers.keys():
                with self._phases("update"), learner.role.resident(changes=True):
                    for batch in mini_batches:
                        self._learn(learner, batch, divergence_of)

    def _mini_batches(self, episodes: Sequence[EpisodeSummary]) -> list[list[EpisodeSummary]]:
        by_group = defaultdict(list)
        for episode in episodes:
            by_group[episode.group].append(episode)
        groups, size = list(by_group.values()), self._config.train.mini_batch_prompts or max(1, len(by_group))
        batches = []
        for epoch in range(self._config.train.epochs_per_rollout):
            order = np.random.default_rng([self._config.seed, self._step, epoch]).permutation(len(groups))
            for start in range(0, len(groups), size):
                batches.append([episode for group in sorted(order[start : start + size]) for episode in groups[group]])
        return batches

    def _with_gradient(self, batch: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
        """If there is none, one group is run all the same: the optimiser steps with its zero gradient."""
        return [episode for episode in batch if self._algorithm.has_gradient(episode)] or _first_group(batch)

    def _recompute_logprobs(self, episodes: Sequence[EpisodeSummary]) -> None:
        if not episodes:
            return
        actor, temperature = self._roles.actor, self._config.rollout.temperature
        with self._phases("old_policy"):
            logprobs = token_outputs(actor, self._exchange, episodes, "logprobs", temperature)
        self._accept_as_old(episodes, logprobs)

    def _accept_as_old(self, episodes: Sequence[EpisodeSummary], of_held: Mapping[Episode, Floats]) -> None:
        for episode, logprobs in of_held.items():
            episode.old_logprobs = logprobs
        self._has_old_logprobs.update(episodes)
        actor, version = self._roles.actor, self._step - 1
        gap = check_agreement(
            of_held, self._config, actor.context.dtype, self._world, version, is_mixture=actor.is_mixture
        )
        self._metrics["policy/logprob_gap"] = max(gap, self._metrics.get("policy/logprob_gap", 0.0))

    def _learn(self, learner: Learner, batch: Sequence[EpisodeSummary], divergence_of: DivergenceOf | None) -> None:
        algorithm, role = self._algorithm, learner.role
        rates = {name: rate for name, rate in self._rates.items() if name in learner.optimizers}
        episodes, denominator = self._with_gradient(batch), algorithm.denominator(batch)
        on_policy = "actor" in rates and episodes[0] not in self._has_old_logprobs
        own = own_episodes(role, self._exchange, episodes)
        items = [episode.sample.paths for episode in own]
        sums: Counter[str] = Counter()
        logprobs: dict[int, Floats] = {}

        def loss_of(members: Sequence[int], outputs: Outputs) -> Tensor:
            in_batch, losses = [own[member] for member in members], []
            if "actor" in rates:
                numbers = outputs.logprobs, outputs.entropy
                losses.append(algorithm.policy_loss(in_batch, *numbers, denominator, outputs.divergence))
            if "critic" in rates:
                losses.append(algorithm.value_loss(in_batch, outputs.values, denominator))
            if role.reports:
                for loss in losses:
                    sums.update(loss.sums)
                if on_policy:
                    logprobs.update(by_member(items, members, outputs.logprobs))
            return sum(loss.value for loss in losses) * learner.loss_scale

        options = OutputOptions(
            logprobs=role.plan.spec.lm_head,
            temperature=self._config.rollout.temperature,
            entropy="gradient" if self._config.algorithm.needs_entropy_gradient else "value",
            values="critic" in rates,
            logprob_gradient=not self._config.learns_from_divergence_alone,
        )
        of_members = None
        if divergence_of and "actor" in rates:
            of_members = partial(_of_members, divergence_of, own)
        role.run(items, options, loss_of, backward=True, divergence_of=of_members)
        if on_policy:
            self._accept_as_old(episodes, {own[at]: own[at].sample.spread(one) for at, one in logprobs.items()})
        for share in self._world.gather(sums):
            self._sums.update(share)
        if "actor" in rates:
            self._sums.update(algorithm.skipped_sums(list(set(batch) - set(episodes))))
        norms = learner.apply_gradients(rates)
        self._metrics["policy/skipped_updates"] += norms is None
        for name, norm in (norms or {}).items():
            self._norms[name].append(norm)

    def _summary(self) -> dict[str, float]:
        metrics = {"grad_norm": 0.0, "lr": 0.0, **self._metrics, **self._algorithm.summarise(self._sums)}
        metrics |= {f"{_METRIC_PREFIX[name]}grad_norm": fmean(norms) for name, norms in self._norms.items()}
        metrics |= self._roles.actor.expert_load.take_metrics(self._world)
        return metrics | {f"{_METRIC_PREFIX[name]}lr": rate for name, rate in self._rates.items()}


def _of_members(divergence_of: DivergenceOf, episodes: Sequence[Episode], members: Sequence[int]) -> Divergence:
    return divergence_of([episodes[member] for member in members])


def _first_group(episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
    return [episode for episode in episodes if episode.group == episodes[0].group]
