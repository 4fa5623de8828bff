"""On-policy distillation: the student samples, and a teacher scores the same tokens. Rewards may be added."""

from collections.abc import Sequence
from contextlib import closing

from paddle_rl.config.schema import Config
from paddle_rl.methods.base import MethodContext, RequiredRoles
from paddle_rl.methods.rl import ReinforcementLearning
from paddle_rl.parallel.world import World
from paddle_rl.records import EpisodeSummary
from paddle_rl.rollout.exchange import EpisodeExchange
from paddle_rl.training.inputs import Inputs
from paddle_rl.training.teachers.base import Teacher
from paddle_rl.training.teachers.local import LocalTeacher
from paddle_rl.training.teachers.server import ServerTeacher
from paddle_rl.training.teachers.vocabulary import shared_vocabulary
from paddle_rl.training.update import Update


class Distillation(ReinforcementLearning):
    def __init__(self, context: MethodContext) -> None:
        super().__init__(context)
        config, tokenizer, roles = self.config, self.inputs.tokenizer, self.roles
        self._teacher: Teacher
        if roles.teacher and roles.teacher_head:
            rows = roles.actor.plan.spec.architecture.vocab_size
            vocabulary = shared_vocabulary(roles.teacher.plan.folder, rows, tokenizer)
            temperature = config.rollout.temperature
            self._teacher = LocalTeacher(roles.teacher, roles.teacher_head, config.distill, vocabulary, temperature)
        else:
            self._teacher = ServerTeacher(config, tokenizer, self.world)

    @staticmethod
    def required_roles(config: Config) -> RequiredRoles:
        of_rl = ReinforcementLearning.required_roles(config)
        return RequiredRoles(of_rl.reference, of_rl.critic, teacher=config.teacher.path is not None)

    @staticmethod
    def check_servers(inputs: Inputs, world: World) -> None:
        if inputs.config.teacher.url:
            with closing(ServerTeacher(inputs.config, inputs.tokenizer, world)) as teacher:
                teacher.probe()

    def add_outputs(self, episodes: Sequence[EpisodeSummary], exchange: EpisodeExchange) -> None:
        super().add_outputs(episodes, exchange)
        with self.phases("teacher"):
            self._teacher.score(episodes, exchange)

    def learn(
        self, update: Update, episodes: Sequence[EpisodeSummary], drawn: Sequence[EpisodeSummary]
    ) -> dict[str, float]:
        if self.config.distill.form == "sampled":  # which only adds to the advantages
            return update.run(episodes, drawn)
        with self._teacher.during_update():
            return update.run(episodes, drawn, self._teacher.divergence)

    def further_figures(self, episodes: Sequence[EpisodeSummary], exchange: EpisodeExchange) -> dict[str, float]:
        """How likely the teacher finds the held-out responses, for each token."""
        written = [episode for episode in episodes if episode.trained_tokens]
        if not written:
            return {}
        self._teacher.score(written, exchange)
        scored = (exchange.held[episode] for episode in written if episode in exchange.held)
        own = sum(float(one.teacher_logprobs.sum()) for one in scored if one.teacher_logprobs is not None)
        return {"teacher_logprob": sum(self.world.gather(own)) / sum(one.trained_tokens for one in written)}

    def close(self) -> None:
        self._teacher.close()
        super().close()


METHOD = Distillation
