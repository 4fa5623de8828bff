"""From token losses to the one number of a micro-batch, and to the metrics of a step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl.algorithms.corrections import CORRECTIONS, decoupled
from paddle_rl.algorithms.kl import token_kl
from paddle_rl.algorithms.losses import PolicyLoss, Tokens, bounded_exp, value_error
from paddle_rl.config.algorithm import AlgorithmConfig
from paddle_rl.errors import UserError
from paddle_rl.records import Episode, Floats
from paddle_rl.tensors import to_tensor


class Loss(NamedTuple):
    value: Tensor  # this micro-batch's share of the mini-batch's loss
    sums: dict[str, float]  # they add up over micro-batches, ranks and mini-batches


# Each metric is the sum of that name over the sum of another.
_POLICY_METRICS = {
    "policy/loss": "policy/count",
    "policy/kl": "policy/kl_tokens",
    "policy/entropy": "policy/tokens",
    "policy/clip_fraction": "policy/all_tokens",
    "policy/update_kl": "policy/tokens",
    "distill/kl": "distill/tokens",
    "distill/teacher_logprob": "distill/tokens",
    "importance/ratio": "importance/tokens",
    "importance/log_ratio": "importance/tokens",
    "importance/masked": "importance/tokens",
    "importance/capped": "importance/tokens",
}
_CRITIC_METRICS = {
    "critic/loss": "critic/count",
    "critic/value": "critic/tokens",
    "critic/clip_fraction": "critic/tokens",
}


def count(lengths: Sequence[int], aggregation: str, max_new_tokens: int) -> float:
    """What the summed losses of episodes with so many trained tokens are divided by."""
    if aggregation == "token_mean":
        return float(sum(lengths))
    if aggregation == "fixed_length":
        return float(len(lengths) * max_new_tokens)
    return float(len(lengths))


class MicroBatch:
    """The trained tokens of some episodes, end to end.

    They are picked out before any arithmetic, so that nothing at a masked token can reach the loss.
    """

    def __init__(self, episodes: Sequence[Episode], aggregation: str, max_new_tokens: int) -> None:
        self.episodes = episodes
        self._mask = np.concatenate([episode.sample.train_mask for episode in episodes])
        lengths = np.array([np.count_nonzero(episode.sample.train_mask) for episode in episodes])
        self.count = count(lengths.tolist(), aggregation, max_new_tokens)
        self.tokens = int(lengths.sum())
        self.response = to_tensor(np.repeat(np.arange(len(episodes)), lengths))
        self.lengths = to_tensor(np.repeat(lengths, lengths).astype(np.float32))
        self._mean_of_means = aggregation == "sequence_mean"

    def join(self, arrays: Iterable[Floats | None]) -> Tensor:
        """One array for each episode → the numbers of the trained tokens, [tokens]."""
        joined = np.concatenate([array for array in arrays if array is not None])
        return to_tensor(joined[self._mask].astype(np.float32))

    def total(self, losses: Tensor) -> Tensor:
        if self._mean_of_means:
            losses = losses / self.lengths
        return losses.sum()


def policy_objective(
    batch: MicroBatch,
    logprobs: Tensor,
    entropy: Tensor,
    loss: PolicyLoss,
    config: AlgorithmConfig,
    kl_coef: float,
    teacher_coef: float = 0.0,
    divergence: Tensor | None = None,
) -> Loss:
    """The undivided sum of the policy, KL, entropy and teacher's terms.

    Without an exact `divergence` from the teacher, the drawn token's log-ratio to it is taken off the advantage.
    """
    episodes = batch.episodes
    if episodes[0].old_logprobs is None:  # no update has been made yet
        old = logprobs.detach()
    else:
        old = batch.join(episode.old_logprobs for episode in episodes)
    advantages = batch.join(episode.advantages for episode in episodes)
    sampled = batch.join(episode.sample.logprobs for episode in episodes)
    of_teacher = {}
    if teacher_coef:
        teacher = batch.join(episode.teacher_logprobs for episode in episodes)
        of_teacher = {"distill/kl": old - teacher if divergence is None else divergence}
        of_teacher["distill/teacher_logprob"] = teacher
        if divergence is None:
            advantages = advantages - teacher_coef * (old - teacher)
    tokens = Tokens(logprobs, entropy, old, advantages, batch.response, batch.lengths, sampled)
    losses, is_clipped = _checked(loss(tokens, config), tokens, config)
    moved = logprobs.detach() - old
    measured = {"policy/entropy": entropy, "policy/clip_fraction": is_clipped, "policy/update_kl": 0.5 * moved * moved}
    sums = {"policy/count": batch.count, "policy/tokens": batch.tokens, "policy/all_tokens": batch.tokens}

    may_be_stale = episodes[0].sample.versions is not None
    correction = config.correction_for(may_be_stale=may_be_stale)
    weights: Tensor | float = 1.0
    if may_be_stale or correction != "none" or config.importance_cap is not None:
        weights, of_weights = _importance(tokens, correction, config)
        losses = losses * weights
        measured |= of_weights
        sums["importance/tokens"] = batch.tokens
        if config.loss == "dppo":
            measured["importance/masked"] = is_clipped
    losses = config.policy_coef * losses

    if config.needs_reference:
        kl = token_kl(logprobs - batch.join(episode.reference_logprobs for episode in episodes), config, paddle)
        measured["policy/kl"] = kl
        sums["policy/kl_tokens"] = batch.tokens
        if config.kl_in == "loss":
            # Unweighted, k1's gradient is zero on average and would hold the policy to nothing.
            is_weighted = config.kl_ratio_weighted or config.kl_estimator == "k1"
            penalty = kl * tokens.ratio if is_weighted else kl
            if is_weighted and correction != "none":
                penalty = penalty * weights
            elif is_weighted and config.loss == "dppo":
                penalty = penalty * bounded_exp(old - sampled)
            losses = losses + kl_coef * penalty
    if config.entropy_coef:
        losses = losses - config.entropy_coef * entropy
    if divergence is not None:
        losses = losses + teacher_coef * divergence
    if teacher_coef:
        sums["distill/tokens"] = batch.tokens
    total = batch.total(losses)
    return Loss(total, sums | _add_up({"policy/loss": total, **measured, **of_teacher}))


def _importance(tokens: Tokens, correction: str, config: AlgorithmConfig) -> tuple["Tensor | float", dict[str, Tensor]]:
    """The weights of the token losses, and what to log: the ratios before any mask or cap, and where those acted."""
    log_ratio = tokens.old_logprobs - tokens.sampled_logprobs
    nowhere = paddle.zeros_like(log_ratio)
    measured = {
        "importance/ratio": bounded_exp(log_ratio),
        "importance/log_ratio": log_ratio.abs(),
        "importance/masked": nowhere,
        "importance/capped": nowhere,
    }
    if correction == "none" and config.importance_cap is None:
        return 1.0, measured
    weights, measured["importance/masked"] = CORRECTIONS.get(correction, decoupled)(tokens, config)
    if config.importance_cap is not None:
        measured["importance/capped"] = weights > config.importance_cap
        weights = weights.clip(max=config.importance_cap)
    return weights, measured


def value_objective(batch: MicroBatch, values: Tensor, config: AlgorithmConfig) -> Loss:
    """The undivided value loss, times its coefficient."""
    old_values = batch.join(episode.values for episode in batch.episodes)
    returns = batch.join(episode.returns for episode in batch.episodes)
    losses, is_clipped = value_error(values, old_values, returns, config.value_clip)
    total = batch.total(losses)
    sums = _add_up({"critic/loss": total, "critic/value": values, "critic/clip_fraction": is_clipped})
    return Loss(config.value_coef * total, {**sums, "critic/count": batch.count, "critic/tokens": batch.tokens})


def skipped_sums(lengths: Sequence[int], aggregation: str, max_new_tokens: int) -> dict[str, float]:
    """What episodes that are left out of the update still add to the metrics' denominators."""
    return {"policy/count": count(lengths, aggregation, max_new_tokens), "policy/all_tokens": float(sum(lengths))}


def summarise(sums: Mapping[str, float]) -> dict[str, float]:
    metrics = _POLICY_METRICS | _CRITIC_METRICS
    return {name: sums[name] / sums[over] for name, over in metrics.items() if sums.get(over)}


def _add_up(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """The sum of each tensor, with a single read from the device."""
    totals = paddle.stack([tensor.detach().astype("float32").sum() for tensor in tensors.values()])
    return dict(zip(tensors, totals.tolist(), strict=True))


def _checked(result: object, tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Checks what a policy loss returned, which may be a user's. Returns the losses and the mask of clipped tokens."""
    parts = result if isinstance(result, tuple) else (result, paddle.zeros_like(tokens.advantages))
    if len(parts) != 2 or not all(isinstance(p, Tensor) and p.shape == tokens.logprobs.shape for p in parts):
        raise UserError(
            f"algorithm.loss: {config.loss} must return a tensor with one loss for each token, shaped like "
            "tokens.logprobs, or that and a mask of the clipped tokens. Leave the averaging to algorithm.aggregation."
        )
    losses, is_clipped = parts
    if losses.stop_gradient and not tokens.logprobs.stop_gradient:
        raise UserError(f"algorithm.loss: {config.loss} has no gradient. Compute it from tokens.logprobs, in Paddle.")
    return losses, is_clipped
