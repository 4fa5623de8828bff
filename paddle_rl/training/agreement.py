"""The check that the trainer is training the policy that drew the samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paddle_rl.algorithms.moments import TokenMoments
from paddle_rl.config.schema import Config
from paddle_rl.parallel.ranks import Ranks
from paddle_rl.parallel.stopping import AgreedStop
from paddle_rl.records import Episode, Floats, TokenPath
from paddle_rl.training.role import Role

# In 16 bits, rounding alone can move an unlikely token by whole units, so the bound is on the mean.
BOUNDS = {"float32": ("largest", 0.01), "float16": ("mean", 0.05), "bfloat16": ("mean", 0.15)}
_KEYS = {"largest": "max_logprob_gap", "mean": "max_mean_logprob_gap"}
_CAUSES = (
    "Stale weights, a faulty kernel or failing hardware can cause this: try again with PADDLE_RL_KERNELS=portable or "
    "dtype=float32."
)


def check_agreement(
    recomputed: Mapping[Episode, Floats], config: Config, dtype: str, world: Ranks, version: int = 0
) -> float:
    """Collective, over each rank's episodes. The largest gap between their log-probabilities and the trainer's.

    Tokens that other weights than the trainer's `version` drew are left out: their gap is staleness, and no fault.
    """
    gaps = []
    for episode, logprobs in recomputed.items():
        sample = episode.sample
        compared = sample.train_mask if sample.versions is None else sample.train_mask & (sample.versions == version)
        gaps.append(np.abs(sample.logprobs - logprobs)[compared])
    return _check_gaps(gaps, config, dtype, world, config.rollout.temperature, _CAUSES)


def check_probe(probe: Mapping[str, Any], actor: Role, config: Config, temperature: float, causes: str) -> float:
    """Collective. The same for a few tokens that a sampler drew right after it got the actor's weights."""
    prompt, responses = np.array(probe["prompt"]), probe["responses"]
    items = [[TokenPath.of(prompt, np.array(token_ids))] for token_ids, _ in responses]
    recomputed = actor.per_token(items, "logprobs", temperature)
    gaps = [np.abs(np.array(responses[place][1]) - logprobs) for place, logprobs in recomputed.items()]
    return _check_gaps(gaps, config, actor.context.dtype, actor.mesh.world, temperature, causes)


def _check_gaps(
    own: Sequence[Floats], config: Config, dtype: str, world: Ranks, temperature: float, causes: str
) -> float:
    own_gaps = np.concatenate([np.zeros(0), *own])
    shares = world.gather(TokenMoments.of(own_gaps) if own_gaps.size else None)
    measured = [TokenMoments(*moments) for moments in shares if moments]
    if not measured:
        return 0.0
    gaps = TokenMoments.merge(measured)
    given = {statistic: getattr(config.train, key) for statistic, key in _KEYS.items()}
    bounds = {statistic: bound for statistic, bound in given.items() if bound is not None}
    if not bounds:
        statistic, bound = BOUNDS[dtype]
        bounds[statistic] = bound / min(1.0, temperature)  # a low one magnifies the logits' rounding
    for statistic, bound in bounds.items():
        gap = gaps.most if statistic == "largest" else gaps.mean
        if not gap <= bound:
            raise AgreedStop(
                f"Sampler and trainer disagree: the {statistic} gap between their log-probabilities is {gap:.3g}, "
                f"above the bound of {bound:.3g} for {dtype}. The samples do not come from the policy that would be "
                f"trained, so no update was made. {causes} If it is only rounding, raise "
                f"train.{_KEYS[statistic]} above {gap:.3g}."
            )
    return gaps.most
