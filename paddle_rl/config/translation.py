"""Typed access to another tool's config, with an account of what became of each key."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, NoReturn

from pydantic import ConfigDict, TypeAdapter, ValidationError

from paddle_rl.config.schema import Config
from paddle_rl.errors import UserError, did_you_mean

COMMAND_LINE = "The command line"
_LENIENT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
_MOST_MICRO_BATCH_TOKENS = 8192  # their micro-batch is rarely full, and ours always is
_LOGGERS = {"visualdl": "visualdl", "tensorboard": "tensorboardX", "wandb": "wandb"}  # with their packages

Words = list[str]  # a list, or one string with spaces
Strategy = Literal["no", "steps", "epoch"]


class Key(NamedTuple):
    type: Any
    default: Any  # theirs
    ours: str = ""  # the hint for a native config that has this key, unless we have one of the same name


class Lacking(NamedTuple):
    """An option that we do not have, and that is accepted only at the value which leaves it off."""

    type: Any
    default: Any
    instead: str


@dataclass(frozen=True)
class Dialect:
    name: str
    scope: str  # which of its programs
    read: Mapping[str, Key]  # the keys whose values matter
    inert: Mapping[str, tuple[str, ...]]  # by the reason, those that cannot change the trained model; `*` is a wildcard
    earlier_names: Mapping[str, str]
    lacking: Mapping[str, Lacking] = field(default_factory=dict)

    @cached_property
    def typed(self) -> dict[str, Key | Lacking]:
        return {**self.read, **self.lacking}

    @cached_property
    def names(self) -> frozenset[str]:
        """All but those that only a wildcard stands for."""
        inert = (key for keys in self.inert.values() for key in keys if "*" not in key)
        return frozenset({*self.typed, *self.earlier_names, *inert})

    def why_inert(self, key: str) -> str | None:
        return next((why for why, keys in self.inert.items() if any(fnmatchcase(key, one) for one in keys)), None)

    def knows(self, key: str) -> bool:
        return key in self.names or self.why_inert(key) is not None


def split_arguments(arguments: Iterable[str], dialect: Dialect) -> tuple[dict[str, Any], list[str]]:
    """Their options, written as `--key value`, `--flag` or `key=value`, and the native overrides among them."""
    given: dict[str, list[str]] = {}
    overrides, key = [], None
    for argument in arguments:
        name, equals, value = argument.partition("=")
        wants_value = key is not None and not given[key] and _takes_value(key, dialect)
        if argument.startswith("--"):
            key = name[2:].replace("-", "_")
            given[key] = [value] if equals else []
        elif key is not None and (wants_value or not equals):
            given[key].append(argument)
        elif equals and name in dialect.names - Config.model_fields.keys():
            given[name], key = [value], None
        else:
            overrides.append(argument)
            key = None
    options: dict[str, Any] = {}
    for key, values in given.items():
        if key.startswith("no_") and dialect.knows(key.removeprefix("no_")) and not values:
            options[key.removeprefix("no_")] = False
        elif not values and _takes_value(key, dialect):
            raise UserError(f"--{key} needs a value.")
        elif not values:
            options[key] = True
        else:
            options[key] = values[0] if len(values) == 1 else values
    return options, overrides


def _takes_value(key: str, dialect: Dialect) -> bool:
    return key in dialect.typed and dialect.typed[key].type is not bool


class Translation:
    """Their config and the native settings made of it. A key is mapped once read; all others must be explained."""

    def __init__(
        self, dialect: Dialect, settings: Mapping[str, Any], origins: Mapping[str, str], options: Mapping[str, Any]
    ) -> None:
        self._dialect = dialect
        self.settings: dict[str, Any] = {}
        self.origins: dict[str, str] = {}  # native key path → where its value came from
        self.no_effect: dict[str, list[str]] = {}  # reason → keys as the user spelled them
        self.differences: dict[str, list[str]] = {}
        self._values: dict[str, Any] = {}
        self._spelled: dict[str, str] = {}
        self._where: dict[str, str] = {}
        self._accounted: set[str] = set()
        self._add(settings, origins)
        self._add(options, dict.fromkeys(options, COMMAND_LINE))
        for key, option in dialect.lacking.items():
            if self[key] != option.default:
                self.refuse(key, f"is not supported, so remove it. {option.instead}")
        for why, keys in dialect.inert.items():
            own = (key for key in self._values if key not in dialect.read and dialect.why_inert(key) == why)
            self.ignore(*(key for key in keys if key in self._values), *own, because=why)

    def _add(self, given: Mapping[str, Any], origins: Mapping[str, str]) -> None:
        dialect = self._dialect
        for name, value in given.items():
            where, key = origins.get(name, "The config"), dialect.earlier_names.get(name, name)
            if not dialect.knows(str(name)):
                hint = (
                    did_you_mean(str(name), dialect.names)
                    or " Remove it; our own settings are given as key.path=value."
                )
                raise UserError(f"{where}: '{name}' is not a key of {dialect.name}'s {dialect.scope}.{hint}")
            if key != name and key in given and str(given[key]) != str(value):
                raise UserError(f"{where}: '{name}' is the earlier name of '{key}', and they differ. Remove one.")
            self._spelled[key], self._where[key] = name, where
            if value is None or value == "None":
                self._values.pop(key, None)
            else:
                self._values[key] = self._typed(key, value) if key in dialect.typed else value

    def _typed(self, key: str, value: Any) -> Any:
        kind = self._dialect.typed[key].type
        if kind == Words and isinstance(value, str):
            value = [word.strip("'\"") for word in value.strip("[]").replace(",", " ").split()]
        if kind == Strategy and value is False:
            value = "no"
        try:
            return TypeAdapter(kind, config=_LENIENT).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] in ("extra_forbidden", "missing"):
                self.refuse(
                    key, f"{'lacks' if problem['type'] == 'missing' else 'cannot have'} '{problem['loc'][-1]}'."
                )
            wanted = problem["msg"].removeprefix("Input ").split(", unable")[0]
            self.refuse(key, f"{wanted}, not {value!r}.")

    def __getitem__(self, key: str) -> Any:
        self._accounted.add(key)
        return self.peek(key)

    def peek(self, key: str) -> Any:
        """A key's value, without counting the key as mapped."""
        return self._values.get(key, self._dialect.typed[key].default)

    def is_given(self, key: str) -> bool:
        return key in self._values

    def is_null(self, key: str) -> bool:
        """Whether it is set to nothing, which for a limit is not the same as its default."""
        return key in self._spelled and key not in self._values

    def positive(self, key: str) -> int:
        if self[key] < 1:
            self.refuse(key, f"should be at least 1, not {self[key]}.")
        return self[key]

    def required(self, key: str) -> Any:
        if not self[key]:
            option = f"{key}=VALUE" if "." in key else f"--{key} VALUE"
            raise UserError(f"This {self._dialect.name} config needs '{key}'. Add it, or pass {option}.")
        return self[key]

    def words(self, key: str, known: Iterable[str]) -> list[str]:
        for word in self[key]:
            if word not in known:
                self.refuse(key, f"cannot hold '{word}'. It can hold {', '.join(known)}.")
        return self[key]

    def put(self, path: str, value: Any, key: str | None = None) -> None:
        """Sets a native key. If the schema refuses the value, the message points to the flat `key`."""
        *sections, last = path.split(".")
        parent = self.settings
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[last] = value
        if key in self._values:
            self.origins[path] = f"{self._where[key]} ({self._spelled[key]})"

    def copy(self, path: str, key: str) -> None:
        """Maps a key that means the same here, unless it is unset or empty."""
        if self[key] not in (None, ""):
            self.put(path, self[key], key)

    def put_micro_batch(self, tokens: int) -> None:
        self.put("train.micro_batch_tokens", max(1, min(tokens, _MOST_MICRO_BATCH_TOKENS)))

    def put_loggers(self, key: str, silent: Iterable[str]) -> list[str]:
        """`silent` are their names for what we do anyway. One that is not named is used only if it is installed."""
        words = self[key]
        loggers = [
            name
            for name, package in _LOGGERS.items()
            if (name in words and self.is_given(key)) or ({name, "all"} & set(words) and find_spec(package))
        ]
        if others := set(words) - {*_LOGGERS, *silent, "all"}:
            self.differs(key, how=f"there is no logger for {', '.join(sorted(others))}")
        self.put("logging.loggers", loggers, key)
        return loggers

    def ignore(self, *names: str, because: str) -> None:
        """Notes that these keys have no effect. Only for those that cannot change the trained model."""
        for key in names:
            if self.is_given(key) and key not in self._accounted:
                self.no_effect.setdefault(because, []).append(self._spelled[key])
            self._accounted.add(key)

    def differs(self, *names: str, how: str) -> None:
        """Notes that these keys are followed, but not to the letter."""
        self.differences.setdefault(how, []).extend(self._spelled.get(key, key) for key in names)
        self._accounted.update(names)

    def refuse(self, key: str, problem: str) -> NoReturn:
        raise UserError(f"{self._where.get(key, 'The config')}: {self._spelled.get(key, key)} {problem}")

    def finish(self) -> None:
        """Refuses what is left, so that no combination of keys is ever dropped in silence."""
        for key in sorted(self._values.keys() - self._accounted):
            if not (why := self._dialect.why_inert(key)):
                self.refuse(key, "has no equivalent beside the other settings. Remove it.")
            self.ignore(key, because=why)
        self.settings = {key: self.settings[key] for key in Config.model_fields if key in self.settings}

    def report(self) -> str:
        lines = []
        for title, notes in ("work differently here", self.differences), ("have no effect here", self.no_effect):
            if items := [f"  {', '.join(names)}: {text}." for text, names in notes.items() if names]:
                lines += [f"{self._dialect.name} settings that {title}:", *items]
        return "\n".join(lines)
