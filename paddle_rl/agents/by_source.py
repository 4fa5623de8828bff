"""Sources of data with agents of their own."""

from collections.abc import Mapping, Sequence

from paddle_rl.agents.base import Agent, Policy
from paddle_rl.records import Prompt, Sample


class AgentBySource(Agent):
    def __init__(self, agents: Mapping[str, Agent]) -> None:
        """`agents` are by the key of the source. The one under "" plays the rows of all others."""
        self._agents = agents

    def _of(self, prompt: Prompt) -> Agent:
        return self._agents.get(prompt.source.key, self._agents[""])

    def check_row(self, prompt: Prompt) -> None:
        self._of(prompt).check_row(prompt)

    def check_prompt(self, prompt: Prompt) -> None:
        self._of(prompt).check_prompt(prompt)

    def reads_column(self, name: str) -> bool:
        return any(agent.reads_column(name) for agent in self._agents.values())

    async def open(self) -> None:
        for agent in self._agents.values():
            await agent.open()

    async def preview(self, prompt: Prompt) -> Prompt:
        return await self._of(prompt).preview(prompt)

    async def run(self, prompt: Prompt, policy: Policy) -> Sample:
        return await self._of(prompt).run(prompt, policy)

    async def release(self, samples: Sequence[Sample] | None = None) -> None:
        for agent in self._agents.values():
            await agent.release(None if samples is None else [one for one in samples if self._of(one.prompt) is agent])

    async def close(self) -> None:
        for agent in self._agents.values():
            await agent.close()
