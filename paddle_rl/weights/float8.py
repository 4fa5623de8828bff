"""Weights that are stored in 8-bit floating point, widened by their scales as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from paddle_rl.errors import UserError
from paddle_rl.weights.settings_file import Settings
from paddle_rl.weights.tensor_files import DTYPES, FLOAT8, Stored
from paddle_rl.weights.views import read_whole

_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # despite its name, the first multiplies too
# Of activations and of the KV cache, which are never quantised here.
_OTHER_SCALES = (".input_scale", ".input_scale_ub", "activation_scale", ".k_scale", ".v_scale", ".kv_scale")


def is_float8(quantization: Settings) -> bool:
    """Whether a `quantization_config` describes FP8 weights, in the words of any of the tools that write them."""
    if quantization.get("quant_method") in ("fp8", "fbgemm_fp8") or quantization.get("quant_algo") == "FP8":
        return True
    schemes = _weight_schemes(quantization)
    return bool(schemes) and all((one.get("type"), one.get("num_bits")) == ("float", 8) for one in schemes)


def _weight_schemes(quantization: Settings) -> list[dict[str, Any]]:
    groups = quantization.get("config_groups")
    schemes = (
        [one.get("weights") for one in groups.values() if isinstance(one, dict)] if isinstance(groups, dict) else []
    )
    return [scheme for scheme in schemes if isinstance(scheme, dict)]


@dataclass(frozen=True, eq=False)
class _Widened:
    codes: Stored
    stored_scales: Stored
    grid: tuple[int, ...]  # how many scales there are along each axis of the codes
    block: tuple[int, ...]  # and how many elements share one
    kind = "F32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @cached_property
    def _scales(self) -> np.ndarray:
        return read_whole(self.stored_scales).reshape(self.grid)

    def read(self, *slices: slice) -> np.ndarray:
        blocks = (np.arange(size)[own] // step for size, own, step in zip(self.shape, slices, self.block, strict=True))
        return self.codes.read(*slices).astype(np.float32) * self._scales[np.ix_(*blocks)]


def widened(tensors: Mapping[str, Stored], quantization: Settings, where: str) -> dict[str, Stored]:
    """`tensors` with each FP8 weight that has a scale in float32, and without the scales."""
    if not any(stored.kind in FLOAT8 for stored in tensors.values()):
        return dict(tensors)
    blocks = [
        quantization.get("weight_block_size"),
        *(one.get("block_structure") for one in _weight_schemes(quantization)),
    ]
    declared = next((one for one in blocks if isinstance(one, list) and list(map(type, one)) == [int, int]), None)
    result = {name: stored for name, stored in tensors.items() if not name.endswith(_OTHER_SCALES)}
    for name, codes in tensors.items():
        scale = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in tensors), None)
        if codes.kind in FLOAT8 and scale:
            scales = result.pop(scale)
            grid = (*scales.shape, 1, 1, 1)[: len(codes.shape)]
            block = _block(codes.shape, grid, declared)
            if block is None or len(scales.shape) > len(codes.shape) or scales.kind not in DTYPES:
                raise UserError(
                    f"{where}: {scale}, {scales.kind} of the shape {list(scales.shape)}, cannot scale a weight of the "
                    f"shape {list(codes.shape)} as config.json describes it. Use the unquantised model."
                )
            result[name] = _Widened(codes, scales, grid, block)
    return result


def _block(shape: tuple[int, ...], grid: tuple[int, ...], declared: list[int] | None) -> tuple[int, ...] | None:
    """The declared block if it gives this grid. Otherwise the grid must cut the weight evenly: whole, or by rows."""
    if declared and min(declared) > 0:
        block = (*[1] * len(shape), *declared)[-len(shape) :]
        if grid == tuple(-(-size // step) for size, step in zip(shape, block, strict=True)):
            return block
    if len(grid) == len(shape) and all(count and size % count == 0 for size, count in zip(shape, grid, strict=True)):
        return tuple(size // count for size, count in zip(shape, grid, strict=True))
    return None
