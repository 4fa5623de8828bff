"""Log-probabilities and entropies from hidden states, one chunk of the vocabulary at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_rl.kernels.portable.layers import matmul
from paddle_rl.kernels.selection import kernel
from paddle_rl.kernels.weight_gradients import add_outer_product, gradient_total
from paddle_rl.records import Ints
from paddle_rl.tensors import row_view, to_tensor

# Logits held at once: on a CPU few enough to stay in cache, on an accelerator enough to hide the launches.
CPU_CHUNK_LOGITS = 1 << 21
ACCELERATOR_CHUNK_LOGITS = 1 << 26
MIN_CHUNK_COLUMNS = 1024
# On a CPU, computing logits again is a quarter of the head's work. On an accelerator memory is the scarcer.
CPU_KEPT_LOGITS = 1 << 26

Entropy = Literal["none", "value", "gradient"]


@dataclass(frozen=True)
class VocabularySlice:
    """This tensor-parallel rank holds tokens `start` to `start + size`, in the first rows of its weight."""

    start: int
    size: int
    group: Any


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Ints,
    temperature: float,
    *,
    vocabulary: VocabularySlice | None = None,
    entropy: Entropy = "none",
) -> tuple[Tensor, Tensor | None]:
    """The log-probability of each target under softmax(hidden · weightᵀ ÷ temperature), and that softmax's entropy.

    With a `vocabulary` slice, the gradient of `hidden` is this rank's share, for the caller to sum.
    """
    vocabulary = vocabulary or VocabularySlice(0, weight.shape[0], None)
    columns = to_tensor(targets - vocabulary.start, "int64")
    is_traced = paddle.is_grad_enabled() and not (hidden.stop_gradient and weight.stop_gradient)
    keeps = is_traced and hidden.place.is_cpu_place()
    head = _ChunkedHead(columns, 1 / temperature, vocabulary, entropy, CPU_KEPT_LOGITS if keeps else 0)
    logprobs, entropies = _TokenLogprobs.apply(hidden, weight, head, gradient_total(weight)).unbind(0)
    if entropy == "none":
        return logprobs, None
    if entropy == "gradient":
        return logprobs, entropies
    return logprobs, entropies.detach()


@dataclass
class _ChunkedHead:
    columns: Tensor  # [rows], the targets, counted from this rank's first token
    scale: float
    vocabulary: VocabularySlice
    entropy: Entropy
    room: int  # for logits that the backward pass need not compute again
    kept: dict[int, Tensor] = field(default_factory=dict)  # by the chunk's first token

    def chunks(self, hidden: Tensor, weight: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each chunk's first token, its rows of the weight, and its logits."""
        budget = CPU_CHUNK_LOGITS if hidden.place.is_cpu_place() else ACCELERATOR_CHUNK_LOGITS
        width = max(1, budget // hidden.shape[0] // MIN_CHUNK_COLUMNS) * MIN_CHUNK_COLUMNS
        for start in range(0, self.vocabulary.size, width):
            part = weight[start : min(start + width, self.vocabulary.size)]
            kept = self.kept.pop(start, None)
            yield start, part, kernel("head_logits", hidden)(hidden, part) if kept is None else kept

    def statistics(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log of the normaliser, the targets' log-probabilities and the entropy, each [rows]."""
        nothing = paddle.zeros([3, hidden.shape[0]], "float32")
        parts = [paddle.concat([nothing[:1] - 1e30, nothing])]  # stands in where a rank holds only padding
        summarise = kernel("softmax_statistics", hidden)
        for start, _, logits in self.chunks(hidden, weight):
            parts.append(summarise(logits, self.scale, self.columns - start, self.entropy != "none"))
            self.room -= math.prod(logits.shape)
            if self.room >= 0:
                self.kept[start] = logits
        tops, sums, moments, picked = paddle.stack(parts, axis=1).unbind(0)
        top = self._reduce(tops.max(0), dist.ReduceOp.MAX)
        shifts = tops - top
        rescale = shifts.exp()
        totals = paddle.stack([rescale * sums, rescale * (moments + sums * shifts), picked]).sum(1)
        total, moment, target = self._reduce(totals, dist.ReduceOp.SUM).unbind(0)
        return top + total.log(), target - top - total.log(), total.log() - moment / total

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        if self.vocabulary.group is not None:
            dist.all_reduce(tensor, operation, group=self.vocabulary.group)
        return tensor


class _TokenLogprobs(PyLayer):
    """Returns [2, rows]: log-probabilities and entropies."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, head: _ChunkedHead, total: Any) -> Tensor:
        ctx.head, ctx.total = head, total
        ctx.hidden_frozen = hidden.stop_gradient
        ctx.weight_frozen = weight.stop_gradient
        if hidden.shape[0] == 0:
            ctx.save_for_backward(hidden, weight)
            return paddle.zeros([2, 0], "float32")
        normaliser, logprobs, entropy = head.statistics(hidden, weight)
        ctx.save_for_backward(hidden, weight, normaliser, entropy)
        return paddle.stack([logprobs, entropy])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        hidden, weight, *statistics = ctx.saved_tensor()
        head = ctx.head
        hidden_grad = paddle.zeros(hidden.shape, "float32")
        weight_grad = None
        if not ctx.weight_frozen:
            weight_grad = ctx.total() if ctx.total else paddle.zeros(weight.shape, "float32")
        if statistics:  # there are none without rows
            normaliser, entropy = statistics
            by_logprob, by_entropy = (grad * head.scale).unbind(0)
            with_entropy = head.entropy == "gradient"
            by_probability = -by_logprob - by_entropy * entropy if with_entropy else -by_logprob
            factors = paddle.stack([normaliser, by_probability, -by_entropy, by_logprob])
            differentiate = kernel("softmax_gradient", hidden)
            for start, part, logits in head.chunks(hidden, weight):
                logit_grad = differentiate(logits, head.scale, head.columns - start, factors, with_entropy)
                logit_grad = logit_grad.astype(hidden.dtype)
                if not ctx.hidden_frozen:
                    hidden_grad.add_(matmul(logit_grad, part).astype("float32"))
                if weight_grad is not None:
                    add_outer_product(row_view(weight_grad, start, start + part.shape[0]), logit_grad, hidden)
        return (
            None if ctx.hidden_frozen else hidden_grad.astype(hidden.dtype),
            None if weight_grad is None or ctx.total else weight_grad.astype(weight.dtype),
        )
