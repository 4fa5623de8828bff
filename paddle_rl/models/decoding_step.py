"""The decoder as an accelerator runs it for one token: 16 operator calls a block, and no layers around them.

What a layer would look up or decide in each call is settled once, so the weights must not change in between.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from paddle import Tensor, _C_ops, nn

from paddle_rl import kernels
from paddle_rl.models.decoder import Decoder, shape_on_rank
from paddle_rl.models.layers import (
    BlockLayer,
    ForwardPass,
    GatedMLPLayer,
    ProjectionLayer,
    RMSNormLayer,
    SelfAttentionLayer,
)
from paddle_rl.models.routing import Routing
from paddle_rl.parallel.tensor_parallel import TensorParallel
from paddle_rl.weights.names import EMBEDDING

Branch = Callable[[Tensor, kernels.DecodingAttention, ForwardPass], Tensor]  # with its residual sum
Ending = Callable[[Tensor, Tensor], Tensor]  # (the last projection's input, the residual) → their sum


class DecodingStep:
    """It holds on to the cache's tensors, and serves sequences of up to `longest` tokens."""

    def __init__(self, model: Decoder, cache: kernels.KVCache, longest: int) -> None:
        self._model, self._cache, self._split = model, cache, TensorParallel(model.tensor_group)
        self._like = keys = cache.layers[0][0]
        self.longest = longest
        windows = list(dict.fromkeys(block.mixer[1].window for block in model.blocks))
        self.layout = kernels.DecodingLayout(_heads(model), keys.shape[2], keys.shape[0] - 1, windows)
        self._rotaries = model.rotaries(np.arange(longest))
        self._tables = [kernels.RotaryTable.of(self._rotaries[window is not None], keys.dtype) for window in windows]
        self._embedding = model.vocabularies[EMBEDDING]
        self._branches = [one for block in model.blocks for one in (self._attention(block), self._feed_forward(block))]
        assert model.norm is not None
        self._final_norm = self._norm(*model.norm.operands())
        # A mixture's calls depend on its router, and no guard could recover from a collective that hangs in a replay.
        is_dense = all(_is_normed(block.feed_forward, GatedMLPLayer) for block in model.blocks)
        self.can_be_captured = is_dense and model.tensor_group is None

    @staticmethod
    def fits(model: Decoder, cache: kernels.KVCache) -> bool:
        """Whether the device has the kernels, and every block mixes its tokens by attention of the usual kind."""
        heads = _heads(model)
        return (
            kernels.fuses_decoding(cache.layers[0][0], heads)
            and len(cache.layers) == len(model.blocks)
            and not model.state_shapes
            and type(model.norm) is RMSNormLayer
            and all(_is_normed(block.mixer, SelfAttentionLayer) and not block.mixer[1].gated for block in model.blocks)
            and all(rotary.channels == heads[-1] for rotary in model.rotaries(np.arange(1)))
        )

    def __call__(self, shape: kernels.StepShape, integers: Tensor, routing: Routing | None = None) -> Tensor:
        """[rows, hidden] after the final norm. `shape` and `integers` are those of `layout.write`."""
        attend = kernels.DecodingAttention(self.layout, shape, integers, self._tables)
        shared = ForwardPass(*self._rotaries, None, None, routing or Routing(), self._split)  # type: ignore[arg-type]
        hidden = kernels.scaled(self._embed(attend.tokens), self._model.embedding_scale)
        for branch in self._branches:
            hidden = branch(hidden, attend, shared)
        return self._final_norm(hidden)

    def _embed(self, tokens: Tensor) -> Tensor:
        weight, own = self._embedding.weight, self._embedding.tokens
        if self._split.group is None:
            return _C_ops.gather(weight, tokens, 0)
        wanted = tokens - own.start
        rows = wanted.clip(0, weight.shape[0] - 1)  # no token is among a rank's rows of padding
        is_own = (rows == wanted).astype(weight.dtype).unsqueeze(1)
        return self._split.sum(_C_ops.gather(weight, rows, 0) * is_own)

    def _attention(self, block: BlockLayer) -> Branch:
        first, layer, *_ = block.mixer
        norm, qkv, heads = self._norm(*first.operands()), self._bind(layer.qkv.dense()), layer.heads.operands()
        norms = [self._norm(weight, heads.eps) for weight in heads.norms]
        cached, window = kernels.CachedVectors(*self._cache.layers[layer.number]), layer.window
        scale, end = layer.query_scale * layer.head_dim**-0.5, self._ending(layer.output, block.mixer, block)
        return lambda hidden, attend, _: end(attend(qkv(norm(hidden), None), cached, window, scale, norms), hidden)

    def _feed_forward(self, block: BlockLayer) -> Branch:
        if not _is_normed(block.feed_forward, GatedMLPLayer):
            return lambda hidden, _, shared: block.add_branch(block.feed_forward, hidden, shared)
        first, layer, *_ = block.feed_forward
        norm, gate_up = self._norm(*first.operands()), self._bind(layer.gate_up.dense())
        activation = _swiglu if layer.activation is kernels.swiglu else layer.activation
        end = self._ending(layer.down, block.feed_forward, block)
        return lambda hidden, _, __: end(activation(gate_up(norm(hidden), None)), hidden)

    def _ending(self, projection: ProjectionLayer, branch: nn.LayerList, block: BlockLayer) -> Ending:
        split, scale = self._split, block.branch_scale
        norms = [self._norm(*layer.operands()) for layer in list(branch)[2:]]
        project = self._bind(projection.dense(with_bias=split.group is None))
        if split.group is None and scale == 1 and not norms:
            return project
        late_bias = None if split.group is None else projection.bias

        def end(x: Tensor, residual: Tensor) -> Tensor:
            change = split.sum(project(x, None))
            if late_bias is not None:
                change = _C_ops.add(change, late_bias)
            for norm in norms:
                change = norm(change)
            return _C_ops.add(residual, kernels.scaled(change, scale))

        return end

    def _bind(self, dense: kernels.Dense) -> Callable[[Tensor, Tensor | None], Tensor]:
        return kernels.kernel("bind_projection", self._like)(dense)

    def _norm(self, weight: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
        if weight.dtype != self._like.dtype:
            return partial(kernels.rms_norm, weight=weight, eps=eps)
        return partial(kernels.kernel("rms_norm", weight, (weight.shape[0],)), weight=weight.detach(), eps=eps)


def _heads(model: Decoder) -> tuple[int, ...]:
    return shape_on_rank(model.architecture, model.place.tensor)[1:]


def _is_normed(branch: nn.LayerList, kind: type[nn.Layer]) -> bool:
    """With a norm before, and perhaps one after. The types are exact, because a subclass may compute something else."""
    return [type(layer) for layer in branch] in ([RMSNormLayer, kind], [RMSNormLayer, kind, RMSNormLayer])


def _swiglu(gate_up: Tensor) -> Tensor:
    return _C_ops.swiglu(gate_up, None)
