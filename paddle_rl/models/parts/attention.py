"""Causal attention with rotary positions and grouped KV heads."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from paddle_rl.models.parts.base import CachedHeads, Part
from paddle_rl.models.parts.tensors import Linear, NormScale, Projection
from paddle_rl.parallel.layout import Place
from paddle_rl.weights.settings_file import Settings

if TYPE_CHECKING:
    from paddle_rl.models.layers import BuildContext, SelfAttentionLayer


@dataclass(frozen=True)
class SelfAttention(Part):
    """Tensor ranks share out the heads. Where there are more ranks than KV heads, they hold copies of those."""

    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # on each head, before the rotation
    window: int | None = None
    norm_offset: float = 0.0  # added to the weights of those norms
    score_scale: float | None = None  # in place of 1 ÷ √head_dim
    gated: bool = False  # each head's queries are followed by a gate, whose sigmoid multiplies its output

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        *,
        qkv_bias: bool | None = False,
        output_bias: bool | None = False,
        qk_norm: bool = False,
        window: int | None = None,
        norm_offset: float = 0.0,
        score_scale: float | None = None,
        gated: bool = False,
    ) -> "SelfAttention":
        hidden_size, heads = settings["hidden_size"], settings["num_attention_heads"]
        return cls(
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.get("num_key_value_heads") or heads,
            head_dim=settings.get("head_dim") or hidden_size // heads,
            norm_eps=float(settings["rms_norm_eps"]),
            qkv_bias=bool(qkv_bias),
            output_bias=bool(output_bias),
            qk_norm=qk_norm,
            window=window,
            norm_offset=norm_offset,
            score_scale=score_scale,
            gated=gated,
        )

    @property
    def qkv(self) -> Projection:
        keys = self.kv_heads * self.head_dim
        linears = (
            Linear("self_attn.q_proj", self.heads * self.head_dim * (1 + self.gated)),
            Linear("self_attn.k_proj", keys, most_shares=self.kv_heads),
            Linear("self_attn.v_proj", keys, most_shares=self.kv_heads),
        )
        return Projection("self_attn.qkv_proj", self.hidden_size, linears, "columns", self.qkv_bias)

    @property
    def output(self) -> Projection:
        return Projection.by_rows("self_attn.o_proj", self.heads * self.head_dim, self.hidden_size, self.output_bias)

    @property
    def q_norm(self) -> NormScale:
        return NormScale("self_attn.q_norm", self.head_dim, per_head=True)

    @property
    def k_norm(self) -> NormScale:
        return NormScale("self_attn.k_norm", self.head_dim, per_head=True)

    @property
    def weights(self) -> tuple[NormScale | Projection, ...]:
        if self.qk_norm:
            return self.q_norm, self.k_norm, self.qkv, self.output
        return self.qkv, self.output

    @property
    def split_sizes(self) -> dict[str, int]:
        return {"heads": self.heads, "KV heads": self.kv_heads}

    def splits_over(self, tensor: int) -> bool:
        kv_heads_fit = self.kv_heads % tensor == 0 or tensor % self.kv_heads == 0
        return self.heads % tensor == 0 and kv_heads_fit

    def heads_on_rank(self, tensor: int) -> tuple[int, int]:
        """The heads and the KV heads of each of `tensor` ranks."""
        return self.heads // tensor, max(1, self.kv_heads // tensor)

    def cache(self, tensor: int) -> CachedHeads:
        _, kv_heads = self.heads_on_rank(tensor)
        return CachedHeads(kv_heads, self.head_dim)

    def activations(self, place: Place) -> float:
        """Queries, keys, values and the attended values; with a gate, that and their product too."""
        return 2 * (self.heads * (1 + self.gated) + self.kv_heads) * self.head_dim / place.tensor

    @property
    def flops_per_key(self) -> int:
        """A product with the key, and one with the value."""
        return 4 * self.heads * self.head_dim

    def build(self, context: "BuildContext") -> "SelfAttentionLayer":
        from paddle_rl.models.layers import SelfAttentionLayer

        return SelfAttentionLayer(self, context)
