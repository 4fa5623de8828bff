"""How many ranks should only generate: a roofline estimate of each side's time, with responses at their full length."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from paddle_rl.config.parallel import ParallelConfig
from paddle_rl.config.schema import Config
from paddle_rl.errors import UserError
from paddle_rl.models.parts import MixtureOfExperts
from paddle_rl.parallel.layout import Place
from paddle_rl.run.layout import choose_layout
from paddle_rl.run.memory import Workload, estimate_memory
from paddle_rl.training.plan import ModelPlan, RolePlan

# Operations that a device does while it reads one byte, at the share of each peak that training and decoding reach.
OPERATIONS_PER_BYTE = {"cpu": 5.0, "accelerator": 100.0}


class Split(NamedTuple):
    parallel: ParallelConfig
    generation: float  # the time of a step on each side, in operations of one rank
    training: float


def suggest_split(config: Config, plan: ModelPlan, ranks: int, work: Workload, limit: float) -> Split | None:
    """Among those that fit in `limit` GiB, the one whose slower side is fastest."""
    splits = []
    for parallel in _candidates(config.parallel, ranks):
        try:
            layout, tensor = choose_layout(parallel, ranks, plan)
        except UserError:
            continue
        trial = config.model_copy(update={"parallel": parallel})
        if max(estimate_memory(trial, plan, layout, tensor, work).values()) <= limit:
            generation = _generation(config, plan, work, parallel.rollout_ranks, tensor)
            splits.append(Split(parallel, generation, _training(config, plan, work) / layout.ranks))
    return min(splits, key=lambda split: max(split.generation, split.training), default=None)


def _candidates(parallel: ParallelConfig, ranks: int) -> Iterator[ParallelConfig]:
    """The config's own degrees. If it shards at all, it does so over all the ranks that are left."""
    for generating in range(1, ranks):
        replicas = (ranks - generating) // (parallel.tensor * parallel.pipeline)
        sharding = max(replicas, 1) if parallel.sharding > 1 else 1
        stage = parallel.sharding_stage if sharding > 1 else 1
        yield parallel.model_copy(update={"rollout_ranks": generating, "sharding": sharding, "sharding_stage": stage})


def _parameters(role: RolePlan) -> int:
    return sum(layout.size for layout in role.spec.layouts(Place()).values())


def _active_parameters(role: RolePlan) -> int:
    """Those that a token meets."""
    mixtures = (part for part in role.spec.architecture.parts if isinstance(part, MixtureOfExperts))
    return _parameters(role) - sum(mixture.idle_parameters for mixture in mixtures)


def _step_tokens(config: Config, work: Workload) -> int:
    rollout = config.rollout
    return rollout.prompts_per_step * (work.prompt_tokens + rollout.samples_per_prompt * config.max_episode_tokens)


def _training(config: Config, plan: ModelPlan, work: Workload) -> float:
    """A pass takes two operations for each parameter and token. The backward pass of frozen weights counts as one."""
    passes = sum(_active_parameters(role) for role in (plan.reference, plan.teacher) if role)
    for role in filter(None, (plan.actor, plan.critic)):
        for_update = (2 if role.spec.lora else 3) + role.recompute
        before_update = role is plan.critic or config.train.mini_batch_prompts is not None
        passes += _active_parameters(role) * (for_update * config.train.epochs_per_rollout + before_update)
    return 2.0 * passes * _step_tokens(config, work)


def _generation(config: Config, plan: ModelPlan, work: Workload, ranks: int, tensor: int) -> float:
    """Every decoding step reads all weights, and every token its context's keys and values."""
    rollout, length, actor = config.rollout, config.max_episode_tokens, plan.actor
    per_round = min(rollout.partial_tokens or length, length)
    rounds = math.ceil(length / per_round)
    responses = rollout.prompts_per_step * rollout.samples_per_prompt
    mean_context = work.prompt_tokens + length / 2
    at_once = min(rollout.usual_sequences, (rollout.kv_cache_tokens or math.inf) / mean_context)
    decoding_steps = per_round * max(1.0, responses * rounds * tensor / ranks / at_once)
    context = mean_context * sum(cache.elements for cache in actor.spec.architecture.caches(1))
    elements_read = decoding_steps * _parameters(actor) / tensor + responses * length * context / ranks
    # Each round computes again what its open episodes have so far.
    passes = _active_parameters(actor) * (1 + (rounds - 1) / 2)
    passes += sum(map(_active_parameters, plan.reward_models.values()))
    reading = elements_read * work.element * OPERATIONS_PER_BYTE[work.device_class]
    return reading + 2.0 * passes * _step_tokens(config, work) / ranks
