"""The whole config, and the checks that span its sections."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from paddle_rl.config.agent import AgentConfig
from paddle_rl.config.algorithm import AlgorithmConfig
from paddle_rl.config.data import DataConfig
from paddle_rl.config.evaluation import EvaluationConfig, SelectionConfig
from paddle_rl.config.logging import LoggingConfig
from paddle_rl.config.methods import METHODS, USED_BY, DataKind, MethodInfo
from paddle_rl.config.models import ActorConfig, CriticConfig, ReferenceConfig
from paddle_rl.config.optimizer import OptimizerConfig
from paddle_rl.config.parallel import ParallelConfig
from paddle_rl.config.rewards import RewardConfig, ScoringConfig, reward_names
from paddle_rl.config.rollout import RolloutConfig
from paddle_rl.config.section import Section
from paddle_rl.config.tokenizer import TokenizerConfig
from paddle_rl.config.train import TrainConfig

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[tuple(METHODS)]


class Config(Section):
    """A run. Only `output_dir`, `actor`, `data.train` and `rewards` are required."""

    method: MethodName = "rl"
    """What the run does. For `reward_model`, `actor` is the model that becomes one."""
    output_dir: str = Field(min_length=1)
    """The run's folder. Running again continues from its newest checkpoint."""
    overwrite: bool = False
    """Delete the run in `output_dir` and start afresh."""
    resume_from: str | None = None
    """A checkpoint folder to continue from, of this run or another."""
    seed: int = Field(42, ge=0, lt=2**32)
    """Decides data order, samples and the initial adapters."""
    device: str = Field("auto", min_length=1)
    """`cpu`, `gpu`, `dcu`, `xpu`, or a plug-in's name such as `npu`. Auto takes an accelerator if Paddle has one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Of weights and activations; updates are always float32. Auto: bfloat16 where supported, else float32."""
    algorithm: AlgorithmConfig = Field(default_factory=lambda: AlgorithmConfig.model_validate({}))
    actor: ActorConfig
    critic: CriticConfig = CriticConfig()
    reference: ReferenceConfig = ReferenceConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig
    agent: AgentConfig | None = None
    """Tools, an environment or a program. Without it, an episode is one reply."""
    rewards: list[RewardConfig] = []
    """Summed with their weights, and with what an agent's environment or program gives."""
    eval_rewards: list[RewardConfig] | None = Field(None, min_length=1)
    """Rewards for evaluation. By default `rewards`."""
    scoring: ScoringConfig = ScoringConfig()
    rollout: RolloutConfig = RolloutConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    selection: SelectionConfig = SelectionConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    parallel: ParallelConfig = ParallelConfig()
    logging: LoggingConfig = LoggingConfig()

    @property
    def method_info(self) -> MethodInfo:
        return METHODS[self.method]

    def uses(self, key: str) -> bool:
        """Whether the method reads `key`, which is one of those that only some do."""
        return self.method in USED_BY[key]

    @property
    def generates(self) -> bool:
        return self.method_info.generates

    @property
    def trains(self) -> bool:
        return self.method_info.trains

    @property
    def takes_steps(self) -> bool:
        return self.method_info.takes_steps

    @property
    def data_kind(self) -> DataKind:
        return self.method_info.data

    @property
    def max_episode_tokens(self) -> int:
        """The most that an episode adds to its prompt."""
        return self.agent.max_tokens if self.agent else self.rollout.max_new_tokens

    @property
    def max_sampled_tokens(self) -> int:
        """The most of those that the model writes."""
        return min(self.max_episode_tokens, self.rollout.max_new_tokens * (self.agent.max_turns if self.agent else 1))

    @property
    def needs_critic(self) -> bool:
        return self.uses("algorithm") and self.algorithm.needs_critic

    @property
    def needs_reference(self) -> bool:
        return self.uses("algorithm") and self.algorithm.needs_reference

    @property
    def stage_3_obstacle(self) -> str | None:
        """Why this config cannot use sharding stage 3, or None if it can."""
        if "adafactor" in (self.optimizer.name, self.critic_optimizer.name):
            return "Adafactor needs whole rows and columns, which sharding stage 3 cuts apart"
        if any(model.lora or model.frozen_layers for model in (self.actor, self.critic)):
            return "Sharding stage 3 cannot release frozen weights (lora, frozen_layers)"
        return None

    @property
    def critic_optimizer(self) -> OptimizerConfig:
        return self.critic.optimizer or self.optimizer

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, given: Any) -> Any:
        """Fills in the defaults that come from another section: the critic's optimiser and the size of a group."""
        if not isinstance(given, dict):
            return given
        critic = given.get("critic")
        optimizer = given.get("optimizer", {})
        rollout = given.get("rollout", {})
        if isinstance(critic, dict) and isinstance(critic.get("optimizer"), dict) and isinstance(optimizer, dict):
            given = {**given, "critic": {**critic, "optimizer": _inherited(optimizer, critic["optimizer"])}}
        has_algorithm = given.get("method", "rl") in USED_BY["algorithm"]
        if has_algorithm and isinstance(rollout, dict) and "samples_per_prompt" not in rollout:
            try:
                algorithm = AlgorithmConfig.model_validate(given.get("algorithm", {}))
            except ValueError:
                return given  # reported under its own key when the field is validated
            given = {**given, "rollout": {**rollout, "samples_per_prompt": algorithm.default_samples_per_prompt}}
        return given

    @model_validator(mode="after")
    def _check_method(self) -> "Config":
        for path, methods in USED_BY.items():
            section, _, key = path.rpartition(".")
            if self.method not in methods:
                holder = getattr(self, section) if section else self
                holder.refuse_changed(key, because=f"with method {self.method}")
        if self.generates and not self.rewards and not (self.agent and self.agent.gives_rewards):
            raise ValueError("'rewards' is missing. Add one, such as 'rewards: [{type: gsm8k}]'.")
        if self.takes_steps and not self.data.train:
            raise ValueError("'data.train' is missing. Add it.")
        if not self.takes_steps and not self.data.evaluates:
            raise ValueError("There is nothing to evaluate on. Set data.eval.")
        if self.method_info.result == "selection" and self.data.eval:
            raise ValueError(f"'data.eval' has no effect with method {self.method}. Remove it.")
        if self.uses("selection") and self.selection.keep > self.rollout.samples_per_prompt:
            raise ValueError("selection.keep is above rollout.samples_per_prompt. Lower it.")
        self.data.check_kind(self.data_kind)
        return self

    @model_validator(mode="after")
    def _check_algorithm(self) -> "Config":
        if not self.uses("algorithm"):
            return self
        self.algorithm.check_group_size(self.rollout.samples_per_prompt)
        if not self.algorithm.needs_critic:
            self.refuse_changed("critic", because=f"with {self.algorithm.name}, which has no critic")
        if not self.algorithm.needs_reference:
            self.refuse_changed("reference", because="while algorithm.kl_coef is 0")
        if not (self.actor.lora and self.actor.lora.path):
            self.reference.refuse_changed("adapter", because="on the reference without actor.lora.path")
        if (self.train.mini_batch_prompts or 0) > self.rollout.prompts_per_step:
            raise ValueError("train.mini_batch_prompts is above rollout.prompts_per_step. Lower it.")
        return self

    @model_validator(mode="after")
    def _check_asynchrony(self) -> "Config":
        algorithm, rollout = self.algorithm, self.rollout
        if algorithm.correction_for(may_be_stale=rollout.is_asynchronous) not in ("token_mask", "response_mask"):
            because = "unless algorithm.correction is token_mask or response_mask"
            algorithm.refuse_changed("importance_low", "importance_high", because=because)
        if rollout.partial_tokens and (algorithm.resample_below or algorithm.estimator == "greedy_baseline"):
            part = "algorithm.resample_below" if algorithm.resample_below else "The estimator greedy_baseline"
            raise ValueError(
                f"{part} draws again within a step, and would wait for whole responses. Remove rollout.partial_tokens; "
                "rollout.staleness does work with it."
            )
        if rollout.server:
            self.parallel.refuse_changed("rollout_ranks", "rollout_tensor", because="with rollout.server")
        return self

    @model_validator(mode="after")
    def _check_evaluation(self) -> "Config":
        for rewards in self.rewards, self.eval_rewards or []:
            names = reward_names(rewards)  # which refuses names that clash
            if self.agent and (taken := {"environment", "program"}.intersection(names)):
                raise ValueError(f"The agent's own reward is called '{taken.pop()}'. Give that reward another 'name'.")
        if not self.data.evaluates:
            because = "without evaluation data (data.eval)"
            self.refuse_changed("eval_rewards", "evaluation", because=because)
            self.train.refuse_changed("eval_every", "best", because=because)
        if self.train.best and self.train.eval_every is None:
            raise ValueError("train.best has only the last evaluation to choose from. Set train.eval_every.")
        return self

    @model_validator(mode="after")
    def _check_layout(self) -> "Config":
        if self.parallel.sharding_stage == 3 and self.stage_3_obstacle:
            raise ValueError(f"{self.stage_3_obstacle}. Use stage 1 or 2, or tensor or pipeline parallelism.")
        return self


def _inherited(parent: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The critic's optimiser settings. A choice of its own drops the inherited keys that belong to another choice."""
    dropped: set[str] = set()
    for choice, dependants in OptimizerConfig.DEPENDENT_KEYS.items():
        if choice in own and own[choice] != parent.get(choice, OptimizerConfig.model_fields[choice].default):
            dropped.update(dependants)
    return {**{key: value for key, value in parent.items() if key not in dropped}, **own}
