"""The divergence of the language head from a teacher's distribution, a few rows at a time.

Tokens that count as one outcome (the tail beyond the top k, or the ways to stop) need no formula of their own: the
teacher's mass on the outcome is spread over them in the student's proportions, which gives the same value and gradient.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_rl.kernels.head import ACCELERATOR_CHUNK_LOGITS, VocabularySlice
from paddle_rl.kernels.portable.layers import matmul
from paddle_rl.kernels.selection import kernel
from paddle_rl.records import Floats, Ints, SharedVocabulary
from paddle_rl.tensors import to_tensor

CPU_CHUNK_LOGITS = 1 << 22
NO_TOKEN = -1
_NEVER = -1e30  # a log-probability that, unlike minus infinity, may be multiplied by 0
_LEAST_MASS = 1e-30
_LEAST_TAIL = 1e-7  # below this, one minus a sum of float32 probabilities is only rounding


class Columns:
    """This tensor rank's rows of a head's weight, as columns of logits. Sums are over all ranks' columns."""

    def __init__(self, width: int, own: VocabularySlice, shared: SharedVocabulary) -> None:
        self.width, self.own = width, own
        ids = own.start + np.arange(width)
        counts = ids < min(own.start + own.size, shared.size)
        self._padding = None if counts.all() else to_tensor(np.where(counts, 0, _NEVER).astype(np.float32))
        self.is_stop = to_tensor((counts & np.isin(ids, shared.stop_ids)).astype(np.float32))  # [width]
        self.stop_ids = shared.stop_ids

    def chunks(self, hidden: Tensor) -> Iterator[slice]:
        budget = CPU_CHUNK_LOGITS if hidden.place.is_cpu_place() else ACCELERATOR_CHUNK_LOGITS
        rows, height = hidden.shape[0], max(1, budget // self.width)
        return (slice(start, min(start + height, rows)) for start in range(0, rows, height))

    def logprobs(self, hidden: Tensor, weight: Tensor, scale: float) -> Tensor:
        """[rows, width] in float32."""
        logits = kernel("head_logits", hidden)(hidden, weight) * scale
        if self._padding is not None:
            logits = logits + self._padding
        shifted = logits - self._reduce(logits.max(-1, keepdim=True), dist.ReduceOp.MAX)
        return shifted - self.sum(shifted.exp()).log()

    def sum(self, numbers: Tensor) -> Tensor:
        """[rows, 1]."""
        return self._reduce(numbers.sum(-1, keepdim=True), dist.ReduceOp.SUM)

    def log_mass(self, logprobs: Tensor, members: Tensor) -> Tensor:
        """[rows, 1]: the log of the probability of the columns where `members` is 1."""
        return self.sum(logprobs.exp() * members).clip(min=_LEAST_MASS).log()

    def local(self, ids: Ints) -> Ints:
        """The column of each id, or `width` for one that this rank does not have."""
        columns = ids - self.own.start
        return np.where((columns >= 0) & (columns < self.own.size), columns, self.width)

    def picked(self, logprobs: Tensor, ids: Ints) -> Tensor:
        """[rows]: each row's log-probability of its id, or of all stop tokens if it is one of them."""
        columns = self.local(ids)[:, None]
        is_own = to_tensor((columns < self.width).astype(np.float32))
        picked = self.sum(paddle.index_sample(logprobs, to_tensor(columns % self.width)) * is_own)
        if self.stop_ids:
            stops = to_tensor(np.isin(ids, self.stop_ids)[:, None])
            picked = paddle.where(stops, self.log_mass(logprobs, self.is_stop), picked)
        return picked.squeeze(1)

    def likeliest(self, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The ids and log-probabilities of the `count` likeliest tokens, each [rows, count]."""
        values, columns = paddle.topk(logprobs, min(count, self.width))
        ids = columns + self.own.start
        if self.own.group is None:
            return ids, values
        ids, values = self._gathered(ids), self._gathered(values)
        values, places = paddle.topk(values, count)
        return paddle.index_sample(ids, places), values

    def _gathered(self, own: Tensor) -> Tensor:
        parts: list[Tensor] = []
        dist.all_gather(parts, own, self.own.group)
        return paddle.concat(parts, axis=1)

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        if self.own.group is not None:
            dist.all_reduce(tensor, operation, group=self.own.group)
        return tensor


class TeacherDistribution(Protocol):
    def logprobs(self, rows: slice, student: Tensor, columns: Columns) -> Tensor:
        """[rows, width], as `student` is."""


@dataclass(frozen=True, eq=False)
class FullDistribution:
    hidden: Tensor  # [rows, the teacher's hidden size]
    weight: Tensor  # the teacher's head, with the same tokens as the student's on this rank
    scale: float

    def logprobs(self, rows: slice, student: Tensor, columns: Columns) -> Tensor:
        teacher = columns.logprobs(self.hidden[rows], self.weight, self.scale)
        if not columns.stop_ids:
            return teacher
        return _spread(columns.log_mass(teacher, columns.is_stop), columns.is_stop, student, teacher, columns)


@dataclass(frozen=True, eq=False)
class TopDistribution:
    ids: Ints  # [rows, k], or NO_TOKEN
    top_logprobs: Floats  # [rows, k]

    def logprobs(self, rows: slice, student: Tensor, columns: Columns) -> Tensor:
        ids, listed = self.ids[rows], self.top_logprobs[rows]
        probabilities = np.exp(listed.astype(np.float64)) * (ids != NO_TOKEN)
        nowhere = paddle.full([len(ids), columns.width + 1], _NEVER, "float32")  # the last takes other ranks' ids
        teacher = paddle.put_along_axis(nowhere, to_tensor(columns.local(ids)), to_tensor(listed, "float32"), 1)
        teacher = teacher[:, : columns.width].contiguous()
        if columns.stop_ids:  # where none of them is listed, they are a part of the tail
            stopping = (probabilities * np.isin(ids, columns.stop_ids)).sum(1, keepdims=True)
            members = to_tensor((stopping > 0).astype(np.float32)) * columns.is_stop
            teacher = _spread(_log_of(stopping, _LEAST_MASS), members, student, teacher, columns)
        tail = _log_of(1 - probabilities.sum(1, keepdims=True), _LEAST_TAIL)
        return _spread(tail, (teacher < _NEVER / 2).astype("float32"), student, teacher, columns)


def _log_of(mass: Floats, least: float) -> Tensor:
    return to_tensor(np.log(np.maximum(mass, least)).astype(np.float32))


def _spread(log_mass: Tensor, members: Tensor, student: Tensor, teacher: Tensor, columns: Columns) -> Tensor:
    """`teacher`, but with the mass of one outcome shared among its `members` as the student shares its own."""
    shared_out = student + (log_mass - columns.log_mass(student, members))
    return shared_out * members + teacher * (1 - members)


@dataclass(frozen=True)
class Divergence:
    """With m = β·teacher + (1 − β)·student: β·KL(teacher ‖ m) + (1 − β)·KL(student ‖ m).

    At β = 0 it is KL(teacher ‖ student), and at 1 KL(student ‖ teacher).
    """

    teacher: TeacherDistribution
    vocabulary: SharedVocabulary
    beta: float

    def terms(self, student: Tensor, teacher: Tensor) -> Tensor:
        """From log-probabilities, the numbers whose sum over the vocabulary is the divergence."""
        if self.beta == 0:
            return teacher.exp() * (teacher - student)
        if self.beta == 1:
            return student.exp() * (student - teacher)
        mixture = self._mixture(student, teacher)
        return self.beta * teacher.exp() * (teacher - mixture) + (1 - self.beta) * student.exp() * (student - mixture)

    def gradient(self, student: Tensor, teacher: Tensor, columns: Columns) -> Tensor:
        """By the student's logits."""
        probabilities = student.exp()
        if self.beta == 0:
            return probabilities - teacher.exp()
        if self.beta == 1:
            pulls = probabilities * (student - teacher)
        else:
            pulls = (1 - self.beta) * probabilities * (student - self._mixture(student, teacher))
        return pulls - probabilities * columns.sum(pulls)

    def _mixture(self, student: Tensor, teacher: Tensor) -> Tensor:
        first, second = teacher + math.log(self.beta), student + math.log1p(-self.beta)
        return paddle.maximum(first, second) + (-(first - second).abs()).exp().log1p()


def token_divergences(
    hidden: Tensor,
    weight: Tensor,
    divergence: Divergence,
    temperature: float,
    vocabulary: VocabularySlice | None = None,
) -> Tensor:
    """[rows]. With a `vocabulary` slice, the gradient of `hidden` is this rank's share, for the caller to sum."""
    columns = Columns(weight.shape[0], vocabulary or VocabularySlice(0, weight.shape[0], None), divergence.vocabulary)
    return _TokenDivergences.apply(hidden, weight, _Head(divergence, columns, 1 / temperature))


@dataclass(frozen=True)
class _Head:
    divergence: Divergence
    columns: Columns
    scale: float

    def chunks(self, hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each chunk's rows, and the student's and the teacher's log-probabilities there."""
        for rows in self.columns.chunks(hidden):
            student = self.columns.logprobs(hidden[rows], weight, self.scale)
            yield rows, student, self.divergence.teacher.logprobs(rows, student, self.columns)


class _TokenDivergences(PyLayer):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, head: _Head) -> Tensor:
        ctx.head, ctx.hidden_frozen, ctx.weight_frozen = head, hidden.stop_gradient, weight.stop_gradient
        ctx.save_for_backward(hidden, weight)
        terms = (head.divergence.terms(student, teacher) for _, student, teacher in head.chunks(hidden, weight))
        return paddle.concat([head.columns.sum(one) for one in terms]).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (hidden, weight), head = ctx.saved_tensor(), ctx.head
        hidden_grads = []
        weight_grad = None if ctx.weight_frozen else paddle.zeros(weight.shape, "float32")
        for rows, student, teacher in head.chunks(hidden, weight):
            logit_grad = head.divergence.gradient(student, teacher, head.columns)
            logit_grad = (logit_grad * (grad[rows] * head.scale).unsqueeze(1)).astype(hidden.dtype)
            if not ctx.hidden_frozen:
                hidden_grads.append(matmul(logit_grad, weight))
            if weight_grad is not None:
                weight_grad.add_(matmul(logit_grad, hidden[rows], transpose_x=True).astype("float32"))
        return (
            None if ctx.hidden_frozen else paddle.concat(hidden_grads),
            None if weight_grad is None else weight_grad.astype(weight.dtype),
        )
