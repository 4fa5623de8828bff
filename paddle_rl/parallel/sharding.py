"""A model's weights and gradients across the data-parallel ranks: plain copies, or the three sharding stages.

The classes differ in where a parameter's weights, summed gradient and update live. The update and its clipping stay
with `training.optimizers`, because fleet's clipping norms are wrong in some combined layouts.

Stages 1 and 2 cut flat buckets as fleet's `FusedCommBuffer` does, but cannot use it. It refuses every device but GPU,
NPU and XPU, copies even the largest gradient into its buffer, cannot add up shards over micro-batches, and ties the
weights to one buffer for good, which loading and offloading replace.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from statistics import mode

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

from paddle_rl.device import current_device
from paddle_rl.kernels.cpu.memory import return_freed_memory
from paddle_rl.parallel.buckets import Bucket, make_bucket, plan_buckets
from paddle_rl.parallel.gradients import Finish, GradientBuffer, divert_gradients, sum_together
from paddle_rl.parallel.pieces import ParameterLayout
from paddle_rl.parallel.storage import adopt, dtype_name, flat_view, overwrite, release, unallocated_parameter
from paddle_rl.parallel.world import Copies

Parameters = Mapping[str, Tensor]
Layouts = Mapping[str, ParameterLayout]


class Sharding(ABC):
    """What a rank stores (`layouts`, `storage`), and the part of that which it updates (`owned`, `weight`)."""

    def __init__(self, model: nn.Layer, parameters: Parameters, layouts: Layouts, copies: Copies) -> None:
        self.parameters, self.layouts, self.copies = parameters, dict(layouts), copies
        self.trainable = [key for key, layout in layouts.items() if layout.trainable]
        self.owned = {key: layouts[key] for key in self.trainable}
        self.buckets: list[Bucket] = []

    def storage(self, key: str) -> Tensor:
        """The tensor that `layouts[key]` describes. Ask again after a forward pass."""
        return self.parameters[key]

    def weight(self, key: str) -> Tensor:
        """The weights that `owned[key]` describes."""
        return self.storage(key)

    def set_weight(self, key: str, values: Tensor) -> None:
        """Replace the weights that `owned[key]` describes. Other ranks get them in `finish_update`."""
        overwrite(self.weight(key), values)

    @abstractmethod
    def gradient(self, key: str) -> Tensor:
        """The float32 gradient that `owned[key]` describes, from `sum_gradients` until `finish_update`."""

    def expect_backward_passes(self, count: int) -> None:  # noqa: B027 - fleet's stage 3 need not know
        """Before an update's micro-batches. During the last, gradients are sent as soon as they are complete."""

    def finish_backward(self) -> None:  # noqa: B027
        """Collective. Call after the backward pass of every micro-batch."""

    @abstractmethod
    def sum_gradients(self) -> None:
        """Collective. Afterwards each owned gradient is the sum over all replicas."""

    @abstractmethod
    def finish_update(self) -> None:
        """Collective. Free the gradients, and bring every rank's weights up to date."""


class _Bucketed(Sharding):
    """Sends each bucket as soon as a backward pass has completed it, while the pass goes on.

    All ranks send the buckets from the last to the first, whatever gradients they get and in whatever order. A bucket
    that lacks a gradient waits for the end of the pass, and so do those before it.
    """

    def _buffer_gradients(self, buckets: list[Bucket]) -> None:
        self._buffers = [GradientBuffer(bucket, self.parameters) for bucket in buckets]
        self._buffer_of = {key: buffer for buffer in self._buffers for key in buffer.bucket.spans}
        self._unsent = list(self._buffers)
        self._passes_left = 0
        self._finish: Finish | None = None  # of the bucket that is on its way. Each one more would hold its memory
        for key in self.trainable:
            divert_gradients(self.parameters[key], key, self._receive, self._total)

    def expect_backward_passes(self, count: int) -> None:
        if len(self._unsent) < len(self._buffers):
            raise RuntimeError("Some gradients have been summed over the ranks, so no backward pass may add to them.")
        self._passes_left = count

    def finish_backward(self) -> None:
        self._passes_left -= 1
        for buffer in self._buffers:
            buffer.await_another_pass()

    @property
    def _sends_in_this_pass(self) -> bool:
        return self._passes_left == 1 and current_device().is_accelerator

    def _total(self, key: str) -> Tensor:
        return self._buffer_of[key].total(key)

    def _receive(self, key: str, gradient: Tensor | None) -> None:
        self._buffer_of[key].add(key, gradient)
        while self._sends_in_this_pass and self._unsent and self._unsent[-1].is_complete:
            self._send(self._unsent.pop())

    def _send(self, buffer: GradientBuffer) -> None:
        self._wait()
        self._finish = self._start_sending(buffer)
        if not current_device().is_accelerator:
            self._wait()

    def _wait(self) -> None:
        finish, self._finish = self._finish, None
        if finish:
            finish()

    def _send_the_rest(self) -> None:
        if not current_device().is_accelerator and not self._sends_in_this_pass:
            # None has gone yet. The smallest goes first: each buffer that is freed makes room for the next shard.
            self._unsent.sort(key=lambda buffer: -buffer.bucket.size)
        while self._unsent:
            self._send(self._unsent.pop())
        self._wait()
        self._unsent = list(self._buffers)

    @abstractmethod
    def _start_sending(self, buffer: GradientBuffer) -> Finish | None: ...


class Unsharded(_Bucketed):
    """No sharding: every rank holds and updates everything."""

    def __init__(self, model: nn.Layer, parameters: Parameters, layouts: Layouts, copies: Copies) -> None:
        super().__init__(model, parameters, layouts, copies)
        sizes = {key: layouts[key].size for key in self.trainable}
        self.buckets = plan_buckets(sizes, shards=1)
        buffered = self.buckets
        if copies.data is None:  # nothing travels, so no gradient is worth copying into a larger buffer
            buffered = [make_bucket({key: size}, shards=1) for key, size in sizes.items()]
        self._buffer_gradients(buffered)

    def gradient(self, key: str) -> Tensor:
        return self.parameters[key].main_grad

    def sum_gradients(self) -> None:
        self._send_the_rest()

    def finish_update(self) -> None:
        for buffer in self._buffers:
            buffer.free()

    def _start_sending(self, buffer: GradientBuffer) -> Finish | None:
        buffer.flat()  # zeros, if it has had no gradient
        return None if self.copies.data is None else buffer.all_reduce(self.copies.data)


class ShardedOptimizerState(_Bucketed):
    """Stage 1: each rank updates its shard of every bucket, and receives that shard's gradient once per update."""

    def __init__(self, model: nn.Layer, parameters: Parameters, layouts: Layouts, copies: Copies) -> None:
        super().__init__(model, parameters, layouts, copies)
        dtypes = {key: dtype_name(parameters[key]) for key in self.trainable}
        self.buckets = plan_sharded_buckets(layouts, copies.seat.sharding, dtypes)
        self.owned = owned_layouts(layouts, self.buckets, copies.seat.sharding_rank)
        self._shards: dict[GradientBuffer, Tensor] = {}  # this rank's part of each sum over the sharding ranks
        self._gradients: dict[str, Tensor] = {}  # views of the shards
        self._buffer_gradients(self.buckets)

    def weight(self, key: str) -> Tensor:
        flat = self.owned[key].flat
        assert flat is not None
        return flat_view(self.parameters[key], flat)

    def gradient(self, key: str) -> Tensor:
        return self._gradients[key]

    @paddle.no_grad()
    def sum_gradients(self) -> None:
        self._reduce_remaining()
        for buffer in self._buffers:
            shard = self._shard(buffer)
            if self.copies.data is not None:
                dist.all_reduce(shard, group=self.copies.data)
            for key, part in buffer.bucket.slices(self.copies.seat.sharding_rank).items():
                self._gradients[key] = flat_view(shard, part.in_shard)

    @paddle.no_grad()
    def finish_update(self) -> None:
        self._shards.clear()
        self._gradients.clear()
        for bucket in self.buckets:
            self._gather_weights(bucket)
        if not current_device().is_accelerator:
            return_freed_memory()  # buckets leave holes that the largest gradients of the next pass do not fit

    def _reduce_remaining(self) -> None:
        self._send_the_rest()

    def _start_sending(self, buffer: GradientBuffer) -> Finish | None:
        return buffer.reduce_scatter(self._shard(buffer), self.copies.sharding)

    def _shard(self, buffer: GradientBuffer) -> Tensor:
        if buffer not in self._shards:
            self._shards[buffer] = paddle.zeros([buffer.bucket.shard_size], "float32")
        return self._shards[buffer]

    def _gather_weights(self, bucket: Bucket) -> None:
        """Make the bucket's parameters views of one new buffer, which holds every rank's shard."""
        parameters = {key: self.parameters[key] for key in bucket.spans}
        (dtype,) = {parameter.dtype for parameter in parameters.values()}
        shard = paddle.zeros([bucket.shard_size], dtype)
        for key, part in bucket.slices(self.copies.seat.sharding_rank).items():
            overwrite(flat_view(shard, part.in_shard), flat_view(parameters[key], part.in_tensor))
        for parameter in parameters.values():
            release(parameter)
        gathered = paddle.empty([bucket.size], dtype)
        dist.stream.all_gather(gathered, shard, group=self.copies.sharding)
        for key, span in bucket.spans.items():
            adopt(parameters[key], flat_view(gathered, span))


class ShardedGradients(ShardedOptimizerState):
    """Stage 2: every backward pass sends every bucket."""

    @property
    def _sends_in_this_pass(self) -> bool:
        return True

    @paddle.no_grad()
    def finish_backward(self) -> None:
        self._send_the_rest()

    def _reduce_remaining(self) -> None:
        if len(self._unsent) < len(self._buffers) or not all(buffer.is_empty for buffer in self._buffers):
            raise RuntimeError("Under sharding stage 2, finish_backward must follow every backward pass.")


def plan_sharded_buckets(layouts: Layouts, shards: int, dtypes: Mapping[str, str] | None = None) -> list[Bucket]:
    """The buckets of stages 1 and 2. `dtypes` are those of the trained weights, in case they differ."""
    sizes = {key: layout.size for key, layout in layouts.items() if layout.trainable}
    # The first and the last pipeline stage both hold a tied embedding, and must cut it at the same places.
    alone = {key for key in sizes if "embed_tokens" in key}
    if dtypes:  # a buffer of weights has one dtype
        usual = mode(dtypes.values())
        alone |= {key for key, dtype in dtypes.items() if dtype != usual}
    return plan_buckets(sizes, shards, alone)


def owned_layouts(layouts: Layouts, buckets: list[Bucket], rank: int) -> dict[str, ParameterLayout]:
    """The flat slices that a sharding rank updates under stages 1 and 2, without those that hold only padding."""
    owned = {}
    for bucket in buckets:
        for key, part in bucket.slices(rank).items():
            layout = layouts[key].flattened(part.in_tensor)
            if layout.pieces:
                owned[key] = layout
    return owned


class ShardedWeights(Sharding):
    """Stage 3: each rank stores a flat slice of every parameter, and fleet gathers a layer while it runs."""

    def __init__(self, model: nn.Layer, parameters: Parameters, layouts: Layouts, copies: Copies) -> None:
        super().__init__(model, parameters, layouts, copies)
        self.layouts = {key: one.flattened(copies.seat.flat_range(one.size)) for key, one in layouts.items()}
        self.owned = {key: self.layouts[key] for key in self.trainable}
        self.buckets = plan_buckets({key: layout.size for key, layout in self.owned.items()}, shards=1)
        if any(parameters[key].dtype != paddle.float32 for key in self.trainable):
            for parameter in parameters.values():  # fleet wants it on all or none, frozen and float32 ones too
                parameter.main_grad = None
            for key in self.trainable:
                divert_gradients(parameters[key], key, self._add_to_main_grad)
        device = current_device()
        self._fleet = _Stage3(
            model,
            paddle.optimizer.SGD(parameters=list(parameters.values())),  # fleet wants one, but it never steps
            copies.sharding,
            device=device.kind if device.is_accelerator else "gpu",  # fleet knows no CPU ranks
            segment_size=0,
            pretrain_sync_models=False,
            sync_comm=True,  # prefetching assumes one fixed order of layers, which tying, recomputation and 1F1B break
        )

    def storage(self, key: str) -> Tensor:
        return self.parameters[key].fw_storage

    def gradient(self, key: str) -> Tensor:
        return self.parameters[key].bw_storage

    def sum_gradients(self) -> None:
        for key, layout in self.owned.items():
            if self.gradient(key) is None:
                self.parameters[key].bw_storage = paddle.zeros(layout.stored_shape, "float32")
            self.gradient(key).scale_(self.copies.seat.sharding)  # fleet has averaged it
        if self.copies.data is None:
            return
        for bucket in self.buckets:
            gradients = [self.gradient(key) for key in bucket.spans]
            for gradient, total in zip(gradients, sum_together(gradients, self.copies.data), strict=True):
                overwrite(gradient, total)

    def finish_update(self) -> None:
        for key in self.trainable:
            self.parameters[key].bw_storage = None

    def _add_to_main_grad(self, key: str, gradient: Tensor | None) -> None:
        parameter = self.parameters[key]
        if parameter.main_grad is None:
            parameter.main_grad = gradient
        else:
            parameter.main_grad.add_(gradient)


class _Stage3(GroupShardedStage3):
    def _param2align(self, parameter: Tensor) -> int:
        """No padding beyond `Layout.flat_range`'s."""
        return 0

    def _param_storage(self, parameter: Tensor, buffer_size: int) -> None:
        """Start with an empty slice: fleet would cut it from a whole parameter, which no rank has loaded."""
        length = buffer_size // self._group.nranks
        parameter.fw_storage = unallocated_parameter((length,), parameter.dtype, trainable=False)
        parameter.status = "part"


STAGES: dict[int, type[Sharding]] = {0: Unsharded, 1: ShardedOptimizerState, 2: ShardedGradients, 3: ShardedWeights}
