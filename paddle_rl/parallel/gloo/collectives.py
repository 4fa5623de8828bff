"""gloo's collectives, without their time-out and with those that it lacks: reduce-scatter, all-to-all, 16-bit sums."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.base import core

from paddle_rl.parallel.gloo.groups import group_of
from paddle_rl.parallel.gloo.task import Task
from paddle_rl.parallel.links import Links
from paddle_rl.parallel.storage import host_bytes, host_view

_SMALL_BYTES = 256 << 10  # below this a gloo call is all latency (3 ms), and our own links carry the data
_MESSAGE_ELEMENTS = 1 << 18  # of a reduce-scatter, whose messages wait in the receiver's memory
_OPERATIONS = {core.ReduceOp.SUM: np.add, core.ReduceOp.MAX: np.maximum, core.ReduceOp.MIN: np.minimum}


def replace_collectives(links: Links) -> None:
    gloo, ours = core.ProcessGroupGloo, _Collectives(links)
    replacements: dict[str, Callable[..., Any]] = {
        "all_reduce": ours.reduce,
        "reduce": ours.reduce,
        "all_gather": ours.gather,
        "all_gather_into_tensor": ours.gather,
        "broadcast": ours.through_gloo,
        "barrier": ours.through_gloo,
    }
    for name, replacement in replacements.items():
        ours.stock[name] = getattr(gloo, name)
        setattr(gloo, name, _as_method(replacement, name))
    gloo.reduce_scatter_tensor = lambda process_group, *arguments: ours.reduce_scatter(process_group, *arguments)
    gloo.all_to_all_single = lambda process_group, *arguments: ours.all_to_all(process_group, *arguments)
    gloo.all_reduce_on_calc_stream = lambda process_group, *arguments: process_group.all_reduce(*arguments, True)


def _as_method(replacement: Callable[..., Any], name: str) -> Callable[..., Any]:
    return lambda process_group, *arguments, **options: replacement(name, process_group, *arguments, **options)


class _Collectives:
    """`name` is that of the process group's method which was called, and the arguments are that method's."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self.stock: dict[str, Callable[..., Any]] = {}  # gloo's own methods

    def through_gloo(self, name: str, process_group: Any, *arguments: Any, **options: Any) -> Any:
        # gloo gives up on a peer after 30 s, so nobody enters until everybody is there.
        group = group_of(process_group)
        self._links.meet(group.ranks, f"meeting/{group.id}")
        return self.stock[name](process_group, *arguments, **options)

    def reduce(self, name: str, process_group: Any, tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        # gloo's 16-bit sums overflow or do not exist, so those never go to it.
        if tensor.element_size() != 2 and host_bytes(tensor).size > _SMALL_BYTES:
            return self.through_gloo(name, process_group, tensor, *arguments, **options)
        operation = next(one for one in (*arguments, *options.values()) if isinstance(one, core.ReduceOp))
        host_view(tensor).reshape(-1)[:] = _combine(self._share(process_group, tensor), operation)
        return Task()

    def gather(self, name: str, process_group: Any, first: Any, second: Tensor, *arguments: Any, **options: Any) -> Any:
        into_list = isinstance(first, list)
        if into_list or name == "all_gather_into_tensor":
            output, tensor = first, second
        else:
            tensor, output = first, second
        ranks = process_group.size()
        if host_bytes(tensor).size > _SMALL_BYTES or (into_list and len(output) != ranks):
            return self.through_gloo(name, process_group, first, second, *arguments, **options)
        places = map(host_view, output) if into_list else host_view(output).reshape(ranks, -1)
        for place, part in zip(places, self._share(process_group, tensor), strict=True):
            place.reshape(-1)[:] = part
        return Task()

    def reduce_scatter(
        self, process_group: Any, output: Tensor, tensor: Tensor, operation: Any, sync_op: bool = True
    ) -> Task:
        """`output` may be this rank's own part of `tensor`."""
        group, result = group_of(process_group), host_view(output).reshape(-1)
        parts = host_view(tensor).reshape(len(group.ranks), -1)  # [ranks, elements of the output]
        for start in range(0, len(result), _MESSAGE_ELEMENTS):
            window = slice(start, start + _MESSAGE_ELEMENTS)
            outgoing = [part[window].view(np.uint8).data for part in parts]
            incoming = self._links.exchange(group.ranks, f"scatter/{group.id}", outgoing)
            result[window] = _combine([np.frombuffer(message, result.dtype) for message in incoming], operation)
        return Task()

    def all_to_all(
        self, process_group: Any, output: Tensor, tensor: Tensor, received: list[int], sent: list[int], sync_op: bool
    ) -> Task:
        """`received` and `sent` are the numbers of rows from and for each rank."""
        group = group_of(process_group)
        outgoing = [part.tobytes() for part in np.split(host_view(tensor), np.cumsum(sent)[:-1])]
        incoming = self._links.exchange(group.ranks, f"all-to-all/{group.id}", outgoing)
        for place, message in zip(np.split(host_view(output), np.cumsum(received)[:-1]), incoming, strict=True):
            place[...] = np.frombuffer(message, place.dtype).reshape(place.shape)
        return Task()

    def _share(self, process_group: Any, tensor: Tensor) -> list[np.ndarray]:
        """Every member's tensor, flattened."""
        group, own = group_of(process_group), host_view(tensor)
        messages = self._links.share(group.ranks, f"part/{group.id}", own.tobytes())
        return [np.frombuffer(message, own.dtype) for message in messages]


def _combine(parts: Sequence[np.ndarray], operation: Any) -> np.ndarray:
    """Reduce in the order of the ranks, and 16-bit numbers in float32."""
    stacked = np.stack(parts)
    if stacked.itemsize == 2:
        stacked = stacked.astype(np.float32)
    return _OPERATIONS[operation].reduce(stacked)
