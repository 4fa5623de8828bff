"""What the loop asks of a method, and what it gives one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paddle_rl.config.schema import Config
from paddle_rl.monitoring import Monitor
from paddle_rl.parallel.phases import Phases
from paddle_rl.parallel.sides import Sides
from paddle_rl.parallel.stopping import Signals
from paddle_rl.parallel.world import World
from paddle_rl.records import Prompt
from paddle_rl.rollout.buffer import Buffer
from paddle_rl.training.inputs import Inputs
from paddle_rl.training.roles import Roles


@dataclass(frozen=True)
class RequiredRoles:
    """The models that a method needs beside the actor. Reward models follow from `rewards`."""

    reference: bool = False
    critic: bool = False
    teacher: bool = False


@dataclass(frozen=True)
class MethodContext:
    inputs: Inputs
    roles: Roles
    phases: Phases
    folder: Path
    monitor: Monitor | None = None  # on rank 0
    resumed_step: int | None = None
    signals: Signals = field(default_factory=Signals)
    sides: Sides | None = None  # if other ranks generate
    buffer_from: Path | None = None  # the checkpoint whose buffer the run goes on with


class Method:
    """`step` and `evaluate` are collective, and return the same metrics on every rank. By default they do nothing."""

    def __init__(self, context: MethodContext) -> None:
        self.inputs, self.config, self.roles = context.inputs, context.inputs.config, context.roles
        self.phases, self.monitor, self.folder = context.phases, context.monitor, context.folder
        self.world = context.roles.mesh.world

    @staticmethod
    def required_roles(config: Config) -> RequiredRoles:
        return RequiredRoles()

    @staticmethod
    def check_servers(inputs: Inputs, world: World) -> None:
        """On one rank, before any model is loaded: raise UserError if a server of the method's own does not work."""

    def step(self, step: int) -> dict[str, float]:
        return {}

    def evaluate(self, step: int, name: str, prompts: Sequence[Prompt]) -> dict[str, float]:
        return {}

    def buffer(self) -> Buffer:
        """What has been generated for later steps. A checkpoint holds it."""
        return Buffer()

    def records(self) -> dict[str, Any]:
        """What a checkpoint must know of the method's own files, to tell whether they are whole."""
        return {}

    @staticmethod
    def check_records(folder: Path, step: int, records: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
        """Before a run continues from `step`: raise UserError if its files are not as `records` describes them."""

    @staticmethod
    def check_result(folder: Path) -> None:
        """Whenever the command ends a run, or finds it ended: raise UserError if it has left nothing of use."""

    def sync(self) -> None:
        """Make the records durable, before a checkpoint that counts on them."""
        if self.monitor:
            self.monitor.sync()

    def finish(self, metrics: Mapping[str, float]) -> None:
        """After the last step, with its metrics."""

    def close(self) -> None:
        """However the run ends."""


def evaluation_prefix(name: str) -> str:
    return f"eval/{name}" if name else "eval"
