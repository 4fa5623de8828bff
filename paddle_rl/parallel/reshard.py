"""The reshard controller: carries the trained weights into the rollout layout, a bucket at a time."""

from collections.abc import Mapping

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_rl.parallel.pieces import ParameterLayout
from paddle_rl.parallel.reshard_plan import Exchange, ReshardPlan, Transfer
from paddle_rl.parallel.shards import Shards
from paddle_rl.parallel.storage import adopt, read_piece, release, write_piece
from paddle_rl.parallel.world import World


def _turn(sender: int, receiver: int) -> tuple[int, int]:
    """A message's place in an order that all ranks follow.

    NCCL runs a batch of messages at once, but a plug-in runs them one by one, and there two ranks that both send first
    wait for ever. Pairs with the same XOR share no rank, so they still work side by side.
    """
    return sender ^ receiver, sender


class ReshardController:
    def __init__(
        self,
        plan: ReshardPlan,
        world: World,
        trained: Shards | None,
        rollout: Mapping[str, Tensor],
        layouts: Mapping[str, ParameterLayout],
    ) -> None:
        """A rank that only generates has no `trained`, and one that only trains has no `rollout` or `layouts`."""
        self.world, self.trained, self.layouts = world, trained, layouts
        self.rollout = {key: rollout[key] for key, layout in layouts.items() if layout.trainable}
        self.exchanges = plan.exchanges(world.rank)

    @paddle.no_grad()
    def fill(self) -> None:
        """Collective. Allocates the rollout copy and brings it up to date."""
        for parameter in self.rollout.values():
            adopt(parameter, paddle.zeros(parameter.shape, parameter.dtype))
        for exchange in self.exchanges:
            self.world.barrier()  # also keeps a sender from running buckets ahead
            self._run(exchange)

    def free(self) -> None:
        for parameter in self.rollout.values():
            release(parameter)

    def _run(self, exchange: Exchange) -> None:
        own = self.world.rank
        operations, arrivals = {}, []
        for ranks, transfers in exchange.sends:
            message = paddle.concat([self._read(transfer).flatten() for transfer in transfers])
            for rank in ranks:
                operations[_turn(own, rank)] = dist.P2POp(dist.isend, message, rank)
        for rank, transfers in exchange.receives:
            dtype = self.rollout[transfers[0].key].dtype
            message = paddle.empty([sum(transfer.target.size for transfer in transfers)], dtype)
            operations[_turn(rank, own)] = dist.P2POp(dist.irecv, message, rank)
            arrivals.append((message, transfers))
        if operations:
            for task in dist.batch_isend_irecv([operations[turn] for turn in sorted(operations)]):
                task.wait()
        for transfer in exchange.copies:
            self._write(transfer, self._read(transfer))
        for message, transfers in arrivals:
            start = 0
            for transfer in transfers:
                self._write(transfer, message[start : start + transfer.target.size])
                start += transfer.target.size

    def _read(self, transfer: Transfer) -> Tensor:
        assert self.trained is not None
        return read_piece(self.trained.storage(transfer.key), self.trained.layouts[transfer.key], transfer.source)

    def _write(self, transfer: Transfer, values: Tensor) -> None:
        write_piece(self.rollout[transfer.key], self.layouts[transfer.key], transfer.target, values)
