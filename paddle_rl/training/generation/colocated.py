"""The training ranks generate too, in turns with the update."""

from paddle_rl.rollout.buffer import Buffer, Round
from paddle_rl.rollout.exchange import EpisodeExchange
from paddle_rl.training.agreement import check_agreement, fresh_tokens
from paddle_rl.training.generation.base import Generation, GenerationContext
from paddle_rl.training.generation.producer import Producer
from paddle_rl.training.passes import token_outputs


class Colocated(Generation):
    def __init__(self, context: GenerationContext) -> None:
        super().__init__(context)
        self._producer = Producer(
            self.inputs, context.roles, self.phases, context.signals, context.buffer_from, context.on_tokens
        )

    def rounds(self, numbers: range, version: int) -> Buffer:
        made = self._producer.rounds(numbers, version)
        if self.config.rollout.staleness:
            self._check(made.rounds[-1], version)
        return made

    def _check(self, made: Round, version: int) -> None:
        """Compare a group's worth of episodes with the trainer now. By their own step, the weights have moved."""
        exchange = EpisodeExchange(self.world)
        drawn = made.into(exchange)
        own = [(-int(fresh_tokens(sample, version).sum()), place) for place, sample in made.samples.items()]
        freshest = sorted(one for share in self.world.gather(own) for one in share if one[0])
        episodes = [drawn[place] for _, place in freshest[: self.config.rollout.samples_per_prompt]]
        if episodes:
            with self.phases("old_policy"):
                logprobs = token_outputs(self.actor, exchange, episodes, "logprobs", self.config.rollout.temperature)
            gap = check_agreement(
                logprobs, self.config, self.actor.context.dtype, self.world, version, is_mixture=self.actor.is_mixture
            )
            self.note_largest("policy/logprob_gap", gap)

    def evaluate(self, step: int, name: str) -> Round:
        return self._producer.evaluate(step, name)

    def close(self) -> None:
        self._producer.close()
