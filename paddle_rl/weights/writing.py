"""Write weights as a model folder, a few megabytes at a time."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from paddle_rl.errors import UserError
from paddle_rl.parallel.pieces import READ_ELEMENTS, Piece, WeightSource
from paddle_rl.weights.model_files import is_transposed
from paddle_rl.weights.settings_file import Settings, read_json
from paddle_rl.weights.tensor_files import Stored, write_tensors

SHARD_BYTES = 5 * 10**9


class FileTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[np.ndarray]]  # its elements in order
    dtype: Any = None  # if not the folder's


def write_folder(
    folder: Path, tensors: Sequence[FileTensor], settings: Settings, writer: str = "pt", shard_bytes: int = SHARD_BYTES
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    dtype = np.dtype(ml_dtypes.bfloat16 if settings["dtype"] == "bfloat16" else settings["dtype"])
    dtypes = {tensor.name: np.dtype(tensor.dtype or dtype) for tensor in tensors}
    sizes = {tensor.name: math.prod(tensor.shape) * dtypes[tensor.name].itemsize for tensor in tensors}
    shards: list[list[FileTensor]] = [[]]
    for tensor in tensors:
        if shards[-1] and sum(sizes[one.name] for one in [*shards[-1], tensor]) > shard_bytes:
            shards.append([])
        shards[-1].append(tensor)
    files = {}
    for number, shard in enumerate(shards, 1):
        name = "model.safetensors" if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        shard.sort(key=lambda tensor: -dtypes[tensor.name].itemsize)  # so that each starts on a multiple of its size
        header = {tensor.name: (tensor.shape, dtypes[tensor.name]) for tensor in shard}
        chunks = (_converted(chunk, dtypes[one.name], one.name) for one in shard for chunk in one.chunks())
        write_tensors(folder / name, header, chunks, writer)
        files.update(dict.fromkeys(header, name))
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _converted(chunk: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            # By way of float32, because numpy has no cast between the two 16-bit types that reports an overflow.
            return chunk if chunk.dtype == dtype else chunk.astype(np.float32, copy=False).astype(dtype, order="C")
    except FloatingPointError:
        raise UserError(f"{name} holds values too large for {dtype}. Export it as bfloat16 or float32.") from None


def read_chunks(weight: Piece, source: WeightSource, *, transposed: bool) -> Iterator[np.ndarray]:
    """A whole weight's elements, row by row or column by column."""
    if not transposed:
        for part in weight.split(READ_ELEMENTS):
            yield source.read(weight.name, part.rows, part.columns)
        return
    step = max(1, READ_ELEMENTS // len(weight.rows))
    for left in range(0, len(weight.columns), step):
        yield source.read(weight.name, weight.rows, weight.columns[left : left + step]).T


def stored_chunks(stored: Stored) -> Iterator[np.ndarray]:
    """The elements of a tensor in another file."""
    if not stored.shape:
        yield stored.read()
        return
    height, *others = stored.shape
    step = max(1, READ_ELEMENTS // max(1, math.prod(others)))
    for top in range(0, height, step):
        yield stored.read(slice(top, min(top + step, height)), *(slice(None) for _ in others))


def file_chunks(weight: Piece, source: WeightSource, dtype: Any) -> Iterator[np.ndarray]:
    """A whole weight's elements in the order of a Hugging Face file."""
    for chunk in read_chunks(weight, source, transposed=is_transposed(weight)):
        yield _converted(chunk, np.dtype(dtype), weight.name)


def make_tokenizer_portable(folder: Path) -> None:
    """Rewrites tokenizer_config.json so that transformers 4 and 5 read the same from it."""
    file = folder / "tokenizer_config.json"
    settings = read_json(file)
    # Version 5 writes a list under this key, on which 4 fails. Both read a list under the older one.
    extra = settings.get("extra_special_tokens")
    if isinstance(extra, list):
        older = settings.get("additional_special_tokens") or []
        settings["additional_special_tokens"] = older + [token for token in extra if token not in older]
        del settings["extra_special_tokens"]
    # Version 4 overwrites this switch of tokenizer.json with the setting, or with false.
    splitter = read_json(folder / "tokenizer.json").get("pre_tokenizer") or {}
    if "add_prefix_space" in splitter:
        settings["add_prefix_space"] = splitter["add_prefix_space"]
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
