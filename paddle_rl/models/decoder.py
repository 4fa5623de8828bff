"""The one decoder: any family, any role, any rank's part."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.utils import recompute

from paddle_rl import kernels
from paddle_rl.device import current_device
from paddle_rl.models.architecture import Architecture, block_prefix
from paddle_rl.models.fused_blocks import FusedBlocks
from paddle_rl.models.layers import (
    BlockLayer,
    BuildContext,
    ForwardPass,
    GatedMLPLayer,
    RMSNormLayer,
    ValueHeadLayer,
    VocabularyLayer,
    Weights,
)
from paddle_rl.models.quantization import packed_tensors
from paddle_rl.models.routing import Routing
from paddle_rl.models.spec import ModelSpec, scales_key
from paddle_rl.packing import PackedBatch, pack
from paddle_rl.parallel.layout import Place
from paddle_rl.parallel.storage import numpy_dtype, unallocated_parameter
from paddle_rl.parallel.tensor_parallel import TensorParallel
from paddle_rl.records import Ints, TokenPath
from paddle_rl.tensors import to_tensor
from paddle_rl.weights.names import EMBEDDING, LM_HEAD, VALUE_WEIGHT

PROBE_TOKENS = 80  # more than a block of the KV cache


@dataclass(frozen=True)
class OutputOptions:
    """What to compute for each response token."""

    logprobs: bool = False
    temperature: float = 1.0
    entropy: kernels.Entropy = "none"
    values: bool = False
    hidden: bool = False
    divergence: kernels.Divergence | None = None  # from a teacher, beside the log-probabilities
    logprob_gradient: bool = True  # without it, the loss must come from the divergence alone


@dataclass
class Outputs:
    """Each is [targets] in float32, or None if it was not wanted."""

    logprobs: Tensor = None
    entropy: Tensor = None
    values: Tensor = None
    divergence: Tensor = None
    hidden: Tensor = None  # [targets, hidden] in the model's dtype: what the heads are given


def shape_on_rank(architecture: Architecture, tensor: int) -> kernels.ModelShape:
    attention = architecture.attention
    heads, kv_heads = attention.heads_on_rank(tensor)
    return kernels.ModelShape(architecture.hidden_size, heads, kv_heads, attention.head_dim)


class Decoder(nn.Layer):
    """The layers of one rank.

    Its tensors have no memory until they are loaded. Those in `shared` are another decoder's, used as they are.
    """

    def __init__(
        self,
        spec: ModelSpec,
        place: Place,
        dtype: str,
        tensor_group: Any = None,
        shared: Weights | None = None,
        expert_group: Any = None,
    ) -> None:
        super().__init__()
        self.spec, self.architecture, self.place = spec, spec.architecture, place
        self.dtype_name, self.tensor_group, self.expert_group = dtype, tensor_group, expert_group
        kernels.prepare(dtype, shape_on_rank(self.architecture, place.tensor))
        # Rounded to the dtype, as the models were trained.
        self.embedding_scale = float(np.array(self.architecture.scales.embedding, numpy_dtype(dtype)))
        self.layouts = layouts = spec.layouts(place)
        self.weights = weights = self._create_weights(shared or {})
        self.borrowed = frozenset(weights.keys() & (shared or {}).keys())

        self.vocabularies = nn.LayerDict(
            {key: VocabularyLayer(weights[key], layouts[key]) for key in (EMBEDDING, LM_HEAD) if key in weights}
        )
        self.output_key = self.architecture.lm_head.name
        context = BuildContext(spec, place, layouts, weights)
        self.blocks = nn.LayerList()
        for layer in spec.layers(place):
            in_block = replace(context, prefix=block_prefix(layer), layer=layer)
            self.blocks.append(BlockLayer(self.architecture.blocks[layer], in_block))
        self._fused = FusedBlocks(self.blocks, tensor_group is not None)
        self.norm = self.architecture.final_norm.build(context) if place.is_last_stage else None
        self.value_head = ValueHeadLayer(layouts, weights) if VALUE_WEIGHT in weights else None

    def _create_weights(self, shared: Weights) -> dict[str, Tensor]:
        weights = {}
        for key, layout in self.layouts.items():
            stored = {key: (layout.shape, "float32" if layout.is_float32 else self.dtype_name)}
            if self.spec.quantization and self.spec.is_quantized(key):
                codes, scales = packed_tensors(layout, self.spec.quantization)
                stored = {key: codes, scales_key(key): scales}
            for name, (shape, dtype) in stored.items():
                if name in shared:
                    weights[name] = shared[name]
                else:
                    weights[name] = unallocated_parameter(shape, dtype, layout.trainable)
        return weights

    def forward(
        self,
        batch: PackedBatch,
        hidden: Tensor | None = None,
        *,
        recomputed: bool = False,
        dropout_seed: int | None = None,
        attend: kernels.Attention | None = None,
        routing: Routing | None = None,
        rows: Ints | None = None,
    ) -> Tensor:
        """This stage's layers on a packed batch. `hidden` is the previous stage's output.

        Where `can_drop_rows`, `rows` may name the only ones that are to be returned.
        """
        split = TensorParallel(self.tensor_group, self.place.sequence_parallel)
        attend = attend or kernels.PackedAttention(batch)
        recur, routing = kernels.PackedRecurrence(batch), routing or Routing(batch.routes)
        rotary, window_rotary = self.rotaries(batch.positions)
        shared = ForwardPass(rotary, window_rotary, attend, recur, routing, split, self.expert_group, dropout_seed)
        if self.place.is_first_stage:
            hidden = self._embed(batch.token_ids, shared)
        for block in self.blocks:
            kept = rows if block is self.blocks[-1] else None
            if recomputed:
                hidden = recompute(block, hidden, shared, kept, use_reentrant=False, preserve_rng_state=False)
            else:
                hidden = block(hidden, shared, kept)
        return hidden if self.norm is None else self.norm(hidden, shared)

    def can_drop_rows(self, dropout_seed: int | None) -> bool:
        """Whether the last block may leave out rows. Routes, dropout's masks and ranks' shares all go by the row."""
        has_dropout = dropout_seed is not None and self.spec.lora is not None and self.spec.lora.dropout > 0
        if has_dropout or self.place.sequence_parallel or not (self.place.is_last_stage and len(self.blocks)):
            return False
        return all(type(layer) in (RMSNormLayer, GatedMLPLayer) for layer in self.blocks[-1].feed_forward)

    @property
    def cache_shape(self) -> kernels.CacheShape:
        """The shape of this rank's KV cache in generation."""
        caches = self.architecture.caches(self.place.tensor)
        (heads,) = set(caches)
        return kernels.CacheShape.for_device(len(caches), heads.kv_heads, heads.head_dim, self.dtype_name)

    @property
    def state_shapes(self) -> list[kernels.StateShape]:
        """What this rank keeps of a sequence in generation, for each delta net."""
        return [kernels.StateShape(*state) for state in self.architecture.states(self.place.tensor)]

    @property
    def needs_probe(self) -> bool:
        """Whether fused attention may compute in 16 bits, where its accuracy depends on the size of the activations."""
        return current_device().is_accelerator and self.dtype_name != "float32"

    def probe_attention(self, hidden: Tensor | None) -> Tensor:
        """A forward pass, in which each layer's activations go to the guard of the attention kernels."""
        ids = np.random.default_rng(0).integers(self.architecture.vocab_size, size=PROBE_TOKENS + 1)
        rows_multiple = self.place.tensor if self.place.sequence_parallel else 1
        [batch] = pack([[TokenPath.of(ids[:-1], ids[-1:])]], 2 * PROBE_TOKENS, row_multiple=rows_multiple)
        with paddle.no_grad():
            return self(batch, hidden, attend=kernels.ProbingAttention(batch))

    def outputs(self, hidden: Tensor, rows: Ints, targets: Ints, wanted: OutputOptions) -> Outputs:
        """The heads, on the last stage: `rows` of `hidden` predict `targets`."""
        split = TensorParallel(self.tensor_group, self.place.sequence_parallel)
        if not (wanted.divergence or wanted.hidden):  # equal beginnings of replies ask the same of the same rows
            keys = rows * self.architecture.vocab_size + targets
            _, distinct, places = np.unique(keys, return_index=True, return_inverse=True)
            if len(distinct) < len(rows):
                once, index = self.outputs(hidden, rows[distinct], targets[distinct], wanted), to_tensor(places)
                return Outputs(**{key: paddle.gather(one, index) for key, one in vars(once).items() if one is not None})
        predicting = kernels.gather_rows(split.enter(hidden), rows)
        outputs = Outputs(hidden=predicting if wanted.hidden else None)
        if wanted.values:
            assert self.value_head is not None
            outputs.values = self.value_head(predicting, split)
        if wanted.logprobs:
            temperature = wanted.temperature / self.architecture.scales.logits
            result = self.vocabularies[self.output_key](
                predicting, split, targets, temperature, wanted.entropy, wanted.divergence, wanted.logprob_gradient
            )
            outputs.logprobs, *others = result if isinstance(result, tuple) else [result]
            if wanted.entropy != "none":
                outputs.entropy = others[0]
            if wanted.divergence:
                outputs.divergence = others[-1]
        return outputs

    def hidden_states(
        self,
        token_ids: Ints,
        positions: Ints,
        attend: kernels.Attention,
        recur: kernels.Recurrence | None = None,
        routing: Routing | None = None,
    ) -> Tensor:
        """For generation: [tokens, hidden] after the final norm, with `attend` and `recur` keeping the caches."""
        rotary, window_rotary = self.rotaries(positions)
        split = TensorParallel(self.tensor_group)
        shared = ForwardPass(rotary, window_rotary, attend, recur, routing or Routing(), split)
        hidden = self._embed(token_ids, shared)
        for part in [self._fused] if kernels.fuses_blocks(hidden) else self.blocks:
            hidden = part(hidden, shared)
        assert self.norm is not None
        return self.norm(hidden, shared)

    def logits(self, hidden: Tensor) -> Tensor:
        """For generation: [rows, vocabulary] in float32, whole on every tensor rank."""
        logits = kernels.scaled(
            kernels.head_logits(hidden, self.weights[self.output_key]), self.architecture.scales.logits
        )
        if self.tensor_group is None:
            return logits
        parts: list[Tensor] = []
        paddle.distributed.all_gather(parts, logits, self.tensor_group)
        return paddle.concat(parts, axis=1)[:, : self.architecture.vocab_size].contiguous()

    def rotaries(self, positions: Ints) -> tuple[kernels.Rotary, kernels.Rotary]:
        """For layers without a sliding window, and with one."""
        ropes = filter(None, (self.architecture.rope, self.architecture.window_rope))
        made = [kernels.Rotary(positions, np.array(one.frequencies), one.interleaved, one.scale) for one in ropes]
        return made[0], made[-1]

    def _embed(self, token_ids: Ints, shared: ForwardPass) -> Tensor:
        return kernels.scaled(self.vocabularies[EMBEDDING](token_ids, shared.split), self.embedding_scale)
