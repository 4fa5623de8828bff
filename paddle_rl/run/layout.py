"""Choose the layout that a config asks for, or say which would fit its models."""

import math
from collections.abc import Iterable, Sequence

from paddle_rl.config.parallel import ParallelConfig
from paddle_rl.errors import UserError
from paddle_rl.models.architecture import Architecture
from paddle_rl.models.paddlenlp.folder import PaddleNLPSpec
from paddle_rl.parallel.layout import Layout
from paddle_rl.training.plan import ModelPlan


def choose_layout(parallel: ParallelConfig, ranks: int, plan: ModelPlan) -> tuple[Layout, int]:
    """The training layout and the rollout tensor degree, or an error that lists what would fit."""
    job_ranks, ranks = ranks, training_ranks(parallel, ranks)
    models = [role.spec.architecture for role in plan.on_trainers(parallel) if role.split]
    used = parallel.tensor * parallel.pipeline * parallel.sharding
    rollout_tensor = parallel.rollout_degree
    plain = [role for role in plan.roles if isinstance(role.spec, PaddleNLPSpec)]
    if plain and max(used, rollout_tensor) > 1:
        raise UserError(
            f"parallel: the {plain[0].name} runs in PaddleNLP's own class, which is data parallel only. Set tensor, "
            "pipeline, sharding and rollout_tensor to 1."
        )
    problem = _misfit(plan, parallel)
    these_ranks = "1 rank" if ranks == 1 else f"{ranks} ranks"
    if ranks % used:
        running = these_ranks.replace(" ", " running " if ranks == job_ranks else " training ")
        needed = used + parallel.rollout_ranks
        problem = (
            f"tensor × pipeline × sharding is {used}, which does not divide the {running}; "
            f"`python -m paddle.distributed.launch --nproc_per_node {needed} tools/run_rl.py …` starts {needed}"
        )
    if not problem:
        _check_expert_degree(parallel, ranks, models)
    if problem:
        fits = ", ".join(f"({tensor}, {pipeline})" for tensor, pipeline in fitting_degrees(models, ranks))
        raise UserError(
            f"parallel: {problem}. On {these_ranks}, (tensor, pipeline) can be {fits}, and sharding any divisor of "
            "the ranks that are left."
        )
    generating, in_rollout = parallel.rollout_ranks or ranks, [plan.actor]
    if parallel.rollout_ranks:
        in_rollout += [role for role in plan.reward_models.values() if role.split]
    degrees = [tensor for tensor, _ in fitting_degrees([role.spec.architecture for role in in_rollout], generating)]
    if rollout_tensor not in degrees:
        choices = ", ".join(map(str, sorted(set(degrees))))
        split = "the actor" if len(in_rollout) == 1 else "the actor and the reward models"
        raise UserError(
            f"parallel.rollout_tensor must divide both the {generating} ranks and {split}. It can be {choices}."
        )
    stage = parallel.sharding_stage if parallel.sharding > 1 else 0
    layout = Layout(
        ranks // used, parallel.pipeline, parallel.sharding, parallel.tensor, stage, parallel.sequence, parallel.expert
    )
    return layout, rollout_tensor


def _check_expert_degree(parallel: ParallelConfig, ranks: int, models: Sequence[Architecture]) -> None:
    if parallel.expert > 1 and not any(model.mixture for model in models):
        raise UserError(
            "parallel.expert has no effect: no model that the training ranks split is a mixture. Remove it."
        )
    replicas = ranks // (parallel.tensor * parallel.pipeline)
    if parallel.expert not in (degrees := expert_degrees(models, replicas)):
        experts = " and ".join(sorted({str(model.mixture.experts) for model in models if model.mixture}))
        raise UserError(
            f"parallel.expert must divide both ranks ÷ (tensor × pipeline), which is {replicas}, and the {experts} "
            f"experts. It can be {', '.join(map(str, degrees))}."
        )


def expert_degrees(models: Iterable[Architecture], replicas: int) -> list[int]:
    counts = [model.mixture.experts for model in models if model.mixture]
    common = math.gcd(replicas, *counts) if counts else 1
    return [degree for degree in range(1, common + 1) if common % degree == 0]


def training_ranks(parallel: ParallelConfig, ranks: int) -> int:
    """Of a job of `ranks`."""
    if ranks <= parallel.rollout_ranks:
        needed = parallel.rollout_ranks + parallel.tensor * parallel.pipeline * parallel.sharding
        raise UserError(
            f"parallel.rollout_ranks is {parallel.rollout_ranks}, which leaves none of the job's {ranks} to train. "
            f"`python -m paddle.distributed.launch --nproc_per_node {needed} tools/run_rl.py …` starts enough. With "
            "parallel.rollout_ranks=0 the same run generates and trains in turns."
        )
    return ranks - parallel.rollout_ranks


def generating_layout(parallel: ParallelConfig) -> Layout:
    """Of the ranks that only generate."""
    return Layout(data=parallel.rollout_ranks // parallel.rollout_degree, tensor=parallel.rollout_degree)


def _misfit(plan: ModelPlan, parallel: ParallelConfig) -> str | None:
    for role in plan.on_trainers(parallel):
        if role.split and (misfit := role.spec.architecture.misfit(parallel.tensor, parallel.pipeline)):
            remedy = " (a reward with 'split: false' runs whole)" if role.name == "reward model" else ""
            return f"the {role.name}'s {misfit}{remedy}"
    return None


def fitting_degrees(models: Iterable[Architecture], ranks: int) -> list[tuple[int, int]]:
    """Every (tensor, pipeline) that suits the models and the rank count."""
    models = list(models)
    divisors = [degree for degree in range(1, ranks + 1) if ranks % degree == 0]
    return [
        (tensor, pipeline)
        for tensor in divisors
        for pipeline in divisors
        if ranks % (tensor * pipeline) == 0 and all(model.misfit(tensor, pipeline) is None for model in models)
    ]
