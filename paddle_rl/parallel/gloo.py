"""What fleet lacks on CPU ranks. `complete_gloo` does nothing on an accelerator, where fleet runs as shipped.

This file alone patches Paddle. It reaches into private names, so it accepts only the releases it is tested with.
"""

import socket
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core
from paddle.distributed import collective, parallel
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_optimizer_stage2, group_sharded_stage3

from paddle_rl.device import current_device
from paddle_rl.errors import UserError
from paddle_rl.parallel.links import Links, own_address
from paddle_rl.parallel.storage import host_view

TESTED_RELEASES = ("3.3.",)
_RENDEZVOUS_SECONDS = 900
_REDUCTIONS, _GATHERS = ("all_reduce", "reduce"), ("all_gather", "all_gather_into_tensor")
_SMALL_BYTES = 256 << 10  # below this a gloo call is all latency (3 ms), and our own links carry the data


def complete_gloo(links: Links) -> None:
    """Call once, after `init_parallel_env` and before `fleet.init`."""
    if current_device().is_accelerator:
        return
    if not paddle.__version__.startswith(TESTED_RELEASES):
        raise UserError(f"Several CPU ranks need Paddle 3.3, not {paddle.__version__}. Install it, or use one process.")
    _give_groups_their_own_store()
    _replace_collectives(links)
    _replace_point_to_point(links)
    parallel.ParallelEnv._device_id = 0  # PipelineLayer reads it
    for module in group_sharded_optimizer_stage2, group_sharded_stage3:  # they assert a GPU and parse "gpu:0"
        module.core = _Patched(core, is_compiled_with_cuda=lambda: True)
        module.paddle = _Patched(paddle, get_device=lambda: "cpu:0")


class _Patched:
    """A module with a few names replaced, for one importer only."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        self.__dict__.update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Task:
    def __init__(self, finish: Callable[[], None] | None = None) -> None:
        self._finish = finish

    def wait(self) -> bool:
        finish, self._finish = self._finish, None
        if finish:
            finish()
        return True


@cache
def _members(process_group: Any) -> tuple[int, list[int]]:
    """The id and the global ranks of a gloo process group."""
    groups = collective._get_group_map().values()
    return next((group.id, group.ranks) for group in groups if group.process_group is process_group)


def _give_groups_their_own_store() -> None:
    """All gloo groups rendezvous under the same keys, and so collide in a shared store."""
    create_group = collective._new_process_group_impl
    stores = []  # kept for as long as the groups

    def create(backend: str, store: Any, rank: int, *more: Any, group_id: int = 0, **options: Any) -> Any:
        stores.append(_subgroup_store(store, f"subgroup/{group_id}", serve=rank == 0))
        return create_group(backend, stores[-1], rank, *more, group_id=group_id, **options)

    collective._new_process_group_impl = create


def _subgroup_store(world_store: Any, key: str, *, serve: bool) -> Any:
    if not serve:
        host, port = world_store.get(key).decode().split(":")
        return core.TCPStore(host, int(port), False, 1, _RENDEZVOUS_SECONDS)
    host = own_address()
    with socket.socket() as probe:
        probe.bind((host, 0))
        port = probe.getsockname()[1]
    store = core.TCPStore(host, port, True, 1, _RENDEZVOUS_SECONDS)
    world_store.set(key, f"{host}:{port}")  # only now: a refused connection is retried after 3 s
    return store


def _bytes(tensor: Tensor) -> np.ndarray:
    return host_view(tensor).reshape(-1).view(np.uint8)


def _replace_collectives(links: Links) -> None:
    gloo = core.ProcessGroupGloo
    stock = {name: getattr(gloo, name) for name in (*_REDUCTIONS, *_GATHERS, "broadcast", "barrier")}
    operations = {core.ReduceOp.SUM: np.add, core.ReduceOp.MAX: np.maximum, core.ReduceOp.MIN: np.minimum}

    def through_gloo(name: str, group: Any, *arguments: Any, **options: Any) -> Any:
        # gloo gives up on a peer after 30 s, so nobody enters until everybody is there.
        group_id, ranks = _members(group)
        links.meet(ranks, f"meeting/{group_id}")
        return stock[name](group, *arguments, **options)

    def everyones(group: Any, tensor: Tensor) -> list[np.ndarray]:
        (group_id, ranks), own = _members(group), host_view(tensor).reshape(-1)
        return [np.frombuffer(part, own.dtype) for part in links.share(ranks, f"part/{group_id}", own.tobytes())]

    def reduction(name: str, group: Any, tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        # gloo's 16-bit sums overflow or do not exist, so those never go to it.
        if tensor.element_size() != 2 and _bytes(tensor).size > _SMALL_BYTES:
            return through_gloo(name, group, tensor, *arguments, **options)
        operation = next(operations[one] for one in (*arguments, *options.values()) if isinstance(one, core.ReduceOp))
        parts = np.stack(everyones(group, tensor))
        total = operation.reduce(parts.astype(np.float32) if tensor.element_size() == 2 else parts)
        host_view(tensor).reshape(-1)[:] = total
        return _Task()

    def gather(name: str, group: Any, first: Any, second: Tensor, *arguments: Any, **options: Any) -> Any:
        into_list = isinstance(first, list)
        output, tensor = (first, second) if into_list or name == "all_gather_into_tensor" else (second, first)
        if _bytes(tensor).size > _SMALL_BYTES or (into_list and len(output) != group.size()):
            return through_gloo(name, group, first, second, *arguments, **options)
        places = map(host_view, output) if into_list else host_view(output).reshape(group.size(), -1)
        for place, part in zip(places, everyones(group, tensor), strict=True):
            place.reshape(-1)[:] = part
        return _Task()

    def reduce_scatter_tensor(group: Any, output: Tensor, tensor: Tensor, op: Any, sync_op: bool = True) -> _Task:
        total = tensor.detach().clone()
        group.all_reduce(total, op, True)
        _bytes(output)[:] = _bytes(total).reshape(group.size(), -1)[group.rank()]
        return _Task()

    def method(function: Callable[..., Any], name: str) -> Callable[..., Any]:
        return lambda group, *arguments, **options: function(name, group, *arguments, **options)

    for name in stock:
        setattr(
            gloo, name, method(reduction if name in _REDUCTIONS else gather if name in _GATHERS else through_gloo, name)
        )
    gloo.reduce_scatter_tensor = reduce_scatter_tensor
    gloo.all_reduce_on_calc_stream = lambda group, *arguments: group.all_reduce(*arguments, True)


def _replace_point_to_point(links: Links) -> None:
    """gloo's sends block, and share their tags with collectives."""
    batches: list[list[_Task]] = []  # the receives of a batch wait until all of its sends are made

    def send(group: Any, tensor: Tensor, peer: int, sync_op: bool = True) -> _Task:
        group_id, ranks = _members(group)
        links.send(ranks[peer], f"tensor/{group_id}", _bytes(tensor).data)
        return _Task()

    def receive(group: Any, tensor: Tensor, peer: int, sync_op: bool = True) -> _Task:
        group_id, ranks = _members(group)

        def finish() -> None:
            _bytes(tensor)[:] = np.frombuffer(links.receive(ranks[peer], f"tensor/{group_id}"), np.uint8)

        task = _Task(finish)
        if batches:
            batches[-1].append(task)
        elif sync_op:
            task.wait()
        return task

    def end_batch(group: Any, tasks: Any = None) -> None:
        for task in batches.pop():
            task.wait()

    gloo = core.ProcessGroupGloo
    gloo.send = gloo.send_on_calc_stream = send
    gloo.recv = gloo.recv_on_calc_stream = receive
    gloo._start_coalescing, gloo._end_coalescing = lambda group: batches.append([]), end_batch
