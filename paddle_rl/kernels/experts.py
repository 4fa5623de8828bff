"""A mixture's arithmetic: send rows to their experts, multiply by groups, and add up what comes back."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_rl.kernels.portable.experts import Groups, grouped_outer_product
from paddle_rl.kernels.selection import kernel
from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor


class Dispatch:
    """A copy of each row for each of its experts, sorted by expert. None is dropped, and sums go in a fixed order."""

    def __init__(self, choices: Ints, experts: int, idle: Ints | None = None) -> None:
        """`choices` is [rows, choices]. Each expert in `idle` also gets a copy of row 0, whose result is ignored."""
        flat = choices.ravel() if idle is None else np.concatenate([choices.ravel(), idle])
        order = np.argsort(flat.astype(np.int16), kind="stable")  # a radix sort at this width
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        self.groups = Groups(np.bincount(flat, minlength=experts))
        self.rows = to_tensor(np.where(order < choices.size, order // choices.shape[1], 0))  # [copies]
        self.places = to_tensor(places[: choices.size].reshape(choices.shape))

    def spread(self, x: Tensor) -> Tensor:
        """[rows, width] → [copies, width]"""
        return _Spread.apply(x, self) if _is_traced(x) else paddle.gather(x, self.rows)

    def combine(self, results: Tensor, weights: Tensor) -> Tensor:
        """[copies, width] → [rows, width], summed in float32 with `weights`, which are [rows, choices]."""
        if _is_traced(results, weights):
            return _Combine.apply(results, weights, self)
        return kernel("combine", results)(results, self.places, weights)


def grouped_linear(x: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    """Each group of rows times its expert's matrix. `weight` is [experts × in, out]."""
    if _is_traced(x, weight):
        return _GroupedLinear.apply(x, weight, groups)
    return kernel("grouped_product", x)(x, weight, groups, False)


def _is_traced(*tensors: Tensor) -> bool:
    return paddle.is_grad_enabled() and not all(tensor.stop_gradient for tensor in tensors)


class _Spread(PyLayer):
    """Paddle's own gradient would add in 16 bits, and in any order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dispatch: Dispatch) -> Tensor:
        ctx.places = dispatch.places
        return paddle.gather(x, dispatch.rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return kernel("combine", grad)(grad, ctx.places, None)


class _Combine(PyLayer):
    @staticmethod
    def forward(ctx: Any, results: Tensor, weights: Tensor, dispatch: Dispatch) -> Tensor:
        ctx.save_for_backward(results, weights)
        ctx.places, ctx.frozen = dispatch.places, (results.stop_gradient, weights.stop_gradient)
        return kernel("combine", results)(results, dispatch.places, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        results, weights = ctx.saved_tensor()
        grads = kernel("combine_gradient", grad)(results, ctx.places, weights, grad)
        return tuple(None if frozen else own for own, frozen in zip(grads, ctx.frozen, strict=True))


class _GroupedLinear(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, groups: Groups) -> Tensor:
        ctx.groups, ctx.for_x, ctx.for_weight = groups, not x.stop_gradient, not weight.stop_gradient
        ctx.save_for_backward(weight, *([x] if ctx.for_weight else []))
        return kernel("grouped_product", x)(x, weight, groups, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        weight, *x = ctx.saved_tensor()
        x_grad = kernel("grouped_product", grad)(grad, weight, ctx.groups, True) if ctx.for_x else None
        return x_grad, grouped_outer_product(x[0], grad, ctx.groups) if ctx.for_weight else None
