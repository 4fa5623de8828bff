"""Safetensors files, read and written a slice at a time so that no model is ever whole in memory."""

import json
import math
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from paddle_rl.errors import UserError

DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
FLOAT8 = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}
Header = Mapping[str, tuple[tuple[int, ...], Any]]  # name → shape, numpy dtype


class Stored(Protocol):
    """A tensor that stays in its file until a part of it is read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def kind(self) -> str:
        """The element type by its safetensors name."""

    def read(self, *slices: slice) -> np.ndarray: ...


@dataclass(frozen=True)
class _SafeTensor:
    file: Path
    key: str
    shape: tuple[int, ...]
    kind: str

    def read(self, *slices: slice) -> np.ndarray:
        with open_tensors(self.file) as file:
            values = file.get_slice(self.key)[slices] if slices else file.get_tensor(self.key)
        return values.view(ml_dtypes.bfloat16) if values.dtype == np.uint16 else values


@dataclass(frozen=True)
class _Float8Tensor:
    """The library cannot hand these to NumPy."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    kind: str

    def read(self, *slices: slice) -> np.ndarray:
        return np.array(np.memmap(self.file, np.uint8, "r", self.offset, self.shape)[slices]).view(FLOAT8[self.kind])


def scan_safetensors(path: Path) -> dict[str, Stored]:
    with open_tensors(path) as file:
        slices = {key: file.get_slice(key) for key in list(file.keys())}
        # Paddle hands bfloat16 to numpy as uint16, and so PaddleNLP stores it.
        kinds = {key: one.get_dtype().replace("U16", "BF16") for key, one in slices.items()}
        shapes = {key: tuple(one.get_shape()) for key, one in slices.items()}
    tensors: dict[str, Stored] = {key: _SafeTensor(path, key, shapes[key], kind) for key, kind in kinds.items()}
    if narrow := [key for key, kind in kinds.items() if kind in FLOAT8]:
        offsets = _offsets(path)
        tensors |= {key: _Float8Tensor(path, offsets[key], shapes[key], kinds[key]) for key in narrow}
    return tensors


def _offsets(path: Path) -> dict[str, int]:
    """Where each tensor starts in a file that the library has found sound."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        entries = json.loads(file.read(length))
    return {key: 8 + length + entry["data_offsets"][0] for key, entry in entries.items() if key != "__metadata__"}


def writer_of(path: Path) -> str | None:
    """ "pt" for transformers, "np" for PaddleNLP."""
    with open_tensors(path) as file:
        return (file.metadata() or {}).get("format")


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Open briefly: the pages that were read count as the process's memory until the file is closed."""
    try:
        file = safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} cannot be read ({error}). Copy or download it again.") from None
    with file:
        yield file


def write_tensors(path: Path, header: Header, chunks: Iterable[np.ndarray], writer: str = "pt") -> None:
    """`chunks` are the tensors' elements in the header's order. The library's writer needs them all at once."""
    write_blocks(path, tensor_blocks(header, chunks, writer))


def tensor_blocks(header: Header, chunks: Iterable[np.ndarray], writer: str = "pt") -> Iterator[memoryview]:
    """The bytes of a safetensors file."""
    codes = {np.dtype(dtype): code for code, dtype in DTYPES.items()}
    if writer == "np":
        codes[np.dtype(ml_dtypes.bfloat16)] = "U16"
    entries: dict[str, Any] = {"__metadata__": {"format": writer}}
    size = 0
    for name, (shape, dtype) in header.items():
        start, size = size, size + math.prod(shape) * np.dtype(dtype).itemsize
        entries[name] = {"dtype": codes[np.dtype(dtype)], "shape": list(shape), "data_offsets": [start, size]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(struct.pack("<Q", len(text)) + text)
    given = 0
    for chunk in chunks:
        given += chunk.nbytes
        yield np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data
        del chunk  # so that the next one can take its memory
    if given != size:
        raise RuntimeError(f"{given} bytes of tensors where the header promises {size}")


def write_blocks(path: Path, blocks: Iterable[memoryview]) -> None:
    with path.open("wb") as file:
        file.writelines(blocks)
        file.flush()
        os.fsync(file.fileno())
