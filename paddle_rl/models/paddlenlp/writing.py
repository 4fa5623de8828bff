"""Write a native model as a folder that PaddleNLP's `from_pretrained` loads."""

import json
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from paddle_rl.errors import UserError
from paddle_rl.models.architecture import Architecture
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.paddlenlp.reading import SHARED_FAMILIES
from paddle_rl.models.rope import rope_settings
from paddle_rl.models.spec import ModelSpec
from paddle_rl.models.writing import exported_weights, merged
from paddle_rl.parallel.pieces import WeightSource
from paddle_rl.weights.model_files import file_shape
from paddle_rl.weights.names import LM_HEAD
from paddle_rl.weights.settings_file import Settings, read_json
from paddle_rl.weights.writing import FileTensor, read_chunks, write_folder

logger = logging.getLogger(__name__)


def write_paddlenlp_model(folder: Path, spec: ModelSpec, source: WeightSource, settings: Settings) -> None:
    """`settings` are those that transformers would get."""
    own_settings = _settings(spec.architecture, settings)
    tensors = _tensors(spec, merged(source, spec), own_settings["tie_word_embeddings"])
    write_folder(folder, list(tensors), own_settings, writer="np")
    ModelFolder(folder).weights.check(exported_weights(spec))


def name_tokenizer_for_paddlenlp(folder: Path) -> None:
    """PaddleNLP spells the class that reads tokenizer.json in its own way."""
    file = folder / "tokenizer_config.json"
    settings = read_json(file) | {"tokenizer_class": "PretrainedTokenizerFast"}
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _tensors(spec: ModelSpec, source: WeightSource, tied: bool) -> Iterator[FileTensor]:
    for weight in exported_weights(spec):
        name = weight.name.replace("model.", f"{spec.architecture.model_type}.", 1)
        if weight.name != LM_HEAD:
            shape = file_shape(weight) if weight.is_vector else weight.whole
            yield FileTensor(name, shape, partial(read_chunks, weight, source, transposed=False))
        if spec.lm_head and weight.name == spec.architecture.lm_head.name:
            # PaddleNLP stores a tied head again, as it is, and any other as [hidden, vocabulary].
            shape = weight.whole if tied else weight.whole[::-1]
            yield FileTensor(LM_HEAD, shape, partial(read_chunks, weight, source, transposed=not tied))


def _settings(model: Architecture, given: Settings) -> dict[str, Any]:
    """The config.json for PaddleNLP. Refuses what that would load without a word and then compute differently."""
    rope, is_llama = rope_settings(model.family.complete(given), model.family), model.model_type == "llama"
    attention, has_bias = model.attention, any(one.bias for part in model.parts for one in part.projections)
    theta, kind = rope.pop("rope_theta"), rope["rope_type"]
    lacking = {
        f"no {model.model_type} family": model.model_type not in SHARED_FAMILIES,
        "no head_dim other than hidden_size ÷ heads": attention.head_dim * attention.heads != model.hidden_size,
        "no biases in a Llama": is_llama and has_bias,
        f"no '{kind}' RoPE in a {model.model_type}": kind == "yarn" or (kind != "default" and not is_llama),
    }
    if problem := next((text for text, applies in lacking.items() if applies), None):
        raise UserError(f"PaddleNLP has {problem}, so it cannot run this model. Export it without --format.")
    if model.smallest_window:
        logger.warning(
            "PaddleNLP ignores this model's sliding window: its outputs differ after %d tokens.", model.smallest_window
        )
    dropped = ("rope_parameters", "rope_scaling", "torch_dtype", "transformers_version")
    settings = {key: value for key, value in given.items() if key not in dropped}
    # Spelled out, because its defaults are its own.
    settings.update(rope_theta=theta, rms_norm_eps=model.norm_eps, num_key_value_heads=attention.kv_heads)
    settings["tie_word_embeddings"] = model.tied and model.model_type != "mistral"  # its Mistral cannot tie
    if kind == "llama3":
        settings["rope_scaling"] = rope
    elif kind == "linear":
        settings.update(rope_scaling_type=kind, rope_scaling_factor=rope["factor"])
    return settings
