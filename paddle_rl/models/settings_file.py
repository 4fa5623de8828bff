"""Read config.json and adapter_config.json, and refuse values that no model has before anything computes with them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from paddle_rl.errors import UserError

MAX_BYTES = 2**24

_Width = Annotated[int, Field(ge=1, le=2**20)]
_Heads = Annotated[int, Field(ge=1, le=2**12)]
_Positions = Annotated[int, Field(ge=1, le=2**40)]
_Positive = Annotated[float, Field(gt=0, le=1e30)]
_Factor = Annotated[float, Field(ge=1e-6, le=1e30)]
_TokenId = Annotated[int, Field(ge=-(2**31), lt=2**31)]


class _Known(BaseModel):
    """The keys that we read. Others pass unseen, and a default here only marks a key as optional."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())


class AnyModel(_Known):
    """What is read before the family is known."""

    architectures: list[str] | None = None
    quantization_config: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


class NativeModel(_Known):
    vocab_size: Annotated[int, Field(ge=1, le=2**24)]
    hidden_size: _Width
    intermediate_size: _Width
    num_hidden_layers: Annotated[int, Field(ge=1, le=2**10)]
    num_attention_heads: _Heads
    num_key_value_heads: _Heads | None = None
    head_dim: _Heads | None = None
    max_position_embeddings: _Positions | None = None
    rms_norm_eps: Annotated[float, Field(ge=0, le=1)]
    sliding_window: _Positions | None = None
    max_window_layers: int | None = None
    layer_types: list[str] | None = None
    tie_word_embeddings: bool | None = None
    use_sliding_window: bool | None = None
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    use_bias: bool | None = None
    eos_token_id: _TokenId | list[_TokenId] | None = None
    pad_token_id: _TokenId | None = None
    id2label: dict[str, Any] | None = None
    num_labels: _Width | None = None
    value_head_prefix: str | None = None


class Rope(_Known):
    rope_theta: _Factor
    factor: _Factor = 1
    low_freq_factor: _Positive = 1
    high_freq_factor: _Positive = 1
    original_max_position_embeddings: _Positive = 1


class RewardNormalization(_Known):
    mean: Annotated[float, Field(ge=-1e30, le=1e30)]
    std: _Positive


class LoraSettings(_Known):
    r: _Width = 8
    lora_alpha: _Positive = 8
    modules_to_save: list[str] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None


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


def read_settings(path: Path, known: type[_Known] = AnyModel) -> dict[str, Any]:
    settings = read_json(path, MAX_BYTES)
    check_values(settings, known, str(path))
    return settings


def check_values(settings: Mapping[str, Any], known: type[_Known], where: str) -> None:
    try:
        known.model_validate(dict(settings))
    except ValidationError as error:
        problem = error.errors()[0]
        key, wanted = problem["loc"][0], problem["msg"].removeprefix("Input should ")
        if problem["type"] == "missing":
            refuse(where, f"'{key}' is missing")
        refuse(where, f"'{key}' must {wanted}, not {problem['input']!r:.60}")


def refuse(where: str, problem: str) -> NoReturn:
    raise UserError(f"{where}: {problem}. Restore the model's own file.") from None
