"""One request's work: the sequences that it needs, and its reply in OpenAI's form, whole or in chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from paddle_rl.agents import openai_format
from paddle_rl.agents.transcript import Turn
from paddle_rl.data.columns import Column
from paddle_rl.data.messages import as_messages
from paddle_rl.engine import Request
from paddle_rl.errors import RowError
from paddle_rl.records import Completion, Ints
from paddle_rl.serving.drafts import Deltas, draft, message_of, settled
from paddle_rl.serving.model import ServedModel
from paddle_rl.serving.requests import SamplingRequest, ServedChatRequest, TextRequest

Json = dict[str, Any]


class Answer(ABC):
    """Making one raises RowError or UserError if the request cannot be served."""

    chunk_object: str

    def __init__(self, model: ServedModel, asked: SamplingRequest, prompts: Sequence[Ints], id_prefix: str) -> None:
        self.model, self.asked = model, asked
        self.envelope = {"id": f"{id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model.name}
        sampling, self.requests = asked.sampling(model.sampling), []
        for ids in prompts:
            own = model.within_context(sampling, len(ids), is_demanded=asked.length is not None)
            self.requests += [Request(ids, own, asked.key(index)) for index in range(asked.n or 1)]
        self._prompt_tokens = sum(map(len, prompts))
        self._deltas = [Deltas() for _ in self.requests]

    @abstractmethod
    def whole(self, completions: Sequence[Completion]) -> Json: ...

    @abstractmethod
    def so_far(self, index: int, token_ids: Ints) -> Json | None:
        """The choice of a chunk, if there is anything new."""

    @abstractmethod
    def ending(self, choice: Json) -> list[Json]:
        """The last chunks' choices, for a choice of the whole reply."""

    def opening(self) -> list[Json]:
        return []

    def usage(self, completions: Sequence[Completion]) -> Json:
        prompt, sampled = self._prompt_tokens, sum(len(one.token_ids) for one in completions)
        return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


class ChatAnswer(Answer):
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, asked: ServedChatRequest) -> None:
        self._chat_request, arguments = asked, asked.template_arguments()
        if "tools" in arguments:
            model.format.reader.parser  # noqa: B018 (finding it is the check)
        self._context = model.context(as_messages(asked.messages, Column(("messages",))), arguments)
        super().__init__(model, asked, [self._context.token_ids], "chatcmpl")

    def whole(self, completions: Sequence[Completion]) -> Json:
        turns, chat_format = [], self.model.format
        for index, completion in enumerate(completions):
            reply = chat_format.read(self._context, completion, secrets.token_hex(3), passes_faults=False)
            reply = replace(reply, message=message_of(reply, chat_format))
            cut_off = completion.finish == "length"
            turns.append(Turn(self._context, (0, index), completion, reply, "max_new_tokens" if cut_off else None))
        return openai_format.completion(self._chat_request, turns) | self.envelope

    def opening(self) -> list[Json]:
        return [_delta(index, {"role": "assistant", "content": ""}) for index in range(len(self.requests))]

    def so_far(self, index: int, token_ids: Ints) -> Json | None:
        message = draft(self.model.format, self._context, token_ids, self.requests[index].sampling.stop)
        delta = self._deltas[index].of(message, is_final=False)
        return _delta(index, delta) if delta else None

    def ending(self, choice: Json) -> list[Json]:
        index, message = choice["index"], choice["message"]
        delta: Json = self._deltas[index].of(message, is_final=True)
        if "tool_calls" in message:
            delta["tool_calls"] = [{"index": place, **call} for place, call in enumerate(message["tool_calls"])]
        return [*([_delta(index, delta)] if delta else []), _delta(index, {}, choice["finish_reason"])]


def _delta(index: int, delta: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "finish_reason": finish_reason}


class TextAnswer(Answer):
    chunk_object = "text_completion"

    def __init__(self, model: ServedModel, asked: TextRequest) -> None:
        super().__init__(model, asked, [_token_ids(prompt, model) for prompt in asked.prompts], "cmpl")

    def whole(self, completions: Sequence[Completion]) -> Json:
        choices = [
            _text(index, self._space(index, one.token_ids) + one.text, "length" if one.finish == "length" else "stop")
            for index, one in enumerate(completions)
        ]
        return {**self.envelope, "object": "text_completion", "choices": choices, "usage": self.usage(completions)}

    def so_far(self, index: int, token_ids: Ints) -> Json | None:
        text = settled(self.model.format.tokenizer.decode(token_ids), self.requests[index].sampling.stop)
        delta = self._deltas[index].of({"content": self._space(index, token_ids) + text}, is_final=False)
        return _text(index, delta["content"]) if delta else None

    def ending(self, choice: Json) -> list[Json]:
        delta = self._deltas[choice["index"]].of({"content": choice["text"]}, is_final=True)
        return [{**choice, "text": delta.get("content", "")}]

    def _space(self, index: int, token_ids: Ints) -> str:
        """SentencePiece drops the space that a text starts with, which a continuation needs."""
        decode, last, first = self.model.format.tokenizer.decode, self.requests[index].token_ids[-1:], token_ids[:1]
        return " " if decode(np.concatenate([last, first])) == f"{decode(last)} {decode(first)}" else ""


def _text(index: int, text: str, finish_reason: str | None = None) -> Json:
    return {"index": index, "text": text, "logprobs": None, "finish_reason": finish_reason}


def _token_ids(prompt: str | list[int], model: ServedModel) -> Ints:
    ids = model.format.tokenizer.encode_prompt(prompt).tolist() if isinstance(prompt, str) else prompt
    if not ids or min(ids) < 0 or max(ids) >= model.vocab_size:
        raise RowError(f"A prompt needs at least one token, and token ids from 0 to {model.vocab_size - 1}.")
    return np.array(ids, np.int64)
