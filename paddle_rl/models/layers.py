"""The layers that compute the parts.

Each uses its parameters only inside its own `forward`, where sharding stage 3 gathers them.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_rl import kernels
from paddle_rl.models.parts import Block, GatedMLP, Layouts, Part, Projection, RMSNorm, SelfAttention, SmallWeight
from paddle_rl.models.quantization import packed_matrix, quantized_linear
from paddle_rl.models.routing import Routing
from paddle_rl.models.spec import ModelSpec, scales_key
from paddle_rl.parallel.layout import Place
from paddle_rl.parallel.pieces import ParameterLayout
from paddle_rl.parallel.tensor_parallel import TensorParallel
from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor
from paddle_rl.weights.names import VALUE_BIAS, VALUE_WEIGHT

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class BuildContext:
    """What a part's layer is built from."""

    spec: ModelSpec
    place: Place
    layouts: Layouts
    weights: Weights
    prefix: str = ""  # of the names in the part's block
    layer: int = 0  # the number of that block

    def weight(self, module: str) -> Tensor:
        return self.weights[f"{self.prefix}{module}.weight"]

    def small(self, weight: SmallWeight) -> Tensor:
        return self.weights[self.prefix + weight.name]

    def number_among(self, kind: type[Part]) -> int:
        """How many earlier blocks have such a part."""
        return self.spec.architecture.layers_with(kind).index(self.layer)


@dataclass(frozen=True)
class ForwardPass:
    """What all layers of one forward pass share."""

    rotary: kernels.Rotary
    window_rotary: kernels.Rotary  # for layers with a sliding window
    attend: kernels.Attention
    recur: kernels.Recurrence | None  # only a delta net needs one
    routing: Routing
    split: TensorParallel
    expert_group: Any = None  # None: this rank has all experts
    dropout_seed: int | None = None  # only supervised training drops the adapters' inputs

    def rotary_for(self, window: int | None) -> kernels.Rotary:
        return self.rotary if window is None else self.window_rotary


class RMSNormLayer(nn.Layer):
    def __init__(self, part: RMSNorm, context: BuildContext) -> None:
        super().__init__()
        self.weight, self.eps, self.offset = context.weight(part.name), part.eps, part.offset

    def forward(self, hidden: Tensor, shared: ForwardPass) -> Tensor:
        return kernels.rms_norm(hidden, *self.operands())

    def operands(self) -> kernels.Norm:
        return kernels.Norm(_with_offset(self.weight, self.offset), self.eps)


def _with_offset(weight: Tensor, offset: float) -> Tensor:
    """In float32: a small weight's bits would not survive the sum in 16."""
    return weight.astype("float32") + offset if offset else weight


class ProjectionLayer(nn.Layer):
    """A dense or quantised matrix with an optional bias and adapter."""

    def __init__(self, projection: Projection, context: BuildContext) -> None:
        super().__init__()
        key, spec, layouts, weights = context.prefix + projection.name, context.spec, context.layouts, context.weights
        self.sums_ranks = projection.split == "rows"
        self.quantization, self.layout = spec.quantization, layouts[f"{key}.weight"]
        self.weight, self.bias = weights[f"{key}.weight"], weights.get(f"{key}.bias")
        self.scales = weights.get(scales_key(f"{key}.weight"))
        self.lora_a, self.lora_b = weights.get(f"{key}.lora_A"), weights.get(f"{key}.lora_B")
        if spec.lora and self.lora_b is not None:
            mask = _adapter_mask(layouts[f"{key}.lora_B"]) * (spec.lora.alpha / spec.lora.rank)
            self.lora_mask = to_tensor(mask).astype(self.lora_b.dtype)
            self.dropout, self.dropout_key = spec.lora.dropout, zlib.crc32(key.encode())

    def forward(self, hidden: Tensor, shared: ForwardPass, partial: Tensor | None = None) -> Tensor:
        """`partial` is another result that awaits the same sum over the ranks."""
        split, seed = shared.split, shared.dropout_seed
        if not self.sums_ranks:
            return self._product(split.enter(hidden), self.bias, seed)
        if split.group is None and partial is None:
            return self._product(hidden, self.bias, seed)
        product = self._product(hidden, None, seed)
        total = split.leave(product if partial is None else kernels.add(product, partial))
        return total if self.bias is None else kernels.add(total, self.bias)

    def dense(self, *, with_bias: bool = True) -> kernels.Dense:
        weight, bias = self.weight, self.bias if with_bias else None
        if self.quantization:
            weight = packed_matrix(self.weight, self.scales, self.quantization, self.layout)
        if self.lora_a is None:
            return kernels.Dense(weight, bias)
        return kernels.Dense(weight, bias, self.lora_a, self.lora_b, self.lora_mask)

    def _product(self, hidden: Tensor, bias: Tensor | None, dropout_seed: int | None) -> Tensor:
        if self.quantization:
            output = quantized_linear(hidden, self.weight, self.scales, self.quantization, self.layout)
            if bias is not None:
                output = kernels.add(output, bias)
        else:
            output = kernels.linear(hidden, self.weight, bias)
        if self.lora_a is None:
            return output
        if self.dropout and dropout_seed is not None:
            paddle.seed(dropout_seed ^ self.dropout_key)  # the same mask when recomputed, and on every tensor rank
            hidden = nn.functional.dropout(hidden, self.dropout)
        return kernels.add_adapters(output, kernels.linear(hidden, self.lora_a, None), self.lora_b, self.lora_mask)


def _adapter_mask(up: ParameterLayout) -> np.ndarray:
    """[adapters, 1, columns]: 1 in the columns of each adapter's own linear layer."""
    names = list(dict.fromkeys(piece.name for piece in up.pieces))
    mask = np.zeros((len(names), 1, up.shape[1]), np.float32)
    for piece in up.pieces:
        mask[names.index(piece.name), 0, piece.local_column : piece.local_column + len(piece.columns)] = 1
    return mask


class RotaryHeadsLayer(nn.Layer):
    """Splits a fused projection into rotated queries, keys and values."""

    def __init__(self, part: SelfAttention, context: BuildContext) -> None:
        super().__init__()
        self.q_norm = context.weight(part.q_norm.name) if part.qk_norm else None
        self.k_norm = context.weight(part.k_norm.name) if part.qk_norm else None
        self.heads, self.kv_heads = part.heads_on_rank(context.place.tensor)
        self.eps, self.offset = part.norm_eps, part.norm_offset

    def forward(self, qkv: Tensor, rotary: kernels.Rotary) -> tuple[Tensor, Tensor, Tensor]:
        return kernels.split_and_rotate(qkv, rotary, self.operands())

    def operands(self) -> kernels.Heads:
        q_norm, k_norm = _with_offset(self.q_norm, self.offset), _with_offset(self.k_norm, self.offset)
        return kernels.Heads(self.heads, self.kv_heads, q_norm, k_norm, self.eps)


class SelfAttentionLayer(nn.Layer):
    def __init__(self, part: SelfAttention, context: BuildContext) -> None:
        super().__init__()
        self.number, self.window = context.number_among(SelfAttention), part.window
        self.gated, self.head_dim = part.gated, part.head_dim
        # The kernels all divide by √head_dim, so another scale goes into the queries.
        self.query_scale = 1.0 if part.score_scale is None else round(part.score_scale * part.head_dim**0.5, 12)
        self.qkv = ProjectionLayer(part.qkv, context)
        self.heads = RotaryHeadsLayer(part, context)
        self.output = ProjectionLayer(part.output, context)

    def forward(self, hidden: Tensor, shared: ForwardPass) -> Tensor:
        qkv, gate = self.qkv(hidden, shared), None
        if self.gated:
            qkv, gate = self._split_gate(qkv)
        queries, keys, values = self.heads(qkv, shared.rotary_for(self.window))
        attended = shared.attend(self.number, kernels.scaled(queries, self.query_scale), keys, values, self.window)
        return self.output(attended if gate is None else kernels.sigmoid_gated(attended, gate), shared)

    def _split_gate(self, projected: Tensor) -> tuple[Tensor, Tensor]:
        rows, width = projected.shape[0], 2 * self.heads.heads * self.head_dim
        paired, keys_and_values = paddle.split(projected, [width, projected.shape[1] - width], axis=1)
        halves = paddle.split(paired.reshape([rows, self.heads.heads, -1]), 2, axis=2)
        queries, gate = (half.reshape([rows, -1]) for half in halves)
        return kernels.concat([queries, keys_and_values], axis=1), gate


class GatedMLPLayer(nn.Layer):
    def __init__(self, part: GatedMLP, context: BuildContext) -> None:
        super().__init__()
        self.gate_up = ProjectionLayer(part.gate_up, context)
        self.down = ProjectionLayer(part.down, context)
        self.activation = kernels.swiglu if part.activation == "silu" else kernels.geglu

    def forward(self, hidden: Tensor, shared: ForwardPass) -> Tensor:
        return self.down(self.activation(self.gate_up(hidden, shared)), shared)


class BlockLayer(nn.Layer):
    def __init__(self, block: Block, context: BuildContext) -> None:
        super().__init__()
        self.mixer = nn.LayerList([part.build(context) for part in block.mixer])
        self.feed_forward = nn.LayerList([part.build(context) for part in block.feed_forward])
        self.branch_scale = block.branch_scale

    def forward(self, hidden: Tensor, shared: ForwardPass, rows: Ints | None = None) -> Tensor:
        """With `rows`, it returns those alone, and spares the others its second half."""
        hidden = self.add_branch(self.mixer, hidden, shared)
        return self.add_branch(self.feed_forward, hidden if rows is None else kernels.gather_rows(hidden, rows), shared)

    def add_branch(self, branch: nn.LayerList, hidden: Tensor, shared: ForwardPass) -> Tensor:
        change = hidden
        for layer in branch:
            change = layer(change, shared)
        return kernels.add(hidden, kernels.scaled(change, self.branch_scale))


class VocabularyLayer(nn.Layer):
    """This rank's rows of an embedding or output matrix. Tied weights are one layer that is called twice."""

    def __init__(self, weight: Tensor, layout: ParameterLayout) -> None:
        super().__init__()
        self.weight, self.tokens = weight, layout.pieces[0].rows

    def forward(
        self,
        inputs: Ints | Tensor,
        split: TensorParallel,
        targets: np.ndarray | None = None,
        temperature: float = 1.0,
        entropy: kernels.Entropy = "none",
        divergence: kernels.Divergence | None = None,
        logprob_gradient: bool = True,
    ) -> Tensor | tuple[Tensor, ...]:
        """Embeds token ids. Given `targets`, turns hidden states into their log-probabilities.

        If entropies or divergences are wanted, they follow those in a tuple.
        """
        if targets is None:
            return self._embed(inputs, split)
        own = None
        if split.group is not None:
            own = kernels.VocabularySlice(self.tokens.start, len(self.tokens), split.group)
        with paddle.set_grad_enabled(logprob_gradient and paddle.is_grad_enabled()):
            results = kernels.token_logprobs(inputs, self.weight, targets, temperature, vocabulary=own, entropy=entropy)
        divergences = divergence and kernels.token_divergences(inputs, self.weight, divergence, temperature, own)
        wanted = tuple(result for result in (*results, divergences) if result is not None)
        return wanted if len(wanted) > 1 else wanted[0]  # as sharding stage 3 would make it

    def _embed(self, token_ids: Ints, split: TensorParallel) -> Tensor:
        if split.group is None:
            return kernels.gather_rows(self.weight, token_ids)
        is_own = (token_ids >= self.tokens.start) & (token_ids < self.tokens.stop)
        rows = kernels.gather_rows(self.weight, np.where(is_own, token_ids - self.tokens.start, 0))
        return split.leave(rows * to_tensor(is_own[:, None], "float32").astype(rows.dtype))


class ValueHeadLayer(nn.Layer):
    """One number per row, in float32. Tensor ranks split the hidden axis."""

    def __init__(self, layouts: Layouts, weights: Weights) -> None:
        super().__init__()
        self.weight, self.bias = weights[VALUE_WEIGHT], weights.get(VALUE_BIAS)
        self.features = layouts[VALUE_WEIGHT].pieces[0].rows

    def forward(self, hidden: Tensor, split: TensorParallel) -> Tensor:
        hidden, weight = hidden.astype("float32"), self.weight.astype("float32")
        if split.group is not None:
            hidden, weight = hidden[:, self.features.start : self.features.stop], weight[: len(self.features)]
        values = split.sum(paddle.matmul(hidden, weight)).flatten()
        return values if self.bias is None else values + self.bias.astype("float32")
