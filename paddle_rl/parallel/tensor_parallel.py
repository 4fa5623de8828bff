"""The communication around a split layer, made of the operators inside fleet's parallel layers.

They are told to skip their copy, for which CPUs have no kernel and plug-in devices none in bfloat16.
"""

from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import sequence_parallel_utils


class _SumGradients(mp_ops.c_identity_eager):
    """Fleet's identity, whose backward pass sums over the ranks, returning a view of its input.

    Without its copy it returns its very input. Any other use of that, such as a residual sum, would then have its
    gradient summed too.
    """

    @staticmethod
    def forward(context: Any, hidden: Tensor, group: Any) -> Tensor:
        same = mp_ops.c_identity_eager.forward(context, hidden, group, skip_c_identity_dynamic=True)
        # Paddle takes `detach()`, or a reshape to the very same list of sizes, for the input itself.
        return same.reshape([-1, same.shape[-1]])


@dataclass(frozen=True)
class TensorParallel:
    group: Any = None  # None: the model is not split
    sequence: bool = False  # between layers, each rank holds a share of the rows

    def enter(self, hidden: Tensor) -> Tensor:
        """All rows on every rank, for computation whose gradients are partial."""
        if self.group is None:
            return hidden
        if self.sequence:
            return sequence_parallel_utils.AllGatherOp.apply(hidden)
        return _SumGradients.apply(hidden, self.group) if paddle.is_grad_enabled() else hidden

    def leave(self, partial: Tensor) -> Tensor:
        """The sum of the ranks' partial results, laid out as between layers."""
        return sequence_parallel_utils.ReduceScatterOp.apply(partial) if self.sequence else self.sum(partial)

    def sum(self, partial: Tensor) -> Tensor:
        if self.group is None:
            return partial
        if not paddle.is_grad_enabled():  # all that fleet's layer would do, without the layer
            self.group.process_group.all_reduce_on_calc_stream(partial, paddle.base.core.ReduceOp.SUM)
            return partial
        return mp_ops._mp_allreduce(partial, group=self.group, skip_c_identity_dynamic=True)
