"""Rotary position embeddings."""

import numpy as np
import paddle

from paddle_rl.records import Floats, Ints
from paddle_rl.tensors import to_tensor


class Rotary:
    """The angles of one forward pass, shared by its layers."""

    def __init__(self, positions: Ints, inverse_frequencies: Floats, interleaved: bool, scale: float = 1.0) -> None:
        # In float32, as the models were trained: exact angles would differ from theirs at long positions.
        angles = positions.astype(np.float32)[:, None] * inverse_frequencies.astype(np.float32)
        self.cos = to_tensor(np.cos(angles) * np.float32(scale))  # [rows, channels / 2]
        self.sin = to_tensor(np.sin(angles) * np.float32(scale))
        self.channels = 2 * len(inverse_frequencies)  # the first of each head. Any others do not turn
        self.interleaved = interleaved
        self._inverse_frequencies, self._scale = inverse_frequencies, scale
        self._per_channel: dict[paddle.dtype, list[paddle.Tensor]] = {}

    def at(self, positions: Ints) -> "Rotary":
        return Rotary(positions, self._inverse_frequencies, self.interleaved, self._scale)

    def per_channel(self, dtype: paddle.dtype) -> list[paddle.Tensor]:
        """Cosines and sines with one column for each channel: [1, rows, 1, head_dim]."""
        if dtype not in self._per_channel:
            axis = 2 if self.interleaved else 1
            doubled = (paddle.stack([half, half], axis=axis) for half in (self.cos, self.sin))
            self._per_channel[dtype] = [table.reshape([1, table.shape[0], 1, -1]).astype(dtype) for table in doubled]
        return self._per_channel[dtype]
