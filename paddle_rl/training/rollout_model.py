"""The actor as the engine runs it."""

from collections.abc import Iterator
from contextlib import contextmanager

from paddle_rl.config.parallel import ParallelConfig
from paddle_rl.models.decoder import Decoder
from paddle_rl.models.loading import build_decoder, load_weights
from paddle_rl.models.spec import ModelSpec
from paddle_rl.parallel.layout import Layout
from paddle_rl.parallel.offload import OffloadedTensors, OffloadStore
from paddle_rl.parallel.phases import Phases
from paddle_rl.parallel.reshard import ReshardController
from paddle_rl.parallel.reshard_plan import ReshardPlan, plan_reshard
from paddle_rl.parallel.storage import numpy_dtype
from paddle_rl.training.plan import RolePlan
from paddle_rl.training.role import Role, RoleContext


def reshard_plan(spec: ModelSpec, layout: Layout, parallel: ParallelConfig, dtype: str) -> ReshardPlan:
    bucket = int(parallel.bucket_mb * 2**20) // numpy_dtype(dtype).itemsize
    return plan_reshard(spec.layouts, layout, parallel.rollout_degree, bucket, parallel.rollout_ranks)


def rollout_copy(actor: RolePlan, context: RoleContext) -> Decoder:
    """A decoder in the rollout layout. Frozen weights come from the files, so under LoRA only adapters travel."""
    mesh = context.mesh
    decoder = build_decoder(actor.spec, mesh.rollout_place, context.dtype, mesh.rollout, {})
    starting = actor.starting_weights(context.seed)
    for key in (key for key, layout in decoder.layouts.items() if not layout.trainable):
        mesh.world.watchdog.beat()
        load_weights(decoder, starting, [key])
    return decoder


class RolloutModel:
    """On ranks that also train: the very same weights if the layouts agree, and otherwise a passing copy."""

    def __init__(self, actor: Role, parallel: ParallelConfig, store: OffloadStore | None) -> None:
        mesh, spec = actor.mesh, actor.plan.spec
        self._actor, self.decoder = actor, actor.decoder
        self._controller: ReshardController | None = None
        self._probed = False
        if mesh.layout.serves_rollout(mesh.rollout_place.tensor):
            return
        self.decoder = decoder = rollout_copy(actor.plan, actor.context)
        kept = {key: decoder.weights[key] for key in spec.frozen_tensors(mesh.rollout_place)}
        self._frozen = OffloadedTensors(lambda: kept, store)
        self._frozen.park()
        plan = reshard_plan(spec, mesh.layout, parallel, actor.context.dtype)
        self._controller = ReshardController(plan, mesh.world, actor.shards, decoder.weights, decoder.layouts)

    @contextmanager
    def rollout_phase(self, phases: Phases) -> Iterator[None]:
        """Collective. Inside, `decoder` has the actor's present weights."""
        if self._controller is None:
            with phases("rollout"), self._actor.resident():
                yield
            return
        with phases("reshard"), self._actor.trained.resident():
            self._controller.fill()
        try:
            with phases("rollout"), self._frozen.resident():
                if not self._probed and self.decoder.needs_probe:  # its heads may be split otherwise than the actor's
                    self.decoder.probe_attention(None)
                self._probed = True
                yield
        finally:
            self._controller.free()
