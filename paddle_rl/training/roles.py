"""All models of a run, loaded."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from paddle_rl.config.optimizer import OptimizerConfig
from paddle_rl.config.rewards import ModelRewardConfig
from paddle_rl.config.schema import Config
from paddle_rl.models.decoder import Decoder
from paddle_rl.parallel.offload import make_offload_store
from paddle_rl.parallel.phases import Phases
from paddle_rl.parallel.world import Mesh
from paddle_rl.records import Sample
from paddle_rl.training.learner import Learner
from paddle_rl.training.plan import ModelPlan, RolePlan, scorer_key
from paddle_rl.training.reward_model import RewardModel
from paddle_rl.training.role import Role, RoleContext
from paddle_rl.training.rollout_model import RolloutModel
from paddle_rl.training.teachers.local import TeacherHead
from paddle_rl.weights.checkpoint import Checkpoint, RoleCheckpoint


class Roles:
    def __init__(
        self, config: Config, plan: ModelPlan, context: RoleContext, checkpoint: Checkpoint | None, scratch: Path
    ) -> None:
        store = make_offload_store(scratch) if config.parallel.offload else None
        stores = dict.fromkeys(config.parallel.offload, store)

        def saved(role: RolePlan) -> RoleCheckpoint | None:
            return checkpoint.role(role.name) if checkpoint else None

        def learner(role: RolePlan, optimizers: dict[str, OptimizerConfig], actor: Role | None = None) -> Learner:
            weights = saved(role)
            loaded = Role(
                role, context, trained_weights=weights, store=stores.get("trained"), shares_weights_with=actor
            )
            return Learner(loaded, optimizers, weights, stores.get("optimizer"))

        def frozen(role: RolePlan, actor: Role | None = None) -> Role:
            return Role(role, context, store=stores.get("frozen"), shares_weights_with=actor)

        self.learners: list[Learner] = []
        if config.trains:
            optimizers = {"actor": config.optimizer}
            if plan.has_shared_critic:
                optimizers["critic"] = config.critic_optimizer
            self.learners.append(learner(plan.actor, optimizers))
            self.actor = self.learners[0].role
        else:
            self.actor = Role(plan.actor, context, trained_weights=saved(plan.actor), store=stores.get("frozen"))
        if plan.critic:
            self.learners.append(learner(plan.critic, {"critic": config.critic_optimizer}, self.actor))
        self.critic = next((one.role for one in self.learners if "critic" in one.optimizers), None)
        self.reference = frozen(plan.reference, self.actor) if plan.reference else None
        self.teacher = self.teacher_head = None
        if plan.teacher:
            self.teacher = frozen(plan.teacher.without_head(), self.actor)
            rows = plan.actor.spec.architecture.vocab_size
            self.teacher_head = TeacherHead(plan.teacher, rows, context, stores.get("frozen"))
        self.reward_models: dict[str, RewardModel] = {}
        if config.parallel.rollout_ranks:  # which generate and score
            return
        self.reward_models = {key: RewardModel(frozen(role)) for key, role in plan.reward_models.items()}
        if config.generates and not config.rollout.server:
            self._rollout = RolloutModel(self.actor, config.parallel, stores.get("frozen"))

    @property
    def mesh(self) -> Mesh:
        return self.actor.mesh

    @property
    def rollout_decoder(self) -> Decoder:
        return self._rollout.decoder

    def rollout_phase(self, phases: Phases) -> AbstractContextManager[None]:
        return self._rollout.rollout_phase(phases)

    def model_scores(self, reward: ModelRewardConfig, samples: Sequence[Sample]) -> list[float]:
        return self.reward_models[scorer_key(reward)].score_samples(samples)
