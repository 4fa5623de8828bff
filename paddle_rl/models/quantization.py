"""Frozen matrices that are stored packed, and products with them."""

import functools
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl import kernels
from paddle_rl.config.models import Quantization
from paddle_rl.parallel.pieces import ParameterLayout, WeightSource
from paddle_rl.tensors import to_tensor
from paddle_rl.weights.rounding import BLOCK, NF4_LEVELS, round_piece

_READ_ELEMENTS = 1 << 20


def packed_tensors(layout: ParameterLayout, kind: Quantization) -> list[tuple[tuple[int, ...], str]]:
    """The shape and dtype of a local [in, out] matrix's codes, and those of its scales."""
    (height, width), matrices = layout.shape, len(layout.stacked())
    blocks = matrices * -(-(_skipped(layout) + height // matrices) // BLOCK)  # each expert has its own
    codes = ((height, -(-width // 2)), "uint8") if kind == "nf4" else ((height, width), "int8")
    return [codes, ((blocks, width), "float32")]


def quantize(layout: ParameterLayout, source: WeightSource, kind: Quantization) -> tuple[np.ndarray, np.ndarray]:
    """The codes and scales of a local matrix, read from `source` a few blocks at a time."""
    if len(matrices := layout.stacked()) > 1:
        by_expert = [quantize(matrix, source, kind) for matrix in matrices]
        return np.concatenate([codes for codes, _ in by_expert]), np.concatenate([scales for _, scales in by_expert])
    codes, scales = (np.zeros(shape, dtype) for shape, dtype in packed_tensors(layout, kind))
    (height, width), skipped = layout.shape, _skipped(layout)
    step = BLOCK * max(1, _READ_ELEMENTS // (BLOCK * width))
    for top in range(-skipped, height, step):
        rows = slice(max(top, 0), top + step)
        unpacked = np.zeros((len(codes[rows]), width + width % 2), codes.dtype)
        for piece in layout.pieces:
            columns = slice(piece.local_column, piece.local_column + len(piece.columns))
            unpacked[:, columns], own_scales = round_piece(piece._replace(rows=piece.rows[rows]), source, kind)
            scales[(top + skipped) // BLOCK :][: len(own_scales), columns] = own_scales
        # Two columns to a byte, the first in the high half.
        codes[rows] = unpacked[:, 0::2] << 4 | unpacked[:, 1::2] if kind == "nf4" else unpacked[:, :width]
    return codes, scales


def dequantize(codes: Tensor, scales: Tensor, kind: Quantization, layout: ParameterLayout) -> Tensor:
    """The local [in, out] matrix in float32."""
    return kernels.dequantize(*packed_matrix(codes, scales, kind, layout))


def packed_matrix(codes: Tensor, scales: Tensor, kind: Quantization, layout: ParameterLayout) -> kernels.Quantized:
    return kernels.Quantized(codes, scales, _levels(paddle.get_device()) if kind == "nf4" else None, _skipped(layout))


def quantized_linear(x: Tensor, codes: Tensor, scales: Tensor, kind: Quantization, layout: ParameterLayout) -> Tensor:
    """`x` [rows, in] times the matrix, which is unpacked again for the backward pass rather than kept."""

    def matrix(dtype: paddle.dtype) -> Tensor:
        unpacked = dequantize(codes, scales, kind, layout)
        return unpacked if dtype == paddle.float32 else unpacked.astype(dtype)

    if paddle.is_grad_enabled() and not x.stop_gradient:
        return _FrozenProduct.apply(x, matrix)
    if kernels.fuses_blocks(x):  # which unpacks it in the processor's cache
        return kernels.project(x, kernels.Dense(packed_matrix(codes, scales, kind, layout)))
    return kernels.linear(x, matrix(x.dtype))


class _FrozenProduct(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Any) -> Tensor:
        context.matrix = matrix
        return kernels.linear(x, matrix(x.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return kernels.matmul(gradient, context.matrix(gradient.dtype), transpose_y=True)


def _skipped(layout: ParameterLayout) -> int:
    """The rows of the first block that belong to an earlier tensor rank."""
    return layout.pieces[0].rows.start % BLOCK


@functools.cache
def _levels(place: str) -> Tensor:
    """One copy for each device."""
    return to_tensor(NF4_LEVELS)
