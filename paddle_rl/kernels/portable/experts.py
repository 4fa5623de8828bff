"""Products of rows that are sorted by expert, and the sums that bring them back in order. None has a gradient."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl.kernels.portable.layers import matmul
from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor

PADDED_ROWS = 128  # up to this many an accelerator takes longer to read an expert than to multiply by it
MOST_PADDING = 1.5


@dataclass(frozen=True, eq=False)
class Groups:
    """How many consecutive rows each expert has. Some have none."""

    counts: Ints  # [experts]

    @cached_property
    def on_device(self) -> Tensor:
        return to_tensor(self.counts, "int64")

    @cached_property
    def visited(self) -> list[int]:
        return np.flatnonzero(self.counts).tolist()

    def split(self, rows: Tensor) -> list[Tensor]:
        """The rows of each visited expert."""
        if paddle.is_grad_enabled():  # this copies, but the gradient of each slice would be as large as all rows
            return paddle.split(rows, self.counts[self.visited].tolist())
        return [rows[start:end] for start, end in pairwise([0, *np.cumsum(self.counts[self.visited]).tolist()])]

    @property
    def is_worth_padding(self) -> bool:
        """Whether one batched product over equal groups beats a call for each expert."""
        return self.counts.max() <= max(PADDED_ROWS, MOST_PADDING * self.counts.mean())

    @cached_property
    def padding(self) -> tuple[Tensor, Tensor]:
        """The rows that fill equal groups, and the place of each row among those."""
        slots = np.arange(self.counts.max())
        is_own = slots < self.counts[:, None]
        rows = np.where(is_own, (np.cumsum(self.counts) - self.counts)[:, None] + slots, 0)
        return to_tensor(rows.ravel()), to_tensor(np.flatnonzero(is_own))


def grouped_product(x: Tensor, weight: Tensor, groups: Groups, transposed: bool) -> Tensor:
    experts = len(groups.counts)
    matrices = weight.reshape([experts, -1, weight.shape[1]])
    if not x.place.is_cpu_place() and groups.is_worth_padding:
        rows, places = groups.padding
        padded = paddle.gather(x, rows).reshape([experts, -1, x.shape[1]])
        return paddle.gather(matmul(padded, matrices, transpose_y=transposed).flatten(0, 1), places)
    by_expert = zip(groups.split(x), groups.visited, strict=True)
    return paddle.concat([matmul(own, matrices[expert], transpose_y=transposed) for own, expert in by_expert])


def grouped_outer_product(x: Tensor, grad: Tensor, groups: Groups) -> Tensor:
    """The gradient of the weight, [experts × in, out]. That of an expert without rows is zero."""
    by_expert = zip(groups.visited, groups.split(x), groups.split(grad), strict=True)
    products = {expert: matmul(own, own_grad, transpose_x=True) for expert, own, own_grad in by_expert}
    zero = paddle.zeros([x.shape[1], grad.shape[1]], x.dtype)
    return paddle.concat([products.get(expert, zero) for expert in range(len(groups.counts))])


def combine(results: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    chosen = _chosen(results, places)
    total = chosen.sum(1) if weights is None else paddle.matmul(weights.unsqueeze(1), chosen).squeeze(1)
    return total.astype(results.dtype)


def combine_gradient(results: Tensor, places: Tensor, weights: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Of `results` and of `weights`. A result that no row takes gets zeros."""
    wide = grad.astype("float32")
    weights_grad = paddle.matmul(_chosen(results, places), wide.unsqueeze(2)).squeeze(2)
    by_choice = paddle.matmul(weights.unsqueeze(2), wide.unsqueeze(1)).flatten(0, 1)
    results_grad = paddle.scatter(paddle.zeros(results.shape, "float32"), places.flatten(), by_choice)
    return results_grad.astype(results.dtype), weights_grad


def _chosen(results: Tensor, places: Tensor) -> Tensor:
    """[rows, choices, width] in float32."""
    return paddle.gather(results, places.flatten()).astype("float32").reshape([*places.shape, -1])
