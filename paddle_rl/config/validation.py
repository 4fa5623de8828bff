"""Turn the schema's complaints into one message that says where, what and what to do."""

import types
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from paddle_rl.config import trl, verl
from paddle_rl.config.schema import Config
from paddle_rl.errors import UserError, did_you_mean

SHOWN = 5
_LISTED = 200_000  # a longer list of mistakes would not fit in memory
_LONGEST = 1000  # characters of one message


def validate(settings: dict[str, Any], origins: Mapping[str, str], name: str) -> Config:
    """Checks the settings against the schema. `origins` says where key paths were set, and `name` where others were."""
    # A section whose keys are all commented out reads as null.
    given = {key: value for key, value in settings.items() if value is not None or key not in _SECTIONS}
    try:
        return Config.model_validate(given)
    except ValidationError as error:
        if error.error_count() > _LISTED:
            raise UserError(f"{name} has {error.error_count():,} mistakes. Check that it is a config.") from None
        problems: dict[str, str] = {}
        # An unknown key first: it is often the misspelling of one that is then missing.
        for problem in sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden"):
            path, sections = _walk(problem["loc"], given)
            key = ".".join(path)
            where = next((origins[near] for near in _prefixes(path) if near in origins), name)
            problems.setdefault(key, f"{where}: {_explain(problem, key, sections)}"[:_LONGEST])
            if len(problems) == SHOWN:
                break
        raise UserError("\n".join(problems.values())) from None


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The sections that a field of this type can hold."""
    if isinstance(annotation, type) and get_origin(annotation) is None and issubclass(annotation, BaseModel):
        yield annotation
    elif get_origin(annotation) in (Annotated, Union, types.UnionType, list, dict):
        for inner in get_args(annotation):
            yield from sections_in(inner)


_SECTIONS = {key for key, field in Config.model_fields.items() if any(sections_in(field.annotation))}


def _prefixes(path: list[str]) -> Iterator[str]:
    return (".".join(path[:length]) for length in range(len(path), 0, -1))


def _walk(location: tuple[int | str, ...], value: Any) -> tuple[list[str], list[type[BaseModel]]]:
    """The key path as the user wrote it, without pydantic's labels for union members, and the sections it is in."""
    path: list[str] = []
    sections: list[type[BaseModel]] = [Config]
    for depth, part in enumerate(location):
        fields = [section.model_fields[part] for section in sections if part in section.model_fields]
        if isinstance(value, dict) and part == value.get("type") and len(sections) > 1:
            sections = [one for one in sections if part in get_args(one.model_fields["type"].annotation)] or sections
        elif isinstance(value, list) and isinstance(part, int) and part < len(value):
            path.append(str(part))
            value = value[part]
        elif fields or (isinstance(value, dict) and part in value):
            path.append(str(part))
            value = value.get(part) if isinstance(value, dict) else None
            if fields and depth < len(location) - 1:
                sections = [inner for field in fields for inner in sections_in(field.annotation)]
    return path, sections


def _explain(problem: ErrorDetails, key: str, sections: list[type[BaseModel]]) -> str:
    kind, context = problem["type"], problem.get("ctx", {})
    if kind == "extra_forbidden":
        if hint := _equivalent(key, problem["input"]):
            return hint
        _, _, last = key.rpartition(".")
        known = [name for section in sections for name in section.model_fields]
        elsewhere = [path for path in _all_keys(Config, "") if path.endswith(f".{last}") or path == last]
        hint = did_you_mean(last, known)
        if not hint and elsewhere:
            hint = f" Did you mean '{elsewhere[0]}'?"
        elif not hint:
            hint = f" The keys here are {', '.join(known)}."
        return f"unknown key '{key}'.{hint}"
    if kind == "missing":
        return f"'{key}' is missing. Add it."
    if kind == "union_tag_not_found":
        return f"{key} needs a 'type'. Add one, such as 'type: gsm8k'."
    if kind == "value_error":
        return f"{key}: {context['error']}" if key else str(context["error"])
    given = context.get("tag", problem["input"])
    choices = context.get("expected_tags", context.get("expected"))
    if choices:
        hint = did_you_mean(str(given), [choice.strip("' ") for choice in choices.replace(" or ", ",").split(",")])
        return f"{key} cannot be {given!r}.{hint} It can be {choices}."
    _, _, wanted = problem["msg"].partition("should ")
    if kind == "model_type":
        wanted = "be a section with keys of its own"
    return f"{key} should {wanted}, not {repr(given)[:80]}." if wanted else f"{key}: {problem['msg']}."


def _equivalent(key: str, value: Any) -> str | None:
    """For a key of TRL or verl. Of verl's, only the first part may be what the schema has refused."""
    for dialect in trl.DIALECT, verl.DIALECT:
        if key in dialect.read and dialect.read[key].ours:
            return f"unknown key '{key}'. It is {dialect.name}'s, and here it is {dialect.read[key].ours}."
    inner = (_equivalent(f"{key}.{name}", item) for name, item in value.items()) if isinstance(value, dict) else ()
    return next(filter(None, inner), None)


def _all_keys(section: type[BaseModel], prefix: str) -> Iterator[str]:
    inner = {name: list(sections_in(field.annotation)) for name, field in section.model_fields.items()}
    yield from (prefix + name for name in inner)
    # Shallow keys first, so that a misplaced `lr` is sent to optimizer.lr and not to the critic's.
    nested = (key for name, some in inner.items() if len(some) == 1 for key in _all_keys(some[0], f"{prefix}{name}."))
    yield from sorted(nested, key=lambda key: key.count("."))
