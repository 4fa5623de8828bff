"""What every part of a block states."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from paddle_rl.errors import UserError
from paddle_rl.models.parts.tensors import Layouts, Projection, Tuning, Weight
from paddle_rl.parallel.layout import Place

if TYPE_CHECKING:
    from paddle import nn

    from paddle_rl.models.layers import BuildContext


class UnsupportedModel(UserError):
    """A sound model that the decoder does not implement."""


class CachedHeads(NamedTuple):
    """The keys and values that generation keeps of each token, in one layer and on one rank."""

    kv_heads: int
    head_dim: int

    @property
    def elements(self) -> int:
        return 2 * self.kv_heads * self.head_dim


class CachedState(NamedTuple):
    """What generation keeps of each sequence in a recurrent layer, on one rank. Both are float32."""

    memory: tuple[int, int, int]  # heads, key_dim, value_dim
    inputs: tuple[int, int]  # the last ones of the convolution: taps - 1, channels

    @property
    def bytes(self) -> int:
        return 4 * (math.prod(self.memory) + math.prod(self.inputs))


class Part(ABC):
    """A step from [rows, hidden] to [rows, hidden]. Subclasses are frozen dataclasses, so equal parts compare equal."""

    window: int | None = None  # how many positions a row sees, if not all before it

    @property
    @abstractmethod
    def weights(self) -> tuple[Weight, ...]:
        """Its weights, named within their block."""

    @abstractmethod
    def activations(self, place: Place) -> float:
        """The elements of each row that one rank keeps for the backward pass."""

    @abstractmethod
    def build(self, context: "BuildContext") -> "nn.Layer":
        """The layer that computes it, which is called with the hidden states and a `ForwardPass`."""

    @property
    def projections(self) -> list[Projection]:
        return [weight for weight in self.weights if isinstance(weight, Projection)]

    def layouts(self, prefix: str, place: Place, tuning: Tuning) -> Layouts:
        """Its tensors on the rank at `place`."""
        layouts: Layouts = {}
        for weight in self.weights:
            layouts |= weight.layouts(prefix, place, tuning)
        return layouts

    @property
    def split_sizes(self) -> dict[str, int]:
        """What tensor ranks share out, by the words that errors use for it."""
        return {}

    def splits_over(self, tensor: int) -> bool:
        return all(size % tensor == 0 for size in self.split_sizes.values())

    def cache(self, tensor: int) -> CachedHeads | None:
        """What each of `tensor` ranks caches in generation."""
        return None

    def state(self, tensor: int) -> CachedState | None:
        """What each of `tensor` ranks keeps of a sequence in generation, however long it is."""
        return None

    @property
    def flops_per_row(self) -> int:
        """Of its matrix products, in a forward pass."""
        return sum(projection.flops_per_row for projection in self.projections)

    @property
    def flops_per_key(self) -> int:
        """Of one row attending to one key, in a forward pass."""
        return 0
