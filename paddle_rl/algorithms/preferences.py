"""Preference losses. Each turns a response into an implicit reward, and a pair's margin of those into a loss."""

from collections.abc import Callable
from typing import NamedTuple

import paddle
from paddle import Tensor
from paddle.nn.functional import softplus

from paddle_rl.config.preference import PreferenceConfig

_NEARLY_CERTAIN = -1e-7  # a log-probability whose complement is still above 0 in float32


class Responses(NamedTuple):
    """One side of some pairs. Each is [pairs]."""

    logprob: Tensor  # summed over the response's tokens
    log_ratio: Tensor  # to the reference, summed too; None without one
    length: Tensor


# From the chosen and the rejected responses to each pair's loss and margin.
PreferenceLoss = Callable[[Responses, Responses, PreferenceConfig], tuple[Tensor, Tensor]]


def dpo(chosen: Responses, rejected: Responses, config: PreferenceConfig) -> tuple[Tensor, Tensor]:
    margin = config.beta * (chosen.log_ratio - rejected.log_ratio)
    return softplus(-margin), margin


def ipo(chosen: Responses, rejected: Responses, config: PreferenceConfig) -> tuple[Tensor, Tensor]:
    margin = chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length
    return (margin - 1 / (2 * config.beta)).square(), margin


def simpo(chosen: Responses, rejected: Responses, config: PreferenceConfig) -> tuple[Tensor, Tensor]:
    margin = config.beta * (chosen.logprob / chosen.length - rejected.logprob / rejected.length)
    return softplus(config.gamma - margin), margin


def orpo(chosen: Responses, rejected: Responses, config: PreferenceConfig) -> tuple[Tensor, Tensor]:
    margin = _log_odds(chosen.logprob / chosen.length) - _log_odds(rejected.logprob / rejected.length)
    return config.beta * softplus(-margin), margin


PREFERENCE_LOSSES: dict[str, PreferenceLoss] = {loss.__name__: loss for loss in (dpo, ipo, simpo, orpo)}


def _log_odds(logprob: Tensor) -> Tensor:
    return logprob - paddle.log(-paddle.expm1(logprob.clip(max=_NEARLY_CERTAIN)))
