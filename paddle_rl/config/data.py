"""Where prompts come from, how they are rendered, and in which order they are drawn."""

import codecs
import math
import re
from collections.abc import Callable
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_serializer, field_validator, model_validator

from paddle_rl.config.agent import AgentConfig
from paddle_rl.config.rewards import RewardConfig
from paddle_rl.config.section import Section

TASK_PREFIX = "task:"
SPLIT = re.compile(r"(?P<name>[\w.-]*)(?:\[(?P<start>-?\d+|-?[\d.]*\d%)?:(?P<stop>-?\d+|-?[\d.]*\d%)?\])?")

Kind = Literal["prompts", "demonstrations", "pairs", "preferences"]  # the last are pairs for a policy
# The keys that only some kinds of data use.
KINDS_OF_KEY: dict[str, tuple[Kind, ...]] = {
    "label_key": ("prompts", "demonstrations"),
    "label_after": ("prompts", "demonstrations"),
    "response_template": ("demonstrations",),
    "prefill": ("prompts",),
    "max_prompt_tokens": ("prompts",),
    "chat": ("prompts", "demonstrations", "preferences"),
    "response_key": ("demonstrations",),
    "chosen_key": ("pairs", "preferences"),
    "rejected_key": ("pairs", "preferences"),
    "max_example_tokens": ("demonstrations", "pairs", "preferences"),
}

# A source's keys that replace those of `data`, and the ones that replace the run's.
OF_RENDERING = ("system_prompt", "prompt_template", "max_prompt_tokens", "max_example_tokens")
OF_EPISODES = ("max_new_tokens", "rewards", "agent")

# Columns that shape an example without being its prompt, label or answer.
_READ_BY_NAME = {"system", "system_prompt", "history", "tools", "chat_template_kwargs", "enable_thinking"}
_READ_BY_NAME |= {"loss_mask", "step_loss_mask", "weights", "weight", "label"}

Level = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class Source(Section):
    """One data set. A plain string is short for `{path: …}`, and a list of rows for `{rows: […]}`."""

    path: str | None = Field(None, min_length=1)
    """A file, a glob, a folder, a hub data set or `task:NAME`."""
    rows: list[dict[str, Any]] | None = Field(None, min_length=1, repr=False)
    """The rows themselves, in place of `path`."""
    subset: str | None = None
    """The subset (configuration) of a hub data set or folder."""
    split: str | None = None
    """A split, a slice or both: `test`, `[:500]`, `train[:10%]`. By default `train`, or for evaluation `test`."""
    revision: str | None = None
    """The branch, tag or commit of a hub data set."""
    encoding: str | None = None
    """The encoding of text files that are not Unicode, such as `gbk` or `cp1252`."""
    weight: float | None = Field(None, gt=0)
    """This source's share of a training mix. Without weights, sources are simply joined."""
    level: Level | None = None
    """The difficulty level of all rows of this source."""
    count: int | None = Field(None, ge=1)
    """Problems that a task generates. By default 4,096 for training and 200 for evaluation."""
    levels: list[Level] | None = Field(None, min_length=1)
    """The levels that a task generates, or the only ones to keep of other data."""
    prompt_key: str | None = None
    """Replaces `data.prompt_key` for this source."""
    label_key: str | None = None
    """Replaces `data.label_key` for this source."""
    label_after: str | None = Field(None, min_length=1)
    """Replaces `data.label_after` for this source."""
    name: str | None = Field(None, pattern=r"^[\w.-]+$")
    """Its name in metrics. By default that of its file, data set or task."""
    system_prompt: str | None = None
    """Replaces `data.system_prompt` for this source. An empty one takes that away."""
    prompt_template: str | None = Field(None, min_length=1)
    """Replaces `data.prompt_template` for this source."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """Replaces `data.max_prompt_tokens` for this source."""
    max_example_tokens: int | None = Field(None, ge=2)
    """Replaces `data.max_example_tokens` for this source."""
    max_new_tokens: int | None = Field(None, ge=1, le=2**24)
    """Replaces `rollout.max_new_tokens` for this source."""
    rewards: list[RewardConfig] | None = Field(None, min_length=1)
    """Replace `rewards` and `eval_rewards` for this source."""
    agent: AgentConfig | None = None
    """Replaces `agent` for this source."""

    @property
    def changes_episodes(self) -> bool:
        return any(getattr(self, key) for key in OF_EPISODES)

    @property
    def task(self) -> str | None:
        return self.path.removeprefix(TASK_PREFIX) if self.path and self.path.startswith(TASK_PREFIX) else None

    @field_validator("rows")
    @classmethod
    def _can_be_saved(cls, rows: Any) -> Any:
        return _as_json(rows)

    @model_validator(mode="after")
    def _check(self) -> "Source":
        if (self.path is None) == (self.rows is None):
            raise ValueError("A data source needs either 'path' or 'rows'.")
        if self.path is None or self.task is not None:
            self.refuse_changed("subset", "revision", "encoding", because="on a task or on rows")
        if self.task is None:
            self.refuse_changed("count", because="outside a task (a slice such as split: '[:100]' limits other data)")
        if self.level is not None:
            self.refuse_changed("levels", because="when 'level' is set")
        if self.split is not None and not SPLIT.fullmatch(self.split):
            raise ValueError(f"'{self.split}' is not a split. Write it like 'test', '[:500]' or 'train[:10%]'.")
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
            except LookupError:
                raise ValueError(f"'{self.encoding}' is not an encoding. Examples are 'gbk' and 'cp1252'.") from None
        return self


class CurriculumConfig(Section):
    """How the mix of difficulty levels changes over a run. A plain string is short for `{name: …}`."""

    name: Literal["balanced", "classic", "cosine", "gaussian", "adaptive"]
    """The schedule."""
    levels: list[Level] | None = Field(None, min_length=2)
    """The levels from easiest to hardest. By default in the order of their sources, or of the numbers in them."""
    beta: float = Field(0.5, gt=0)
    """Gaussian: the centre moves as progress to this power, so lower values reach hard levels sooner."""
    sigma: float = Field(0.5, gt=0)
    """Gaussian: the width, in levels."""
    floor: float | None = Field(None, ge=0, le=0.5)
    """Gaussian and adaptive: the least probability of a level. By default 2 / (K (K + 1)) for K levels."""
    smoothing: float = Field(0.8, ge=0, lt=1)
    """Adaptive: the weight of earlier steps in a level's running share of groups that give a signal."""
    measured: str | None = None
    """An evaluation's output file for the training prompts. Levels then follow the model's error rate in it."""
    measured_levels: int = Field(4, ge=2)
    """Levels of equal size into which the measured prompts are divided."""

    @model_validator(mode="after")
    def _check(self) -> "CurriculumConfig":
        unused = {"gaussian": ["smoothing"], "adaptive": ["beta", "sigma"]}
        self.refuse_changed(
            *unused.get(self.name, ["beta", "sigma", "floor", "smoothing"]), because=f"on the {self.name} curriculum"
        )
        if self.measured is None:
            self.refuse_changed("measured_levels", because="without 'measured'")
        else:
            self.refuse_changed("levels", because="when levels are measured")
        if self.levels and len(set(self.levels)) < len(self.levels):
            raise ValueError("'levels' names a level twice. Remove one.")
        return self


class DataConfig(Section):
    """Training and evaluation prompts."""

    train: list[Source] = []
    """A source, or a list of sources to mix."""
    eval: dict[str, list[Source]] = {}
    """A source, a list of sources to join, or several named sets: `{gsm8k: …, math: …}`."""
    holdout: float | None = Field(None, gt=0, lt=1)
    """The fraction of the training rows to set aside for evaluation: the same rows for every seed."""
    eval_limit: int | None = Field(None, ge=1)
    """Evaluate on at most this many prompts of each set: a fixed random choice."""
    prompt_key: str | None = None
    """The column of text or chat messages; `a.b` reaches into a nested one. By default found by its name."""
    label_key: str | None = None
    """The column of reference answers. By default found by its name."""
    label_after: str | None = Field(None, min_length=1)
    """The label is only what follows the last occurrence of this text, such as `The answer is:`."""
    response_key: str | list[str] | None = None
    """SFT: the column of responses, or one for each prompt template. By default found by its name."""
    chosen_key: str | None = None
    """Pairs: the column of better answers. By default `chosen`."""
    rejected_key: str | None = None
    """Pairs: the column of worse answers. By default `rejected`."""
    level_key: str | None = None
    """The column of difficulty levels. By default `level`, where there is one."""
    ignore_columns: list[str] = []
    """Columns that are not what their name suggests, or are not needed. Reward functions still get them."""
    prompt_template: str | list[str] | None = None
    """Text in which `{prompt}` or `{column}` is filled in. With a list, each row gives one prompt per template."""
    response_template: str | None = Field(None, min_length=1)
    """SFT: the reply to learn, in which `{response}`, `{label}` or `{column}` is filled in."""
    system_prompt: str | None = None
    """The system message, for rows that have none of their own."""
    prefill: str = ""
    """The start of every reply, such as `<think>`."""
    chat: bool | None = None
    """Whether text prompts go through the chat template. By default yes, but for `src` and text with chat markers."""
    max_prompt_tokens: int = Field(1024, ge=1)
    """The longest prompt, chat markers and prefill included."""
    max_example_tokens: int = Field(2048, ge=2)
    """SFT and pairs: the longest example, prompt and answer together."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """What becomes of longer ones. `truncate` cuts the middle of a prompt's messages, or the end of an example."""
    shuffle: bool = True
    """Whether each epoch has a new random order. Otherwise prompts come in the order of their rows."""
    curriculum: CurriculumConfig | None = None
    """Draw training prompts by difficulty level."""

    @property
    def evaluates(self) -> bool:
        return bool(self.eval) or self.holdout is not None

    @property
    def sources(self) -> dict[str, Source]:
        """All of them, by their keys."""
        sets = {"data.train": self.train} | {f"data.eval.{name}".rstrip("."): own for name, own in self.eval.items()}
        return {f"{key}.{place}": source for key, own in sets.items() for place, source in enumerate(own)}

    def for_source(self, source: Source) -> "DataConfig":
        own = source.model_dump(include=set(OF_RENDERING), exclude_none=True)
        return self.model_copy(update={key: value or None for key, value in own.items()})

    def with_sources(self, change: Callable[[Source], Source]) -> "DataConfig":
        sets = {name: list(map(change, own)) for name, own in self.eval.items()}
        return self.model_copy(update={"train": list(map(change, self.train)), "eval": sets})

    def check_kind(self, kind: Kind) -> None:
        """Refuses the keys that this kind of data has no use for."""
        self.refuse_changed(*(key for key, kinds in KINDS_OF_KEY.items() if kind not in kinds), because=f"on {kind}")
        unused = ["max_example_tokens"] if kind == "prompts" else ["name", "max_prompt_tokens", *OF_EPISODES]
        for source in self.sources.values():
            source.refuse_changed(*unused, because=f"on {kind}")
        if kind == "prompts":
            return
        if "{label}" not in (self.response_template or ""):
            for section in self, *chain(self.train, *self.eval.values()):
                section.refuse_changed("label_key", "label_after", because="unless response_template has {label}")
        if self.curriculum and self.curriculum.name == "adaptive":
            raise ValueError(f"The adaptive curriculum follows rewards, which {kind} do not have. Choose another.")

    @field_validator("train", mode="before")
    @classmethod
    def _expand_train(cls, value: Any) -> Any:
        return [] if value is None else _as_sources(value)

    @field_validator("eval", mode="before")
    @classmethod
    def _expand_eval(cls, value: Any) -> Any:
        if value is None:
            return {}
        # Sets may have these names, since no source is without a path or rows.
        of_sources = Source.model_fields.keys() - {"name", *OF_RENDERING, *OF_EPISODES}
        named = isinstance(value, dict) and not value.keys() & of_sources
        return {name: _as_sources(one) for name, one in value.items()} if named else {"": _as_sources(value)}

    @field_validator("curriculum", mode="before")
    @classmethod
    def _expand_curriculum(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_serializer("train")
    def _shorten_train(self, sources: list[Source]) -> Any:
        return _shortest(sources)

    @field_serializer("eval")
    def _shorten_eval(self, sets: dict[str, list[Source]]) -> Any:
        short = {name: _shortest(sources) for name, sources in sets.items()}
        if "" in short:  # the only set, which has no name
            return short[""]
        return short or None

    @model_validator(mode="after")
    def _check(self) -> "DataConfig":
        weighted = [source.weight is not None for source in self.train]
        if any(weighted) and (len(weighted) == 1 or not all(weighted)):
            raise ValueError("'weight' is for a mix of several sources, and each of them then needs one.")
        if any(weighted) and self.curriculum:
            raise ValueError("A curriculum decides the mix, so 'weight' has no effect. Remove one of them.")
        for name, sources in self.eval.items():
            if not re.fullmatch(r"[\w.-]+", name) and list(self.eval) != [""]:
                raise ValueError(f"The evaluation set '{name}' needs a name of letters, digits, '.', '-' and '_'.")
            if not sources:
                raise ValueError("An evaluation set is an empty list. Name a source, or remove it.")
            for source in sources:
                source.refuse_changed("weight", because="in an evaluation set")
        if self.holdout is not None and "holdout" in self.eval:
            raise ValueError("The name 'holdout' is taken by the held-out rows. Rename that evaluation set.")
        if not self.evaluates:
            self.refuse_changed("eval_limit", because="without 'eval' or 'holdout'")
        if not self.train:
            self.refuse_changed("holdout", "shuffle", "curriculum", because="without 'train'")
        templates = len(self.prompt_template) if isinstance(self.prompt_template, list) else 1
        if isinstance(self.response_key, list) and len(self.response_key) != templates:
            raise ValueError(f"'response_key' must be one name, or one for each of the {templates} prompt templates.")
        if templates > 1 and any(source.prompt_template for source in self.sources.values()):
            raise ValueError("A source's own 'prompt_template' cannot replace several. Give each source one.")
        for sources in self.train, *self.eval.values():
            names = [source.name for source in sources if source.name]
            if len(set(names)) < len(names):
                raise ValueError("Two sources have the same 'name'. Rename one.")
        if self.prompt_template in ("", []):
            raise ValueError("'prompt_template' is empty. Remove it.")
        return self


def source_names(sources: list[Source]) -> list[str | None]:
    """What metrics call the sources of one set. An only one needs no name."""
    if len(sources) == 1:
        return [sources[0].name]
    stems = [re.split(r"[/\\]", (source.task or source.path or "").rstrip("/"))[-1].split(".")[0] for source in sources]
    names = [source.name or re.sub(r"[^\w-]+", "", stem) for source, stem in zip(sources, stems, strict=True)]
    return [
        name if source.name or (name and names.count(name) == 1) else f"{name}-{place}".lstrip("-")
        for place, (source, name) in enumerate(zip(sources, names, strict=True))
    ]


def data_identity(config: DataConfig) -> dict[str, Any]:
    """The settings that a resumed run must keep. What the rows hold is compared through their fingerprint."""
    keys = {"holdout", "prompt_template", "system_prompt", "prefill", "chat", "max_prompt_tokens", "overlong"}
    identity = config.model_dump(mode="json", include=keys | {"shuffle", "max_example_tokens"})
    identity["ignore_columns"] = sorted(_READ_BY_NAME.intersection(name.lower() for name in config.ignore_columns))
    identity["train.weight"] = [source.weight for source in config.train if source.weight is not None]
    identity["curriculum"] = config.curriculum and config.curriculum.model_dump(mode="json", exclude={"measured"})
    return identity


def _as_sources(value: Any) -> Any:
    if hasattr(value, "to_list"):  # a data set of the `datasets` library
        value = value.to_list()
    elif hasattr(value, "iterrows"):  # a pandas frame
        value = value.to_dict("records")
    if not isinstance(value, list | tuple):
        value = [value]
    elif value and isinstance(value[0], dict) and not value[0].keys() & {"path", "rows"}:
        return [{"rows": value}]
    return [one if isinstance(one, dict | Source) or one is None else {"path": _as_path(one)} for one in value]


def _as_json(value: Any) -> Any:
    """The rows as a saved config gives them back, so that a resumed run sees the same."""
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"A row holds a {type(value).__name__}. Rows are saved as JSON, so convert it to text.")
    return value


def _as_path(value: Any) -> Any:
    return value.__fspath__() if hasattr(value, "__fspath__") else value


def _shortest(sources: list[Source]) -> Any:
    dumped = [source.model_dump(exclude_defaults=True) for source in sources]
    for source, own in zip(sources, dumped, strict=True):  # in full: a reward's type is a default too
        own |= source.model_dump(mode="json", include=own.keys() & {"rewards", "agent"})
    short = [one["path"] if list(one) == ["path"] else one for one in dumped]
    return short[0] if len(short) == 1 else short
