"""This process among the ranks of a job. With one rank, every exchange is the identity."""

import atexit
import copy
import ctypes
import json
import logging
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import log_util

from paddle_rl.device import current_device
from paddle_rl.parallel.gloo import complete_gloo
from paddle_rl.parallel.layout import Layout, Place, Seat
from paddle_rl.parallel.links import Links
from paddle_rl.parallel.watchdog import Watchdog
from paddle_rl.tensors import to_tensor

_WAITING, _EXCHANGING = "waiting for the other ranks", "exchanging results"


class World:
    def __init__(self, rank: int = 0, ranks: int = 1) -> None:
        self.rank, self.ranks = rank, ranks
        self.members = range(ranks)  # their numbers in the whole job
        self.is_part = False
        self._group: Any = None  # None is the whole job's
        self.watchdog = Watchdog(rank, ranks)
        if ranks > 1:
            _quieten_fleet()
            atexit.register(_skip_native_destructors)
            dist.init_parallel_env()
            store = core.create_or_get_global_tcp_store()
            self.watchdog.start(store)
            self.links = Links(store, rank)
            self.barrier()
            complete_gloo(self.links)

    def part(self, members: range, group: Any) -> "World":
        """Some ranks of the job as a world of their own, numbered from 0. This rank must be among them."""
        part = copy.copy(self)
        part.rank, part.ranks, part.members = members.index(self.rank), len(members), members
        part.is_part, part._group = True, group
        return part

    def barrier(self) -> None:
        """Waits for as long as it takes. The exchanges below start with it, so uneven phases trip no time-out."""
        if self.ranks > 1:
            with self.watchdog.watching(_WAITING):
                self.links.meet(self.members, "barrier")

    def sum(self, values: np.ndarray) -> np.ndarray:
        if self.ranks == 1:
            return values
        self.barrier()
        with self.watchdog.watching(_EXCHANGING):
            total = to_tensor(values)
            dist.all_reduce(total, group=self._group)
            return total.numpy()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, on every rank. Paddle's own object collectives would unpickle."""
        if self.ranks == 1:
            return [value]
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        self.barrier()
        with self.watchdog.watching(_EXCHANGING):
            sizes = np.concatenate(_all_gather(np.array([len(text)], np.int64), self._group))
            texts = _all_gather(np.pad(text, (0, sizes.max() - len(text))), self._group)
        return [json.loads(text[:size].tobytes()) for text, size in zip(texts, sizes, strict=True)]

    def send_and_receive(self, messages: Iterable[tuple[int, bytes]], senders: Sequence[int]) -> list[bytes]:
        """Collective. Send each message to its rank, and return one from each of `senders`.

        They go between the hosts, where both ends have them. NCCL would set up buffers for each pair of ranks, in
        device memory that Paddle's pool has already taken.
        """
        self.barrier()
        with self.watchdog.watching(_EXCHANGING):
            for rank, message in messages:
                self.links.send(self.members[rank], "transfer", message)
                self.watchdog.beat()
            return [self.links.receive(self.members[rank], "transfer") for rank in senders]

    def tell(self, ranks: Iterable[int], message: bytes) -> None:
        """Between the hosts, and without waiting. Each of `ranks` must `hear` it."""
        for rank in ranks:
            self.links.send(self.members[rank], "told", message)

    def hear(self, rank: int) -> bytes:
        return self.links.receive(self.members[rank], "told")

    def gather_on_hosts(self, value: Any) -> list[Any]:
        """The same over plain TCP, for when the devices' own links are in doubt."""
        if self.ranks == 1:
            return [value]
        with self.watchdog.watching(_WAITING):
            return list(map(json.loads, self.links.share(self.members, "gather", json.dumps(value).encode())))


def _all_gather(values: np.ndarray, group: Any) -> list[np.ndarray]:
    parts: list[paddle.Tensor] = []
    dist.all_gather(parts, to_tensor(values), group)
    return [part.numpy() for part in parts]


def own_group(rank: int, partition: Iterable[Sequence[int]]) -> Any:
    """Collective: every rank takes part in making each group. Returns that of `rank`, or None if it is alone."""
    groups = [(ranks, dist.new_group(list(ranks))) for ranks in partition if len(ranks) > 1]
    return next((group for ranks, group in groups if rank in ranks), None)


def open_communicator(group: Any) -> None:
    """Make a group's communicator now. Its buffers lie outside Paddle's pool, which by its first real use is full.

    A reshard also needs the whole job's to exist, because ranks with nothing to move skip its rounds.
    """
    if current_device().is_accelerator:
        dist.all_reduce(paddle.zeros([1]), group=group)


def _skip_native_destructors() -> None:
    """The thread of Paddle's store outlives its C++ globals, and crashes if a peer leaves while they are torn down.

    Python still shuts down in full. The C library then calls `_exit` with the true status, before any other handler.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)


def _quieten_fleet() -> None:
    """It reports its every construction, and warns of groups that a rank is rightly not in."""
    log_util.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=UserWarning, module=r"paddle\.distributed\.")


@cache
def join_world() -> World:
    """The job that the launcher's environment describes. The device must be set first."""
    return World(int(os.environ.get("PADDLE_TRAINER_ID", "0")), int(os.environ.get("PADDLE_TRAINERS_NUM", "1")))


class _FirstRanks(fleet.HybridCommunicateGroup):
    """Fleet's groups among the job's first ranks. Nothing but this check needs a layout to fill the whole job."""

    def _check_valid_topo(self) -> bool:
        return True


def _arrange_first_ranks(layout: Layout, strategy: Any) -> None:
    """Make the groups that `fleet.init` would make. It keeps those that it finds."""
    degrees = {"data": layout.data, "pipe": layout.pipeline, "sharding": layout.sharding, "sep": 1}
    topology = fleet.CommunicateTopology([*degrees, "model"], [*degrees.values(), layout.tensor])
    fleet.fleet._hcg = _FirstRanks(topology, strategy.hybrid_configs)


class Copies(NamedTuple):
    """The replicas that hold the same tensors as this rank, and their groups."""

    seat: Seat
    data: Any
    sharding: Any


class Mesh:
    """The process groups of the training layout and the rollout layout. A group of one rank is None."""

    _fleet_layout: Layout | None = None

    def __init__(self, world: World, layout: Layout | None = None, rollout_tensor: int = 1) -> None:
        """Without a layout, each rank runs a whole frozen model on its share of the batches, and needs no group."""
        grouped, layout = layout is not None and world.ranks > 1, layout or Layout(data=world.ranks)
        self.world, self.layout, self.place = world, layout, layout.place(world.rank)
        self.replica = layout.replica(world.rank)
        self.rollout_place = Place(rollout_tensor, world.rank % rollout_tensor)
        self.rollout_replica, self.rollout_replicas = world.rank // rollout_tensor, world.ranks // rollout_tensor
        self.data: Any = None
        self.sharding: Any = None
        self.tensor: Any = None
        self.end_stages: Any = None  # the first and last stage, which share tied embeddings
        self.rollout: Any = None
        self.expert: Any = None
        self._expert_data: Any = None
        self._expert_sharding: Any = None
        if grouped:
            self._start_fleet()

    @classmethod
    def for_generation(cls, world: World, tensor: int, tensor_group: Any) -> "Mesh":
        """Of ranks that only generate. Reward models are split as the actor is, and nothing needs fleet."""
        mesh = cls(world, None, tensor)
        mesh.layout = Layout(data=world.ranks // tensor, tensor=tensor)
        mesh.place, mesh.replica = mesh.rollout_place, mesh.rollout_replica
        mesh.tensor = mesh.rollout = tensor_group
        return mesh

    def copies(self, *, of_experts: bool) -> Copies:
        if of_experts and self.expert is not None:
            return Copies(self.layout.seat(self.world.rank, of_experts=True), self._expert_data, self._expert_sharding)
        return Copies(self.layout.seat(self.world.rank), self.data, self.sharding)

    def _start_fleet(self) -> None:
        layout, everyone = self.layout, range(self.world.ranks)
        self.strategy = fleet.DistributedStrategy()
        self.strategy.hybrid_configs = {
            "order": ["dp", "pp", "sharding", "sep", "mp"],
            "dp_degree": layout.data,
            "pp_degree": layout.pipeline,
            "sharding_degree": layout.sharding,
            "mp_degree": layout.tensor,
            # Our losses are already divided by the whole update's count, and micro-batches differ in length.
            "pp_configs": {"delay_scale_loss": True, "enable_dynamic_shape": True},
        }
        self.strategy.hybrid_configs["sharding_configs"].use_reduce_avg = False
        self.strategy.pipeline_configs = {"p2p_cache_shape": False, "enable_partial_send_recv": False}
        self.world.barrier()  # groups are made with a time-out, and one rank may have been downloading
        if Mesh._fleet_layout != layout:
            fleet.base.topology._HYBRID_PARALLEL_GROUP = None  # or fleet would keep the groups of an earlier layout
            if self.world.is_part:
                _arrange_first_ranks(layout, self.strategy)
            fleet.init(is_collective=True, strategy=self.strategy, log_level="ERROR")
            Mesh._fleet_layout = layout
        self.topology = topology = fleet.get_hybrid_communicate_group()
        self.data = topology.get_data_parallel_group() if layout.data > 1 else None
        self.sharding = topology.get_sharding_parallel_group() if layout.sharding > 1 else None
        self.tensor = topology.get_model_parallel_group() if layout.tensor > 1 else None
        if layout.pipeline > 1:
            span = layout.rank_at(0, layout.pipeline - 1, 0, 0)
            firsts = [rank for rank in everyone if layout.place(rank).is_first_stage]
            self.end_stages = own_group(self.world.rank, [[rank, rank + span] for rank in firsts])
        degree = self.rollout_place.tensor
        if degree == layout.tensor:
            self.rollout = self.tensor
        elif degree > 1:
            self.rollout = own_group(
                self.world.rank, [everyone[start : start + degree] for start in everyone[::degree]]
            )
        if layout.expert > 1:
            self._make_expert_groups()
        stages = topology.get_pipe_parallel_group() if layout.pipeline > 1 else None
        if not self.world.is_part:
            open_communicator(None)
        of_experts = self.expert, self._expert_data, self._expert_sharding
        for group in self.data, self.sharding, self.tensor, stages, self.end_stages, self.rollout, *of_experts:
            if group is not None:
                open_communicator(group)

    def _make_expert_groups(self) -> None:
        """Fleet's own topology for experts allows no data parallelism, and cuts its groups across the tensor ranks."""
        layout = self.layout

        def group_of_ranks_alike_in(features: Callable[[int, Seat], Hashable]) -> Any:
            members: dict[Hashable, list[int]] = {}
            for rank in range(layout.ranks):
                at, seat = layout.coordinates(rank), layout.seat(rank, of_experts=True)
                members.setdefault((at.stage, at.tensor, features(layout.expert_rank(rank), seat)), []).append(rank)
            return own_group(self.world.rank, members.values())

        self.expert = group_of_ranks_alike_in(lambda expert, seat: seat)
        self._expert_data = group_of_ranks_alike_in(lambda expert, seat: (expert, seat.sharding_rank))
        self._expert_sharding = group_of_ranks_alike_in(lambda expert, seat: (expert, seat.data_rank))
