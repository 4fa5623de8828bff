"""One layer of a model."""

from dataclasses import dataclass

from paddle_rl.models.parts.base import Part
from paddle_rl.models.parts.norm import RMSNorm
from paddle_rl.models.parts.tensors import Layouts, Tuning
from paddle_rl.parallel.layout import Place
from paddle_rl.weights.settings_file import Settings


@dataclass(frozen=True)
class Block:
    """Two residual branches. Each runs its parts in order, and adds the result to its input."""

    mixer: tuple[Part, ...]
    feed_forward: tuple[Part, ...]
    branch_scale: float = 1.0  # multiplies each result first

    @classmethod
    def pre_norm(cls, settings: Settings, attention: Part, mlp: Part, *, norm_offset: float = 0.0) -> "Block":
        """Llama's arrangement, in which each branch starts with a norm."""
        return cls(
            mixer=(RMSNorm.from_settings(settings, "input_layernorm", offset=norm_offset), attention),
            feed_forward=(RMSNorm.from_settings(settings, "post_attention_layernorm", offset=norm_offset), mlp),
        )

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.mixer + self.feed_forward

    @property
    def window(self) -> int | None:
        return next((part.window for part in self.parts if part.window is not None), None)

    def layouts(self, prefix: str, place: Place, tuning: Tuning) -> Layouts:
        """Its tensors on the rank at `place`. Norms come first: the order fixes that of files and of sums."""
        norms = [part for part in self.parts if isinstance(part, RMSNorm)]
        others = [part for part in self.parts if not isinstance(part, RMSNorm)]
        layouts: Layouts = {}
        for part in (*norms, *others):
            layouts |= part.layouts(prefix, place, tuning)
        return layouts

    def activations(self, place: Place) -> float:
        """The elements of each row that one rank keeps for the backward pass."""
        return sum(part.activations(place) for part in self.parts)
