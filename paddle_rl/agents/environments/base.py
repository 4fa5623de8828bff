"""What the turn loop asks of an environment. The base classes are what it gets when there is none."""

from collections.abc import Mapping, Sequence
from typing import Any

from paddle_rl.agents.base import Slot
from paddle_rl.agents.tools.base import Tool
from paddle_rl.rewards.function_calls import Fields

REWARD_NAME = "environment"


class Environment:
    """For one try at one episode. All methods but `close` raise CallFailed if it crashes or hangs."""

    separator = "\n\n"  # between the row's prompt and the first observation
    reads_text = False  # whether a reply without calls is an action, and not the end
    is_done = False
    tools: Sequence[Tool] = ()  # known after `reset`
    instance: Any = None  # what rewards are given
    slot: Slot | None = None  # of its episode

    async def reset(self) -> str:
        """The first observation."""
        return ""

    async def step(self, text: str) -> str:
        """The next observation."""
        raise NotImplementedError

    async def rewards(self) -> dict[str, Fields]:
        """Its verdict on the episode, under REWARD_NAME, if it gives one."""
        return {}

    async def close(self) -> None:
        """Also after a failure, at any point."""


class EnvironmentSource:
    async def open(self) -> list[str]:
        """The names of the tools that its environments have. Raises UserError with the remedy."""
        return []

    @property
    def gives_rewards(self) -> bool:
        """Known after `open`."""
        return False

    def check_row(self, offered: Mapping[str, Any]) -> None:
        """Raise UserError if no environment can be started from this."""

    def reads_column(self, name: str) -> bool:
        return False

    def new(self, offered: Mapping[str, Any]) -> Environment:
        return Environment()
