"""The layers that compute a mixture of experts."""

from dataclasses import replace

import paddle
from paddle import Tensor, nn

from paddle_rl import kernels
from paddle_rl.models.layers import BuildContext, ForwardPass, ProjectionLayer
from paddle_rl.models.parts import MixtureOfExperts, Projection
from paddle_rl.models.quantization import quantized_linear
from paddle_rl.models.spec import scales_key
from paddle_rl.parallel.expert_parallel import visit_experts
from paddle_rl.parallel.tensor_parallel import TensorParallel
from paddle_rl.tensors import to_tensor


class SelectionBiasLayer(nn.Layer):
    """A layer of its own, outside the backward pass, where stage 3 would gather the bias and never release it."""

    def __init__(self, part: MixtureOfExperts, context: BuildContext) -> None:
        super().__init__()
        self.bias = context.small(part.selection_bias)

    def forward(self, scores: Tensor) -> Tensor:
        return scores + self.bias.flatten()


class RouterLayer(nn.Layer):
    """Leaves its choices in the pass's `routing`, and returns their weights, [rows, choices]."""

    def __init__(self, part: MixtureOfExperts, context: BuildContext) -> None:
        super().__init__()
        self.router, self.top_k = part.router, part.top_k
        self.number = context.number_among(MixtureOfExperts)
        self.weight = context.small(part.router_weight)
        self.biased = None if part.router.bias == "none" else SelectionBiasLayer(part, context)

    def forward(self, hidden: Tensor, shared: ForwardPass) -> Tensor:
        router, logits = self.router, kernels.linear(hidden.astype("float32"), self.weight)
        chosen = to_tensor(shared.routing.choose(self.number, lambda: self._choose(logits)))
        if router.score == "softmax" and router.normalized and router.bias == "none":
            # The same weights, without a division of 0 by 0 where replayed experts have become very unlikely.
            return kernels.scaled(nn.functional.softmax(paddle.index_sample(logits, chosen)), router.scale)
        weights = paddle.index_sample(self._scores(logits), chosen)
        if router.normalized:
            weights = weights / weights.sum(1, keepdim=True).clip(min=router.least_sum)
        return kernels.scaled(weights, router.scale)

    def _scores(self, logits: Tensor) -> Tensor:
        return nn.functional.softmax(logits) if self.router.score == "softmax" else kernels.sigmoid(logits)

    @paddle.no_grad()
    def _choose(self, logits: Tensor) -> Tensor:
        router = self.router
        if self.biased is None and router.groups == 1:
            return paddle.topk(logits, self.top_k)[1]
        merit = self._scores(logits) if self.biased is None else self.biased(self._scores(logits))
        if router.groups > 1:
            grouped = merit.reshape([merit.shape[0], router.groups, -1])
            best = paddle.topk(paddle.topk(grouped, 2)[0].sum(2), router.chosen_groups)[1]
            is_open = nn.functional.one_hot(best, router.groups).sum(1).unsqueeze(2)
            merit = (grouped + (is_open - 1) * 1e30).flatten(1)
        return paddle.topk(merit, self.top_k)[1]


class ExpertProjectionLayer(nn.Layer):
    """One projection of this rank's experts, dense or quantised. As in PEFT, their adapters have no dropout."""

    def __init__(self, projection: Projection, context: BuildContext) -> None:
        super().__init__()
        key, spec, weights = context.prefix + projection.name, context.spec, context.weights
        self.weight, self.scales = weights[f"{key}.weight"], weights.get(scales_key(f"{key}.weight"))
        self.quantization, self.layout = spec.quantization, context.layouts[f"{key}.weight"].stacked()[0]
        self.lora_a, self.lora_b = weights.get(f"{key}.lora_A"), weights.get(f"{key}.lora_B")
        self.lora_scale = spec.lora.alpha / spec.lora.rank if spec.lora else 0.0

    def forward(self, rows: Tensor, groups: kernels.Groups) -> Tensor:
        output = self._product(rows, groups)
        if self.lora_a is None:
            return output
        narrow = kernels.scaled(kernels.grouped_linear(rows, self.lora_a, groups), self.lora_scale)
        return kernels.add(output, kernels.grouped_linear(narrow, self.lora_b, groups))

    def _product(self, rows: Tensor, groups: kernels.Groups) -> Tensor:
        if self.quantization is None or self.scales is None:
            return kernels.grouped_linear(rows, self.weight, groups)
        # Only one expert is unpacked at a time, and only if it has rows.
        codes, scales = (one.reshape([len(groups.counts), -1, one.shape[1]]) for one in (self.weight, self.scales))
        by_expert = zip(groups.split(rows), groups.visited, strict=True)
        return kernels.concat(
            [quantized_linear(own, codes[at], scales[at], self.quantization, self.layout) for own, at in by_expert]
        )


class SharedGateLayer(nn.Layer):
    def __init__(self, part: MixtureOfExperts, context: BuildContext) -> None:
        super().__init__()
        self.weight = context.small(part.shared_gate)

    def forward(self, hidden: Tensor) -> Tensor:
        return kernels.linear(hidden, self.weight)


class MixtureLayer(nn.Layer):
    """Tensor ranks all route every row, and sum the routed and the shared experts' results in one collective."""

    def __init__(self, part: MixtureOfExperts, context: BuildContext) -> None:
        super().__init__()
        self.experts = part.experts
        self.router = RouterLayer(part, context)
        self.gate_up = ExpertProjectionLayer(part.gate_up, context)
        self.down = ExpertProjectionLayer(part.down, context)
        self.shared_gate_up = ProjectionLayer(part.shared.gate_up, context) if part.shared else None
        self.shared_down = ProjectionLayer(part.shared.down, context) if part.shared else None
        self.shared_gate = SharedGateLayer(part, context) if part.shared_is_gated else None

    def forward(self, hidden: Tensor, shared: ForwardPass) -> Tensor:
        hidden = shared.split.enter(hidden)
        weights = self.router(hidden, shared)
        choices = shared.routing.chosen[self.router.number]
        routed = visit_experts(hidden, choices, weights, self.experts, self._local_experts, shared.expert_group)
        if self.shared_gate_up is None or self.shared_down is None:
            return shared.split.leave(routed)
        inner = kernels.swiglu(self.shared_gate_up(hidden, replace(shared, split=TensorParallel())))
        if self.shared_gate is not None:
            inner = kernels.sigmoid_gated(inner, self.shared_gate(hidden))
        return self.shared_down(inner, shared, routed)

    def _local_experts(self, rows: Tensor, groups: kernels.Groups) -> Tensor:
        return self.down(kernels.swiglu(self.gate_up(rows, groups)), groups)
