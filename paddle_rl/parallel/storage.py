"""Moving values in and out of tensors without replacing the tensor objects, which layers and fleet hold on to."""

import ctypes
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor

from paddle_rl.device import current_device
from paddle_rl.errors import UserError
from paddle_rl.parallel.pieces import ParameterLayout, Piece
from paddle_rl.tensors import to_tensor


def numpy_dtype(name: str) -> Any:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy().view(numpy_dtype(dtype_name(tensor)))  # Paddle hands bfloat16 over as uint16


def from_numpy(array: np.ndarray) -> Tensor:
    return to_tensor(array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array)


def unallocated_parameter(shape: tuple[int, ...], dtype: str, trainable: bool) -> Tensor:
    parameter = paddle.base.framework.EagerParamBase.from_tensor(paddle.empty(shape, dtype), trainable=trainable)
    release(parameter)
    return parameter


def is_allocated(tensor: Tensor) -> bool:
    return tensor._is_initialized()


def release(tensor: Tensor) -> None:
    """Free the memory and keep shape and dtype."""
    tensor._clear_data()


def adopt(tensor: Tensor, value: Tensor) -> None:
    """Let `tensor` take over the memory of `value`."""
    value._share_buffer_to(tensor)


def host_view(tensor: Tensor) -> np.ndarray:
    """A contiguous CPU tensor's own memory, valid while the tensor keeps it. Writing here bypasses autograd."""
    if not tensor.is_contiguous():
        raise ValueError("The tensor must be contiguous.")
    memory = (ctypes.c_uint8 * (int(tensor.size) * tensor.element_size())).from_address(tensor.data_ptr())
    return np.frombuffer(memory, numpy_dtype(dtype_name(tensor))).reshape(tensor.shape)


# Paddle's strided copies are some fifty times slower than numpy's on a CPU.
def read_piece(stored: Tensor, layout: ParameterLayout, piece: Piece) -> Tensor:
    if stored.place.is_cpu_place():
        return from_numpy(np.ascontiguousarray(layout.view(host_view(stored), piece)))
    return layout.view(stored.detach(), piece).contiguous()


def write_piece(stored: Tensor, layout: ParameterLayout, piece: Piece, values: Tensor) -> None:
    shape = [len(piece.rows), len(piece.columns)]
    if stored.place.is_cpu_place():
        layout.view(host_view(stored), piece)[...] = host_view(values).reshape(shape)
    else:
        layout.view(stored.detach(), piece)[...] = values.reshape(shape)


def require_writes_through_views(dtype: str) -> None:
    """Where a device lacks a kernel, Paddle runs the CPU's on a copy, and a write through a view is silently lost."""
    layout = ParameterLayout((3, 4), (Piece("probe", (3, 4), range(3), range(4)),))
    # A view with gaps and one without take different paths. Weights have `dtype`, and gradients float32.
    for columns, kind in product([range(1, 3), range(4)], {dtype, "float32"}):
        piece = layout.pieces[0].within(range(1, 3), columns)
        assert piece is not None
        stored, expected = paddle.zeros(layout.shape, kind), np.zeros(layout.shape)
        write_piece(stored, layout, piece, paddle.ones([piece.size], kind))
        layout.view(expected, piece)[...] = 1
        if not np.array_equal(stored.astype("float32").numpy(), expected):
            raise UserError(
                f"The device {current_device()} loses {kind} writes to a part of a tensor, so it would train wrong "
                "weights. Its Paddle plug-in needs the kernel set_value_with_tensor: upgrade it, or set device=cpu."
            )
