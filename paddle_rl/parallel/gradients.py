"""Gradients in flat float32 buffers: adding up micro-batches, and summing over ranks a buffer at a time."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_rl.device import current_device
from paddle_rl.parallel.buckets import Bucket
from paddle_rl.parallel.storage import flat_view, is_allocated, release, shaped_view

Finish = Callable[[], None]  # makes later work wait for a collective


def divert_gradients(
    parameter: Tensor,
    key: str,
    receive: Callable[[str, Tensor | None], None],
    total: Callable[[str], Tensor] | None = None,
) -> None:
    """Give `key` and each gradient of `parameter` to `receive`, in float32, and leave `parameter.grad` empty.

    A sum of micro-batches in 16 bits would depend on the split. The sum belongs in `main_grad`, where fleet looks.
    With `total`, which gives that sum, kernels may add to it themselves, and `receive` gets None if all have.
    Both are bound methods.
    """
    weak_receive = weakref.WeakMethod(receive)  # Python cannot collect a cycle through a hook, so the model would stay

    @paddle.no_grad()
    def hook(gradient: Tensor | None) -> None:
        method, taken = weak_receive(), None
        if method and gradient is not None and is_allocated(gradient):
            taken = shaped_view(gradient.astype("float32").contiguous(), gradient.shape)
            release(gradient)
        if method and (taken is not None or total_given):
            method(key, taken)

    total_given = total is not None
    if total:
        weak_total = weakref.WeakMethod(total)
        parameter.gradient_total = lambda: weak_total()(key)  # type: ignore[misc]
    parameter.main_grad = None
    parameter._register_grad_hook(hook)


class GradientBuffer:
    """This rank's gradients of one bucket. Each parameter's `main_grad` is a view of the buffer.

    The buffer has memory only from the first gradient until `free`. A parameter that gets no gradient has zeros.
    """

    def __init__(self, bucket: Bucket, parameters: Mapping[str, Tensor]) -> None:
        self.bucket = bucket
        self._parameters = {key: parameters[key] for key in bucket.spans}
        self._flat: Tensor | None = None
        self._received: set[str] = set()

    @property
    def is_empty(self) -> bool:
        return not self._received

    @property
    def is_complete(self) -> bool:
        """Whether every parameter has had a gradient since `free` or `await_another_pass`."""
        return len(self._received) == len(self._parameters)

    def add(self, key: str, gradient: Tensor | None) -> None:
        """Ends a parameter's part in a backward pass."""
        self._received.add(key)
        if gradient is None:
            return
        if self._flat is None and len(self._parameters) == 1:
            self._take_as_buffer(gradient)
        else:
            self.total(key).add_(gradient)
        release(gradient)

    def total(self, key: str) -> Tensor:
        self.flat()
        return self._parameters[key].main_grad

    def await_another_pass(self) -> None:
        self._received = set()

    def flat(self) -> Tensor:
        """The buffer. That of a single tensor has no padding, so it may be shorter than the bucket."""
        if self._flat is None and len(self._parameters) == 1:
            (parameter,) = self._parameters.values()
            self._take_as_buffer(paddle.zeros(parameter.shape, "float32"))
        elif self._flat is None:
            self._allocate()
        return self._flat

    def free(self) -> None:
        self._flat, self._received = None, set()
        for parameter in self._parameters.values():
            parameter.main_grad = None

    def all_reduce(self, group: Any) -> Finish:
        """Collective. Starts to sum the buffer over `group`."""
        return _waiting_for(dist.all_reduce(self.flat(), group=group, sync_op=not _overlaps()))

    def reduce_scatter(self, total: Tensor, group: Any) -> Finish:
        """Collective. Starts to sum the buffer over `group`, and lets go of it.

        Finishing adds this rank's shard of the sum to `total`.
        """
        flat, shard = self.flat(), self.bucket.shard(group.rank)
        length = int(flat.size)
        if length == self.bucket.size:
            task = dist.stream.reduce_scatter(flat_view(flat, shard), flat, group=group, sync_op=not _overlaps())
            wait = _waiting_for(task)
        else:
            wait = self.all_reduce(group)  # more traffic, but padding would copy what may be the largest tensor
        self.free()

        def finish() -> None:
            wait()
            if filled := range(shard.start, min(shard.stop, length)):
                flat_view(total, range(len(filled))).add_(flat_view(flat, filled))

        return finish

    def _take_as_buffer(self, gradient: Tensor) -> None:
        """A single tensor's gradient is a flat buffer already, and a copy would double its memory."""
        (parameter,) = self._parameters.values()
        parameter.main_grad = shaped_view(gradient, parameter.shape)
        self._flat = shaped_view(gradient, [math.prod(gradient.shape)])

    def _allocate(self) -> None:
        # As fleet's GradStorage lays it out. That class leaks 64 bytes for each view, in every micro-batch of stage 2.
        self._flat = paddle.zeros([self.bucket.size], "float32")
        for key, parameter in self._parameters.items():
            parameter.main_grad = shaped_view(flat_view(self._flat, self.bucket.spans[key]), parameter.shape)


def _overlaps() -> bool:
    """On an accelerator a collective runs beside the arithmetic. CPU ranks have no core to spare for it."""
    return current_device().is_accelerator


def _waiting_for(task: Any) -> Finish:
    return task.wait if _overlaps() else lambda: None


@paddle.no_grad()
def sum_together(tensors: Sequence[Tensor], group: Any) -> list[Tensor]:
    """Collective. The sum of each tensor over `group`, by a single all-reduce."""
    flat = paddle.concat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat, group=group)
    sums, start = [], 0
    for tensor in tensors:
        stop = start + int(tensor.size)
        sums.append(shaped_view(flat_view(flat, range(start, stop)), tensor.shape))
        start = stop
    return sums
