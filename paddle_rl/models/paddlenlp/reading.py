"""Present PaddleNLP's settings and weights as those of transformers. What is already in that form passes unchanged."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddle_rl.errors import UserError
from paddle_rl.models.architecture import Architecture
from paddle_rl.models.parts import GatedMLP, UnsupportedModel
from paddle_rl.weights.float8 import is_float8
from paddle_rl.weights.names import LM_HEAD, VALUE_BIAS, VALUE_WEIGHT
from paddle_rl.weights.settings_file import Settings
from paddle_rl.weights.tensor_files import Stored, writer_of
from paddle_rl.weights.views import Columns, Computed, Transposed, read_whole

# Both toolkits have these, and each is also the prefix of its weights' names.
SHARED_FAMILIES = ("llama", "mistral", "qwen2")
# How PaddleNLP ran the model, which says nothing about the model and would be wrong for an export.
_RUNTIME_KEYS = re.compile(
    r"paddlenlp_version|fuse_.*|use_fused_.*|use_flash_attention.*|recompute.*|.*_parallel_(degree|rank|output)"
    r"|sequence_parallel|virtual_pp_degree|rope_scaling_(type|factor)|quantization_config"
)


def refuse_quantized(settings: Settings, where: str) -> None:
    quantization = settings.get("quantization_config")
    # Older releases of PaddleNLP write this section for every model, with no algorithm in it.
    if quantization and (quantization.get("weight_quantize_algo", True) or quantization.get("quant_type")):
        raise UserError(
            f"{where}: already quantised files cannot be read, except FP8 ones of a native family. Use the original "
            "model, and set 'quantization' to have it quantised while it loads."
        )


def standard_settings(given: Settings, where: str) -> dict[str, Any]:
    if not is_float8(given.get("quantization_config") or {}):
        refuse_quantized(given, where)
    settings = {key: value for key, value in given.items() if not _RUNTIME_KEYS.fullmatch(key)}
    if given.get("model_type") == "llama":  # PaddleNLP's other families do not read these
        for key in "alibi", "use_long_sequence_strategies":
            if given.get(key):
                raise UnsupportedModel(
                    f"{where}: '{key}' is not supported. Choose a model with plain rotary positions."
                )
        if given.get("rope_scaling_type") and (given.get("rope_scaling") or {}).get("rope_type") != "llama3":
            factor = given.get("rope_scaling_factor", 1.0)
            settings["rope_scaling"] = {"rope_type": given["rope_scaling_type"], "factor": factor}
    if any(name.endswith("ForScore") for name in given.get("architectures") or []):
        settings.pop("pad_token_id", None)  # so that a classifier exported from it is read at the last token too
    return settings


def standard_weights(
    found: Mapping[str, Stored], first_file: Path, model: Architecture, settings: Settings
) -> dict[str, Stored]:
    tensors = {_standard_name(key, model.model_type): stored for key, stored in found.items()}
    prefixed = any(key.startswith((f"{model.model_type}.", "ernie.")) for key in found)
    if prefixed or first_file.suffix == ".pdparams" or _saved_by_paddlenlp(tensors, first_file, model):
        if model.model_type not in SHARED_FAMILIES:
            raise UserError(
                f"{first_file.parent} holds {model.model_type} weights in Paddle's layout, which is read only for "
                f"{', '.join(SHARED_FAMILIES)}. Use the model's transformers release (for ERNIE, the one ending in "
                "-PT)."
            )
        tensors = {name: part for key, one in tensors.items() for name, part in _unfused(key, one, model).items()}
    _fold_normalizer(tensors, settings)
    return tensors


def _saved_by_paddlenlp(tensors: Mapping[str, Stored], first_file: Path, model: Architecture) -> bool:
    """Whether a matrix is [in, out], and the file's writer says that a square one would be so too."""
    down, mlp = tensors.get("model.layers.0.mlp.down_proj.weight"), model.find(GatedMLP)
    if down is None or mlp is None:
        return False
    return down.shape == (mlp.intermediate_size, mlp.hidden_size) and writer_of(first_file) == "np"


def _standard_name(key: str, model_type: str) -> str:
    key = key.removeprefix(f"{model_type}.")
    if key.startswith(("layers.", "embed_tokens.", "norm.")):
        return f"model.{key}"
    return key.replace("score_head.", "score.")


def _unfused(key: str, stored: Stored, model: Architecture) -> dict[str, Stored]:
    """A Paddle tensor as the one or more torch tensors in it."""
    attention, mlp = model.attention, model.find(GatedMLP)
    columns: np.ndarray
    if ".qkv_proj." in key:
        # For each KV head: its queries, its key, its value.
        kv_heads, group = attention.kv_heads, attention.heads // attention.kv_heads
        columns = np.arange(kv_heads * (group + 2) * attention.head_dim).reshape(kv_heads, group + 2, -1)
        fused, parts = "qkv", {"q": columns[:, :group], "k": columns[:, group], "v": columns[:, group + 1]}
    elif mlp and ".gate_up_fused_proj." in key:
        columns = np.arange(2 * mlp.intermediate_size).reshape(2, -1)
        fused, parts = "gate_up_fused", {"gate": columns[0], "up": columns[1]}
    else:
        tied_head = model.tied and stored.shape == (model.vocab_size, model.hidden_size)
        linear = key.endswith("_proj.weight") or key == VALUE_WEIGHT or (key == LM_HEAD and not tied_head)
        return {key: Transposed(stored) if linear else stored}
    if stored.shape[-1:] != (columns.size,):
        raise UserError(
            f"{key} has the shape {list(stored.shape)}, but the config beside it implies {columns.size} columns. "
            "Restore the model's own files."
        )
    return {
        key.replace(f".{fused}_proj.", f".{name}_proj."): Transposed(Columns(stored, own.reshape(-1)))
        for name, own in parts.items()
    }


def _fold_normalizer(tensors: dict[str, Stored], settings: Settings) -> None:
    """A score model may divide by a stored deviation, and subtract a mean first. The head can do both."""
    mean, variance, _ = (tensors.pop(f"normalizer.{name}", None) for name in ("mean", "var", "count"))
    kind = settings.get("score_type", "reward")
    if mean and variance and VALUE_WEIGHT in tensors and settings.get("do_normalize") and kind != "critic":
        deviation = np.sqrt(read_whole(variance)) + np.float32(1e-8)
        bias = read_whole(tensors[VALUE_BIAS]) if VALUE_BIAS in tensors else np.zeros_like(deviation)
        tensors[VALUE_WEIGHT] = Computed(read_whole(tensors[VALUE_WEIGHT]) / deviation[:, None])
        if kind == "reward":
            bias = bias - read_whole(mean)
        tensors[VALUE_BIAS] = Computed(bias / deviation)
