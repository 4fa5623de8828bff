"""The layers that compute a delta net."""

import paddle
from paddle import Tensor, nn

from paddle_rl import kernels
from paddle_rl.models.layers import BuildContext, ForwardPass, ProjectionLayer
from paddle_rl.models.parts import DeltaNet


class DeltaRuleLayer(nn.Layer):
    """All that lies between the two projections."""

    def __init__(self, part: DeltaNet, context: BuildContext) -> None:
        super().__init__()
        self.number, self.shape = context.number_among(DeltaNet), kernels.StateShape(*part.state(context.place.tensor))
        self.filters = context.small(part.filters)
        self.log_rate, self.step_bias = context.small(part.log_rate), context.small(part.step_bias)
        self.norm, self.eps = context.weight(part.norm.name), part.norm_eps

    def forward(self, projected: Tensor, shared: ForwardPass) -> Tensor:
        assert shared.recur is not None
        (heads, _, value_dim), (_, channels) = self.shape
        parts = paddle.split(projected, [channels, heads * value_dim, heads, heads], axis=1)
        mixed, gate, strength, step = (part.contiguous() for part in parts)
        inputs = kernels.DeltaInputs(mixed, strength, step, self.filters, self.log_rate, self.step_bias)
        output = shared.recur(self.number, self.shape, inputs)
        normed = kernels.rms_norm(output.reshape([-1, value_dim]), self.norm, self.eps).reshape(gate.shape)
        return kernels.swiglu(kernels.concat([gate, normed], axis=1))


class DeltaNetLayer(nn.Layer):
    def __init__(self, part: DeltaNet, context: BuildContext) -> None:
        super().__init__()
        self.input = ProjectionLayer(part.input, context)
        self.rule = DeltaRuleLayer(part, context)
        self.output = ProjectionLayer(part.output, context)

    def forward(self, hidden: Tensor, shared: ForwardPass) -> Tensor:
        return self.output(self.rule(self.input(hidden, shared), shared), shared)
