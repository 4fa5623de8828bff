"""Policy and value losses: pure functions that give one loss per token."""

from collections.abc import Callable
from dataclasses import dataclass

import paddle
from paddle import Tensor

from paddle_rl.algorithms.kl import MAX_LOG_RATIO
from paddle_rl.config.algorithm import AlgorithmConfig


@dataclass(frozen=True, eq=False)
class Tokens:
    """The trained tokens of a micro-batch's whole responses, end to end. Every tensor is [tokens]."""

    logprobs: Tensor  # differentiable
    entropy: Tensor  # differentiable
    old_logprobs: Tensor  # the trainer's, before the step's first update
    advantages: Tensor
    response: Tensor  # which of the micro-batch's responses the token is in
    lengths: Tensor  # the number of trained tokens in that response
    sampled_logprobs: Tensor = None  # the sampler's, whose weights may be older

    @property
    def ratio(self) -> Tensor:
        return bounded_exp(self.logprobs - self.old_logprobs)

    def response_sum(self, numbers: Tensor) -> Tensor:
        """For each token, the sum of `numbers` over its response."""
        return paddle.zeros_like(numbers).index_add(self.response, 0, numbers).gather(self.response)


# Each token's loss, alone or with a mask of the tokens that were clipped.
PolicyLoss = Callable[[Tokens, AlgorithmConfig], "Tensor | tuple[Tensor, Tensor]"]


def clipped(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss, with one ratio for each token."""
    return _clipped_surrogate(tokens.ratio, tokens.advantages, config)


def sequence_clipped(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """The clipped loss with one ratio for a response: the product of its tokens'."""
    return _clipped_surrogate(_response_ratio(tokens, power=1.0), tokens.advantages, config)


def gspo(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """The clipped loss with one ratio for a response: the geometric mean of its tokens'."""
    return _clipped_surrogate(_response_ratio(tokens, power=1 / tokens.lengths), tokens.advantages, config)


def cispo(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """The policy gradient, weighted by the clipped ratio. That is only a weight, so every token keeps a gradient."""
    ratio = tokens.ratio.detach()
    weight = ratio.clip(1 - config.clip_low, 1 + config.clip_high)
    return -weight * tokens.advantages * tokens.logprobs, (weight != ratio) & (tokens.advantages != 0)


def likelihood(tokens: Tokens, config: AlgorithmConfig) -> Tensor:
    """The plain policy gradient, without a ratio."""
    return -tokens.advantages * tokens.logprobs


def dppo(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """The ratio to the sampler, within a bound on the probability itself: a rare token's ratio is large too easily."""
    log_ratio = tokens.logprobs - tokens.sampled_logprobs
    moved = tokens.logprobs.detach().exp() - tokens.sampled_logprobs.exp()
    is_masked = moved * tokens.advantages.sign() > config.dppo_delta
    advantages = paddle.where(is_masked, paddle.zeros_like(moved), tokens.advantages)
    return -advantages * bounded_exp(log_ratio) + config.dppo_coef * log_ratio.square(), is_masked


LOSSES: dict[str, PolicyLoss] = {
    loss.__name__: loss for loss in (clipped, sequence_clipped, gspo, cispo, likelihood, dppo)
}


def value_error(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> tuple[Tensor, Tensor]:
    """Half the squared error, of the value or of the value held near its old estimate, whichever is larger."""
    if clip is None:
        return 0.5 * (values - returns).square(), paddle.zeros_like(values, dtype="bool")
    current = values.detach()
    held = paddle.minimum(paddle.maximum(current, old_values - clip), old_values + clip)
    is_clipped = (held - returns).abs() > (current - returns).abs()
    return 0.5 * (paddle.where(is_clipped, held, values) - returns).square(), is_clipped


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clip(max=MAX_LOG_RATIO).exp()


def _response_ratio(tokens: Tokens, power: "Tensor | float") -> Tensor:
    """The response's ratio at each of its tokens.

    Its gradient flows through that token alone, times the length: the mean over a response then has the ratio's own
    gradient, and advantages that vary from token to token still reach their tokens.
    """
    current = tokens.logprobs.detach()
    ratio = bounded_exp(tokens.response_sum(current - tokens.old_logprobs) * power)
    return ratio * (1 + (tokens.logprobs - current) * (tokens.lengths * power))


def _clipped_surrogate(ratio: Tensor, advantages: Tensor, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """max(−Aρ, −A·clip(ρ)), and for A < 0 at most −A·dual_clip."""
    current = ratio.detach()
    held = paddle.where(
        advantages >= 0, current.clip(max=1 + config.clip_high), current.clip(1 - config.clip_low, config.dual_clip)
    )
    is_clipped = (held != current) & (advantages != 0)
    return -advantages * paddle.where(is_clipped, held, ratio), is_clipped
