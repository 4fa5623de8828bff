"""Carry rows to the ranks that hold their experts, and the results back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_rl import kernels
from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor

# (rows that are sorted by this rank's experts, how many each has) → their results
LocalExperts = Callable[[Tensor, kernels.Groups], Tensor]


def visit_experts(
    hidden: Tensor, choices: Ints, weights: Tensor, experts: int, local: LocalExperts, group: Any
) -> Tensor:
    """Collective over `group`, if there is one. For each row, the weighted sum of its experts' results."""
    if group is None:
        dispatch = kernels.Dispatch(choices, experts)
        return dispatch.combine(local(dispatch.spread(hidden), dispatch.groups), weights)
    # Every rank is sent a row that counts for nothing. No message is then empty, and whatever the routers choose, all
    # ranks run the same operators and collectives, forward and backward.
    each = experts // group.nranks
    dispatch = kernels.Dispatch(choices, experts, idle=np.arange(0, experts, each))
    sent = dispatch.groups.counts.reshape(group.nranks, each)
    ones = [1] * group.nranks
    received = _all_to_all(to_tensor(sent), ones, ones, group).numpy()  # [ranks, this rank's experts]
    rows_sent, rows_received = sent.sum(1).tolist(), received.sum(1).tolist()
    arrived = _exchange(dispatch.spread(hidden), rows_sent, rows_received, group)
    wanted = np.repeat(np.tile(np.arange(each), group.nranks), received.ravel())
    by_expert = kernels.Dispatch(wanted[:, None], each)
    results = local(by_expert.spread(arrived), by_expert.groups)
    in_order = paddle.gather(results, by_expert.places.flatten())
    return dispatch.combine(_exchange(in_order, rows_received, rows_sent, group), weights)


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    if paddle.is_grad_enabled() and not rows.stop_gradient:
        return _Exchange.apply(rows, sent, received, group)
    return _all_to_all(rows, sent, received, group)


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    """`sent` and `received` are the numbers of rows for and from each rank."""
    arrived = paddle.empty([sum(received), rows.shape[1]], rows.dtype)
    dist.alltoall_single(arrived, rows.contiguous(), in_split_sizes=sent, out_split_sizes=received, group=group)
    return arrived


class _Exchange(PyLayer):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _all_to_all(grad, *ctx.way_back)
