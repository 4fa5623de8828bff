"""What is settled about a role before any of its weights is loaded."""

from dataclasses import dataclass, replace
from pathlib import Path

from paddle_rl.config.parallel import ParallelConfig
from paddle_rl.config.rewards import ModelRewardConfig
from paddle_rl.config.schema import Config
from paddle_rl.hub import resolve_model
from paddle_rl.models.adapters import Adapter
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.paddlenlp.folder import PaddleNLPSpec, PaddleNLPWeights, open_model
from paddle_rl.models.spec import ModelSpec
from paddle_rl.models.starting_weights import StartingWeights
from paddle_rl.text.tokenizer import Tokenizer
from paddle_rl.training.teachers.vocabulary import fit_to_teacher
from paddle_rl.weights.names import VALUE_WEIGHT
from paddle_rl.weights.reward_heads import declared_outputs, require_head, require_one_output


@dataclass(frozen=True)
class RolePlan:
    name: str
    path: str
    revision: str | None
    folder: ModelFolder
    spec: ModelSpec
    adapter: Adapter | None = None
    recompute: bool = False
    split: bool = True

    def starting_weights(self, seed: int) -> StartingWeights | PaddleNLPWeights:
        if isinstance(self.spec, PaddleNLPSpec):
            return PaddleNLPWeights(self.folder, self.spec)
        return StartingWeights(self.folder, self.spec, seed, self.adapter)

    def without_head(self) -> "RolePlan":
        return replace(self, spec=replace(self.spec, lm_head=False))

    @property
    def fingerprint(self) -> str:
        return self.folder.weights.fingerprint + (self.adapter.weights.fingerprint if self.adapter else "")


@dataclass(frozen=True)
class ModelPlan:
    actor: RolePlan
    reference: RolePlan | None
    critic: RolePlan | None  # None also when the value head rides on the actor
    reward_models: dict[str, RolePlan]  # by `scorer_key`
    teacher: RolePlan | None = None

    @property
    def has_shared_critic(self) -> bool:
        return self.actor.spec.lm_head and self.actor.spec.value_head

    @property
    def roles(self) -> list[RolePlan]:
        return [*self._of_update, *self.reward_models.values()]

    @property
    def _of_update(self) -> list[RolePlan]:
        return [role for role in (self.actor, self.reference, self.critic, self.teacher) if role]

    def on_trainers(self, parallel: ParallelConfig) -> list[RolePlan]:
        """Ranks that only generate take over the reward models."""
        return self._of_update if parallel.rollout_ranks else self.roles


def load_tokenizer(config: Config) -> Tokenizer:
    tokenizer = _actors_tokenizer(config)
    if config.uses("teacher"):
        fit_to_teacher(tokenizer, config.teacher)
    return tokenizer


def _actors_tokenizer(config: Config) -> Tokenizer:
    folder = resolve_model(config.actor.path, key="actor.path", revision=config.actor.revision, weights=False)
    open_model(folder)  # an unsupported model is refused before its weights are downloaded
    lora = config.actor.lora
    if lora and lora.path and config.tokenizer.path is None:
        adapter = resolve_model(lora.path, key="actor.lora.path", weights=False)
        if has_tokenizer(adapter):  # with the tokens, template and stop tokens that the adapter was trained with
            has_stops = (adapter / "generation_config.json").exists()
            own = config.tokenizer.model_copy(update={"path": str(adapter)})
            return Tokenizer.load(adapter if has_stops else folder, own)
    return Tokenizer.load(folder, config.tokenizer)


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists()


def scorer_key(reward: ModelRewardConfig) -> str:
    """Rewards that differ only in name, weight or threshold share one loaded model."""
    return reward.model_dump_json(include={"path", "revision", "split", "quantization"})


def plan_reward_model(reward: ModelRewardConfig, weights: bool = True) -> RolePlan:
    folder = ModelFolder(resolve_model(reward.path, key="rewards.N.path", revision=reward.revision, weights=weights))
    if (names := folder.weight_names()) is not None:
        require_head(reward.path, names, folder.settings)
    head = folder.weights.tensors[VALUE_WEIGHT].shape if folder.has_weights else ()
    require_one_output(reward.path, head[0] if len(head) == 2 else declared_outputs(folder.settings))
    spec = ModelSpec(folder.declared, lm_head=False, value_head=True, trained=False, quantization=reward.quantization)
    return RolePlan("reward model", reward.path, reward.revision, folder, spec, split=reward.split)
