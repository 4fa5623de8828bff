"""From NumPy to the device."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

# Paddle 3.3 leaks a list whenever this gets keywords, even none, as `to_tensor` and `Tensor(...)` give it. A step of
# a real run makes tens of thousands of tensors.
_initialise = getattr(paddle, "original_init", Tensor.__init__)


def to_tensor(values: Any, dtype: str | None = None) -> Tensor:
    """A copy of `np.asarray(values, dtype)` on the current device. As in Paddle, uint16 stands for bfloat16."""
    tensor = Tensor.__new__(Tensor)
    _initialise(tensor, np.asarray(values, dtype), paddle.framework._current_expected_place())
    return tensor


@functools.cache
def counting(length: int, dtype: str, place: str) -> Tensor:
    """0, 1, 2, … on the current device, which `place` must name. It is uploaded once, and must not be changed."""
    return to_tensor(np.arange(length), dtype)


def row_view(matrix: Tensor, start: int, stop: int) -> Tensor:
    """A new tensor on the memory of some rows of a contiguous one. A slice may be a copy, depending on the device."""
    view = paddle.empty([0], matrix.dtype)
    view.get_tensor()._share_data_with(matrix.get_tensor()._slice(start, stop))
    return view


class Upload:
    """Arrays that go to the device in one copy, when the first is needed. Each copy waits for all queued work."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._tensors: list[Tensor] = []

    def add(self, values: np.ndarray) -> Callable[[], Tensor]:
        """A function that gives the values on the device, as int32 or float32. There must be some."""
        number, is_float, shape = len(self._arrays), values.dtype.kind == "f", values.shape
        self._arrays.append(np.ascontiguousarray(values, np.float32 if is_float else np.int32).view(np.int32).ravel())

        def on_device() -> Tensor:
            self._send()
            flat = self._tensors[number].view(paddle.float32) if is_float else self._tensors[number]
            return flat if len(shape) == 1 else paddle._C_ops.reshape(flat, shape)

        return on_device

    def _send(self) -> None:
        unsent = self._arrays[len(self._tensors) :]
        if len(unsent) == 1:
            self._tensors.append(to_tensor(unsent[0]))
        elif unsent:
            self._tensors += paddle._C_ops.split(to_tensor(np.concatenate(unsent)), [len(one) for one in unsent], 0)
