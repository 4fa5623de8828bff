"""The log-probability head's work on one chunk of logits, [rows, columns] in float32."""

import paddle
from paddle import Tensor


def softmax_statistics(logits: Tensor, scale: float, columns: Tensor, with_entropy: bool) -> Tensor:
    """[4, rows] for z = scale × logits: max z, Σ exp(z - max), Σ exp(z - max) × (z - max), and z in `columns`.

    A row whose column lies outside the chunk gets 0 for the last. The third means nothing unless `with_entropy`.
    """
    z = logits * scale
    top = z.max(-1, keepdim=True)
    shifted = z - top
    weights = shifted.exp()
    total = weights.sum(-1)
    moment = (weights * shifted).sum(-1) if with_entropy else total
    return paddle.stack([top.squeeze(1), total, moment, pick(z, columns)])


def pick(z: Tensor, columns: Tensor) -> Tensor:
    inside = (columns >= 0) & (columns < z.shape[1])
    return paddle.index_sample(z, (columns * inside.astype("int64")).unsqueeze(1)).squeeze(1) * inside.astype(z.dtype)


def softmax_gradient(logits: Tensor, scale: float, columns: Tensor, factors: Tensor, with_entropy: bool) -> Tensor:
    """p × (a + b × log p), plus c in `columns`, where `factors` is [4, rows]: the log of the normaliser, a, b and c.

    Unless `with_entropy`, b is 0 and c is -a. `logits` may be overwritten.
    """
    normaliser, a, b, c = (factor.unsqueeze(1) for factor in factors.unbind(0))
    logprobs = logits * scale - normaliser
    is_target = paddle.arange(logits.shape[1]).unsqueeze(0) == columns.unsqueeze(1)
    return logprobs.exp() * (a + b * logprobs if with_entropy else a) + is_target.astype("float32") * c
