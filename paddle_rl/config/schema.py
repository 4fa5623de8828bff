"""The whole config, and the checks that span its sections."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from paddle_rl.config.agent import AgentConfig
from paddle_rl.config.algorithm import AlgorithmConfig
from paddle_rl.config.data import DataConfig, Kind, Source
from paddle_rl.config.distill import DistillConfig, TeacherConfig, part_needing_rewards
from paddle_rl.config.evaluation import EvaluationConfig, SelectionConfig
from paddle_rl.config.logging import LoggingConfig
from paddle_rl.config.methods import METHODS, USED_BY, MethodInfo
from paddle_rl.config.models import ActorConfig, CriticConfig, ReferenceConfig
from paddle_rl.config.optimizer import OptimizerConfig
from paddle_rl.config.parallel import ParallelConfig
from paddle_rl.config.preference import PreferenceConfig
from paddle_rl.config.rewards import FormatRewardConfig, RewardConfig, ScoringConfig, reward_names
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
    preference: PreferenceConfig = PreferenceConfig()
    distill: DistillConfig = DistillConfig()
    actor: ActorConfig
    critic: CriticConfig = CriticConfig()
    reference: ReferenceConfig = ReferenceConfig()
    teacher: TeacherConfig = TeacherConfig()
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
    def data_kind(self) -> Kind:
        return self.method_info.data

    def for_source(self, source: Source | None) -> "Config":
        """The config as it holds for the rows of one source, or of any without settings. It has no sources itself."""
        data = self.data.model_copy(update={"train": [], "eval": {}})
        if source is None:
            return self.model_copy(update={"data": data})
        changes: dict[str, Any] = {"data": data.for_source(source)}
        if source.rewards:
            changes |= {"rewards": source.rewards, "eval_rewards": None}
        if source.agent:
            changes["agent"] = source.agent
        if source.max_new_tokens:
            changes["rollout"] = self.rollout.model_copy(update={"max_new_tokens": source.max_new_tokens})
        return self.model_copy(update=changes)

    @property
    def by_source(self) -> dict[str, "Config"]:
        return {key: self.for_source(source) for key, source in self.data.sources.items()}

    @property
    def _trained_on(self) -> dict[str, "Config"]:
        """The sources whose episodes the steps draw, or in a run without steps those that it evaluates."""
        return {key: own for key, own in self.by_source.items() if key.startswith("data.train") or not self.takes_steps}

    @property
    def may_lack_rewards(self) -> bool:
        """Whether an episode to which no reward applies is trained on all the same."""
        return self.uses("teacher") and part_needing_rewards(self.algorithm) is None

    @property
    def all_rewards(self) -> dict[str, RewardConfig]:
        """By their keys, those of evaluation and of the sources too."""
        lists = {"rewards": self.rewards, "eval_rewards": self.eval_rewards}
        lists |= {f"{key}.rewards": source.rewards for key, source in self.data.sources.items()}
        return {f"{key}.{place}": one for key, own in lists.items() for place, one in enumerate(own or [])}

    @property
    def training_rewards(self) -> dict[str, RewardConfig]:
        return {key: one for key, one in self.all_rewards.items() if key.startswith(("rewards.", "data.train."))}

    @property
    def all_agents(self) -> dict[str, AgentConfig]:
        agents = {"agent": self.agent} | {f"{key}.agent": source.agent for key, source in self.data.sources.items()}
        return {key: agent for key, agent in agents.items() if agent}

    @property
    def is_rewarded(self) -> bool:
        """Whether any episode that is trained on gets a reward."""
        agents = [source.agent or self.agent for source in self.data.train] or [self.agent]
        return bool(self.training_rewards) or any(agent and agent.gives_rewards for agent in agents)

    @property
    def learns_from_divergence_alone(self) -> bool:
        if not self.uses("distill") or self.distill.form == "sampled" or self.is_rewarded:
            return False
        algorithm = self.algorithm
        return not (algorithm.needs_reference or algorithm.needs_entropy_gradient or algorithm.loss == "dppo")

    @property
    def max_episode_tokens(self) -> int:
        """The most that an episode adds to its prompt."""
        own = self.agent.max_tokens if self.agent else self.rollout.max_new_tokens
        return max((one.max_episode_tokens for one in self._trained_on.values()), default=own)

    @property
    def max_sampled_tokens(self) -> int:
        """The most of those that the model writes."""
        own = min(self.max_episode_tokens, self.rollout.max_new_tokens * (self.agent.max_turns if self.agent else 1))
        return max((one.max_sampled_tokens for one in self._trained_on.values()), default=own)

    @property
    def needs_critic(self) -> bool:
        return self.uses("algorithm") and self.algorithm.needs_critic

    @property
    def needs_reference(self) -> bool:
        if self.uses("preference"):
            return self.preference.needs_reference
        return self.algorithm.needs_reference if self.uses("algorithm") else self.uses("reference")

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
        if given.get("method") in USED_BY["teacher"]:
            given = _with_distillations_defaults(given)
            rollout = given.get("rollout", {})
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
        if self.generates and not self.uses("teacher"):
            self._require_rewards()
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

    def _require_rewards(self) -> None:
        lacking = [
            key
            for key, own in (self.by_source or {"": self}).items()
            if not (own.rewards or (own.agent and own.agent.gives_rewards))
            and not (own.eval_rewards and (key.startswith("data.eval") or not self.takes_steps))
            and not (key.startswith("data.train") and not self.takes_steps and self.data.holdout is None)
        ]
        if lacking:
            where = f" for {lacking[0]}" if len(lacking) < len(self.data.sources) else ""
            raise ValueError(f"'rewards' is missing{where}. Add one, such as 'rewards: [{{type: gsm8k}}]'.")

    @model_validator(mode="after")
    def _check_teacher(self) -> "Config":
        if not self.uses("teacher"):
            return self
        if self.teacher.path is None and self.teacher.url is None:
            raise ValueError("'teacher' is missing. Add 'teacher: {path: MODEL}', or a server's 'url'.")
        if self.teacher.url and self.distill.form == "full":
            raise ValueError("A server does not send the whole vocabulary. Set distill.form to top_k or sampled.")
        if self.teacher.url and self.rollout.temperature != 1:
            raise ValueError(
                "A server scores at temperature 1, so the student must sample at it. Remove rollout.temperature."
            )
        lacking = [key for key, own in self._trained_on.items() if not own.is_rewarded]
        if lacking and (part := part_needing_rewards(self.algorithm)):
            raise ValueError(
                f"algorithm '{self.algorithm.name}' ({part}: {getattr(self.algorithm, part)}) works on rewards, and "
                f"there are none for {lacking[0]}. Remove it, or add 'rewards'."
            )
        return self

    @model_validator(mode="after")
    def _check_algorithm(self) -> "Config":
        if not self.uses("algorithm"):
            return self
        if self.is_rewarded:
            self.algorithm.check_group_size(self.rollout.samples_per_prompt)
        if self.algorithm.estimator == "gdpo":
            because = "with the estimator 'gdpo', which does not use the rewards' sum"
            self.scoring.refuse_changed("clip", "normalize", because=because)
            for reward in self.training_rewards.values():
                if isinstance(reward, FormatRewardConfig):
                    reward.refuse_changed("gate", because=because)
        if not self.algorithm.needs_critic:
            self.refuse_changed("critic", because=f"with {self.algorithm.name}, which has no critic")
        if (self.train.mini_batch_prompts or 0) > self.rollout.prompts_per_step:
            raise ValueError("train.mini_batch_prompts is above rollout.prompts_per_step. Lower it.")
        return self

    @model_validator(mode="after")
    def _check_reference(self) -> "Config":
        if not self.needs_reference:
            of_loss = f"with the loss '{self.preference.loss}', which has none"
            self.refuse_changed(
                "reference", because=of_loss if self.uses("preference") else "while algorithm.kl_coef is 0"
            )
        if not (self.actor.lora and self.actor.lora.path):
            self.reference.refuse_changed("adapter", because="on the reference without actor.lora.path")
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
        for own in self, *self.by_source.values():
            names = [*reward_names(own.rewards), *reward_names(own.eval_rewards or [])]  # which refuses a clash
            if own.agent and (taken := {"environment", "program"}.intersection(names)):
                raise ValueError(f"The agent's own reward is called '{taken.pop()}'. Give that reward another 'name'.")
            if own.rollout.min_new_tokens > own.rollout.max_new_tokens:
                raise ValueError("rollout.min_new_tokens is above a source's max_new_tokens. Lower it.")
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


def _with_distillations_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """No reference, since the teacher holds the student; without rewards, no groups; what a server can give."""
    algorithm, teacher = given.get("algorithm", {}), given.get("teacher")
    defaults: dict[str, dict[str, Any]] = {"algorithm": {"kl_coef": 0.0}}
    given = {**given, "algorithm": {"name": algorithm} if isinstance(algorithm, str) else algorithm}
    if isinstance(teacher, dict) and teacher.get("url"):
        defaults["distill"] = {"form": "sampled"}
    with suppress(ValueError):  # reported under its own key when the field is validated
        sources = DataConfig.model_validate(given.get("data")).train
        if not any((given.get("rewards"), given.get("agent"), *(one.rewards or one.agent for one in sources))):
            defaults["rollout"] = {"samples_per_prompt": 1}
    sections = {key: given.get(key, {}) for key in defaults}
    return given | {key: defaults[key] | own for key, own in sections.items() if isinstance(own, dict)}


def _inherited(parent: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The critic's optimiser settings. A choice of its own drops the inherited keys that belong to another choice."""
    dropped: set[str] = set()
    for choice, dependants in OptimizerConfig.DEPENDENT_KEYS.items():
        if choice in own and own[choice] != parent.get(choice, OptimizerConfig.model_fields[choice].default):
            dropped.update(dependants)
    return {**{key: value for key, value in parent.items() if key not in dropped}, **own}
