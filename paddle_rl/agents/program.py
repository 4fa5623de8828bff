"""The user's own program plays the episode, and calls the model as it would call OpenAI."""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from paddle_rl.agents import openai_format
from paddle_rl.agents.endpoint import Endpoint
from paddle_rl.agents.multi_turn import MultiTurn, offered_by, row_arguments
from paddle_rl.agents.openai_format import ChatRequest
from paddle_rl.agents.transcript import BoundReached, ChatFormat, Outcome, Transcript, Turn
from paddle_rl.agents.user_calls import (
    GaveUp,
    Raised,
    RowKeywords,
    awaited,
    call_user,
    crash,
    is_lost_server,
    load_callable,
    read_reward,
)
from paddle_rl.background_loop import BackgroundLoop
from paddle_rl.config.agent import AgentConfig
from paddle_rl.data.columns import Column
from paddle_rl.data.messages import as_messages
from paddle_rl.errors import RowError, UserError
from paddle_rl.records import Ending, Message, Prompt
from paddle_rl.rewards.pool import CallFailed
from paddle_rl.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

REWARD_NAME = "program"
_MOST_THREADS = 2**14  # made only as they are needed
_EMPTY_REPLIES = 64  # past a bound, so that a program can end in its own way; after them its requests are refused


class Program(MultiTurn):
    def __init__(self, config: AgentConfig, tokenizer: Tokenizer, *, has_other_rewards: bool) -> None:
        super().__init__(config, tokenizer)
        assert config.program is not None
        self._function = load_callable(config.program, "agent.program")
        parameters = list(inspect.signature(self._function).parameters)
        if parameters[:1] != ["base_url"] and ("base_url" in parameters or not parameters):
            raise UserError("agent.program: the function's first parameter must be 'base_url'. Write run(base_url, …).")
        self._keywords = RowKeywords(self._function, "the program", skipped=1)
        self._has_other_rewards = has_other_rewards
        self._endpoint: Endpoint | None = None
        self._own_loop = BackgroundLoop("programs")  # one that blocks must not stop the server that it waits for
        self._has_told_of_settings = False

    @property
    def gives_rewards(self) -> bool:
        return True

    def check_row(self, prompt: Prompt) -> None:
        self._keywords.check(offered_by(prompt, 0))

    def reads_column(self, name: str) -> bool:
        return self._keywords.takes_any or name in self._keywords.names

    async def open(self) -> None:
        try:
            self.format.reader.parser  # noqa: B018 (finding it is the check)
        except UserError as error:
            logger.warning("Requests with tools will be refused. %s", error)
        self.format.check_turns(with_tools=False)
        self._endpoint = Endpoint()
        await asyncio.wrap_future(self._own_loop.submit(_allow_many_threads()))

    async def close(self) -> None:
        if self._endpoint:
            await self._endpoint.close()
        self._own_loop.close()

    async def play(self, transcript: Transcript) -> Outcome:
        assert self._endpoint is not None
        session = _Session(transcript, self.format, self._tell_of_settings)
        keywords = self._keywords.of(offered_by(transcript.prompt, transcript.policy.group_seed))
        with self._endpoint.address_of(session.answer) as base_url:
            try:
                returned = await session.watch(self._start(partial(self._function, base_url, **keywords)), self.config)
            except Raised as raised:
                # The openai client's `parse` raises on a reply that was cut off.
                is_the_models = session.bound or type(raised.error).__name__ == "LengthFinishReasonError"
                if not is_the_models or is_lost_server(raised.error):
                    raise crash("the program", raised) from None
                returned = 0.0  # reaching a bound must not save the model from a score
        await session.settled()
        if not transcript.turns:
            raise GaveUp("the program never called the model at its base_url")
        return self._outcome(transcript.turns, session, returned)

    def _start(self, call: Callable[[], Any]) -> "asyncio.Future[Any]":
        if inspect.iscoroutinefunction(call):
            return asyncio.wrap_future(self._own_loop.submit(awaited(call)))
        return asyncio.ensure_future(call_user(call))

    def _outcome(self, ended: Sequence[Turn], session: "_Session", returned: Any) -> Outcome:
        answer = None
        if isinstance(returned, str):
            answer, returned = returned, None
        elif isinstance(returned, Mapping) and "answer" in returned:
            returned = {"score": returned.get("reward"), **returned}
            given = returned.pop("answer")
            answer = "" if given is None else str(given)
        answer = answer and answer.encode(errors="replace").decode()  # half of a surrogate pair could not be saved
        verdict = read_reward(returned, "the program")
        if "value" not in verdict and not self._has_other_rewards:
            raise GaveUp("the program returned no reward, and the config has no 'rewards'")
        turns = sorted(ended, key=lambda turn: (len(turn.context.token_ids), turn.key))  # never by the clock
        last = turns[-1]
        if self._has_other_rewards and answer is None and session.last_alone:
            last = session.last_alone
        others = [turn.conversation for turn in turns if turn is not last and not _is_continued(turn, turns)]
        messages = last.conversation
        prompt_messages = min(len(turn.context.messages) for turn in turns if turn is last or _continues(last, turn))
        ending = session.bound or last.cut_by or "answer"
        return Outcome(ending, turns, last, messages, prompt_messages, {REWARD_NAME: verdict}, others, answer)

    def _tell_of_settings(self, names: Sequence[str]) -> None:
        if names and not self._has_told_of_settings:
            self._has_told_of_settings = True
            logger.warning(
                "The program asks for its own %s. The run's sampling settings hold, since training assumes them; "
                "they are under 'rollout'.",
                ", ".join(names),
            )


class _Session:
    """The requests of one episode."""

    def __init__(self, transcript: Transcript, chat_format: ChatFormat, overruled: Callable[[list[str]], None]) -> None:
        self._transcript, self._markers, self._overruled = transcript, chat_format.markers, overruled
        self.bound: Ending | None = None
        self.last_alone: Turn | None = None  # the latest turn, unless others ran beside it
        self._open: set[asyncio.Future[Turn]] = set()
        self._overlapping = False
        self._last_activity = time.monotonic()
        self._empty_replies = 0

    async def watch(self, program: "asyncio.Future[Any]", config: AgentConfig) -> Any:
        """What the program returns. The time for which it waits for the model does not count against it."""
        try:
            while not program.done():
                left = config.timeout if self._open else self._last_activity + config.timeout - time.monotonic()
                if left <= 0:
                    raise CallFailed(f"the program made no request for agent.timeout ({config.timeout:g} s)")
                await asyncio.wait([program], timeout=left)
            if program.cancelled():
                raise CallFailed("the program cancelled its own task")
            return program.result()
        finally:
            program.cancel()

    async def settled(self) -> None:
        """Requests that the program did not wait for are part of the episode too, however soon they end."""
        if self._open:
            await asyncio.wait(self._open)

    async def answer(self, request: ChatRequest) -> dict[str, Any]:
        self._overruled(request.overruled(self._transcript.policy.sampling))
        messages = [self._markers.defused(message) for message in as_messages(request.messages, Column(("messages",)))]
        arguments = row_arguments(self._transcript.prompt)
        arguments |= request.chat_template_kwargs or {}
        if request.tools and request.tool_choice != "none":
            arguments["tools"] = request.tools
        asked = [asyncio.ensure_future(self._turn(messages, arguments, request)) for _ in range(request.n or 1)]
        self._overlapping = bool(self._open) or len(asked) > 1
        self._open.update(asked)
        for one in asked:
            one.add_done_callback(self._open.discard)
        results = await asyncio.shield(asyncio.gather(*asked, return_exceptions=True))
        turns = [one for one in results if isinstance(one, Turn)]
        for error in results:
            if isinstance(error, BoundReached):
                self.bound = self.bound or error.ending
            elif isinstance(error, BaseException):
                raise RowError(str(error)) if isinstance(error, UserError) else error
        self._empty_replies += not turns
        if self._empty_replies > _EMPTY_REPLIES:
            raise RowError(f"The episode has reached agent.{self.bound}.")
        return openai_format.completion(request, turns)

    async def _turn(self, messages: list[Message], arguments: dict[str, Any], request: ChatRequest) -> Turn:
        turn = await self._transcript.take_turn(messages, arguments, stop=request.stop_strings, passes_faults=False)
        offered = [tool["function"]["name"] for tool in arguments.get("tools") or []]
        self._transcript.malformed_calls += sum(call.name not in offered for call in turn.reply.calls)
        self._last_activity = time.monotonic()
        self.last_alone = None if self._overlapping else turn
        return turn


async def _allow_many_threads() -> None:
    """For `asyncio.to_thread`. Calls that wait for the model, perhaps for a whole step, would fill its few threads."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MOST_THREADS, "program"))


def _continues(later: Turn, turn: Turn) -> bool:
    asked, said = turn.context.messages, later.context.messages
    is_longer = len(said) > len(asked) and said[: len(asked)] == asked
    return is_longer and said[len(asked)]["content"] == turn.reply.message["content"]


def _is_continued(turn: Turn, turns: Sequence[Turn]) -> bool:
    return any(_continues(later, turn) for later in turns)
