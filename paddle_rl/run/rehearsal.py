"""Steps on random weights with full-length responses, to measure a config before any weight is downloaded."""

import tempfile
import time
import zlib
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from paddle_rl.config.data import OF_EPISODES
from paddle_rl.config.rewards import ModelRewardConfig, PythonRewardConfig
from paddle_rl.config.schema import Config
from paddle_rl.methods import MethodContext, method_class
from paddle_rl.parallel.phases import Phases
from paddle_rl.parallel.world import Mesh, World
from paddle_rl.run.layout import choose_layout
from paddle_rl.training.inputs import Inputs
from paddle_rl.training.plan import ModelPlan, RolePlan
from paddle_rl.training.role import RoleContext
from paddle_rl.training.roles import Roles


def rehearse(config: Config, plan: ModelPlan, world: World, dtype: str, steps: int) -> list[dict[str, float]]:
    """Collective. Takes `steps` steps and returns the metrics of each. Nothing is saved."""
    config = _rehearsal_config(config, steps)
    layout, rollout_tensor = choose_layout(config.parallel, world.ranks, plan)
    mesh = Mesh(world, layout, rollout_tensor)
    random_plan = _with_random_weights(plan)
    measured = []
    with (
        Inputs(config) as inputs,
        Phases(world) as phases,
        tempfile.TemporaryDirectory(dir=".", prefix=".rehearsal-") as scratch,
    ):
        with phases("load"):
            placement = RoleContext(mesh, dtype, config.train.micro_batch_tokens)
            roles = Roles(config, random_plan, placement, None, Path(scratch))
        with closing(method_class(config)(MethodContext(inputs, roles, phases, Path(scratch)))) as method:
            for step in range(1, steps + 1):
                start = time.perf_counter()
                metrics = method.step(step)
                measured.append(metrics | {"time/step": time.perf_counter() - start} | phases.take_metrics())
    return measured


def _rehearsal_config(config: Config, steps: int) -> Config:
    """The config with full-length responses and no warm-up of the critic. Of its rewards only models are kept."""
    if config.generates:
        models = [one for one in config.training_rewards.values() if isinstance(one, ModelRewardConfig)]
        # Rewards that differ, or zero advantages would let the update skip its work.
        rewards = [
            PythonRewardConfig(function=_arbitrary),
            *(one.model_copy(update={"name": None}) for one in models),
        ]
        tokens = config.max_episode_tokens  # one reply stands in for an agent's turns, which random weights never take
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "stop": []}
        # Every step is to do one step's work, which the first few of an asynchronous run do not.
        rollout = config.rollout.model_copy(update=lengths | {"staleness": 0, "partial_tokens": None})
        data = config.data.with_sources(lambda source: source.model_copy(update=dict.fromkeys(OF_EPISODES)))
        changes = {"rewards": rewards, "eval_rewards": None, "agent": None, "rollout": rollout, "data": data}
        config = config.model_copy(update=changes)
    critic = config.critic.model_copy(update={"warmup_steps": 0})
    train = config.train.model_copy(update={"steps": steps, "epochs": None})
    return config.model_copy(update={"critic": critic, "train": train})


def _with_random_weights(plan: ModelPlan) -> ModelPlan:
    actor = _RandomRole(**vars(plan.actor))
    reference = _RandomRole(**vars(plan.reference)) if plan.reference else None
    critic = _RandomRole(**vars(plan.critic)) if plan.critic else None
    reward_models: dict[str, RolePlan] = {key: _RandomRole(**vars(role)) for key, role in plan.reward_models.items()}
    teacher = _RandomRole(**vars(plan.teacher)) if plan.teacher else None
    return ModelPlan(actor, reference, critic, reward_models, teacher)


def _arbitrary(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


class _RandomRole(RolePlan):
    def starting_weights(self, seed: int) -> Any:
        return _RandomWeights()


class _RandomWeights:
    """Weights that depend only on name, row and column, so that training and rollout layouts hold the same model."""

    _TABLE = np.random.default_rng(0).normal(0, 0.02, 1 << 18).astype(np.float32)

    def read(self, name: str, rows: range, columns: range) -> np.ndarray:
        starts = (zlib.crc32(name.encode()) + 40503 * np.arange(rows.start, rows.stop)) % len(self._TABLE)
        places: np.ndarray = starts.astype(np.int32)[:, None] + np.arange(columns.start, columns.stop, dtype=np.int32)
        values = self._TABLE.take(places, mode="wrap")
        return values + 1 if name.endswith("norm.weight") else values
