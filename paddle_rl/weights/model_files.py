"""The weight files of a model's folder, and whole weights read from them."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from paddle_rl.errors import UserError
from paddle_rl.parallel.pieces import Piece
from paddle_rl.weights.names import EMBEDDING, LM_HEAD, STANDARD_NAMES, WeightNames
from paddle_rl.weights.pdparams import scan_pdparams
from paddle_rl.weights.settings_file import read_json
from paddle_rl.weights.tensor_files import DTYPES, Stored, scan_safetensors

_MAX_INDEX_BYTES = 2**26


def is_transposed(weight: Piece) -> bool:
    """Whether files hold this weight as [out, in], as torch's linear layers do."""
    return not weight.is_vector and weight.name not in (EMBEDDING, LM_HEAD)


def file_shape(weight: Piece) -> tuple[int, ...]:
    height, width = weight.whole
    if weight.is_vector:
        return (width,)
    if weight.is_filter:
        return width, 1, height
    return (width, height) if is_transposed(weight) else (height, width)


class WeightFiles:
    """Whole weights by their standard names, stored in torch's orientation and read in ours."""

    def __init__(
        self,
        tensors: Mapping[str, Stored],
        where: Path,
        identified_by: Mapping[str, Stored] | None = None,
        names: WeightNames = STANDARD_NAMES,
    ) -> None:
        """`identified_by` replaces `tensors` in the fingerprint, and `names` spells weights in errors."""
        self.tensors, self.where, self.names = tensors, where, names
        self._identified_by = identified_by or tensors

    @staticmethod
    def scan(files: Iterable[Path]) -> dict[str, Stored]:
        scanned = (scan_pdparams(path) if path.suffix == ".pdparams" else scan_safetensors(path) for path in files)
        return {key: stored for tensors in scanned for key, stored in tensors.items()}

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str, rows: range, columns: range) -> np.ndarray:
        stored = self.tensors[name]
        down, across = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        if len(stored.shape) == 1:
            return stored.read(across)[None]
        if len(stored.shape) == 3:
            return stored.read(across, slice(None), down)[:, 0].T
        return stored.read(across, down).T if self._is_transposed(name) else stored.read(down, across)

    def _is_transposed(self, name: str) -> bool:
        return name not in (EMBEDDING, LM_HEAD)

    def check(self, weights: Iterable[Piece]) -> None:
        self.check_shapes({weight.name: file_shape(weight) for weight in weights})

    def check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for standard, shape in shapes.items():
            name, stored = self.names.in_file(standard), self.tensors.get(standard)
            if stored is None:
                raise UserError(f"{self.where} lacks the weight {name}. Check that the folder is complete.")
            if stored.kind not in DTYPES:
                raise UserError(f"{self.where}: {name} is stored as {stored.kind}. Use an unquantised model.")
            if stored.shape != shape:
                raise UserError(
                    f"{self.where}: {name} has the shape {list(stored.shape)}, but the config beside it implies "
                    f"{list(shape)}. Restore the model's own files."
                )

    @cached_property
    def fingerprint(self) -> str:
        """A digest of names, shapes and a patch of each weight. It tells models apart however they are stored."""
        digest = hashlib.sha256()
        for name, stored in sorted(self._identified_by.items()):
            if stored.kind in DTYPES and stored.shape and all(stored.shape):
                patch = stored.read(*(slice(size // 2, min(size, size // 2 + 64)) for size in stored.shape))
                digest.update(f"{name}{stored.shape}".encode() + patch.astype(np.float32).tobytes())
        return digest.hexdigest()[:16]


def weight_files(folder: Path) -> list[Path]:
    """The folder's safetensors files, or else its .pdparams files. An index may list some that are not there."""
    for name in "model.safetensors", "model_state.pdparams":
        if (folder / name).exists():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.exists():
            return [folder / Path(file).name for file in sorted(set(weight_map(index).values()))]
    return []


def weight_map(index: Path) -> dict[str, str]:
    files = read_json(index, _MAX_INDEX_BYTES).get("weight_map", {})
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise UserError(f"{index}: 'weight_map' must name a file for each weight. Restore the model's own file.")
    return files


def scan_folder(folder: Path) -> dict[str, Stored]:
    if files := weight_files(folder):
        return WeightFiles.scan(files)
    if split := sorted(folder.glob("model*.[tp]p[0-9]*")):
        raise UserError(
            f"{folder} holds one part of the model for each rank ({split[0].name}, …). Save it with PaddleNLP's "
            "unified_checkpoint, or with merge_tensor_parallel=True."
        )
    raise UserError(
        f"{folder} has no model.safetensors or model_state.pdparams. If it holds pytorch_model.bin, load it with "
        "transformers and call save_pretrained, which writes safetensors."
    )
