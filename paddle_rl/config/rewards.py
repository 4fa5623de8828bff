"""The rewards, and how their values become one score."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, get_args
from urllib.parse import urlsplit

from pydantic import Field, field_serializer, field_validator, model_validator

from paddle_rl.config.section import Section

PENALTY_NAMES = ("overlong_penalty", "missing_eos_penalty")
VARIABLE_NAME = r"^[A-Za-z_]\w*$"  # of the environment
_Cell = str | bool | int | float


class BaseRewardConfig(Section):
    """What every reward takes."""

    operational: ClassVar[frozenset[str]] = frozenset()  # keys that cannot change a score

    type: str
    """Which reward this is."""
    name: str | None = Field(None, pattern=r"^[\w.-]+$")
    """Its name in metrics and messages. By default the type, or the name of the function."""
    weight: float = 1.0
    """Its factor in the sum. At 0 the reward is logged but not trained on."""
    correct_at: float | None = None
    """A response counts as correct when this reward, unweighted, is at least this. Replaces a rule's own judgement."""
    only: dict[str, _Cell | list[_Cell]] = Field({})
    """Apply it only to rows whose column (or `level`) has the given value or one of them: `{data_source: [a, b]}`."""


class Gsm8kRewardConfig(BaseRewardConfig):
    """1 when the final number equals the label's. The label is a number or a raw GSM8K answer."""

    type: Literal["gsm8k"] = "gsm8k"
    """The type."""
    marker: str = Field("####", min_length=1)
    """The text that stands before the final answer."""
    strict: bool = False
    """Demand the marker. Otherwise a box or answer tags serve too, and failing those the last number."""


class MathRewardConfig(BaseRewardConfig):
    """1 when the last boxed or stated answer equals the label symbolically."""

    operational = frozenset({"workers"})

    type: Literal["math"] = "math"
    """The type."""
    time_limit: float = Field(5.0, gt=0)
    """Seconds of processor time for one comparison. An answer that needs more is wrong."""
    memory_limit_mb: int = Field(1024, ge=16)
    """Memory for one comparison, enforced on Linux. An answer that needs more is wrong."""
    workers: int = Field(2, ge=1)
    """Most processes that compare answers at once."""


class PlainRuleConfig(BaseRewardConfig):
    """The rules that have no settings of their own."""

    type: Literal["knights_knaves", "countdown", "multiple_choice", "integer_answer"]
    """The type."""


class BlocksworldRewardConfig(BaseRewardConfig):
    """1 when every move of the plan is legal and the goal holds at its end."""

    type: Literal["blocksworld"] = "blocksworld"
    """The type."""
    brevity_bonus: float = Field(0.0, ge=0)
    """A working plan also earns this times min(1, the reference plan's length ÷ its own)."""


class ExactMatchRewardConfig(BaseRewardConfig):
    """1 when the text in answer tags, or else the whole reply, equals the label but for white space."""

    type: Literal["exact_match"] = "exact_match"
    """The type."""
    ignore_case: bool = False
    """Whether letter case is ignored."""


class RegexRewardConfig(BaseRewardConfig):
    """1 when a regular expression is found in the reply."""

    type: Literal["regex"] = "regex"
    """The type."""
    pattern: str = Field(min_length=1)
    """A Python regular expression. With a group named `answer`, that group's last match must also equal the label."""
    time_limit: float = Field(1.0, gt=0)
    """Seconds of processor time for one search. A reply that needs more does not match."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"this is not a regular expression: {error}") from None
        return pattern


class FormatRewardConfig(BaseRewardConfig):
    """Rewards for a block of reasoning followed by an `<answer>` block."""

    type: Literal["think_answer", "strict_format", "soft_format", "tag_count"]
    """The type."""
    tag: str = Field("think", pattern=r"^\w+$")
    """The name of the tag around the reasoning."""
    gate: bool = False
    """When the format is wrong, the other rewards can only lower the score."""


class LengthRewardConfig(BaseRewardConfig):
    """Minus the distance of the reply's length from a target."""

    type: Literal["length"] = "length"
    """The type."""
    target: int = Field(ge=0)
    """The length that scores 0."""
    unit: Literal["characters", "words", "tokens"] = "characters"
    """What is counted."""


class SynthesisRewardConfig(BaseRewardConfig):
    """2 for prose of the right length; less when it is short, long or laid out like a paper."""

    type: Literal["synthesis"] = "synthesis"
    """The type."""
    min_words: int = Field(50, ge=0)
    """Fewer words than this score −1.5."""
    max_words: int = Field(200, ge=1)
    """Up to a tenth more words than this score −0.5, and still more −1."""

    @model_validator(mode="after")
    def _check(self) -> "SynthesisRewardConfig":
        if self.min_words > self.max_words:
            raise ValueError("min_words is above max_words. Lower it.")
        return self


class PythonRewardConfig(BaseRewardConfig):
    """Your own function, with TRL's signature or verl's."""

    operational = frozenset({"timeout", "workers"})

    type: Literal["python"] = "python"
    """The type."""
    function: str | Callable[..., Any]
    """`file.py:name` or `package.module:name`. From Python, also the function itself."""
    arguments: dict[str, Any] = Field({})
    """Further keyword arguments for every call."""
    timeout: float = Field(300.0, gt=0)
    """Seconds for one call, from when it starts. After that its samples are unscored."""
    workers: int | None = Field(None, ge=0)
    """Calls at once. By default 1 process for a named function (0: a thread of the trainer), and 32 if it is async."""

    @field_serializer("function", when_used="json")
    def _qualified_name(self, function: str | Callable[..., Any]) -> str:
        return qualified_name(function)


def qualified_name(function: str | Callable[..., Any]) -> str:
    if isinstance(function, str):
        return function
    named = getattr(function, "func", function)  # a functools.partial has no name of its own
    return f"{named.__module__}:{getattr(named, '__qualname__', type(named).__qualname__)}"


def check_url(url: str) -> None:
    parts = urlsplit(url)
    if "@" in parts.netloc:
        raise ValueError("a password in the URL would be saved with the run. Use 'token_env'.")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"'{url}' is not an HTTP address. Write it like http://127.0.0.1:8731.")


class HttpConfig(Section):
    """How a server is reached."""

    url: str | list[str]
    """Where to send requests. Several equivalent addresses share the load and stand in for each other."""
    token_env: str | None = Field(None, pattern=VARIABLE_NAME)
    """The name of the environment variable that holds a bearer token."""
    timeout: float = Field(60.0, gt=0)
    """Seconds for one whole request, from connecting to the last byte."""
    retries: int = Field(6, ge=0)
    """Further tries after a failed request. After the last its samples are unscored."""
    backoff: float = Field(1.0, ge=0)
    """Seconds before the first retry. The wait doubles up to 60, and a longer `Retry-After` is honoured up to 300."""
    concurrency: int = Field(8, ge=1)
    """Most requests in flight from one rank."""

    @property
    def urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) else self.url

    @field_validator("url")
    @classmethod
    def _is_http(cls, value: str | list[str]) -> str | list[str]:
        urls = [value] if isinstance(value, str) else value
        for url in urls or [""]:  # an empty list is refused as an empty address is
            check_url(url)
        return value


class RemoteRewardConfig(HttpConfig, BaseRewardConfig):
    """What the rewards that a server computes share."""

    operational = frozenset({*HttpConfig.model_fields, "batch_size"})


class SandboxConfig(Section):
    """Where the model's code runs, and with what limits."""

    time_limit: int = Field(6, ge=1, le=3600)
    """Seconds of processor time for one program: a tool's call, a test's input, or all of a row's assertions."""
    memory_limit_mb: int = Field(1024, ge=64, le=2**20)
    """Memory for one program."""
    workers: int = Field(4, ge=1)
    """Most programs that one rank runs at once under bubblewrap."""
    server: HttpConfig | None = None
    """A SandboxFusion server that runs the code instead. Its `timeout` is added to the time that a program may take."""

    @model_validator(mode="after")
    def _check(self) -> "SandboxConfig":
        if self.server:
            self.refuse_changed("workers", because="with a 'server', whose 'concurrency' takes its place")
        return self


class CodeRewardConfig(SandboxConfig, BaseRewardConfig):
    """1 when the reply's Python code passes the row's unit tests, in a sandbox. Code that passes a limit is wrong."""

    operational = frozenset({"workers", "server"})

    type: Literal["code"] = "code"
    """The type."""
    partial: bool = False
    """Give the share of the tests that pass, instead of all or nothing."""
    max_tests: int | None = Field(None, ge=1)
    """Use only this many of a row's tests, the first ones."""


class ServerRewardConfig(RemoteRewardConfig):
    """A reward server."""

    type: Literal["server"] = "server"
    """The type."""
    protocol: Literal["paddlenlp", "openrlhf"] = "paddlenlp"
    """The shape of requests and replies."""
    batch_size: int = Field(64, ge=1)
    """Most responses in one request. A request never mixes groups."""
    special_tokens: bool = True
    """Send responses with their special tokens, such as `<|im_end|>`, as both protocols' own clients do."""
    columns: list[str] = Field([])
    """Columns of the data to send as well, under `columns`."""


class JudgeRewardConfig(RemoteRewardConfig):
    """A language model behind an OpenAI-compatible `url`, such as `http://127.0.0.1:8000/v1`, rates each reply."""

    type: Literal["judge"] = "judge"
    """The type."""
    model: str
    """The model's name at that endpoint."""
    rubric: Literal["synthesis"] | Annotated[dict[str, str], Field(min_length=1)] | None = None
    """Each criterion's name and the question that it asks, or `synthesis` for the built-in nine."""
    prompt: str | None = Field(None, min_length=1)
    """Your own prompt in place of a rubric, with `{response}` and any of `{prompt}`, `{label}` and `{column}`. The
    reward is then the rating itself."""
    scale: Annotated[int, Field(ge=2)] | tuple[float, float] | Annotated[dict[str, float], Field(min_length=2)] = 5
    """Ratings run from 1 to this, and a rubric's reward is their mean minus this. With `prompt` it may also be
    `[lowest, highest]`, or the reward of each verdict: `{correct: 1, incorrect: 0}`."""
    bonus_at: float | None = Field(None, le=0)
    """A reward of at least this is replaced by `bonus`."""
    bonus: float = 4.0
    """What a reply that reaches `bonus_at` earns."""
    show_label: bool = False
    """Whether the judge sees the label, as a reference answer."""
    request: dict[str, Any] = Field({})
    """Fields to add to each request, such as `max_tokens`. Null removes `temperature` or `response_format`."""

    @field_validator("scale", mode="before")
    @classmethod
    def _verdicts_as_text(cls, scale: Any) -> Any:
        return {str(word): value for word, value in scale.items()} if isinstance(scale, dict) else scale

    @model_validator(mode="after")
    def _check(self) -> "JudgeRewardConfig":
        if (self.rubric is None) == (self.prompt is None):
            raise ValueError("A judge needs either a 'rubric' or a 'prompt' of your own.")
        if self.prompt is None and not isinstance(self.scale, int):
            raise ValueError("With a 'rubric', 'scale' is the highest rating. Any other scale needs your own 'prompt'.")
        if self.prompt is not None:
            self.refuse_changed("bonus_at", "show_label", because="with your own 'prompt'")
            if "{response}" not in self.prompt:
                raise ValueError("The judge would not see what it is to rate. Put {response} into 'prompt'.")
        if isinstance(self.scale, tuple) and self.scale[0] >= self.scale[1]:
            raise ValueError("'scale' is [lowest, highest]. Put the lower rating first.")
        if self.bonus_at is None:
            self.refuse_changed("bonus", because="without 'bonus_at'")
        return self


class ModelRewardConfig(BaseRewardConfig):
    """A reward model: a sequence classifier with one output."""

    operational = frozenset({"split"})

    type: Literal["model"] = "model"
    """The type."""
    path: str
    """A hub name or a folder."""
    revision: str | None = None
    """The branch, tag or commit on the hub."""
    split: bool = True
    """Whether it is divided over the ranks as the actor is. Otherwise each rank runs a whole copy."""
    quantization: Literal["nf4", "int8"] | None = None
    """Keep its linear weights in 4 or 8 bits."""


RewardConfig = Annotated[
    Gsm8kRewardConfig
    | MathRewardConfig
    | PlainRuleConfig
    | BlocksworldRewardConfig
    | ExactMatchRewardConfig
    | RegexRewardConfig
    | FormatRewardConfig
    | LengthRewardConfig
    | SynthesisRewardConfig
    | CodeRewardConfig
    | PythonRewardConfig
    | ServerRewardConfig
    | JudgeRewardConfig
    | ModelRewardConfig,
    Field(discriminator="type"),
]
REWARD_TYPES: tuple[str, ...] = tuple(
    name for kind in get_args(get_args(RewardConfig)[0]) for name in get_args(kind.model_fields["type"].annotation)
)


class ScoringConfig(Section):
    """What happens to the weighted sum of the rewards: penalties, then clipping, then normalisation."""

    max_unscored: float = Field(0.1, ge=0, lt=1)
    """When a larger share of a step's samples is unscored, the run saves a checkpoint and stops."""
    overlong_buffer: int | None = Field(None, ge=1)
    """A penalty grows linearly over this many tokens before `rollout.max_new_tokens`, or an agent's total."""
    overlong_penalty: float = Field(1.0, gt=0)
    """The size of that penalty at that limit."""
    missing_eos_penalty: float = Field(0.0, ge=0)
    """Subtracted from the score of a response that was cut off."""
    clip: float | None = Field(None, gt=0)
    """Scores are held within plus and minus this."""
    normalize: bool = False
    """Subtract the mean and divide by the standard deviation of all training scores so far."""

    @model_validator(mode="after")
    def _check(self) -> "ScoringConfig":
        if self.overlong_buffer is None:
            self.refuse_changed("overlong_penalty", because="without 'overlong_buffer'")
        return self


def reward_names(rewards: Sequence[RewardConfig]) -> list[str]:
    """A unique name for each. Unnamed rewards of one kind are numbered: `server`, `server_2`."""
    given = [reward.name for reward in rewards if reward.name]
    for name in given:
        if given.count(name) > 1 or name in PENALTY_NAMES:
            raise ValueError(f"the reward name '{name}' is taken. Give each reward a name of its own.")
    taken = {*given, *PENALTY_NAMES}
    names = []
    for reward in rewards:
        name = stem = reward.name or _default_name(reward)
        number = 1
        while reward.name is None and name in taken:
            number += 1
            name = f"{stem}_{number}"
        taken.add(name)
        names.append(name)
    return names


def _default_name(reward: RewardConfig) -> str:
    if not isinstance(reward, PythonRewardConfig):
        return reward.type
    last = re.split("[:.]", reward.model_dump(mode="json", include={"function"})["function"])[-1]
    return last if last.isidentifier() else reward.type


def reward_identity(reward: RewardConfig) -> dict[str, Any]:
    """The settings that decide scores. A resumed run may change the others."""
    return reward.model_dump(mode="json", exclude={"name", *reward.operational})
