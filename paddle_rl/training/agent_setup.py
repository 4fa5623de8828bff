"""A run's agent, with the loop that it lives on."""

import logging
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from paddle_rl.agents import Agent, SingleReply
from paddle_rl.agents.by_source import AgentBySource
from paddle_rl.background_loop import BackgroundLoop
from paddle_rl.config.schema import Config
from paddle_rl.errors import UserError
from paddle_rl.records import Prompt
from paddle_rl.rewards import Scorer
from paddle_rl.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
T = TypeVar("T")


class AgentSetup:
    def __init__(self, config: Config, tokenizer: Tokenizer, *, keeps_environments: bool) -> None:
        self.loop = BackgroundLoop("agents")
        self._is_open = False
        self._agents: dict[str, Agent] = {}  # by the key of the source, or "" for the others
        self._configs = {key: config.for_source(source) for key, source in config.data.sources.items() if source.agent}
        if config.agent:
            others = [config.for_source(source) for source in config.data.sources.values() if not source.agent]
            self._configs[""] = min(others or [config], key=lambda own: len(own.rewards))
        for key, own in self._configs.items():
            from paddle_rl.agents.build import build_agent

            assert own.agent is not None
            has_rewards = bool(own.rewards) or config.may_lack_rewards
            self._agents[key] = build_agent(
                own.agent, tokenizer, has_other_rewards=has_rewards, keeps_environments=keeps_environments
            )
        self.agent: Agent = self._agents.get("", SingleReply())
        if self._agents.keys() - {""}:
            self.agent = AgentBySource({"": self.agent, **self._agents})

    def open(self) -> None:
        """Raises UserError if a part of the agent does not work. Only ranks that play episodes need to call it."""
        if self._is_open or not self._agents:
            return
        self._is_open = True
        self._wait(self.agent.open())
        for key, agent in self._agents.items():
            own = self._configs[key]
            if own.agent and own.agent.program and own.data.system_prompt and not agent.reads_column("messages"):
                logger.warning(
                    "data.system_prompt has no effect: the program does not ask for 'messages', which holds it."
                )
            if not (own.rewards or agent.gives_rewards or own.may_lack_rewards):
                raise UserError("'rewards' is missing, and the environment has no get_reward. Add either.")

    def probe(self, prompts: Sequence[Prompt]) -> None:
        self.open()
        for prompt in prompts:
            self.agent.check_prompt(prompt)

    def preview(self, prompt: Prompt) -> Prompt:
        """The prompt as the model first sees it, with the tools and an environment's first observation."""
        self.open()
        return self._wait(self.agent.preview(prompt)) if self._agents else prompt

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._wait(self.agent.close())
        self.loop.close()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return self.loop.submit(work).result()


class RowReaders:
    """The rewards and the agent together, as the data asks them about its rows."""

    def __init__(self, scorer: Scorer, agent: Agent) -> None:
        self._scorer, self._agent = scorer, agent

    def unusable(self, prompt: Prompt) -> str | None:
        try:
            self._agent.check_row(prompt)
        except UserError as error:
            return str(error)
        return self._scorer.unusable(prompt)

    def reads_column(self, name: str) -> bool:
        return self._agent.reads_column(name) or self._scorer.reads_column(name)
