"""What a client may ask for. A field that would change the reply and is not offered is refused, never ignored."""

import secrets
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from paddle_rl.agents.openai_format import NOT_OFFERED, ChatRequest
from paddle_rl.errors import RowError
from paddle_rl.records import Sampling

MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
_GREEDY_BELOW = 1e-3  # a temperature; the logits would overflow
_NOT_OFFERED = {
    **{name: value for name, value in NOT_OFFERED.items() if name != "seed"},
    **dict.fromkeys(
        ("prompt_logprobs", "functions", "structured_outputs", "audio", "reasoning_effort", "chat_template")
    ),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "truncate_prompt_tokens")),
    **{name: [] for name in ("stop_token_ids", "bad_words", "allowed_token_ids")},
    **dict.fromkeys(
        ("echo", "ignore_eos", "continue_final_message", "use_beam_search", "include_stop_str_in_output"), False
    ),
    "add_generation_prompt": True,
    "parallel_tool_calls": True,
    "top_logprobs": 0,
    "min_tokens": 0,
    "best_of": 1,
    "suffix": "",
}

_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class SamplingRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    n: int | None = Field(None, ge=1, le=128)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)  # as in vLLM, 0 and -1 keep all tokens
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = None

    @model_validator(mode="after")
    def _is_offered(self) -> "SamplingRequest":
        for name, value in (self.model_extra or {}).items():
            is_count = name == "logprobs" and type(value) is int  # where even 0 asks for the drawn tokens'
            if is_count or value not in (None, _NOT_OFFERED.get(name, value)):
                raise ValueError(f"'{name}' is not offered by this server. Remove it.")
        return self

    @property
    def length(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def sampling(self, default: Sampling) -> Sampling:
        given = self.model_dump(include={"temperature", "top_p", "repetition_penalty"}, exclude_none=True)
        if given.get("temperature", 1) < _GREEDY_BELOW:
            given |= {"temperature": 1.0, "greedy": True}
        if self.top_k is not None:
            given["top_k"] = self.top_k if self.top_k > 0 else None
        if stops := tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or [])):
            given |= {"stop": (*default.stop, *stops), "keep_stop_string": False}
        return replace(default, max_new_tokens=self.length or default.max_new_tokens, **given)

    def key(self, index: int) -> tuple[int, int]:
        """The randomness of one choice."""
        return secrets.randbits(63) if self.seed is None else self.seed, index


class ServedChatRequest(SamplingRequest, ChatRequest):
    def template_arguments(self) -> dict[str, Any]:
        if self.tool_choice not in (None, "auto", "none"):
            raise RowError("tool_choice can be 'auto' or 'none': a call cannot be forced.")
        arguments = dict(self.chat_template_kwargs or {})
        arguments.pop("tools", None)
        return arguments | ({"tools": self.tools} if self.tools and self.tool_choice != "none" else {})


class TextRequest(SamplingRequest):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]] = Field(min_length=1)
    model: str = "policy"

    @property
    def prompts(self) -> list[Any]:
        """Each a text, or token ids."""
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)
