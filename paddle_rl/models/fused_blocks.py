"""Generation on a CPU in fewer operator calls: one for all blocks, or else four a block in place of eleven."""

from collections.abc import Callable, Sequence
from functools import partial

from paddle import Tensor, nn

from paddle_rl import kernels
from paddle_rl.models.layers import (
    BlockLayer,
    ForwardPass,
    GatedMLPLayer,
    ProjectionLayer,
    RMSNormLayer,
    SelfAttentionLayer,
)

Branch = Callable[[Tensor, ForwardPass], Tensor]  # with its residual sum


class FusedBlocks:
    """They have no gradient, and are for as few rows as `kernels.fuses_blocks` allows."""

    def __init__(self, blocks: Sequence[BlockLayer], is_split: bool) -> None:
        pairs = [_branches(block, is_split) for block in blocks]
        self._branches = [branch for pair in pairs for branch in pair]
        plain = [one for pair in pairs if (one := _as_plain_block(*pair))]
        self._all: kernels.Blocks | None = None
        if plain and len(plain) == len(blocks) and len({block.mixer[1].window for block in blocks}) == 1:
            self._all = kernels.Blocks(plain, blocks[0].mixer[1].window)

    def __call__(self, hidden: Tensor, shared: ForwardPass) -> Tensor:
        if self._all and isinstance(shared.attend, kernels.PagedAttention):
            return shared.attend.run_blocks(hidden, self._all, shared.rotary_for(self._all.window))
        for branch in self._branches:
            hidden = branch(hidden, shared)
        return hidden


def _as_plain_block(mixer: Branch, feed_forward: Branch) -> kernels.Block | None:
    if not (isinstance(mixer, _Attention) and isinstance(feed_forward, _FeedForward)):
        return None
    is_plain = mixer.ending.adds_residual and mixer.query_scale == 1
    return kernels.Block(*mixer.operands, mixer.ending.dense, *feed_forward.operands) if is_plain else None


def _branches(block: BlockLayer, is_split: bool) -> list[Branch]:
    """One that the kernels do not cover runs its own layers."""
    branches: list[Branch] = []
    for layers in block.mixer, block.feed_forward:
        if _is_normed(layers, SelfAttentionLayer) and not (layers[1].gated or layers[1].heads.offset):
            branches.append(_Attention(layers[0], layers[1], _Ending(layers[1].output, block.branch_scale, is_split)))
        elif _is_normed(layers, GatedMLPLayer) and layers[1].activation is kernels.swiglu:
            branches.append(_FeedForward(layers[0], layers[1], _Ending(layers[1].down, block.branch_scale, is_split)))
        else:
            branches.append(partial(block.add_branch, layers))
    return branches


def _is_normed(layers: nn.LayerList, kind: type[nn.Layer]) -> bool:
    # Exact types, because a subclass may compute something else. An offset would tie the norm to today's weight.
    return [type(layer) for layer in layers] == [RMSNormLayer, kind] and not layers[0].offset


class _Ending:
    """A branch's last projection, which adds the residual itself unless a scale or a sum over ranks comes between."""

    def __init__(self, projection: ProjectionLayer, scale: float, is_split: bool) -> None:
        self.dense, self.adds_residual = projection.dense(with_bias=not is_split), scale == 1 and not is_split
        self._late_bias, self._scale = projection.bias if is_split else None, scale

    def finish(self, hidden: Tensor, partial_change: Tensor, shared: ForwardPass) -> Tensor:
        change = shared.split.sum(partial_change)
        return hidden + kernels.scaled(change if self._late_bias is None else change + self._late_bias, self._scale)


class _Attention:
    def __init__(self, norm: RMSNormLayer, layer: SelfAttentionLayer, ending: _Ending) -> None:
        self.operands = norm.operands(), layer.qkv.dense(), layer.heads.operands()
        self._number, self._window, self.query_scale = layer.number, layer.window, layer.query_scale
        self.ending = ending

    def __call__(self, hidden: Tensor, shared: ForwardPass) -> Tensor:
        ending, rotary = self.ending, shared.rotary_for(self._window)
        queries, keys, values = kernels.kernel("before_attention", hidden)(hidden, *self.operands, rotary)
        attended = shared.attend(self._number, kernels.scaled(queries, self.query_scale), keys, values, self._window)
        if ending.adds_residual:
            return kernels.project(attended, ending.dense, hidden)
        return ending.finish(hidden, kernels.project(attended, ending.dense), shared)


class _FeedForward:
    def __init__(self, norm: RMSNormLayer, layer: GatedMLPLayer, ending: _Ending) -> None:
        self.operands, self.ending = (norm.operands(), layer.gate_up.dense(), ending.dense), ending

    def __call__(self, hidden: Tensor, shared: ForwardPass) -> Tensor:
        feed_forward = kernels.kernel("feed_forward", hidden)
        if self.ending.adds_residual:
            return feed_forward(hidden, *self.operands, hidden)
        return self.ending.finish(hidden, feed_forward(hidden, *self.operands, None), shared)
