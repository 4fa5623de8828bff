"""Read the JSON files beside weights, and refuse values that no model has before anything computes with them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from paddle_rl.errors import UserError

MAX_BYTES = 2**24

Settings = Mapping[str, Any]
Width = Annotated[int, Field(ge=1, le=2**20)]
Positive = Annotated[float, Field(gt=0, le=1e30)]


class KnownKeys(BaseModel):
    """The keys that we read. Others pass unseen, and a default here only marks a key as optional."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())


class AnyModel(KnownKeys):
    """What is read before the family is known."""

    architectures: list[str] | None = None
    quantization_config: dict[str, Any] | None = None
    text_config: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


def read_json(path: Path, max_bytes: int | None = None) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(-1 if max_bytes is None else max_bytes + 1)
        if max_bytes is not None and len(text) > max_bytes:
            raise UserError(f"{path} is larger than {max_bytes >> 20} MiB, which no such file is. Restore it.")
        content = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read ({error}). Check the path, or restore the file.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object. Restore the file.")
    return content


def read_settings(path: Path, known: type[KnownKeys] = AnyModel) -> dict[str, Any]:
    settings = read_json(path, MAX_BYTES)
    check_values(settings, known, str(path))
    return settings


def check_values(
    settings: Settings, known: type[KnownKeys], where: str, spelled: Mapping[str, str] | None = None
) -> None:
    """Refuses a missing or unsound value. `spelled` gives the keys that the file has under other names."""
    try:
        known.model_validate(dict(settings))
    except ValidationError as error:
        problem = error.errors()[0]
        key, wanted = str(problem["loc"][0]), problem["msg"].removeprefix("Input should ")
        if spelled:
            key = spelled.get(key, key)
        if problem["type"] == "missing":
            refuse(where, f"'{key}' is missing")
        refuse(where, f"'{key}' must {wanted}, not {problem['input']!r:.60}")


def refuse(where: str, problem: str) -> NoReturn:
    raise UserError(f"{where}: {problem}. Restore the model's own file.") from None
