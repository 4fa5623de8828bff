"""Where a delta net's rows start from: nothing or their parent in a packed batch, and a cached state in generation."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_rl.kernels.plans import tree_nodes
from paddle_rl.kernels.portable.delta_rule import ChunkedScan, DeltaInputs, Scan, Segment, State, StateShape
from paddle_rl.kernels.selection import kernel
from paddle_rl.kernels.trials import Kernel
from paddle_rl.packing import PackedBatch
from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor

EMPTY_STATE = 0  # the slot of the cache that is never written


class Recurrence(Protocol):
    def __call__(self, number: int, shape: StateShape, inputs: DeltaInputs) -> Tensor:
        """[rows, heads × value_dim] of the model's delta net with that number."""


class PackedRecurrence:
    """A tree starts from an empty state, and a branch from its parent's."""

    def __init__(self, batch: PackedBatch) -> None:
        self._batch = batch
        self._scans: dict[tuple[Kernel, StateShape], Scan] = {}

    def __call__(self, number: int, shape: StateShape, inputs: DeltaInputs) -> Tensor:
        if paddle.is_grad_enabled() and not all(tensor.stop_gradient for tensor in inputs):
            return _RecomputedScan.apply(*inputs, self, shape)
        return self.scan(kernel("delta_scan", inputs.mixed), shape, inputs)

    def scan(self, implementation: Kernel, shape: StateShape, inputs: DeltaInputs) -> Tensor:
        if (implementation, shape) not in self._scans:
            self._scans[implementation, shape] = implementation(self._segments(), 1, shape)
        return self._scans[implementation, shape](inputs, shape.zeros(1), [])[0]

    def _segments(self) -> list[Segment]:
        segments: list[Segment] = []
        ending_at = {0: 0}  # by depth, the latest state there: in depth-first order, that of a node's parent
        for node in tree_nodes(self._batch):
            segments.append(Segment(node.start, node.end, ending_at[node.position]))
            ending_at[node.position + node.end - node.start] = len(segments)
        return segments


class _RecomputedScan(PyLayer):
    """Keeps only the inputs. The scan's own tensors are some thirty times as large, and exist for one layer at once."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.recurrence, ctx.shape = arguments
        ctx.save_for_backward(*tensors)
        ctx.frozen = [tensor.stop_gradient for tensor in tensors]
        return ctx.recurrence.scan(kernel("delta_scan", tensors[0]), ctx.shape, DeltaInputs(*tensors))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [tensor.detach() for tensor in ctx.saved_tensor()]
        for tensor, frozen in zip(tensors, ctx.frozen, strict=True):
            tensor.stop_gradient = frozen
        with paddle.enable_grad():
            output = ctx.recurrence.scan(ChunkedScan, ctx.shape, DeltaInputs(*tensors))
            paddle.autograd.backward([output], [grad])
        return tuple(tensor.grad for tensor in tensors)


class StateCache:
    """For each delta net, a state in every slot. It starts without slots."""

    def __init__(self, shapes: Sequence[StateShape]) -> None:
        self._shapes = shapes
        self.layers: list[State] = []

    def grow(self, slots: int) -> None:
        if not self.layers:
            self.layers = [shape.zeros(slots) for shape in self._shapes]
            return
        for number, (shape, stored) in enumerate(zip(self._shapes, self.layers, strict=True)):
            added = shape.zeros(slots - stored.memory.shape[0])
            self.layers[number] = State(*map(paddle.concat, zip(stored, added, strict=True)))

    def read(self, number: int, slots: Tensor) -> State:
        return State(*(paddle.gather(stored, slots) for stored in self.layers[number]))

    def write(self, number: int, slots: Tensor, state: State) -> None:
        for stored, new in zip(self.layers[number], state, strict=True):
            paddle.scatter_(stored, slots, new)

    def copy(self, source_of: Mapping[int, int]) -> None:
        """`source_of` has, for each slot to be written, the slot to read."""
        sources, targets = to_tensor(list(source_of.values()), "int64"), to_tensor(list(source_of), "int64")
        for number in range(len(self.layers)):
            self.write(number, targets, self.read(number, sources))

    def release(self) -> None:
        self.layers.clear()


class DecodingRecurrence:
    """One row for each of `slots`, whose states move on."""

    def __init__(self, cache: StateCache, slots: Ints) -> None:
        self._cache, self._slots = cache, slots
        self._steps: dict[StateShape, Kernel] = {}

    def __call__(self, number: int, shape: StateShape, inputs: DeltaInputs) -> Tensor:
        if shape not in self._steps:
            self._steps[shape] = kernel("delta_step", inputs.mixed)(self._slots, shape)
        return self._steps[shape](inputs, self._cache.layers[number])


class PrefillRecurrence:
    """Sequences of several rows. All states are read before any is written."""

    def __init__(self, cache: StateCache, sources: Sequence[int], targets: Sequence[Mapping[int, int]]) -> None:
        """For each sequence: the slot that it starts from, and by a number of rows, the slot for the state after them.

        The largest such number is its length. Where sequences write to the same slot, the last one counts.
        """
        self._cache, self._sources, self._given = cache, to_tensor(sources, "int64"), len(sources)
        self._segments: list[Segment] = []
        segment_of: dict[int, int] = {}  # by slot
        for sequence, own in enumerate(targets):
            first = start = self._segments[-1].end if self._segments else 0
            parent = sequence
            for rows, slot in sorted(own.items()):
                segment_of[slot] = len(self._segments)
                self._segments.append(Segment(start, first + rows, parent))
                start, parent = first + rows, self._given + segment_of[slot]
        self._targets, self._wanted = to_tensor(list(segment_of), "int64"), list(segment_of.values())
        self._scans: dict[StateShape, Scan] = {}

    def __call__(self, number: int, shape: StateShape, inputs: DeltaInputs) -> Tensor:
        if shape not in self._scans:
            self._scans[shape] = kernel("delta_scan", inputs.mixed)(self._segments, self._given, shape)
        output, states = self._scans[shape](inputs, self._cache.read(number, self._sources), self._wanted)
        assert states is not None
        self._cache.write(number, self._targets, states)
        return output
