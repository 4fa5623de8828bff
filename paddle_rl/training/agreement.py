"""The check that the trainer is training the policy that drew the samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paddle_rl.algorithms.moments import TokenMoments
from paddle_rl.config.schema import Config
from paddle_rl.engine.vllm import HOW_TO_START
from paddle_rl.parallel.ranks import Ranks, SingleRank
from paddle_rl.parallel.stopping import AgreedStop
from paddle_rl.records import Bools, Episode, Floats, Sample, TokenPath
from paddle_rl.text.tokenizer import shared_length
from paddle_rl.training.role import Role

# In 16 bits, rounding alone can move an unlikely token by whole units, so the bound is on the mean.
BOUNDS = {"float32": ("largest", 0.01), "float16": ("mean", 0.05), "bfloat16": ("mean", 0.15)}
BOUND_WITHOUT_REPLAY = "mean", 0.05  # rounding can then send a token to another expert, in float32 too
_KEYS = {"largest": "max_logprob_gap", "mean": "max_mean_logprob_gap"}
_FEWEST_TOKENS = 32  # that a mean is taken over where few may be fresh, or one token's rounding could stop a run


def check_agreement(
    recomputed: Mapping[Episode, Floats],
    config: Config,
    dtype: str,
    world: Ranks,
    version: int = 0,
    *,
    is_mixture: bool = False,
) -> float:
    """Collective, over each rank's episodes. The largest gap between their log-probabilities and the trainer's.

    Tokens that other weights than the trainer's `version` drew are left out: their gap is staleness, and no fault.
    """
    gaps = [np.abs(one.sample.logprobs - own)[fresh_tokens(one.sample, version)] for one, own in recomputed.items()]
    return _check_gaps(gaps, config, dtype, world, config.rollout.temperature, is_mixture=is_mixture)


def fresh_tokens(sample: Sample, version: int) -> Bools:
    return sample.train_mask if sample.versions is None else sample.train_mask & (sample.versions == version)


def check_probe(probe: Mapping[str, Any], actor: Role, config: Config, temperature: float) -> float:
    """Collective. The same for a few tokens that a sampler drew right after it got the actor's weights."""
    prompt, responses = np.array(probe["prompt"]), probe["responses"]
    items = [
        [TokenPath.of(prompt, np.array(token_ids), routes=None if routes is None else np.array(routes))]
        for (token_ids, _), routes in zip(responses, probe["routes"], strict=True)
    ]
    recomputed = actor.per_token(items, "logprobs", temperature)
    gaps = [np.abs(np.array(responses[place][1]) - logprobs) for place, logprobs in recomputed.items()]
    return _check_gaps(gaps, config, actor.context.dtype, actor.mesh.world, temperature, is_mixture=actor.is_mixture)


def check_unchanged(before: Mapping[str, Any], after: Mapping[str, Any], config: Config, dtype: str) -> None:
    """Compare a sampler's greedy probes from before and after a round, by when the trainer's weights have moved on.

    Rounding may tip a tie. The two leaders are then equally likely, so the first token that differs counts too.
    """
    gaps = []
    for (old_ids, old), (new_ids, new) in zip(before["responses"], after["responses"], strict=True):
        length = min(shared_length(np.array(old_ids), np.array(new_ids)) + 1, len(old), len(new))
        gaps.append(np.abs(np.subtract(old[:length], new[:length])))
    cause = "The server's weights changed while it generated: it was restarted, or another client reloads them."
    _check_gaps(gaps, config, dtype, SingleRank(), 1.0, cause)


def _likely_causes(config: Config) -> str:
    if config.rollout.server:
        return (
            "The server's reload of the weights may be incomplete, as with tied embeddings on some builds, its prefix "
            f"cache may be stale, or its log-probabilities may precede the temperature. {HOW_TO_START}, in the run's "
            "dtype."
        )
    return (
        "Stale weights, a faulty kernel or failing hardware can cause this: try again with PADDLE_RL_KERNELS=portable "
        "or dtype=float32."
    )


def _check_gaps(
    own: Sequence[Floats],
    config: Config,
    dtype: str,
    world: Ranks,
    temperature: float,
    cause: str | None = None,
    *,
    is_mixture: bool = False,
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
        if dtype == "float32" and is_mixture and not config.rollout.replays_routing:
            statistic, bound = BOUND_WITHOUT_REPLAY
        bounds[statistic] = bound / min(1.0, temperature)  # a low one magnifies the logits' rounding
    mean = gaps.mean * min(1.0, gaps.tokens / _FEWEST_TOKENS) if config.rollout.partial_tokens else gaps.mean
    for statistic, bound in bounds.items():
        gap = gaps.most if statistic == "largest" else mean
        if not gap <= bound:
            raise AgreedStop(
                f"Sampler and trainer disagree: the {statistic} gap between their log-probabilities is {gap:.3g}, "
                f"above the bound of {bound:.3g} for {dtype}. The samples do not come from the policy that would be "
                f"trained, so no update was made. {cause or _likely_causes(config)} If it is only rounding, "
                f"raise train.{_KEYS[statistic]} above {gap:.3g}."
            )
    return gaps.most
