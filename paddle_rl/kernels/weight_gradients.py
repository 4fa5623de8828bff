"""Uses of a weight whose backward pass adds straight into the weight's float32 gradient.

Autograd would make a tensor of the weight's size in each micro-batch, round it to the weight's dtype, and leave it to
be widened and added. A weight takes part if it has a `gradient_total`, as `parallel.gradients` gives it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_rl.kernels.portable.layers import add, matmul
from paddle_rl.kernels.selection import kernel
from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor


def gradient_total(weight: Tensor) -> Callable[[], Tensor] | None:
    """A function for the backward pass to call, which gives the sum so far. None if autograd is to do the work."""
    if weight.stop_gradient or not paddle.is_grad_enabled():
        return None
    return getattr(weight, "gradient_total", None)


def add_outer_product(total: Tensor, x: Tensor, grad: Tensor) -> None:
    """`total`, which is [in, out] in float32, += xᵀ × grad."""
    kernel("add_outer_product", x)(total, x, grad)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight` is [in, out]."""
    total = gradient_total(weight)
    if total is None:
        return kernel("linear", x)(x, weight, bias)
    product = _Product.apply(x, weight, total)
    return product if bias is None else add(product, bias)


def gather_rows(table: Tensor, rows: Ints) -> Tensor:
    """`table[rows]`. A repeated row's gradient is added up in float32, which Paddle would do in the table's dtype."""
    total = gradient_total(table)
    is_rounded = table.element_size() == 2 and paddle.is_grad_enabled() and not table.stop_gradient
    if total is None and not (is_rounded and len(np.unique(rows)) < len(rows)):
        return paddle.gather(table, to_tensor(rows))
    distinct, places = map(to_tensor, np.unique(rows, return_inverse=True))
    wide = paddle.gather(table, distinct).astype("float32") if total is None else _Rows.apply(table, distinct, total)
    return paddle.gather(wide, places).astype(table.dtype)


class _Product(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, total: Callable[[], Tensor]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.total, ctx.for_x, ctx.parameter = total, not x.stop_gradient, weight
        return matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensor()
        x_grad = matmul(grad, weight, transpose_y=True) if ctx.for_x else None
        if weight.dtype == paddle.float32 and ctx.parameter.main_grad is None:  # this one can become the sum
            return x_grad, matmul(x, grad, transpose_x=True)
        add_outer_product(ctx.total(), x, grad)
        return x_grad, None


class _Rows(PyLayer):
    """Rows that are all different, in float32."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, total: Callable[[], Tensor]) -> Tensor:
        ctx.rows, ctx.total = rows, total
        return paddle.gather(table, rows).astype("float32")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        total = ctx.total()
        paddle.scatter_(total, ctx.rows, paddle.gather(total, ctx.rows) + grad)
        return None, None
