"""A mixture of experts in place of the feed-forward network."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from paddle_rl.models.parts.base import Part
from paddle_rl.models.parts.mlp import GatedMLP, require_silu
from paddle_rl.models.parts.tensors import ExpertProjection, Linear, SmallWeight, Weight
from paddle_rl.parallel.layout import Place
from paddle_rl.weights.names import EXPERTS
from paddle_rl.weights.settings_file import Settings

if TYPE_CHECKING:
    from paddle_rl.models.expert_layers import MixtureLayer
    from paddle_rl.models.layers import BuildContext


@dataclass(frozen=True)
class Router:
    """How a row's experts are chosen and weighed. All of it is float32."""

    score: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True  # the weights of the chosen sum to 1, before `scale`
    least_sum: float = 1e-20  # that they are divided by
    scale: float = 1.0
    bias: Literal["none", "vector", "row"] = "none"  # added to the scores for the choice alone; its shape in files
    groups: int = 1  # the experts come in groups, which are ranked by their two best scores
    chosen_groups: int = 1


@dataclass(frozen=True)
class MixtureOfExperts(Part):
    """Expert ranks share out the experts, and tensor ranks the intermediate columns of each."""

    hidden_size: int
    intermediate_size: int
    experts: int
    top_k: int
    router: Router
    shared: GatedMLP | None = None  # an expert for every row
    shared_is_gated: bool = False  # by the sigmoid of one number for each row

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        router: Router,
        *,
        size_key: str = "moe_intermediate_size",
        shared_size: int = 0,
        shared_is_gated: bool = False,
    ) -> "MixtureOfExperts":
        require_silu(settings, "experts")
        hidden_size = settings["hidden_size"]
        shared = GatedMLP(hidden_size, shared_size, name="mlp.shared_expert")
        return cls(
            hidden_size=hidden_size,
            intermediate_size=settings[size_key],
            experts=settings["num_experts"],
            top_k=settings["num_experts_per_tok"],
            router=router,
            shared=shared if shared_size else None,
            shared_is_gated=shared_is_gated and shared_size > 0,
        )

    @property
    def router_weight(self) -> SmallWeight:
        return SmallWeight("mlp.gate.weight", (self.hidden_size, self.experts), is_float32=True)

    @property
    def selection_bias(self) -> SmallWeight:
        """Its values lie so close together that 16 bits would leave only a few distinct ones."""
        shape = (self.experts, 1) if self.router.bias == "row" else (self.experts,)
        return SmallWeight("mlp.gate.e_score_correction_bias", shape, is_float32=True, is_frozen=True)

    @property
    def shared_gate(self) -> SmallWeight:
        return SmallWeight("mlp.shared_expert_gate.weight", (self.hidden_size, 1))

    @property
    def gate_up(self) -> ExpertProjection:
        linears = Linear("gate_proj", self.intermediate_size), Linear("up_proj", self.intermediate_size)
        return ExpertProjection(f"{EXPERTS}.gate_up_proj", self.hidden_size, linears, "columns", experts=self.experts)

    @property
    def down(self) -> ExpertProjection:
        linears = (Linear("down_proj", self.hidden_size),)
        return ExpertProjection(f"{EXPERTS}.down_proj", self.intermediate_size, linears, "rows", experts=self.experts)

    @property
    def weights(self) -> tuple[Weight, ...]:
        bias = () if self.router.bias == "none" else (self.selection_bias,)
        gate = (self.shared_gate,) if self.shared_is_gated else ()
        return self.router_weight, *bias, *(self.shared.weights if self.shared else ()), *gate, self.gate_up, self.down

    @property
    def split_sizes(self) -> dict[str, int]:
        of_shared = {"shared expert's columns": self.shared.intermediate_size} if self.shared else {}
        return {"expert columns": self.intermediate_size, **of_shared}

    def activations(self, place: Place) -> float:
        """For each choice: the expert's input and output, its gate, its up projection and their product."""
        routed = self.top_k * (2 * self.hidden_size + 3 * self.intermediate_size / place.tensor)
        return routed + (self.shared.activations(place) if self.shared else 0)

    @property
    def flops_per_row(self) -> int:
        routed = self.top_k * (self.gate_up.flops_per_row + self.down.flops_per_row)
        return routed + 2 * self.hidden_size * self.experts + (self.shared.flops_per_row if self.shared else 0)

    @property
    def idle_parameters(self) -> int:
        """Those of the experts that a row does not visit."""
        return (self.experts - self.top_k) * 3 * self.hidden_size * self.intermediate_size

    def build(self, context: "BuildContext") -> "MixtureLayer":
        from paddle_rl.models.expert_layers import MixtureLayer

        return MixtureLayer(self, context)
