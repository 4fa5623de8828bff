"""Requests and replies of OpenAI's chat completions."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from paddle_rl.agents.transcript import Turn
from paddle_rl.records import Message, Sampling

# With the values that ask for nothing.
NOT_OFFERED = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_p": 0,
    "logit_bias": {},
    "logprobs": False,
    "seed": None,
    "response_format": {"type": "text"},
}


class _Function(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    function: _Function


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str = "policy"
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    n: int | None = Field(None, ge=1, le=128)
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # as vLLM takes them

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        for tool in tools or []:
            _Tool.model_validate(tool)  # only checked: the template is to see the keys in the program's order
        return tools

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    def overruled(self, sampling: Sampling) -> list[str]:
        """What the request asks for and does not get."""
        held = {
            "temperature": 0 if sampling.greedy else sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "repetition_penalty": sampling.repetition_penalty,
            "max_tokens": sampling.max_new_tokens,
            "max_completion_tokens": sampling.max_new_tokens,
            **NOT_OFFERED,
        }
        asked = self.model_extra or {}
        names = [name for name, value in held.items() if asked.get(name) not in (None, value)]
        return names + (["tool_choice"] if self.tool_choice not in (None, "auto", "none") else [])


def completion(request: ChatRequest, turns: Sequence[Turn]) -> dict[str, Any]:
    """Choices that a bound has left without a turn are empty, and end with "length"."""
    choices = [{"message": _message(turn.reply.message), "finish_reason": _finish_reason(turn)} for turn in turns]
    empty = {"message": {"role": "assistant", "content": ""}, "finish_reason": "length"}
    choices += [empty] * ((request.n or 1) - len(turns))
    prompt = len(turns[0].context.token_ids) if turns else 0
    sampled = sum(len(turn.completion.token_ids) for turn in turns)
    return {
        "id": "chatcmpl-{:x}-{}".format(*turns[0].key) if turns else "chatcmpl-empty",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
        "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
    }


def as_events(request: ChatRequest, whole: dict[str, Any]) -> Iterator[str]:
    """A finished completion as a stream. Calls can be told from text only once the reply has ended."""
    envelope = {name: whole[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks: list[dict[str, Any]] = []
    for choice in whole["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": place, **call} for place, call in enumerate(delta["tool_calls"])]
        chunks.append({"choices": [{"index": choice["index"], "delta": delta, "finish_reason": None}]})
        chunks.append({"choices": [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]})
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": whole["usage"]})
    for chunk in chunks:
        yield f"data: {json.dumps(envelope | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def error_body(message: str, status: int) -> dict[str, Any]:
    return {"error": {"message": message, "type": "invalid_request_error" if status < 500 else "server_error"}}


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or 'The request'}: {problem['msg'].removeprefix('Value error, ')}"


def _message(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "content": message["content"] or None, "tool_calls": calls}


def _finish_reason(turn: Turn) -> str:
    if "tool_calls" in turn.reply.message:
        return "tool_calls"
    return "length" if turn.cut_by else "stop"
