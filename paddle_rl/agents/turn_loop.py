"""The model acts, and tools or an environment answer, until it has finished or a bound is reached."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from paddle_rl.agents.environments.base import Environment, EnvironmentSource
from paddle_rl.agents.multi_turn import MultiTurn, offered_by, row_arguments
from paddle_rl.agents.tools.base import Tool, ToolSource
from paddle_rl.agents.tools.toolbox import Toolbox
from paddle_rl.agents.transcript import BoundReached, Outcome, Transcript
from paddle_rl.config.agent import AgentConfig
from paddle_rl.errors import RowError, UserError
from paddle_rl.records import Ending, Message, Prompt, Sample
from paddle_rl.rewards.pool import CallFailed
from paddle_rl.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class TurnLoop(MultiTurn):
    def __init__(
        self,
        config: AgentConfig,
        tokenizer: Tokenizer,
        tools: Sequence[ToolSource],
        environments: EnvironmentSource,
        *,
        keeps_environments: bool,
    ) -> None:
        """With `keeps_environments` an instance stays open, for the rewards, until `release`."""
        super().__init__(config, tokenizer)
        self._sources, self._environments, self._keeps_environments = tools, environments, keeps_environments
        self._tools: list[Tool] = []
        self._open: dict[Environment, asyncio.Future[None] | None] = {}  # with its closing, once that has begun

    @property
    def gives_rewards(self) -> bool:
        return self._environments.gives_rewards

    def check_row(self, prompt: Prompt) -> None:
        self._environments.check_row(offered_by(prompt, 0))

    def check_prompt(self, prompt: Prompt) -> None:
        if not prompt.messages:
            raise UserError("agent: the prompt is plain text, and turns need chat messages. Set data.chat=true.")

    def reads_column(self, name: str) -> bool:
        return self._environments.reads_column(name)

    async def open(self) -> None:
        self._tools = [tool for source in self._sources for tool in await source.open()]
        Toolbox(self._tools, self.config, self.format.markers)  # which refuses names that clash
        names = [*(tool.name for tool in self._tools), *await self._environments.open()]
        if names:
            syntax = self.format.reader.parser.__name__
            logger.info("Tools: %s. Calls are read in the %s syntax.", ", ".join(dict.fromkeys(names)), syntax)
        self.format.check_turns(with_tools=bool(names))

    async def preview(self, prompt: Prompt) -> Prompt:
        environment = self._new_environment(prompt, 0)
        try:
            messages, arguments, _ = await self._begin(prompt, environment)
            context = self.format.contexts.context(messages, arguments, [], prompt.prefill)
        except CallFailed as failure:
            raise UserError(f"agent.environment: {failure}\n{failure.traceback}".rstrip()) from None
        except RowError as error:
            raise UserError(f"agent: {error}") from None
        finally:
            await self._close(environment)
        return replace(prompt, token_ids=context.token_ids, text=context.text, messages=messages)

    async def play(self, transcript: Transcript) -> Outcome:
        environment = self._new_environment(transcript.prompt, transcript.policy.group_seed)
        environment.slot = transcript.policy.slot
        is_kept = False
        try:
            messages, arguments, toolbox = await self._begin(transcript.prompt, environment)
            prompt_messages = len(messages)
            ending = await self._converse(transcript, messages, arguments, toolbox, environment)
            rewards = await environment.rewards()
            is_kept = self._keeps_environments and environment.instance is not None
        finally:
            if not is_kept:
                await self._close(environment)
        turns = transcript.turns
        instance = environment.instance if is_kept else None
        return Outcome(ending, turns, turns[-1], messages, prompt_messages, rewards, environment=instance)

    async def _begin(self, prompt: Prompt, environment: Environment) -> tuple[list[Message], dict[str, Any], Toolbox]:
        self.check_prompt(prompt)
        opening = self.format.markers.in_message(await environment.reset())
        *messages, last = prompt.messages
        separator = environment.separator if opening and last["content"] else ""
        messages.append({**last, "content": last["content"] + separator + opening})
        toolbox = Toolbox([*self._tools, *environment.tools], self.config, self.format.markers)
        return messages, row_arguments(prompt) | ({"tools": toolbox.schemas} if toolbox.schemas else {}), toolbox

    async def _converse(
        self,
        transcript: Transcript,
        messages: list[Message],
        arguments: dict[str, Any],
        toolbox: Toolbox,
        environment: Environment,
    ) -> Ending:
        """Extends `messages` to the episode's end."""
        prefill = transcript.prompt.prefill
        while True:
            try:
                turn = await transcript.take_turn(messages, arguments, prefill)
            except BoundReached as bound:
                return bound.ending
            prefill = ""
            messages.append(turn.reply.message)
            if turn.reply.calls:
                messages += await toolbox.answer(turn.reply.calls, transcript)
            elif environment.reads_text:
                observation = await environment.step(turn.reply.text)
                if observation or not environment.is_done:
                    messages.append({"role": "user", "content": self.format.markers.in_message(observation)})
            else:
                return turn.cut_by or "answer"
            if environment.is_done:
                return "environment"

    def _new_environment(self, prompt: Prompt, seed: int) -> Environment:
        environment = self._environments.new(offered_by(prompt, seed))
        self._open[environment] = None
        return environment

    async def _close(self, environment: Environment) -> None:
        """Once, and to its end even if the episode is cancelled meanwhile."""
        if environment not in self._open:
            return
        closing = self._open[environment]
        if closing is None:
            closing = self._open[environment] = asyncio.ensure_future(environment.close())
            closing.add_done_callback(lambda _: self._open.pop(environment))
        await asyncio.shield(closing)

    async def release(self, samples: Sequence[Sample] | None = None) -> None:
        chosen = list(self._open)
        if samples is not None:
            instances = {id(sample.environment) for sample in samples if sample.environment is not None}
            chosen = [one for one in chosen if id(one.instance) in instances]
        await asyncio.gather(*map(self._close, chosen))

    async def close(self) -> None:
        await self.release()
        for source in self._sources:
            await source.close()
