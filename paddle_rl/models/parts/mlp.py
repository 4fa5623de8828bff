"""The feed-forward network."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from paddle_rl.models.parts.base import Part, UnsupportedModel
from paddle_rl.models.parts.tensors import Linear, Projection
from paddle_rl.parallel.layout import Place
from paddle_rl.weights.settings_file import Settings

if TYPE_CHECKING:
    from paddle_rl.models.layers import BuildContext, GatedMLPLayer

Activation = Literal["silu", "gelu_tanh"]
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


def activation_of(settings: Settings) -> Activation:
    given = settings["hidden_act"]
    if not isinstance(given, str) or given not in _ACTIVATIONS:
        raise UnsupportedModel(f"the activation '{given}' is not supported, only silu and gelu_pytorch_tanh.")
    return _ACTIVATIONS[given]


def require_silu(settings: Settings, part: str) -> None:
    if activation_of(settings) != "silu":
        raise UnsupportedModel(f"the activation '{settings['hidden_act']}' is not supported in {part}, only silu.")


@dataclass(frozen=True)
class GatedMLP(Part):
    """down(activation(gate(x)) × up(x)). Tensor ranks share out the intermediate columns."""

    hidden_size: int
    intermediate_size: int
    bias: bool = False
    activation: Activation = "silu"
    name: str = "mlp"

    @classmethod
    def from_settings(cls, settings: Settings, *, bias: bool | None = False) -> "GatedMLP":
        return cls(settings["hidden_size"], settings["intermediate_size"], bool(bias), activation_of(settings))

    @property
    def gate_up(self) -> Projection:
        linears = tuple(Linear(f"{self.name}.{half}_proj", self.intermediate_size) for half in ("gate", "up"))
        return Projection(f"{self.name}.gate_up_proj", self.hidden_size, linears, "columns", self.bias)

    @property
    def down(self) -> Projection:
        return Projection.by_rows(f"{self.name}.down_proj", self.intermediate_size, self.hidden_size, self.bias)

    @property
    def weights(self) -> tuple[Projection, ...]:
        return self.gate_up, self.down

    @property
    def split_sizes(self) -> dict[str, int]:
        return {"MLP columns": self.intermediate_size}

    def activations(self, place: Place) -> float:
        """The gate, the up projection and their product."""
        return 3 * self.intermediate_size / place.tensor

    def build(self, context: "BuildContext") -> "GatedMLPLayer":
        from paddle_rl.models.layers import GatedMLPLayer

        return GatedMLPLayer(self, context)
