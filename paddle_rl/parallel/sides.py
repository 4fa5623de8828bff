"""A job split in two: its first ranks train, and the others generate."""

import json
from typing import Any

import paddle.distributed as dist

from paddle_rl.parallel.world import Mesh, World, open_communicator, own_group


class Sides:
    """Each side is a world of its own. Orders go from the first trainer to every generating rank, between the hosts."""

    def __init__(self, job: World, rollout_ranks: int, rollout_tensor: int) -> None:
        """Collective over the job."""
        self.job, self._links, self._tensor = job, job.links, rollout_tensor
        self.trainers, self.generators = range(job.ranks - rollout_ranks), range(job.ranks - rollout_ranks, job.ranks)
        self.generates = job.rank in self.generators
        job.barrier()  # groups are made with a time-out
        with job.watchdog.watching("making the groups of the two sides"):
            open_communicator(None)
            group = own_group(job.rank, [self.trainers, self.generators])
            starts = self.generators[::rollout_tensor]
            self._tensor_group = own_group(job.rank, [range(start, start + rollout_tensor) for start in starts])
            for made in group, self._tensor_group:
                if made is not None:
                    open_communicator(made)
        self.world = job.part(self.generators if self.generates else self.trainers, group)
        Mesh._fleet_layout = None  # the same layout may have taken up a whole job

    def generating_mesh(self) -> Mesh:
        return Mesh.for_generation(self.world, self._tensor, self._tensor_group)

    def order(self, kind: str, **details: Any) -> None:
        """On the trainers. It does not wait."""
        if self.world.rank == 0:
            for rank in self.generators:
                self._links.send(rank, "order", json.dumps([kind, details]).encode())

    def next_order(self) -> tuple[str, dict[str, Any]]:
        kind, details = json.loads(self._links.receive(self.trainers[0], "order"))
        return kind, details

    def reply(self, common: Any, share: bytes) -> None:
        """On the generating ranks. Every trainer gets the first one's `common`, and each `share` goes to one."""
        self._links.send(self.trainers[self.world.rank % len(self.trainers)], "share", share)
        if self.world.rank == 0:
            message = json.dumps(common).encode()
            for rank in self.trainers:
                self._links.send(rank, "reply", message)

    def poll_reply(self, seconds: float) -> tuple[Any, list[bytes]] | None:
        """On a trainer: what is common, and its shares. None if there is no reply yet."""
        message = self._links.poll(self.generators[0], "reply", seconds)
        if message is None:
            return None
        senders = self.generators[self.world.rank :: len(self.trainers)]
        return json.loads(message), [self._links.receive(rank, "share") for rank in senders]

    def rejoin(self) -> None:
        """Collective over the job, so that a later run can make groups of any ranks.

        Paddle names a group by how many its process has made, and the trainers have made more.
        """
        Mesh._fleet_layout = None
        latest = dist.new_group([0]).id
        for _ in range(max(self.job.gather(latest)) - latest):
            dist.new_group([0])
