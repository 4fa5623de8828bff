"""What the methods that draw and score responses share."""

from collections.abc import Sequence

from paddle_rl.methods.base import Method, MethodContext, evaluation_prefix
from paddle_rl.methods.metrics import evaluation_metrics, step_metrics
from paddle_rl.parallel.stopping import agreeing
from paddle_rl.records import EpisodeSummary, Prompt
from paddle_rl.rollout.exchange import EpisodeExchange
from paddle_rl.training.generation import GenerationContext, open_generation


class Generating(Method):
    def __init__(self, context: MethodContext) -> None:
        super().__init__(context)
        self.generation = open_generation(
            GenerationContext(
                inputs=self.inputs,
                roles=self.roles,
                phases=self.phases,
                signals=context.signals,
                folder=self.folder,
                on_tokens=self.monitor.generated if self.monitor else lambda tokens: None,
                sides=context.sides,
                buffer_from=context.buffer_from,
            )
        )

    def record_samples(self, step: int, drawn: Sequence[EpisodeSummary], exchange: EpisodeExchange) -> dict[str, float]:
        """Collective. Log some samples, and sum up all. Call it before the episodes move to other ranks."""
        by_group = sorted(drawn, key=lambda episode: (episode.group, episode.index))
        logged = exchange.fetch(by_group[: self.config.logging.samples_per_step], [0])
        with agreeing(self.world):
            if self.monitor:
                self.monitor.record_samples(step, logged)
            return step_metrics(drawn)

    def evaluate(self, step: int, name: str, prompts: Sequence[Prompt]) -> dict[str, float]:
        config, exchange = self.config.evaluation, EpisodeExchange(self.world)
        episodes = self.generation.evaluate(step, name).into(exchange)
        recorded = exchange.fetch(episodes, [0])
        pass_at = sorted({*config.pass_at, config.samples}) if config.samples else []
        prefix = evaluation_prefix(name)
        further = {f"{prefix}/{key}": value for key, value in self.further_figures(episodes, exchange).items()}
        with agreeing(self.world):
            if self.monitor:
                self.monitor.record_evaluation(step, name, recorded)
            return evaluation_metrics(episodes, prefix, pass_at) | further

    def further_figures(self, episodes: Sequence[EpisodeSummary], exchange: EpisodeExchange) -> dict[str, float]:
        """Collective. What else the method measures on held-out episodes."""
        return {}

    def close(self) -> None:
        self.generation.close()
