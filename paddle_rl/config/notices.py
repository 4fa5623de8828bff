"""Released options that do nothing beside the rest of a config. They get a notice, where newer ones are refused."""

from collections.abc import Iterator
from typing import Any

from paddle_rl.config.algorithm import LOSSES, PRESETS
from paddle_rl.config.rewards import FormatRewardConfig, ModelRewardConfig, RemoteRewardConfig
from paddle_rl.config.schema import Config

# Key paths, and what completes "… has no effect: ".
_IdleOptions = Iterator[tuple[list[str], str]]


def idle_options(config: Config) -> list[str]:
    """A sentence for each reason why options have no effect. Those at their default, or the preset's, are left out."""
    notices = []
    for rule in _algorithm, _distillation, _sampling, _models, _rewards, _agent, _schedule, _layout:
        for paths, cause in rule(config):
            changed = [path for path in paths if _is_changed(config, path)]
            if changed:
                verb = "has" if len(changed) == 1 else "have"
                notices.append(f"{', '.join(changed)} {verb} no effect: {cause}.")
    return [*notices, *_idle_offloads(config), *_replaced_everywhere(config)]


def _is_changed(config: Config, path: str) -> bool:
    *parents, key = path.split(".")
    section: Any = config
    for name in parents:
        section = section[int(name)] if isinstance(section, list) else getattr(section, name)
    default = type(section).model_fields[key].get_default(call_default_factory=True)
    if section is config.algorithm:
        default = PRESETS[section.name].get(key, default)
    return getattr(section, key) not in (default, None)


def _under(section: str, *keys: str) -> list[str]:
    return [f"{section}.{key}" for key in keys]


def _algorithm(config: Config) -> _IdleOptions:
    if not config.uses("algorithm"):
        return
    algorithm = config.algorithm
    prompts = config.rollout.prompts_per_step
    if config.train.epochs_per_rollout == 1 and (config.train.mini_batch_prompts or prompts) == prompts:
        of_policy = ["clip_low", "clip_high", "dual_clip"] if algorithm.loss in LOSSES else []
        yield (
            _under("algorithm", *of_policy, "value_clip"),
            "with one update for each rollout, nothing has moved that could be clipped. Set "
            "train.mini_batch_prompts or train.epochs_per_rollout",
        )
    if (algorithm.resample_below or 0) <= config.rollout.min_new_tokens:
        yield (
            _under("algorithm", "resample_below", "resample_rounds"),
            "rollout.min_new_tokens allows no shorter response",
        )
    if algorithm.estimator == "group_normalized" and not (algorithm.kl_coef and algorithm.kl_in == "reward"):
        yield ["scoring.normalize"], "the estimator group_normalized takes the shift and the scale out again"


def _distillation(config: Config) -> _IdleOptions:
    if config.uses("teacher") and not config.is_rewarded:
        of_scoring = _under(
            "scoring", "overlong_buffer", "overlong_penalty", "missing_eos_penalty", "clip", "normalize"
        )
        yield _under("algorithm", "estimator", "whiten_rewards") + of_scoring, "there are no rewards"


def _replaced_everywhere(config: Config) -> Iterator[str]:
    sources = config.data.sources.values()
    for key, given in {"rewards": config.rewards, "agent": config.agent}.items():
        if given and all(getattr(source, key) for source in sources):
            yield f"'{key}' has no effect: every source has its own."


def _sampling(config: Config) -> _IdleOptions:
    rollout = config.rollout
    if not config.takes_steps:
        yield _under("rollout", "prompts_per_step", "samples_per_prompt"), "an evaluation follows evaluation.samples"
        keys = ("temperature", "top_p", "max_new_tokens")
        replaced = [f"rollout.{key}" for key in keys if getattr(config.evaluation, key) is not None]
        yield replaced, "the key of the same name under 'evaluation' takes its place"
        if config.evaluation.samples is None:
            yield (
                _under("rollout", "temperature", "top_p", "top_k"),
                "evaluation is greedy unless evaluation.samples is set",
            )
    if (rollout.partial_tokens or 0) >= config.max_sampled_tokens:
        yield ["rollout.partial_tokens"], f"no episode samples more than {config.max_sampled_tokens} tokens"
    if rollout.top_k == 1:
        yield ["rollout.top_p", "evaluation.top_p"], "rollout.top_k leaves one token to choose from"
    if config.method_info.result == "reward model":
        yield ["tokenizer.stop_tokens"], "a reward model writes no text"
    if not config.generates:
        yield ["logging.samples_per_step"], f"method {config.method} draws no samples"


def _models(config: Config) -> _IdleOptions:
    actor = config.actor
    if not config.trains and not config.resume_from:
        paths = ["actor.frozen_layers"]
        if actor.lora and not actor.lora.path and not actor.quantization:  # quantization asks for `lora`
            paths.append("actor.lora")
        yield paths, f"method {config.method} trains nothing"
    if not config.trains and not _reward_models(config):
        yield ["train.micro_batch_tokens"], "no model is trained or scores. rollout.max_sequences bounds generation"


def _reward_models(config: Config) -> list[ModelRewardConfig]:
    return [one for one in config.all_rewards.values() if isinstance(one, ModelRewardConfig)]


def _rewards(config: Config) -> _IdleOptions:
    parallel = config.parallel
    splits_models = parallel.tensor * parallel.pipeline * parallel.expert > 1 or parallel.sharding_stage == 3
    if parallel.rollout_ranks:  # which hold the reward models
        splits_models = parallel.rollout_degree > 1
    for section, rewards in ("rewards", config.rewards), ("eval_rewards", config.eval_rewards or []):
        for place, reward in enumerate(rewards):
            if isinstance(reward, RemoteRewardConfig) and not reward.retries:
                yield [f"{section}.{place}.backoff"], "there are no retries"
            if (
                isinstance(reward, FormatRewardConfig)
                and len(rewards) == 1
                and not (config.agent and config.agent.gives_rewards)
            ):
                yield [f"{section}.{place}.gate"], "there is no other reward to hold back"
            if isinstance(reward, ModelRewardConfig) and not splits_models:
                yield [f"{section}.{place}.split"], "this layout splits no model"


def _agent(config: Config) -> _IdleOptions:
    if config.agent and not config.agent.retries:
        yield ["agent.backoff"], "there are no retries"
    if config.agent and config.agent.program:
        yield ["data.prefill"], "the program makes its own prompts"


def _schedule(config: Config) -> _IdleOptions:
    for section, optimizer in ("optimizer", config.optimizer), ("critic.optimizer", config.critic.optimizer):
        if optimizer and optimizer.min_lr_ratio == 1:
            yield _under(section, "schedule", "decay_steps"), "with min_lr_ratio 1 the learning rate cannot fall"
    train = config.train
    if train.steps and train.eval_every:
        if train.eval_every > train.steps:
            yield ["train.eval_every"], f"the run ends at step {train.steps}"
        if train.best and (train.best.patience or 0) * train.eval_every >= train.steps:
            yield _under("train.best", "patience", "threshold"), "the run ends before that many evaluations have passed"


def _layout(config: Config) -> _IdleOptions:
    parallel = config.parallel
    same_split = parallel.rollout_tensor in (None, parallel.tensor)
    if config.rollout.server:
        yield ["parallel.bucket_mb"], "the server reads the weights from files"
    elif (
        same_split
        and parallel.pipeline == parallel.expert == 1
        and parallel.sharding_stage != 3
        and not parallel.rollout_ranks
    ):
        yield ["parallel.bucket_mb"], "rollout runs in the training layout, so nothing is resharded"
    if not config.trains and parallel.sharding_stage != 3:
        yield _under("parallel", "sharding", "sharding_stage"), f"method {config.method} has no training state to split"


def _idle_offloads(config: Config) -> Iterator[str]:
    partly_frozen = any(model.lora or model.frozen_layers for model in (config.actor, config.critic))
    has_others = config.needs_reference or config.teacher.path or _reward_models(config)
    has_frozen = not config.trains or partly_frozen or has_others
    for kind in config.parallel.offload:
        if kind == "frozen" and not has_frozen:
            yield "parallel.offload: 'frozen' has no effect: there is no reference, reward model or frozen weight."
        elif kind != "frozen" and not config.trains:
            yield f"parallel.offload: '{kind}' has no effect: method {config.method} holds its model as 'frozen'."
