"""Read and write config files: YAML or JSON, `extends`, `${VARIABLES}` and `key.path=value` overrides."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from paddle_rl.config import paddlenlp, trl, verl
from paddle_rl.config.inline_rows import spelled_only_in_rows
from paddle_rl.config.pipeline import Pipeline, load_pipeline, merged
from paddle_rl.config.schema import Config
from paddle_rl.config.validation import validate
from paddle_rl.config.yaml_text import MAX_BYTES, MAX_DEPTH, parse_yaml, write_yaml
from paddle_rl.errors import UserError, did_you_mean

logger = logging.getLogger(__name__)

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

MAX_FILES = 32  # in a chain of `extends`

_RUN_MARK = ".paddle-rl"
_PACKAGE = Path(__file__).parent.parent
RECIPES = next(folder for folder in (_PACKAGE / "recipes", _PACKAGE.parent / "configs", _PACKAGE) if folder.is_dir())
_VARIABLE = re.compile(r"(?<!\$)\$(\$*)\{env:(\w+)(?::-([^}]{0,4096}))?\}")
# Sections that may be written as one value, and the key which that value stands for.
_SHORT_FORMS = {"algorithm": "name", "data.curriculum": "name", "data.train": "path", "data.eval": "path"}
# PaddleNLP comes last, since it shares many keys with TRL.
_OTHER_TOOLS = (
    (trl.is_trl, trl.translate),
    (verl.is_verl, verl.translate),
    (paddlenlp.is_paddlenlp, paddlenlp.translate),
)


class Settings(NamedTuple):
    values: dict[str, Any]  # native, and not yet checked
    origins: dict[str, str]  # where each key path was set
    name: str  # the origin of all other keys


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config | Pipeline:
    """Loads a file, a packaged recipe by its name, or the settings themselves, as we or another tool write them."""
    return config_from(*read_settings(source, overrides))


def read_settings(source: ConfigSource, overrides: Iterable[str] = ()) -> Settings:
    """Reads a config and applies the overrides, without checking the result."""
    return _gather(source, list(overrides), int(os.environ.get("PADDLE_TRAINERS_NUM", "1")))


def convert_config(source: ConfigSource, overrides: Iterable[str], ranks: int | None) -> str:
    """Native YAML that loads as the same config in a job of `ranks`."""
    gathered = _gather(source, list(overrides), ranks)
    config_from(*gathered)
    return _as_yaml(gathered.values)


def dump_config(config: Config, path: Path) -> None:
    """Writes a config file. Loading it continues the run, so it never says `overwrite`."""
    draft = path.with_name(path.name + ".draft")
    draft.write_text(_as_yaml({**settings_of(config), "overwrite": False}), encoding="utf-8")
    draft.replace(path)


def settings_of(config: Config) -> dict[str, Any]:
    """Settings that load as the same config. JSON's would lose the spelling of numbers in rows."""
    return config.model_dump(mode="json") | {"data": config.data.model_dump()}


def config_from(settings: dict[str, Any], origins: dict[str, str], name: str) -> Config | Pipeline:
    return load_pipeline(settings, origins, name) if "stages" in settings else validate(settings, origins, name)


def _gather(source: ConfigSource, overrides: list[str], ranks: int | None) -> Settings:
    origins: dict[str, str] = {}
    settings = _plain(source) if isinstance(source, Mapping) else _read(_locate(source, Path()), origins, ())
    if not settings and not overrides:
        raise UserError("There are no settings. Name a config file or a recipe, as in: paddle-rl train quickstart")
    if translate := next((one for is_theirs, one in _OTHER_TOOLS if is_theirs(settings, overrides)), None):
        translation, overrides = translate(spelled_only_in_rows(settings), origins, overrides, ranks)
        settings, origins = translation.settings, translation.origins
        if os.environ.get("PADDLE_TRAINER_ID", "0") == "0":
            logger.warning("%s", translation.report())
    for override in overrides:
        _apply(override, settings, origins)
    name = "The config" if isinstance(source, Mapping) else str(source)
    return Settings(spelled_only_in_rows(settings), origins, name)


def _as_yaml(settings: dict[str, Any]) -> str:
    escaped = _map_text(settings, lambda text: _VARIABLE.sub(lambda match: "$" + match[0], text))
    return write_yaml(escaped)


def _locate(name: str | os.PathLike[str], folder: Path) -> Path:
    # Unlike those of `Path`, these functions take a name that is too long or holds a NUL for one that is not there.
    path, recipe = folder / os.path.expanduser(name), RECIPES / f"{name}.yaml"
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if os.path.isfile(recipe):
        return recipe
    nearby = [file.name for file in path.parent.glob("*")] if os.path.isdir(path.parent) else []
    nearby += [file.stem for file in RECIPES.glob("*.yaml")]
    raise UserError(f"There is no config file or recipe '{name!s:.300}'.{did_you_mean(path.name, nearby)}")


def _read(path: Path, origins: dict[str, str], parents: tuple[Path, ...]) -> dict[str, Any]:
    settings, lines = _parse(path)
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold keys and values, such as 'output_dir: runs/example'.")
    settings = _substitute(settings, path)
    if (name := settings.pop("extends", None)) is not None:
        parents = (*parents, path.resolve())
        base = _extended(name, path, f"{path}, line {lines.get('extends', 1)}", parents)
        settings = merged(_read(base, origins, parents), settings)
    origins.update({key: f"{path}, line {line}" for key, line in lines.items()})
    return settings


def _extended(name: Any, path: Path, where: str, chain: tuple[Path, ...]) -> Path:
    if isinstance(name, dict | list):
        raise UserError(f"{where}: 'extends' names one file or recipe. That file may extend another.")
    try:
        base = _locate(str(name), path.parent)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    if base.resolve() in chain:
        raise UserError(f"{where}: {base} extends itself. Remove an 'extends'.")
    if len(chain) >= MAX_FILES:
        raise UserError(f"{where}: the chain of 'extends' has more than {MAX_FILES} files. Shorten it.")
    return base


def _parse(path: Path) -> tuple[Any, dict[str, int]]:
    is_saved = path.name == "config.yaml" and (path.parent / _RUN_MARK).exists()  # with all rows given in Python
    text = _read_text(path, any_size=is_saved)
    try:
        if path.suffix.lower() != ".json":
            return parse_yaml(text, any_rows=is_saved)
        return _parse_json(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: this is not valid JSON: {error.msg}.") from None
    except yaml.MarkedYAMLError as error:
        hint = ""
        if "escape" in str(error.problem):
            hint = " Put text with backslashes in single quotes."
        elif "'\\t'" in str(error.problem):
            hint = " Indent with spaces."
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if odd := re.search(r"(?m)(?:^ *|:)[\xa0\u3000]|^[ \w]+：", text):
            odd_line = text.count("\n", 0, odd.start()) + 1
            hint += f" Line {odd_line} has a no-break or full-width space or colon; type a plain one."
        raise UserError(f"{path}, line {line}: {error.problem!s:.300}.{hint}") from None
    except yaml.reader.ReaderError:
        control = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, control.start() if control else 0) + 1
        raise UserError(
            f"{path}, line {line}: this is not valid YAML: it has a control character. Remove it."
        ) from None


def _read_text(path: Path, *, any_size: bool) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(-1 if any_size else MAX_BYTES + 1)
        if len(content) > MAX_BYTES and not any_size:
            raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB. If it is a config, move its rows to a file.")
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: this is not Unicode text. Save the file as UTF-8.") from None


def _parse_json(text: str) -> tuple[Any, dict[str, int]]:
    """Parses the text as YAML, for its limits, lines and repeated keys, and then as JSON, for its stricter syntax."""
    escapes = re.compile(r"(\\ud[89ab][0-9a-f]{2}\\u[0-9a-f]{4})|(\\.)", re.IGNORECASE)
    try:
        parsed = parse_yaml(escapes.sub(_join_surrogates, text.replace("\t", " ")))
    except (yaml.scanner.ScannerError, yaml.parser.ParserError):
        with suppress(RecursionError):
            json.loads(text)  # which says it better
        raise
    json.loads(text)
    return parsed


def _join_surrogates(match: re.Match[str]) -> str:
    joined = json.loads(f'"{match[1]}"') if match[1] else ""
    return joined if len(joined) == 1 else match[0]


def _substitute(value: Any, path: Path) -> Any:
    """Fills in `${env:NAME}` and `${env:NAME:-default}` as text, which the schema reads as a number if need be."""

    def replacement(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        if re.search(r"(^|_)(TOKEN|SECRET|PASSWORD|KEY)$", name.upper()):
            raise UserError(
                f"{path}: {name} looks like a secret, and the config is saved. Name it in a *_env key instead."
            )
        if name not in os.environ and default is None:
            raise UserError(f"{path} uses the environment variable {name}, which is not set. Set it.")
        return os.environ.get(name, default)

    return _map_text(value, lambda text: _VARIABLE.sub(replacement, text))


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _plain(value: Any, depth: int = 0) -> Any:
    """A copy that overrides may change, with paths as text."""
    if depth > MAX_DEPTH:
        raise UserError(f"The config is nested more than {MAX_DEPTH} deep. Check whether it holds itself.")
    if isinstance(value, Mapping):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, depth + 1) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _apply(override: str, settings: dict[str, Any], origins: dict[str, str]) -> None:
    """Applies one `key.path=value` to `settings`, and notes it in `origins`."""
    key, equals, text = override.partition("=")
    names = re.sub(r"\[(\d+)\]", r".\1", key.strip()).split(".")
    if not equals or not all(names) or key.startswith("-"):
        raise UserError(f"'{override:.200}' is not an override. Write it as key.path=value, such as optimizer.lr=1e-6.")
    if len(names) > MAX_DEPTH:
        raise UserError(f"The key {key:.80}… has more than {MAX_DEPTH} parts. Check its spelling.")
    try:
        value, _ = parse_yaml(text, tuple(name for name in names if not name.isdecimal()))
    except (yaml.YAMLError, UnicodeError) as error:
        problem = getattr(error, "problem", error)
        raise UserError(f"The value of {key} cannot be read ({problem!s:.300}). Quote text: \"{key}='…'\"") from None
    if re.search(r"(^|\s)#", text) and isinstance(value, str | None) and not text.lstrip().startswith(("'", '"')):
        value = text  # a command line has no comments
    parent: Any = settings
    for depth, name in enumerate(names):
        here = ".".join(names[:depth])
        if isinstance(parent, list) and not (re.fullmatch("[0-9]{1,9}", name) and int(name) < len(parent)):
            raise UserError(f"{key}: {here} is a list, so '{name}' must be a position from 0 to {len(parent) - 1}.")
        if not isinstance(parent, dict | list):
            raise UserError(f"{key}: {here} is the single value {parent!r:.80}. Replace it whole: '{here}={{…}}'")
        slot: Any = int(name) if isinstance(parent, list) else name
        if depth == len(names) - 1:
            parent[slot] = value
        elif isinstance(parent, dict) and parent.get(slot) is None:
            parent[slot] = {}
        elif isinstance(parent[slot], str):
            section = re.sub(r"^stages\.\d+\.|^\.", "", f"{here}.{name}")
            if section in _SHORT_FORMS:
                parent[slot] = {_SHORT_FORMS[section]: parent[slot]}
        parent = parent[slot]
    path = ".".join(names)
    for inner in [known for known in origins if known.startswith(path + ".")]:
        del origins[inner]
    origins[path] = "The command line"
