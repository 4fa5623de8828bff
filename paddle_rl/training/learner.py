"""From a role's local gradients to its updated weights."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_rl.config.optimizer import OptimizerConfig
from paddle_rl.parallel.gradients import sum_together
from paddle_rl.parallel.offload import OffloadStore
from paddle_rl.parallel.storage import read_piece, write_piece
from paddle_rl.training.optimizers.optimizer import Optimizer
from paddle_rl.training.role import Role
from paddle_rl.weights.checkpoint import Entry, RoleCheckpoint
from paddle_rl.weights.names import EMBEDDING, VALUE_BIAS, VALUE_WEIGHT

logger = logging.getLogger(__name__)

FIRST_LOSS_SCALE = 2.0**14
UPDATES_BEFORE_DOUBLING = 200


class Learner:
    """A trained role with its optimisers, named "actor" and "critic". A value head on the actor gives it both."""

    def __init__(
        self,
        role: Role,
        settings: Mapping[str, OptimizerConfig],
        saved: RoleCheckpoint | None = None,
        store: OffloadStore | None = None,
    ) -> None:
        self.role, self._scales_loss = role, role.context.dtype == "float16"
        state = saved.state if saved else {}
        self.loss_scale = 1.0
        if self._scales_loss:
            self.loss_scale = state.get("loss_scale") or FIRST_LOSS_SCALE
        self._clean_updates: int = state.get("clean_updates", 0)
        self.failures_in_a_row = 0
        self.changes = 0  # updates begun, by which the loop knows whether the weights are still a whole step's
        self.optimizers: dict[str, Optimizer] = {}
        for name, keys in _keys_by_optimizer(role.shards.trainable, settings).items():
            config, before = settings[name], state.get("optimizers", {}).get(name, {})
            updates = 0
            if before.get("name") == config.name:
                updates = before["updates"]
            elif saved:
                logger.warning("The checkpoint has no %s state for the %s, so that starts afresh.", config.name, name)
            self.optimizers[name] = Optimizer(role, keys, config, saved=saved, updates=updates, store=store)

    def apply_gradients(self, learning_rates: Mapping[str, float]) -> dict[str, float] | None:
        """Collective. Steps the named optimisers and returns their gradient norms, or None if one was not finite."""
        shards = self.role.shards
        shards.sum_gradients()
        for bucket in shards.buckets:
            self._sum_partial_gradients([key for key in bucket.spans if key in shards.owned])
        self._sum_tied_gradients()
        self._drop_held_gradients()
        scale = 1 / self.loss_scale
        norms = {name: self.optimizers[name].gradient_norm() * scale for name in learning_rates}
        finite = all(map(math.isfinite, norms.values()))
        self.changes += 1
        if finite:
            for name, norm in norms.items():
                optimizer = self.optimizers[name]
                optimizer.step(learning_rates[name], scale * _clipping(norm, optimizer.config.max_grad_norm))
        shards.finish_update()
        if not finite:
            self._note_skipped_update()
            return None
        self._note_clean_update()
        return norms

    @paddle.no_grad()
    def _sum_partial_gradients(self, keys: Sequence[str]) -> None:
        """Collective. Complete the gradients of the weights of which several tensor ranks hold a copy."""
        shards = self.role.shards
        pieces = [(key, piece) for key in keys for piece in shards.owned[key].pieces if piece.partial]
        if not pieces:
            return
        widened = []
        for key, piece in pieces:
            # At full width, ranks that hold other columns (another KV head) add nothing to ours.
            _, width = piece.whole
            margins = [0, 0, piece.columns.start, width - piece.columns.stop]
            own = read_piece(shards.gradient(key), shards.owned[key], piece)
            widened.append(paddle.nn.functional.pad(own, margins))
        for (key, piece), total in zip(pieces, sum_together(widened, self.role.mesh.tensor), strict=True):
            own = total[:, piece.columns.start : piece.columns.stop].contiguous()
            write_piece(shards.gradient(key), shards.owned[key], piece, own)

    def _sum_tied_gradients(self) -> None:
        """Collective. Add up what the first and the last pipeline stage have computed for a tied embedding."""
        mesh, shards, spec = self.role.mesh, self.role.shards, self.role.plan.spec
        if mesh.end_stages is not None and spec.lm_head and spec.architecture.tied and EMBEDDING in shards.owned:
            dist.all_reduce(shards.gradient(EMBEDDING), group=mesh.end_stages)

    @paddle.no_grad()
    def _drop_held_gradients(self) -> None:
        """Zero the gradients of the biases that must stay as they are. They have no weight decay to move them."""
        shards, spec = self.role.shards, self.role.plan.spec
        for key, layout in shards.owned.items():
            for piece in layout.pieces:
                if spec.is_held(piece.name):
                    write_piece(shards.gradient(key), layout, piece, paddle.zeros([piece.size], "float32"))

    def _note_clean_update(self) -> None:
        self._clean_updates += 1
        self.failures_in_a_row = 0
        if self._scales_loss and self._clean_updates % UPDATES_BEFORE_DOUBLING == 0:
            self.loss_scale *= 2

    def _note_skipped_update(self) -> None:
        self._clean_updates = 0
        if self.loss_scale > 1:
            self.loss_scale /= 2
            logger.info("A float16 gradient overflowed: update skipped, loss scale now %g.", self.loss_scale)
        else:
            self.failures_in_a_row += 1
            logger.warning("The %s's gradient is not finite, so this update is skipped.", self.role.plan.name)

    def entries(self, *, with_state: bool) -> Iterator[Entry]:
        for optimizer in self.optimizers.values():
            yield from optimizer.entries(with_state=with_state)

    def state(self, *, with_state: bool) -> dict[str, Any]:
        optimizers = {name: {"name": one.config.name, "updates": one.updates} for name, one in self.optimizers.items()}
        return {
            "loss_scale": self.loss_scale if self._scales_loss else None,
            "clean_updates": self._clean_updates,
            "optimizers": optimizers if with_state else {},
        }


def _keys_by_optimizer(trainable: list[str], names: Collection[str]) -> dict[str, list[str]]:
    """The tensors that each optimiser updates. Where a role has both, the critic's has the value head."""
    if len(names) == 1:
        return dict.fromkeys(names, trainable)
    value_head = [key for key in trainable if key in (VALUE_WEIGHT, VALUE_BIAS)]
    return {"actor": [key for key in trainable if key not in value_head], "critic": value_head}


def _clipping(norm: float, limit: float | None) -> float:
    """The factor that brings a gradient's norm down to `limit`."""
    if limit is None or norm <= limit:
        return 1.0
    return limit / norm
