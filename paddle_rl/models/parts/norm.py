"""The norm over the hidden axis."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from paddle_rl.models.parts.base import Part
from paddle_rl.models.parts.tensors import NormScale
from paddle_rl.parallel.layout import Place
from paddle_rl.weights.settings_file import Settings

if TYPE_CHECKING:
    from paddle_rl.models.layers import BuildContext, RMSNormLayer


@dataclass(frozen=True)
class RMSNorm(Part):
    name: str
    hidden_size: int
    eps: float
    offset: float = 0.0  # added to the weight

    @classmethod
    def from_settings(cls, settings: Settings, name: str, *, offset: float = 0.0) -> "RMSNorm":
        return cls(name, settings["hidden_size"], float(settings["rms_norm_eps"]), offset)

    @property
    def weights(self) -> tuple[NormScale]:
        return (NormScale(self.name, self.hidden_size),)

    def activations(self, place: Place) -> float:
        """Its input, which sequence parallelism shares out, and its output, which the next part gathers."""
        shares = place.tensor if place.sequence_parallel else 1
        return self.hidden_size / shares + self.hidden_size

    def build(self, context: "BuildContext") -> "RMSNormLayer":
        from paddle_rl.models.layers import RMSNormLayer

        return RMSNormLayer(self, context)
