"""The one call of Paddle's matrix library that Paddle does not offer: a transposed product that adds to its result."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor

from paddle_rl.kernels.portable import layers

MKL = Path(paddle.__file__).parent / "libs" / "libmklml_intel.so"  # in the wheels for x86 Linux
_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112


def add_outer_product(total: Tensor, x: Tensor, grad: Tensor) -> None:
    (rows, height), (_, width) = x.shape, grad.shape
    x, grad = x.contiguous(), grad.contiguous()
    is_plain = total.is_contiguous() and total.dtype == x.dtype == grad.dtype == paddle.float32
    if not (MKL.exists() and is_plain and rows and grad.shape[0] == rows and list(total.shape) == [height, width]):
        layers.add_outer_product(total, x, grad)  # which also reports a misfit
        return
    operands = 1.0, x.data_ptr(), height, grad.data_ptr(), width, 1.0, total.data_ptr(), width
    _sgemm()(_ROW_MAJOR, _TRANSPOSED, _PLAIN, height, width, rows, *operands)


@functools.cache
def _sgemm() -> Any:
    function = ctypes.CDLL(str(MKL)).cblas_sgemm
    matrix: list[Any] = [ctypes.c_void_p, ctypes.c_int]  # its address, and the step between its rows
    function.argtypes = [*[ctypes.c_int] * 6, ctypes.c_float, *matrix, *matrix, ctypes.c_float, *matrix]
    function.restype = None
    return function
