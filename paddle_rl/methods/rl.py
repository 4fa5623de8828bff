"""Reinforcement learning: sample, score, weigh, update."""

import logging
from collections.abc import Mapping, Sequence

from paddle_rl.algorithms import Weighed
from paddle_rl.algorithms.groups import grouped
from paddle_rl.config.schema import Config
from paddle_rl.methods.base import MethodContext, RequiredRoles
from paddle_rl.methods.generating import Generating
from paddle_rl.methods.metrics import prompt_metrics, staleness_metrics
from paddle_rl.parallel.ranks import SingleRank
from paddle_rl.parallel.stopping import AgreedStop, agreeing
from paddle_rl.records import EpisodeSummary
from paddle_rl.rollout.buffer import Buffer, Round
from paddle_rl.rollout.exchange import EpisodeExchange
from paddle_rl.training.generation import Schedule
from paddle_rl.training.passes import token_outputs
from paddle_rl.training.update import Update

logger = logging.getLogger(__name__)

_GAP = "policy/logprob_gap"


class ReinforcementLearning(Generating):
    def __init__(self, context: MethodContext) -> None:
        super().__init__(context)
        self._schedule = Schedule(self.generation)

    @staticmethod
    def required_roles(config: Config) -> RequiredRoles:
        return RequiredRoles(reference=config.algorithm.needs_reference, critic=config.algorithm.needs_critic)

    def step(self, step: int) -> dict[str, float]:
        own_round = self._schedule.begin(step)
        try:
            metrics = self._train_on(own_round, step)
        except AgreedStop:
            self._schedule.abandon()
            raise
        self._schedule.end(step)
        of_generation = self.generation.take_metrics()
        return metrics | of_generation | {_GAP: max(metrics.get(_GAP, 0.0), of_generation.get(_GAP, 0.0))}

    def _train_on(self, own_round: Round, step: int) -> dict[str, float]:
        algorithm = self.inputs.algorithm
        exchange = EpisodeExchange(self.world, keeps_text=algorithm.needs_whole_episodes)
        drawn = own_round.into(exchange)
        # Whatever can fail on the host comes before the update, while the last step can still be saved.
        metrics = self.record_samples(step, drawn, exchange) | dict(own_round.metrics) | staleness_metrics(drawn, step)

        episodes = algorithm.trainable([drawn[place] for place in own_round.kept])
        self.add_outputs(episodes, exchange)
        weighed = self._weigh(episodes, exchange, step)
        metrics |= weighed.metrics | prompt_metrics(drawn, weighed.episodes)
        if not any(episode.score.is_rewarded for episode in drawn):  # which says nothing of the groups' signal
            del metrics["reward/signal_groups"]

        update = Update(self.config, self.roles, algorithm, exchange, self.phases, step, self.inputs.steps)
        return metrics | self.learn(update, weighed.episodes, drawn)

    def learn(
        self, update: Update, episodes: Sequence[EpisodeSummary], drawn: Sequence[EpisodeSummary]
    ) -> dict[str, float]:
        return update.run(episodes, drawn)

    def add_outputs(self, episodes: Sequence[EpisodeSummary], exchange: EpisodeExchange) -> None:
        """Collective. Attach what the other roles say of the episodes' tokens."""
        reference, critic, temperature = self.roles.reference, self.roles.critic, self.config.rollout.temperature
        if reference:
            with self.phases("reference"):
                for episode, logprobs in token_outputs(reference, exchange, episodes, "logprobs", temperature).items():
                    episode.reference_logprobs = logprobs
        if critic:
            with self.phases("values"):
                for episode, values in token_outputs(critic, exchange, episodes, "values").items():
                    episode.values = values

    def _weigh(self, episodes: Sequence[EpisodeSummary], exchange: EpisodeExchange, step: int) -> Weighed:
        algorithm = self.inputs.algorithm
        if not algorithm.needs_whole_episodes:
            return algorithm.weigh(episodes, exchange.held, self.world.gather, step)
        whole = dict(zip(episodes, exchange.fetch(episodes, range(self.world.ranks)), strict=True))
        with agreeing(self.world):
            return algorithm.weigh(episodes, whole, SingleRank().gather, step)

    def buffer(self) -> Buffer:
        return self._schedule.buffer

    def finish(self, metrics: Mapping[str, float]) -> None:
        buffer = self.buffer()
        waiting = len(buffer.open_work.groups) + sum(len(grouped(one.drawn)) for one in buffer.rounds)
        if waiting:
            logger.info("%d prompts have been drawn and not trained on. They wait in the checkpoint.", waiting)
        optimizers = [optimizer for learner in self.roles.learners for optimizer in learner.optimizers.values()]
        if waiting and not any(optimizer.updates for optimizer in optimizers):
            logger.warning("The run has made no update. Raise train.steps or rollout.partial_tokens.")

    def close(self) -> None:
        self._schedule.close()
        super().close()


METHOD = ReinforcementLearning
