"""Weights for tokens that were drawn by a policy μ other than the one that the update starts from, π₀."""

from collections.abc import Callable

import paddle
from paddle import Tensor

from paddle_rl.algorithms.losses import Tokens, bounded_exp
from paddle_rl.config.algorithm import AlgorithmConfig

# Each token's weight, and a mask of the tokens that are left out.
Correction = Callable[[Tokens, AlgorithmConfig], tuple[Tensor, Tensor]]


def decoupled(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """π₀/μ. The loss clips around π₀, so staleness does not use up its range."""
    weights = bounded_exp(tokens.old_logprobs - tokens.sampled_logprobs)
    return weights, paddle.zeros_like(weights, dtype="bool")


def token_mask(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """π₀/μ inside the bounds."""
    return _masked(bounded_exp(tokens.old_logprobs - tokens.sampled_logprobs), *config.importance_bounds)


def response_mask(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """The product of π₀/μ over the response, inside the bounds."""
    log_ratio = tokens.response_sum(tokens.old_logprobs - tokens.sampled_logprobs)
    return _masked(bounded_exp(log_ratio), *config.importance_bounds)


CORRECTIONS: dict[str, Correction] = {one.__name__: one for one in (decoupled, token_mask, response_mask)}


def _masked(weights: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    is_masked = (weights < low) | (weights > high)
    return paddle.where(is_masked, paddle.zeros_like(weights), weights), is_masked
