"""The Gumbel-max draw in two levels: a block of the vocabulary, then a token in it.

The winner of such a race changes only when two entries are within rounding of each other, whereas an inverse-CDF draw
adds up the rounding of the whole vocabulary.
"""

import paddle
from paddle import Tensor

from paddle_rl.tensors import counting

BLOCK = 256


def noise_width(vocabulary: int) -> int:
    """One number for each place in a block, then one for each block."""
    return BLOCK + -(-vocabulary // BLOCK)


def draw(
    logits: Tensor, shaped: Tensor, noise: Tensor | None, temperature: float, top_k: int | None, top_p: float
) -> Tensor:
    shifted = _shift(logits, temperature)
    weights = shifted.exp()
    total = weights.sum(-1, keepdim=True)
    if noise is None:
        tokens = shaped.argmax(-1, keepdim=True)
    else:
        if shaped is not logits:
            weights = _shift(shaped, temperature).exp()
        tokens = _race(_truncate(weights, top_k, top_p), noise)
    tokens = tokens.clip(0, logits.shape[1] - 1)  # the maximum of a row of NaN may be reported anywhere
    nan_unless_finite = shifted.sum(-1, keepdim=True) * 0
    logprobs = paddle.index_sample(shifted, tokens) - total.log() + nan_unless_finite
    return paddle.concat([tokens.astype("float32"), logprobs], axis=1)  # exact up to 2²⁴ tokens


def _shift(logits: Tensor, temperature: float) -> Tensor:
    shifted = logits - logits.max(-1, keepdim=True)
    return shifted if temperature == 1 else shifted * (1 / temperature)


def _truncate(weights: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Zero all but the `top_k` largest, then all but the fewest that hold `top_p` of those. Ties are kept."""
    vocabulary = weights.shape[1]
    if top_k is not None and top_k < vocabulary:
        largest, _ = paddle.topk(weights, top_k)
        weights = weights * (weights >= largest[:, -1:]).astype("float32")
    if top_p == 1:
        return weights
    wanted = weights.sum(-1, keepdim=True) * top_p
    candidates = min(vocabulary, top_k or 256)
    while True:  # a nucleus is usually small, so the whole vocabulary is rarely sorted
        largest, _ = paddle.topk(weights, candidates)
        short = (largest.cumsum(-1) < wanted).astype("int64")
        if candidates == vocabulary or not short[:, -1].sum():
            break
        candidates = min(vocabulary, candidates * 16)
    threshold = paddle.index_sample(largest, short.sum(-1, keepdim=True).clip(max=candidates - 1))
    return weights * (weights >= threshold).astype("float32")


def _race(weights: Tensor, noise: Tensor) -> Tensor:
    """[rows, 1]: the block with the largest weight × noise, then the token in it with the largest."""
    rows, vocabulary = weights.shape
    if vocabulary % BLOCK:
        weights = paddle.concat([weights, paddle.zeros([rows, -vocabulary % BLOCK], "float32")], axis=1)
    masses = weights.reshape([rows, -1, BLOCK]).sum(-1)
    first = (masses * noise[:, BLOCK:]).argmax(-1, keepdim=True).clip(0, masses.shape[1] - 1) * BLOCK
    winners = paddle.index_sample(weights, first + counting(BLOCK, "int64", paddle.get_device()))
    return first + (winners * noise[:, :BLOCK]).argmax(-1, keepdim=True)
