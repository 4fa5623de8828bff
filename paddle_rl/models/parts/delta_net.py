"""The gated delta net (Yang et al., 2024): a short convolution, then a memory of fixed size in place of attention."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from paddle_rl.models.parts.base import CachedState, Part
from paddle_rl.models.parts.mlp import require_silu
from paddle_rl.models.parts.tensors import Linear, NormScale, Projection, SmallWeight, Weight
from paddle_rl.parallel.layout import Place
from paddle_rl.weights.settings_file import Settings

if TYPE_CHECKING:
    from paddle_rl.models.delta_layers import DeltaNetLayer
    from paddle_rl.models.layers import BuildContext

SPARE_SNAPSHOTS = 8  # for the beginnings that prompts share


def state_slots(sequences: int, continued: int) -> int:
    """The size of the engine's state cache.

    It holds the empty state, running sequences, a waiting prompt, and two snapshots for each context to be continued.
    """
    return 1 + sequences + 1 + 2 * continued + SPARE_SNAPSHOTS


@dataclass(frozen=True)
class DeltaNet(Part):
    """Tensor ranks share out the key heads, each with the value heads that read it."""

    hidden_size: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    norm_eps: float

    @classmethod
    def from_settings(cls, settings: Settings) -> "DeltaNet":
        require_silu(settings, "a delta net")
        return cls(
            hidden_size=settings["hidden_size"],
            key_heads=settings["linear_num_key_heads"],
            value_heads=settings["linear_num_value_heads"],
            key_dim=settings["linear_key_head_dim"],
            value_dim=settings["linear_value_head_dim"],
            taps=settings["linear_conv_kernel_dim"],
            norm_eps=float(settings["rms_norm_eps"]),
        )

    @property
    def channels(self) -> tuple[int, int, int]:
        """Of the convolution: queries, keys and values."""
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.value_heads * self.value_dim

    @property
    def input(self) -> Projection:
        """The convolution's input, the output's gate, the strength of writing and the time step."""
        linears = (
            Linear("linear_attn.in_proj_qkv", sum(self.channels), sections=self.channels),
            Linear("linear_attn.in_proj_z", self.value_heads * self.value_dim),
            Linear("linear_attn.in_proj_b", self.value_heads),
            Linear("linear_attn.in_proj_a", self.value_heads),
        )
        return Projection("linear_attn.in_proj", self.hidden_size, linears, "columns")

    @property
    def filters(self) -> SmallWeight:
        return SmallWeight("linear_attn.conv1d.weight", (self.taps, sum(self.channels)), self.channels, is_filter=True)

    @property
    def log_rate(self) -> SmallWeight:
        return SmallWeight("linear_attn.A_log", (self.value_heads,), (self.value_heads,), is_float32=True)

    @property
    def step_bias(self) -> SmallWeight:
        return SmallWeight("linear_attn.dt_bias", (self.value_heads,), (self.value_heads,), is_float32=True)

    @property
    def norm(self) -> NormScale:
        return NormScale("linear_attn.norm", self.value_dim, per_head=True)

    @property
    def output(self) -> Projection:
        return Projection.by_rows("linear_attn.out_proj", self.value_heads * self.value_dim, self.hidden_size, False)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.norm, self.filters, self.log_rate, self.step_bias, self.input, self.output

    @property
    def split_sizes(self) -> dict[str, int]:
        return {"key heads of the delta net": self.key_heads}

    def state(self, tensor: int) -> CachedState:
        memory = self.value_heads // tensor, self.key_dim, self.value_dim
        return CachedState(memory, (self.taps - 1, sum(self.channels) // tensor))

    def activations(self, place: Place) -> float:
        """The convolution's input, the scan's output before and after its norm, the gate and their product."""
        return (sum(self.channels) + 4 * self.value_heads * self.value_dim) / place.tensor

    def scratch_bytes(self, place: Place) -> float:
        """For each row, while the backward pass runs the scan again: some 30 float32 copies of its values."""
        return 4 * 30 * self.value_heads * max(self.key_dim, self.value_dim) / place.tensor

    @property
    def flops_per_row(self) -> int:
        """With a read, a write and a query of the memory."""
        return super().flops_per_row + 6 * self.value_heads * self.key_dim * self.value_dim

    def build(self, context: "BuildContext") -> "DeltaNetLayer":
        from paddle_rl.models.delta_layers import DeltaNetLayer

        return DeltaNetLayer(self, context)
