"""All of a model's tensors across the replicas. Under expert parallelism, the experts have a sharding of their own."""

from collections.abc import Collection, Iterator

from paddle import Tensor, nn

from paddle_rl.parallel.sharding import STAGES, Layouts, Parameters, Sharding
from paddle_rl.parallel.world import Copies, Mesh


class Shards:
    """Its members mean what those of a `Sharding` do."""

    def __init__(self, model: nn.Layer, parameters: Parameters, layouts: Layouts, mesh: Mesh, *, sharded: bool) -> None:
        """Unless it is `sharded`, each rank keeps its tensors whole, whatever the layout's stage."""
        of_experts = {key: layout for key, layout in layouts.items() if layout.of_experts and mesh.expert is not None}
        others = {key: layout for key, layout in layouts.items() if key not in of_experts}
        self._parts: list[Sharding] = []
        for own in filter(None, (others, of_experts)):
            copies = mesh.copies(of_experts=own is of_experts)
            tensors = {key: parameters[key] for key in own}
            layers = nn.LayerList(list(_layers_with(model, set(map(id, tensors.values()))))) if of_experts else model
            self._parts.append(STAGES[copies.seat.sharding_stage if sharded else 0](layers, tensors, own, copies))
        self.parameters = parameters
        self._part_of = {key: part for part in self._parts for key in part.layouts}
        self.layouts = {key: self._part_of[key].layouts[key] for key in layouts}
        self.trainable = [key for key, layout in layouts.items() if layout.trainable]
        self.owned = {key: layout for part in self._parts for key, layout in part.owned.items()}
        self.buckets = [bucket for part in self._parts for bucket in part.buckets]

    def copies(self, key: str) -> Copies:
        return self._part_of[key].copies

    def storage(self, key: str) -> Tensor:
        """The scales of a quantised matrix have no layout, and are never sharded."""
        return self._part_of[key].storage(key) if key in self._part_of else self.parameters[key]

    def weight(self, key: str) -> Tensor:
        return self._part_of[key].weight(key)

    def set_weight(self, key: str, values: Tensor) -> None:
        self._part_of[key].set_weight(key, values)

    def gradient(self, key: str) -> Tensor:
        return self._part_of[key].gradient(key)

    def expect_backward_passes(self, count: int) -> None:
        for part in self._parts:
            part.expect_backward_passes(count)

    def finish_backward(self) -> None:
        for part in self._parts:
            part.finish_backward()

    def sum_gradients(self) -> None:
        for part in self._parts:
            part.sum_gradients()

    def finish_update(self) -> None:
        for part in self._parts:
            part.finish_update()


def _layers_with(layer: nn.Layer, wanted: Collection[int]) -> Iterator[nn.Layer]:
    """The largest layers that have only such parameters, by their ids. Stage 3 takes over whatever it is given."""
    is_wanted = [id(parameter) in wanted for parameter in layer.parameters()]
    if is_wanted and all(is_wanted):
        yield layer
    elif any(is_wanted):
        for child in layer.children():
            yield from _layers_with(child, wanted)
