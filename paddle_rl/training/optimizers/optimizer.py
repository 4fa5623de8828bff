"""One optimiser over some of a role's parameters: its state, master weights and share of a checkpoint."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl import kernels
from paddle_rl.config.optimizer import OptimizerConfig
from paddle_rl.parallel.offload import OffloadedTensors, OffloadStore
from paddle_rl.parallel.pieces import ParameterLayout
from paddle_rl.parallel.storage import from_numpy, read_piece, to_numpy
from paddle_rl.training.optimizers import make_rule
from paddle_rl.training.optimizers.owned import OwnedBucket, OwnedTensor
from paddle_rl.training.role import Role
from paddle_rl.weights.checkpoint import Entry, RoleCheckpoint

MASTER = "master"  # a 16-bit weight's float32 value, without which small updates would be rounded away


class Optimizer:
    """It keeps state for the slices that this rank owns. With a `store`, one slice's at a time visits the device."""

    def __init__(
        self,
        role: Role,
        keys: Collection[str],
        config: OptimizerConfig,
        *,
        saved: RoleCheckpoint | None = None,
        updates: int = 0,
        store: OffloadStore | None = None,
    ) -> None:
        """`updates` were made before `saved` was written; with 0 the state starts afresh."""
        self.role, self.config, self.updates = role, config, updates
        self._keys, self._rule = frozenset(keys), make_rule(config)
        self._owned = {key: layout for key, layout in role.shards.owned.items() if key in self._keys}
        self._states: dict[str, _State] = {}
        self._masters: dict[str, _State] = {}  # none in float32, where a weight is its own master
        weights = saved or role.plan.starting_weights(role.context.seed)
        for key, layout in self._owned.items():
            role.mesh.world.watchdog.beat()
            self._states[key] = _State(self._initial_slots(layout, saved if updates else None), store)
            if role.decoder.weights[key].dtype != paddle.float32:
                self._masters[key] = _State({MASTER: from_numpy(layout.assemble(weights, np.float32))}, store)

    def _initial_slots(self, layout: ParameterLayout, saved: RoleCheckpoint | None) -> dict[str, Tensor]:
        slots = {}
        for slot, shape in self._rule.slots(layout).items():
            if saved:
                slots[slot] = from_numpy(self._rule.slot_layout(layout, slot).assemble(saved, np.float32, f"{slot}/"))
            else:
                slots[slot] = paddle.zeros(shape, "float32")
        return slots

    def state_tensors(self) -> list[Tensor]:
        """The moments and master weights that this rank holds."""
        states = [*self._states.values(), *self._masters.values()]
        return [tensor for state in states for tensor in state.tensors.values()]

    def gradient_norm(self) -> float:
        """Collective. The norm of the summed gradient as it is stored, with every weight counted exactly once."""
        squares: list[Tensor] = []
        for key, layout in self._of_first_replica().items():
            squares += map(kernels.sum_of_squares, _counted_parts(self.role.shards.gradient(key), layout))
        own = paddle.stack(squares).numpy().astype(np.float64).sum() if squares else 0.0
        return float(np.sqrt(self.role.mesh.world.sum(np.array([own])).item()))

    def _of_first_replica(self) -> dict[str, ParameterLayout]:
        """What this rank owns, without the tensors of which another data-parallel rank has the first copy."""
        return {key: one for key, one in self._owned.items() if self.role.shards.copies(key).seat.data_rank == 0}

    @paddle.no_grad()
    def step(self, learning_rate: float, gradient_scale: float) -> None:
        """Collective."""
        self.updates += 1
        for bucket in self.role.shards.buckets:
            keys = [key for key in bucket.spans if key in self._keys]
            if keys:
                owned = self._owned_part(keys)
                self._rule.update(owned, lr=learning_rate, step=self.updates, grad_scale=gradient_scale)

    def _owned_part(self, keys: Sequence[str]) -> OwnedBucket:
        shards, mesh = self.role.shards, self.role.mesh
        tensors = [
            OwnedTensor(self._owned[key], shards.gradient(key), partial(self._weight, key), self._states[key].changing)
            for key in keys
            if key in self._owned
        ]
        whole_shapes = {piece.name: piece.whole for key in keys for piece in self.role.decoder.layouts[key].pieces}
        groups = mesh.tensor, shards.copies(keys[0]).sharding
        return OwnedBucket(tensors, whole_shapes, [group for group in groups if group is not None])

    @contextmanager
    def _weight(self, key: str) -> Iterator[Tensor]:
        """Lend the float32 weight, and then give the model its new value."""
        shards = self.role.shards
        weight = shards.weight(key)
        if key in self._masters:
            with self._masters[key].changing() as master:
                yield master[MASTER]
                shards.set_weight(key, master[MASTER].astype(weight.dtype))
        else:
            yield weight
            shards.set_weight(key, weight)  # a device that lacks an in-place kernel has moved it to other memory

    def entries(self, *, with_state: bool) -> Iterator[Entry]:
        """This rank's share of a checkpoint. The role must be resident while they are read."""
        for key, layout in self._of_first_replica().items():
            yield Entry(key, "", layout, partial(self._read, key, MASTER))
            if with_state:
                for slot in self._rule.slots(layout):
                    yield Entry(key, f"{slot}/", self._rule.slot_layout(layout, slot), partial(self._read, key, slot))

    def _read(self, key: str, slot: str) -> np.ndarray:
        with self.role.mesh.world.watchdog.watching("in the save phase"):
            if slot != MASTER:
                return self._states[key].read(slot)
            if key in self._masters:
                return self._masters[key].read(MASTER)
            return to_numpy(self.role.shards.weight(key))


class _State:
    """Tensors of the optimiser that are offloaded together."""

    def __init__(self, tensors: dict[str, Tensor], store: OffloadStore | None) -> None:
        self.tensors = tensors
        self._offloaded = OffloadedTensors(lambda: tensors, store)
        self._offloaded.park()

    @contextmanager
    def changing(self) -> Iterator[dict[str, Tensor]]:
        with self._offloaded.resident(changes=True):
            yield self.tensors

    def read(self, name: str) -> np.ndarray:
        with self._offloaded.resident():
            return to_numpy(self.tensors[name])


def _counted_parts(gradient: Tensor, layout: ParameterLayout) -> list[Tensor]:
    """The parts of a gradient that no other rank counts."""
    if all(piece.counted for piece in layout.pieces):
        return [gradient]
    return [read_piece(gradient, layout, piece) for piece in layout.pieces if piece.counted]
