"""Generation as the training ranks see it. A version is the number of the step that left the weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from paddle_rl.parallel.phases import Phases
from paddle_rl.parallel.sides import Sides
from paddle_rl.parallel.stopping import Signals
from paddle_rl.rollout.buffer import Buffer, Round
from paddle_rl.training.inputs import Inputs
from paddle_rl.training.roles import Roles


@dataclass(frozen=True)
class GenerationContext:
    inputs: Inputs
    roles: Roles
    phases: Phases
    signals: Signals
    folder: Path
    on_tokens: Callable[[int], None]
    sides: Sides | None
    buffer_from: Path | None  # the checkpoint whose buffer the run goes on with


class Generation(ABC):
    """All methods are collective. Those that take a version first give the sampler the actor's present weights."""

    def __init__(self, context: GenerationContext) -> None:
        self.context, self.inputs, self.config = context, context.inputs, context.inputs.config
        self.actor, self.world, self.phases = context.roles.actor, context.roles.mesh.world, context.phases
        self._metrics: dict[str, float] = {}

    @abstractmethod
    def rounds(self, numbers: range, version: int) -> Buffer:
        """These rounds, and the work that is open after them."""

    @abstractmethod
    def evaluate(self, step: int, name: str) -> Round:
        """Scored responses to the evaluation set of that name."""

    @abstractmethod
    def close(self) -> None:
        """Abandon what is under way."""

    def take_metrics(self) -> dict[str, float]:
        """Since the last call."""
        metrics, self._metrics = self._metrics, {}
        return metrics

    def note_largest(self, name: str, value: float) -> None:
        self._metrics[name] = max(value, self._metrics.get(name, 0.0))

    def note_seconds(self, name: str, seconds: float) -> None:
        self._metrics[name] = seconds + self._metrics.get(name, 0.0)
