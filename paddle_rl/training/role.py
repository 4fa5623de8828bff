"""A model in one of its roles: loaded into a layout, offloaded between its phases, and run on packed batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl.kernels import Divergence
from paddle_rl.models.decoder import OutputOptions, Outputs
from paddle_rl.models.loading import build_decoder, load_weights
from paddle_rl.models.routing import Routing
from paddle_rl.packing import Item, PackedBatch, filler_batch, pack
from paddle_rl.parallel.balance import ItemSize, Replica, assign_replicas, replicas_of
from paddle_rl.parallel.offload import OffloadedTensors, OffloadStore
from paddle_rl.parallel.pieces import ParameterLayout, WeightSource
from paddle_rl.parallel.pipeline import run_micro_batches
from paddle_rl.parallel.shards import Shards
from paddle_rl.parallel.storage import adopt, dtype_name, from_numpy, numpy_dtype, shaped_view, to_numpy
from paddle_rl.parallel.world import Mesh
from paddle_rl.records import Floats
from paddle_rl.training.expert_load import ExpertLoad
from paddle_rl.training.plan import RolePlan
from paddle_rl.weights.checkpoint import Entry

TokenOutput = Literal["logprobs", "values"]
# (which items a micro-batch holds, the outputs for their trained tokens) → its loss, if there is to be a backward pass
Visit = Callable[[Sequence[int], Outputs], Tensor | None]


@dataclass(frozen=True)
class RoleContext:
    """What all roles of a run have in common."""

    mesh: Mesh
    dtype: str
    micro_batch_tokens: int
    seed: int = 0


class Role:
    def __init__(
        self,
        plan: RolePlan,
        context: RoleContext,
        *,
        trained_weights: WeightSource | None = None,
        store: OffloadStore | None = None,
        shares_weights_with: "Role | None" = None,
    ) -> None:
        """Load the role. `trained_weights` replace the starting ones that train.

        Tensors that `shares_weights_with` holds frozen with the same values are used as they are, to save memory.
        """
        self.plan, self.context = plan, context
        self.mesh = mesh = context.mesh if plan.split else Mesh(context.mesh.world)
        self._replicas = replicas_of(mesh.layout)
        self.replica = self._replicas[mesh.replica]
        borrowed = shares_weights_with.tensors_shared_with(plan) if shares_weights_with else {}
        self._borrowed_from = shares_weights_with.frozen if shares_weights_with and borrowed else None
        self.decoder = decoder = build_decoder(plan.spec, mesh.place, context.dtype, mesh.tensor, borrowed, mesh.expert)
        stage = mesh.layout.sharding_stage
        is_frozen = not any(layout.trainable for layout in decoder.layouts.values())
        if is_frozen and (stage != 3 or plan.spec.quantization):
            stage = 0  # it has no gradients or optimiser state to shard, and packed weights cannot be
        self.shards = Shards(decoder, decoder.weights, decoder.layouts, mesh, sharded=stage > 0)
        self.expert_load = ExpertLoad(decoder.architecture)
        self._flat = stage == 3

        trainable = self.shards.trainable
        frozen = [key for key in decoder.weights if key not in trainable and key not in decoder.borrowed]
        starting = plan.starting_weights(context.seed)
        self._load(starting, frozen)
        self._load(trained_weights or starting, trainable)
        self.frozen: OffloadedTensors = OffloadedTensors(
            lambda: {key: self.shards.storage(key) for key in frozen}, store
        )
        self.trained = OffloadedTensors(lambda: {key: self.shards.storage(key) for key in trainable}, store)
        if decoder.needs_probe:
            self._probe_attention()
        self.frozen.park()
        self.trained.park()

    def _load(self, source: WeightSource, keys: Sequence[str]) -> None:
        for key in keys:
            self.mesh.world.watchdog.beat()
            if self._flat:
                values = self.shards.layouts[key].assemble(source, numpy_dtype(dtype_name(self.decoder.weights[key])))
                adopt(self.shards.storage(key), from_numpy(values))
            elif key in self.decoder.layouts:
                load_weights(self.decoder, source, [key])

    def _probe_attention(self) -> None:
        """Collective. Every replica makes the same pass."""

        def stage(number: int, received: Tensor | None) -> Tensor:
            hidden = self.decoder.probe_attention(received)
            return paddle.zeros([]) if self.mesh.place.is_last_stage else hidden

        with self._borrowed_from.resident() if self._borrowed_from else nullcontext():
            run_micro_batches(self.mesh, stage, 1, backward=False)

    def tensors_shared_with(self, other: RolePlan) -> dict[str, Tensor]:
        """The tensors that `other` would load with the same values, where neither role changes them."""
        if other.folder.path != self.plan.folder.path or self._flat:
            return {}
        return {key: self.decoder.weights[key] for key in self.plan.spec.shared_tensors(other.spec, self.mesh.place)}

    @contextmanager
    def resident(self, *, changes: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            if self._borrowed_from:
                stack.enter_context(self._borrowed_from.resident())
            stack.enter_context(self.frozen.resident())
            stack.enter_context(self.trained.resident(changes=changes))
            yield

    @contextmanager
    def holding(self, other: WeightSource) -> Iterator[None]:
        """Inside, the role computes with `other` in place of the weights that train. It must not be updated there."""
        storage = self.shards.storage
        with self.trained.resident():
            own = {key: shaped_view(storage(key), storage(key).shape) for key in self.shards.trainable}
            try:
                self._load(other, self.shards.trainable)
                yield
            finally:
                for key, values in own.items():
                    adopt(storage(key), values)

    def trained_entries(self) -> Iterator[Entry]:
        """This rank's share of the weights that train, as the role computes with them. They must be resident."""
        layouts = {}
        for key in self.shards.trainable:
            seat, layout = self.shards.copies(key).seat, self.shards.layouts[key]
            if seat.data_rank == 0 and (layout.flat is not None or seat.sharding_rank == 0):
                layouts[key] = layout
        yield from weight_entries(layouts, self.shards.storage)

    @property
    def is_actor(self) -> bool:
        return self.plan.name == "actor"

    @property
    def is_mixture(self) -> bool:
        return self.decoder.architecture.mixture is not None

    @property
    def reports(self) -> bool:
        """Whether this is the one rank of its replica whose outputs count."""
        return self.replica.reporting_rank == self.mesh.world.rank

    def assign(self, sizes: Sequence[ItemSize]) -> list[Replica]:
        """The replica that is to run each item. Every rank gets the same answer."""
        budget, attention_cost = self.context.micro_batch_tokens, self.decoder.architecture.attention_cost
        return [self._replicas[one] for one in assign_replicas(sizes, len(self._replicas), budget, attention_cost)]

    def run(
        self,
        items: Sequence[Item],
        options: OutputOptions,
        visit: Visit,
        *,
        backward: bool,
        dropout_key: Sequence[int] = (),
        divergence_of: Callable[[Sequence[int]], Divergence] | None = None,
    ) -> None:
        """Collective. Run this replica's items in micro-batches.

        `visit` and `divergence_of` are given each one's items, on the ranks of the last stage. With `backward`, these
        are all the items of an update.
        """
        mesh, decoder = self.mesh, self.decoder
        batches = self._micro_batches(items)

        def stage(number: int, received: Tensor | None) -> Tensor:
            mesh.world.watchdog.beat()
            batch, seed = batches[number], None
            if dropout_key:
                seed = int(np.random.default_rng([*dropout_key, mesh.replica, number]).integers(2**31))
            routing, recomputed = Routing(batch.routes), backward and self.plan.recompute
            rows, targets, read = batch.target_rows, batch.targets, None
            if not batch.members:  # filler, which runs the heads on one row to take part in their collectives
                rows = targets = np.zeros(1, np.int64)
            if decoder.can_drop_rows(seed):  # most of a prompt's rows predict nothing that is trained
                read, rows = np.unique(rows, return_inverse=True)
            hidden = decoder(batch, received, recomputed=recomputed, dropout_seed=seed, routing=routing, rows=read)
            if backward and mesh.place.tensor_rank == 0 and self.is_actor:
                self.expert_load.add(routing, batch.target_rows)
            if not mesh.place.is_last_stage:
                return hidden
            wanted = replace(options, divergence=divergence_of(batch.members)) if divergence_of else options
            outputs, zero = _join_outputs(decoder.outputs(hidden, rows, targets, wanted))
            loss = visit(batch.members, outputs) if batch.members else None
            return zero if loss is None else loss + zero

        if backward:
            self.shards.expect_backward_passes(len(batches))
        run_micro_batches(mesh, stage, len(batches), backward=backward, after_backward=self.shards.finish_backward)

    def _micro_batches(self, items: Sequence[Item]) -> list[PackedBatch]:
        """Collective. Filler makes them equal in number on all ranks, which must enter collectives equally often."""
        layout, window = self.mesh.layout, self.decoder.architecture.smallest_window
        row_multiple = layout.tensor if layout.sequence_parallel else 1
        # Only the actor drew the samples. The reference and the critic choose their own experts.
        budget = self.context.micro_batch_tokens
        batches = pack(items, budget, window=window, row_multiple=row_multiple, replay=self.is_actor)
        most = max(self.mesh.world.gather(len(batches)))
        return batches + [filler_batch(row_multiple) for _ in range(most - len(batches))]

    def per_token(self, items: Sequence[Item], output: TokenOutput, temperature: float = 1.0) -> dict[int, Floats]:
        """Collective. On the last stage, the output for each trained token of each item, by the item's place."""
        options = OutputOptions(logprobs=output == "logprobs", temperature=temperature, values=output == "values")
        results: dict[int, Floats] = {}

        def collect(members: Sequence[int], outputs: Outputs) -> None:
            results.update(by_member(items, members, getattr(outputs, output)))

        with self.resident():
            self.run(items, options, collect, backward=False)
        return results


def weight_entries(layouts: Mapping[str, ParameterLayout], tensor_of: Callable[[str], Tensor]) -> list[Entry]:
    def read(key: str) -> np.ndarray:
        return to_numpy(tensor_of(key)).astype(np.float32, copy=False)

    return [Entry(key, "", layout, partial(read, key)) for key, layout in layouts.items()]


def by_member(items: Sequence[Item], members: Sequence[int], numbers: Tensor) -> dict[int, Floats]:
    """Split a micro-batch's numbers, one for each trained token, among its members."""
    counts = [sum(int(path.train_mask.sum()) for path in items[member]) for member in members]
    return dict(zip(members, np.split(numbers.numpy(), np.cumsum(counts)[:-1]), strict=True))


def _join_outputs(outputs: Outputs) -> tuple[Outputs, Tensor]:
    """Pass the outputs through one node of the graph. Returns them, and a zero that depends on all of them.

    With that zero added to the loss, every rank's backward pass visits every head, and in the same order, whichever
    outputs its loss uses. Sharded and split layers run collectives there, so the ranks must agree.
    """
    traced = {name: one for name, one in vars(outputs).items() if one is not None and not one.stop_gradient}
    if not traced or not paddle.is_grad_enabled():
        return outputs, paddle.zeros([])
    joined = paddle.stack(list(traced.values()))  # [outputs, targets]
    return replace(outputs, **dict(zip(traced, joined.unbind(), strict=True))), 0.0 * joined.sum()
