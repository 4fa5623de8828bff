"""Where and when a run's responses are drawn: by the training ranks in turn, by ranks of their own, or by a server."""

from paddle_rl.training.generation.base import Generation, GenerationContext
from paddle_rl.training.generation.colocated import Colocated
from paddle_rl.training.generation.on_ranks import OnRanks
from paddle_rl.training.generation.on_server import OnServer
from paddle_rl.training.generation.schedule import Schedule

__all__ = ["Generation", "GenerationContext", "Schedule", "open_generation"]


def open_generation(context: GenerationContext) -> Generation:
    if context.sides:
        return OnRanks(context, context.sides)
    if server := context.inputs.config.rollout.server:
        return OnServer(context, server)
    return Colocated(context)
