"""Load whatever a user names as a model, for generation alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from paddle_rl.agents.contexts import Context
from paddle_rl.agents.transcript import ChatFormat
from paddle_rl.config.schema import Config
from paddle_rl.device import Device
from paddle_rl.engine import Engine, PaddleNLPEngine
from paddle_rl.engine.server import ServerEngine
from paddle_rl.errors import RowError, UserError
from paddle_rl.parallel.world import Mesh, World
from paddle_rl.records import Message, Sampling
from paddle_rl.rollout.generator import LocalGenerator, sampling_of
from paddle_rl.run.plan import plan_models
from paddle_rl.run.resume import check_weights
from paddle_rl.text.conversation import Chat
from paddle_rl.training.plan import load_tokenizer
from paddle_rl.training.role import Role, RoleContext
from paddle_rl.weights.checkpoint import Checkpoint

DEFAULT_CONTEXT = 32768


@dataclass(frozen=True)
class ServedModel:
    name: str
    engine: Engine | PaddleNLPEngine
    format: ChatFormat
    sampling: Sampling  # where a request says nothing else
    max_context: int  # a prompt and its reply together
    vocab_size: int

    def context(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> Context:
        """Raises RowError if the chat template refuses the messages."""
        return self.format.contexts.context([self.format.markers.defused(one) for one in messages], arguments, [])

    def within_context(self, sampling: Sampling, prompt_tokens: int, *, is_demanded: bool) -> Sampling:
        """A length that `is_demanded` is refused if it does not fit, and any other is lowered."""
        room = self.max_context - prompt_tokens
        if room < (sampling.max_new_tokens if is_demanded else 1):
            reply = f" and the reply up to {sampling.max_new_tokens}" if is_demanded else ""
            raise RowError(
                f"The prompt has {prompt_tokens} tokens{reply}, but the context holds {self.max_context} "
                "(--max-context). Shorten them."
            )
        tokens = min(room, sampling.max_new_tokens)
        return replace(sampling, max_new_tokens=tokens, min_new_tokens=min(tokens, sampling.min_new_tokens))


def load_model(name: str, config: Config, device: Device, max_context: int | None) -> ServedModel:
    """`config` is that of an evaluation of the model."""
    tokenizer = load_tokenizer(config)
    plan = plan_models(config, tokenizer)
    architecture = plan.actor.spec.architecture
    positions = architecture.max_positions or max_context or DEFAULT_CONTEXT
    if (max_context or 0) > positions:
        raise UserError(f"--max-context: {name} was made for {positions} tokens. Lower it.")
    world, trained = World(), None
    if config.resume_from:
        checkpoint = Checkpoint(Path(config.resume_from))
        checkpoint.verify(world)
        check_weights(checkpoint, plan)
        trained = checkpoint.role("actor")
    context = RoleContext(Mesh(world), device.choose_dtype(config.dtype), config.train.micro_batch_tokens)
    role = Role(plan.actor, context, trained_weights=trained)
    rollout = config.rollout.model_copy(update={"routing_replay": False})
    engine = LocalGenerator(role.decoder, tokenizer, rollout).engine
    assert not isinstance(engine, ServerEngine)
    chat_format = ChatFormat(Chat(tokenizer, lambda note: None))
    limit = max_context or min(positions, DEFAULT_CONTEXT)
    return ServedModel(name, engine, chat_format, sampling_of(rollout), limit, architecture.vocab_size)
