"""The config reference, made from the schema: `python -m paddle_rl.config.reference > docs/config.md`."""

import inspect
import json
import sys
import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from paddle_rl.config.methods import USED_BY
from paddle_rl.config.rewards import BaseRewardConfig
from paddle_rl.config.schema import Config
from paddle_rl.config.validation import sections_in

_INTRODUCTION = """\
# Config reference

<!-- Generated from the schema by `make docs`. -->

A config is YAML or JSON. Relative paths count from the working directory.

- `key.path=value` on the command line replaces a setting. Values are YAML, and list items go by position, as in
  `rewards.0.url=…`.
- `extends: other.yaml` (a file beside this one, or a packaged recipe) supplies defaults. Sections are merged, and lists
  are replaced.
- `${env:NAME}` and `${env:NAME:-default}` read the environment. Secrets are named in `*_env` keys, and never saved.
- `stages` makes a [pipeline](pipelines.md).
- An unknown key is an error. A key that would have no effect is an error, or gets a notice from `train` and `check`
  where it is idle only beside other settings, as `algorithm.clip_high` is with one update for each rollout.
- In rows that stand in the config, a number keeps its spelling as a label or in a template: `007`, `1.50`. Reward
  functions get the number. One spelling is not kept unless it is quoted: `1.0e-05` becomes `1e-05`.

| Limit | |
|---|---|
| A file, also with its YAML aliases written out | 128 MiB |
| Keys and values in one file or override | 100,000, and 4,000,000 more in data rows |
| Depth of nesting | 64 |
| Files in a chain of `extends` | 32 |
| Stages | 256 |

The `config.yaml` in a run's folder may hold any number of rows.
"""
_NAMES = {int: "integer", float: "number", str: "text", bool: "true or false", type(None): "null", Any: "anything"}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def render() -> str:
    titles: dict[type[BaseModel], str] = {}
    _name_sections(Config, "", titles)
    parts = [_INTRODUCTION]
    sections: dict[type[BaseModel], str] = {Config: "Top level", **titles}
    for section, title in sections.items():
        own = dict(section.model_fields)
        if section in _reward_types():  # what all rewards have is listed once, and the type is in the title
            own = {key: one for key, one in own.items() if key not in (*BaseRewardConfig.model_fields, "type")}
        prefix = "" if section is Config else title.strip("`") + "."
        parts += [f"## {title}\n", inspect.cleandoc(section.__doc__ or "") + "\n"]
        if own:
            rows = [_row(prefix, key, field, titles) for key, field in own.items()]
            parts.append("\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows, ""]))
    return "\n".join(parts)


def _reward_types() -> list[type[BaseModel]]:
    return list(sections_in(Config.model_fields["rewards"].annotation))


def _name_sections(section: type[BaseModel], prefix: str, titles: dict[type[BaseModel], str]) -> None:
    """Adds a title to `titles` for each section inside `section`, in the order of the page."""
    for key, field in section.model_fields.items():
        if prefix and key in ("rewards", "agent"):  # a source's, which are like the run's
            continue
        for inner in sections_in(field.annotation):
            if inner in _reward_types():
                titles.setdefault(BaseRewardConfig, "Every reward")
                titles[inner] = "Reward " + ", ".join(
                    f"`{name}`" for name in get_args(inner.model_fields["type"].annotation)
                )
                _name_sections(inner, "rewards.N.", titles)
            elif inner not in titles and (not prefix or inner not in _top_level_sections()):
                is_one_of_several = len(set(sections_in(field.annotation))) > 1  # its first key tells it apart
                kind = f" with `{next(iter(inner.model_fields))}`" if is_one_of_several else ""
                titles[inner] = f"`{prefix}{key}`{kind}"
                _name_sections(inner, f"{prefix}{key}.", titles)


def _top_level_sections() -> list[Any]:
    return [field.annotation for field in Config.model_fields.values()]


def _row(prefix: str, key: str, field: FieldInfo, titles: dict[type[BaseModel], str]) -> str:
    return f"| `{key}` | {_bounded_type(field, titles)} | {_default(field)} | {_meaning(prefix + key, field)} |"


def _bounded_type(field: FieldInfo, titles: dict[type[BaseModel], str]) -> str:
    name = _type(field.annotation, titles)
    bounds = [
        f"{sign} {getattr(one, key)}" for one in field.metadata for key, sign in _BOUNDS.items() if hasattr(one, key)
    ]
    return f"{name} ({', '.join(bounds)})" if bounds else name


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if isinstance(default, BaseModel):  # a section, which has a table of its own
        return ""
    return f"`{json.dumps(default)}`"


def _meaning(path: str, field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    if path in USED_BY:
        text += f" Only with method {', '.join(USED_BY[path])}."
    return text.strip().replace("|", "\\|")


def _type(annotation: Any, titles: dict[type[BaseModel], str]) -> str:
    origin = get_origin(annotation)
    inner = get_args(annotation)
    if origin is Annotated:
        return _type(inner[0], titles)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in inner)
    if origin in (Union, types.UnionType):
        return " or ".join(dict.fromkeys(_type(one, titles) for one in inner))
    if origin in (list, tuple):
        return f"list of {_type(inner[0], titles)}"
    if origin is dict:
        _, value_type = inner
        return f"map to {_type(value_type, titles)}"
    if annotation in titles:
        return "reward" if annotation in _reward_types() else f"section {titles[annotation]}"
    return _NAMES.get(annotation, "function")


if __name__ == "__main__":
    sys.stdout.buffer.write(render().encode())
