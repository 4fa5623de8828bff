"""What the agents of several turns share: a limit on open episodes, and that a failure is retried and never scored."""

import asyncio
import logging
from functools import cache, partial
from typing import Any

from paddle_rl.agents.base import Agent, Policy
from paddle_rl.agents.transcript import ChatFormat, Outcome, Transcript
from paddle_rl.agents.user_calls import GaveUp, retried
from paddle_rl.config.agent import AgentConfig
from paddle_rl.errors import RowError, UserError
from paddle_rl.records import Prompt, Sample
from paddle_rl.text.conversation import Chat
from paddle_rl.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class MultiTurn(Agent):
    def __init__(self, config: AgentConfig, tokenizer: Tokenizer) -> None:
        if not tokenizer.has_chat_template:
            raise UserError(
                "agent: turns need a chat template, and this tokenizer has none. Set tokenizer.chat_template to a "
                "Jinja file, or use an instruct model."
            )
        self.config = config
        self.format = ChatFormat(Chat(tokenizer, cache(partial(logger.info, "Agent: %s"))))  # each note once
        self._slots = asyncio.Semaphore(config.concurrency)

    async def play(self, transcript: Transcript) -> Outcome:
        """One try at an episode. Raises CallFailed if something other than the model fails."""
        raise NotImplementedError

    async def run(self, prompt: Prompt, policy: Policy) -> Sample:
        tries: list[Transcript] = []

        async def attempt() -> Outcome:
            tries.append(Transcript(self.format, self.config, prompt, policy))
            tries[-1].retries = tries[-2].retries + 1 if len(tries) > 1 else 0
            try:
                return await self.play(tries[-1])
            except (RowError, UserError) as error:
                raise GaveUp(str(error)) from None

        async with policy.slot.among(self._slots):
            try:
                outcome = await retried(attempt, self.config)
            except GaveUp as failure:
                return tries[-1].failed(failure)
        return tries[-1].sample(outcome)


def row_arguments(prompt: Prompt) -> dict[str, Any]:
    """For the chat template. The row's own list of tools is left out: no agent could run them."""
    return {name: value for name, value in prompt.template_arguments.items() if name != "tools"}


def offered_by(prompt: Prompt, seed: int) -> dict[str, Any]:
    """What an environment or a program may ask for. The row's own columns come first."""
    offered = {"seed": seed, "prompt": prompt.content, "messages": list(prompt.messages)}
    offered |= {} if prompt.label is None else {"label": prompt.label}
    return offered | {name: cell for name, cell in prompt.columns.items() if cell is not None or name not in offered}
