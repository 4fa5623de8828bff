"""The turns of one episode: their bounds, their counts, and the sample that they become."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from paddle_rl.agents.base import Policy
from paddle_rl.agents.contexts import Context, Contexts, History
from paddle_rl.agents.markers import Markers
from paddle_rl.agents.replies import TRIAL_EXCHANGE, TRIAL_TOOL, Reply, ReplyReader
from paddle_rl.config.agent import AgentConfig
from paddle_rl.errors import RowError, UserError
from paddle_rl.records import Activity, Completion, Dialogue, Ending, Ints, Message, Prompt, Sample, TokenPath
from paddle_rl.rewards.pool import CallFailed
from paddle_rl.text import think_blocks
from paddle_rl.text.conversation import Chat
from paddle_rl.text.template_probe import OTHER, REPLY, USER
from paddle_rl.text.tokenizer import shared_length


class ChatFormat:
    """How one model's conversations are written and read."""

    def __init__(self, chat: Chat) -> None:
        self.tokenizer = chat.tokenizer
        self.contexts, self.reader, self.markers = Contexts(chat), ReplyReader(chat), Markers(chat)
        self._chat = chat

    @property
    def separates_reasoning(self) -> bool:
        """Whether a message has its reasoning in a field of its own."""
        return bool(self._chat.probe.reasoning_place)

    def read(self, context: Context, completion: Completion, id_stem: str, *, passes_faults: bool = True) -> Reply:
        written = completion.text
        if completion.finish != "stop_string":
            written = self.tokenizer.decode(_without_stop_token(completion), keep_special=True)
        tools = context.arguments.get("tools") or []
        reply = self.reader.read(
            context.prefill + written, tools, id_stem, is_cut=completion.finish == "length", passes_faults=passes_faults
        )
        # The model can spell a marker out of ordinary tokens, and a rewritten history is encoded from text.
        return replace(reply, message=self.markers.defused(reply.message))

    def check_turns(self, *, with_tools: bool) -> None:
        """Raises UserError unless turns that are joined as ids read as the template writes the whole conversation."""
        exchanges = [[REPLY, {"role": "user", "content": OTHER}], *([TRIAL_EXCHANGE] if with_tools else [])]
        arguments = {"tools": [TRIAL_TOOL]} if with_tools else {}
        for reply, answer in exchanges:
            try:
                joined, whole = self.contexts.joined_and_whole([USER], reply, answer, arguments)
            except RowError as error:
                raise UserError(f"agent: the chat template cannot write a second turn. {error}") from None
            if joined != whole:
                raise UserError(
                    f"agent: turns would be joined as {joined[-200:]!r}, but the chat template writes "
                    f"{whole[-200:]!r}. Set tokenizer.chat_template to one whose replies end in a token of their own."
                )


@dataclass(eq=False)
class Turn:
    context: Context
    key: tuple[int, int]  # a digest of the context, and how often it had been asked for before
    completion: Completion
    reply: Reply
    cut_by: Ending | None  # the bound that cut the reply off
    history: History | None = None  # made once a later turn needs it

    @property
    def conversation(self) -> list[Message]:
        return [*self.context.messages, self.reply.message]

    @property
    def token_ids(self) -> Ints:
        return np.concatenate([self.context.token_ids, self.completion.token_ids])


@dataclass
class Outcome:
    """How an episode ended. `turns` are in the order in which they are trained; rewards read the `last`."""

    ending: Ending
    turns: Sequence[Turn]
    last: Turn | None
    messages: list[Message]
    prompt_messages: int
    rewards: dict[str, dict[str, Any]] = field(default_factory=dict)
    side_conversations: list[list[Message]] = field(default_factory=list)
    answer: str | None = None  # what a program returned in place of the last reply
    environment: Any = None


class BoundReached(Exception):
    def __init__(self, ending: Ending) -> None:
        super().__init__(f"the episode has reached agent.{ending}")
        self.ending = ending


class Transcript:
    def __init__(self, chat_format: ChatFormat, config: AgentConfig, prompt: Prompt, policy: Policy) -> None:
        self._format, self._config, self.prompt, self.policy = chat_format, config, prompt, policy
        self.turns: list[Turn] = []  # in the order in which they ended
        self.malformed_calls = self.tool_errors = self.retries = 0
        self._asked: Counter[int] = Counter()
        self._seen: list[Ints] = []  # every context, and every context with its reply
        self._added_tokens = 0
        self._sampling: dict[asyncio.Future[Completion], int] = {}  # the open calls, with the most that each may add

    async def take_turn(
        self,
        messages: Sequence[Message],
        arguments: Mapping[str, Any],
        prefill: str = "",
        *,
        stop: tuple[str, ...] = (),
        passes_faults: bool = True,
    ) -> Turn:
        """Sample a reply to `messages`. Raises BoundReached if there is no room for one. Calls may overlap."""
        self._check_turns()
        context = self._format.contexts.context(messages, arguments, list(map(self._history, self.turns)), prefill)
        # Near the bound, a call waits to see what the open ones leave.
        while self._sampling and self._room(context) < self.policy.sampling.max_new_tokens:
            await asyncio.wait(self._sampling, return_when=asyncio.FIRST_COMPLETED)
        self._check_turns()
        room = self._room(context)
        if (positions := self.policy.generator.max_positions) is not None:
            room = min(room, positions - len(context.token_ids))
        if room <= 0 and not self._seen:
            raise RowError(f"the first prompt has {len(context.token_ids)} tokens, and fills the model's positions")
        if room <= 0:
            raise BoundReached("max_tokens")
        # Randomness goes by the context, so that it does not depend on the order in which calls arrive.
        digest = _digest(context.token_ids.tobytes())
        key = digest, self._asked[digest]
        self._asked[digest] += 1
        self._added_tokens += self._new_tokens(context)
        self._seen.append(context.token_ids)

        call = asyncio.ensure_future(self.policy.generate(context.token_ids, turn=key, at_most=room, stop=stop))
        self._sampling[call] = min(room, self.policy.sampling.max_new_tokens)
        try:
            completion = await call
        finally:
            del self._sampling[call]

        cut_by: Ending | None = None
        if completion.finish == "length":
            cut_by = "max_tokens" if room <= len(completion.token_ids) else "max_new_tokens"
        reply = self._format.read(
            context, completion, f"{_digest(repr(key).encode()):016x}", passes_faults=passes_faults
        )
        turn = Turn(context, key, completion, reply, cut_by)
        self.turns.append(turn)
        self._seen.append(turn.token_ids)
        self._added_tokens += len(completion.token_ids)
        return turn

    def _check_turns(self) -> None:
        if self._asked.total() >= self._config.max_turns:
            raise BoundReached("max_turns")

    def _new_tokens(self, context: Context) -> int:
        return _unseen(context.token_ids, self._seen) if self._seen else 0

    def _room(self, context: Context) -> int:
        """For a reply to `context`."""
        return self._config.max_tokens - self._added_tokens - sum(self._sampling.values()) - self._new_tokens(context)

    def _history(self, turn: Turn) -> History:
        if turn.history is None:
            sampled = _without_stop_token(turn.completion)
            # A stop string that is left out of the text must not come back with the ids.
            is_whole = turn.completion.finish != "stop_string" or turn.completion.text == self._format.tokenizer.decode(
                sampled
            )
            turn.history = self._format.contexts.history(turn.context, sampled, turn.reply.message, is_whole=is_whole)
        return turn.history

    def failed(self, failure: CallFailed) -> Sample:
        """An unscored sample. It keeps the conversation for people to read, and no tokens."""
        last = self.turns[-1] if self.turns else None
        messages = last.conversation if last else list(self.prompt.messages)
        outcome = Outcome("failure", [], last, messages, len(self.prompt.messages))
        return self.sample(outcome, failure)

    def sample(self, outcome: Outcome, failure: CallFailed | None = None) -> Sample:
        last, turns = outcome.last, outcome.turns
        prefill, text, raw_text = _last_reply(last)
        last_prompt = last.context.text if last else ""
        if outcome.answer is not None:
            last_prompt, _ = think_blocks.split_opener(last_prompt)  # or the answer would be read as reasoning
            prefill, text, raw_text = "", outcome.answer, outcome.answer
        token_ids = np.concatenate([np.zeros(0, np.int64), *(turn.completion.token_ids for turn in turns)])
        branches = _branches(turns)
        first_prompt = len(turns[0].context.token_ids) if turns else 0
        paths = [branch.token_ids for branch in branches]
        activity = Activity(
            ending=outcome.ending,
            turns=len(self.turns),
            tool_calls=sum(len(turn.reply.calls) for turn in self.turns),
            malformed_calls=self.malformed_calls,
            tool_errors=self.tool_errors,
            retries=self.retries,
            first_prompt_tokens=first_prompt,
            added_tokens=sum(_unseen(path, paths[:place]) for place, path in enumerate(paths)) - first_prompt,
        )
        dialogue = Dialogue(
            messages=outcome.messages,
            prompt_messages=outcome.prompt_messages,
            tools=list(last.context.arguments.get("tools") or []) if last else [],
            last_prompt=last_prompt,
            prefill=prefill,
            side_conversations=outcome.side_conversations,
            rewards=outcome.rewards,
            error=str(failure) if failure else None,
            traceback=failure.traceback if failure else "",
        )
        finish = last.completion.finish if last else "stop_token"
        versions = [turn.completion.versions for turn in turns if turn.completion.versions is not None]
        return Sample(
            prompt=self.prompt,
            group=self.policy.group,
            index=self.policy.index,
            token_ids=token_ids,
            logprobs=np.concatenate([np.zeros(0, np.float32), *(turn.completion.logprobs for turn in turns)]),
            finish="length" if outcome.ending == "max_tokens" else finish,
            train_mask=np.ones(len(token_ids), bool),
            text=text,
            raw_text=raw_text,
            branches=branches,
            activity=activity,
            dialogue=dialogue,
            environment=outcome.environment,
            versions=np.concatenate(versions) if versions else None,
        )


def _last_reply(turn: Turn | None) -> tuple[str, str, str]:
    """Its prefill, text and raw text. Calls are left out, or a rule could take their arguments for the answer."""
    if turn is None:
        return "", "", ""
    if "tool_calls" not in turn.reply.message:
        return turn.context.prefill, turn.completion.text, turn.completion.raw_text
    said = turn.reply.reasoning + turn.reply.text
    prefill = turn.context.prefill if said.startswith(turn.context.prefill) else ""
    return prefill, said.removeprefix(prefill), said.removeprefix(prefill)


def _branches(turns: Sequence[Turn]) -> list[TokenPath]:
    """Each reply after the very context that it was sampled from. A turn that goes on from the last shares its path."""
    branches: list[TokenPath] = []
    for turn in turns:
        path = TokenPath.of(turn.context.token_ids, turn.completion.token_ids, routes=turn.completion.routes)
        if branches and _goes_on_from(branches[-1], turn):
            earlier = branches.pop().train_mask
            path.train_mask[: len(earlier)] = earlier
        branches.append(path)
    return branches


def _goes_on_from(earlier: TokenPath, turn: Turn) -> bool:
    """A context that the engine had to compute again may have gone to other experts, where two were nearly tied."""
    if shared_length(earlier.token_ids, turn.context.token_ids) < len(earlier.token_ids):
        return False
    if earlier.routes is None or turn.completion.routes is None:
        return earlier.routes is turn.completion.routes
    return np.array_equal(earlier.routes, turn.completion.routes[: len(earlier.routes)])


def _unseen(token_ids: Ints, seen: Sequence[Ints]) -> int:
    """How many tokens a path adds to the prefix tree of the others."""
    return len(token_ids) - max((shared_length(token_ids, other) for other in seen), default=0)


def _without_stop_token(completion: Completion) -> Ints:
    return completion.token_ids[:-1] if completion.finish == "stop_token" else completion.token_ids


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little") >> 1
