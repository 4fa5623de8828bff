"""Write a native model as an ordinary Hugging Face folder."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paddle_rl.models.architecture import Architecture
from paddle_rl.models.folder import FileLayout, ModelFolder
from paddle_rl.models.rope import has_window_rope, rope_settings
from paddle_rl.models.spec import ModelSpec
from paddle_rl.parallel.pieces import Piece, WeightSource
from paddle_rl.weights.adapters import MergedWeights
from paddle_rl.weights.experts import FUSED, by_fused_name, fused_name
from paddle_rl.weights.model_files import file_shape, is_transposed
from paddle_rl.weights.reward_heads import OPENRLHF_KEYS
from paddle_rl.weights.settings_file import Settings
from paddle_rl.weights.tensor_files import DTYPES, Stored
from paddle_rl.weights.writing import SHARD_BYTES, FileTensor, read_chunks, stored_chunks, write_folder

# They point to files that an export does not have, or describe a head that it does not have.
_STALE_KEYS = ("auto_map", "_name_or_path", "num_labels", "problem_type", "token_classification_bias", "do_normalize")


def model_settings(original: Settings, spec: ModelSpec, dtype: str) -> dict[str, Any]:
    """The config.json of the trained model. A critic is a token classifier with one label."""
    model, family = spec.architecture, spec.architecture.family
    kept = {key: value for key, value in original.items() if key not in (*_STALE_KEYS, *OPENRLHF_KEYS)}
    dtypes = {"dtype": dtype, "torch_dtype": dtype}  # the latter is the name before transformers 4.56
    common = {"tie_word_embeddings": model.tied, **dtypes}
    text = family.with_file_keys({**_portable_settings(kept, model), "vocab_size": model.vocab_size, **common})
    settings = {**kept, "text_config": text, **common} if family.is_multimodal else text
    settings["architectures"] = [family.class_prefix + _task(spec)]
    if not spec.lm_head:
        settings.update(id2label={"0": "value"}, label2id={"value": 0}, classifier_dropout=0.0)
    return settings


def _task(spec: ModelSpec) -> str:
    family = spec.architecture.family
    if spec.lm_head:
        return "ForConditionalGeneration" if family.is_multimodal else "ForCausalLM"
    task = "ForSequenceClassification" if spec.scores_sequences else "ForTokenClassification"
    return task if family.is_multimodal else family.text_classifier + task


def _portable_settings(original: Settings, model: Architecture) -> dict[str, Any]:
    """`original` under standard keys, spelled so that transformers 4 and 5 read the same from it."""
    family, complete = model.family, model.family.complete(original)
    settings = family.with_standard_keys(family.text_settings(original))
    # Version 4 passes over `rope_parameters` in silence, while 5 reads both spellings.
    rope = {key: value for key, value in rope_settings(complete, family).items() if key != "type"}
    settings.pop("rope_scaling", None)
    settings["rope_theta"] = rope["rope_theta"]
    if rope["rope_type"] != "default":
        settings["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    if "partial_rotary_factor" in family.defaults:
        settings["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if has_window_rope(family):  # its `rope_parameters` are by layer type, and stay as they are
        settings["rope_local_base_freq"] = rope_settings(complete, family, in_window=True)["rope_theta"]
    elif "rope_parameters" in settings:
        settings["rope_parameters"] = rope
    # What a file leaves out, each release fills in by its own rules.
    attention = model.attention
    settings.update(head_dim=attention.head_dim, num_key_value_heads=attention.kv_heads, rms_norm_eps=model.norm_eps)
    if "sliding_window" in family.defaults:
        if model.smallest_window:
            settings["sliding_window"] = complete["sliding_window"]
        if settings.get("layer_types"):
            settings["layer_types"] = ["sliding_attention" if one else "full_attention" for one in model.windows]
    return settings


def write_model(
    folder: Path,
    spec: ModelSpec,
    source: WeightSource,
    settings: Settings,
    layout: FileLayout,
    carried: Mapping[str, Stored],
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes the weights in the dtype that `settings` names, with adapters merged, and `carried` as they are."""
    names, weights, source = layout.names(spec.architecture.family), exported_weights(spec), merged(source, spec)
    tensors = []
    for weight in weights:
        if not (layout.fused_experts and fused_name(weight.name)):
            chunks, dtype = partial(_chunks, [weight], source), np.float32 if weight.is_float32 else None
            tensors.append(FileTensor(names.in_file(weight.name), file_shape(weight), chunks, dtype))
    if layout.fused_experts:
        for (module, projection, _), own in by_fused_name(weights).items():
            (outputs, inputs), linears = file_shape(own[0]), len(FUSED[projection])
            shape = len(own) // linears, linears * outputs, inputs
            tensors.append(FileTensor(names.in_file(f"{module}.{projection}"), shape, partial(_chunks, own, source)))
    tensors += [
        FileTensor(name, one.shape, partial(stored_chunks, one), DTYPES[one.kind]) for name, one in carried.items()
    ]
    write_folder(folder, tensors, settings, shard_bytes=shard_bytes)
    ModelFolder(folder).weights.check(weights)


def _chunks(weights: Sequence[Piece], source: WeightSource) -> Iterator[np.ndarray]:
    for weight in weights:
        yield from read_chunks(weight, source, transposed=is_transposed(weight))


def exported_weights(spec: ModelSpec) -> list[Piece]:
    return [weight for name, weight in spec.whole_weights().items() if ".lora_" not in name]


def merged(source: WeightSource, spec: ModelSpec) -> WeightSource:
    """`source` with each LoRA adapter added to its weight."""
    if spec.lora is None:
        return source
    return MergedWeights(source, spec.whole_weights(), spec.lora.alpha / spec.lora.rank)
