"""The models that a config and its method call for, checked before any weight is loaded."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from paddle_rl.config.distill import TeacherConfig
from paddle_rl.config.models import ActorConfig, CriticConfig
from paddle_rl.config.notices import idle_options
from paddle_rl.config.rewards import ModelRewardConfig
from paddle_rl.config.schema import Config
from paddle_rl.errors import UserError
from paddle_rl.hub import resolve_model
from paddle_rl.methods import method_class
from paddle_rl.models.architecture import FAMILIES
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.paddlenlp.folder import PaddleNLPFolder, PaddleNLPSpec, open_model
from paddle_rl.models.starting_weights import open_adapter
from paddle_rl.text.tokenizer import Tokenizer
from paddle_rl.training.plan import ModelPlan, RolePlan, has_tokenizer, plan_reward_model, scorer_key

logger = logging.getLogger(__name__)


def plan_models(config: Config, tokenizer: Tokenizer, *, weights: bool = True) -> ModelPlan:
    """Checks the name and shape of every weight that is at hand. With `weights`, downloads them first.

    A run and `check` both begin with one plan without `weights`, so that one gives the notices about the config.
    """
    required = method_class(config).required_roles(config)
    shared_critic = required.critic and config.critic.shared
    actor = _plan_actor(config, tokenizer, weights, value_head=shared_critic)
    reference = critic = None
    if required.reference:
        reference = _reading_actors_tokens(_plan_reference(config, actor, weights), actor, tokenizer)
    if required.critic and not shared_critic:
        critic = _reading_actors_tokens(_plan_critic(config.critic, actor, weights), actor, tokenizer)
    scorers = {scorer_key(one): one for one in config.all_rewards.values() if isinstance(one, ModelRewardConfig)}
    reward_models = {key: plan_reward_model(one, weights) for key, one in scorers.items()}
    teacher = _plan_teacher(config.teacher, actor, weights) if required.teacher else None
    plan = ModelPlan(actor, reference, critic, reward_models, teacher)
    for role in plan.roles:
        if weights or role.folder.has_weights:
            role.starting_weights(config.seed).check()
    if weights:
        for folder in {role.folder.path: role.folder for role in plan.roles}.values():
            _give_notice(folder)
    else:
        for notice in (*idle_options(config), *model_notices(config, plan)):
            logger.warning("%s", notice)
    return plan


def _plan_actor(config: Config, tokenizer: Tokenizer, weights: bool, *, value_head: bool) -> RolePlan:
    actor = _plan_trained("actor", config.actor, config.actor.path, config.actor.revision, weights)
    spec = replace(actor.spec, value_head=value_head)
    if config.method_info.result == "reward model":
        if isinstance(spec, PaddleNLPSpec):
            raise UserError(f"actor.path: a reward model must be of a native family ({', '.join(FAMILIES)}).")
        spec = replace(spec, lm_head=False, value_head=True, scores_sequences=True)
    if config.uses("distill") and config.distill.form != "sampled" and isinstance(spec, PaddleNLPSpec):
        raise UserError(f"distill.form: {config.distill.form} needs an actor of a native family. Set it to sampled.")
    if not config.rollout.routing_replay and spec.architecture.mixture is None:
        raise UserError(f"rollout.routing_replay has no effect: {actor.path} is not a native mixture. Remove it.")
    _require_added_tokens(actor, tokenizer)
    return _with_vocabulary(replace(actor, spec=spec), tokenizer.vocab_size)


def _plan_reference(config: Config, actor: RolePlan, weights: bool) -> RolePlan:
    own = config.reference
    path, revision, folder = actor.path, actor.revision, actor.folder
    if own.path:
        path, revision, folder = own.path, own.revision, _open("reference", own.path, own.revision, weights)
    quantization = own.quantization or actor.spec.quantization
    _refuse_options_if_plain("reference", folder, quantization=quantization)
    spec = folder.spec(trained=False, quantization=quantization)
    if not own.adapter:
        return RolePlan("reference", path, revision, folder, spec)
    spec = replace(spec, lora=actor.spec.lora, frozen_layers=actor.spec.frozen_layers)
    return RolePlan("reference", path, revision, folder, spec, actor.adapter)


def _plan_teacher(own: TeacherConfig, actor: RolePlan, weights: bool) -> RolePlan:
    assert own.path is not None
    folder = _open("teacher", own.path, own.revision, weights)
    if isinstance(folder, PaddleNLPFolder):
        raise UserError(f"teacher.path: {own.path} is not of a native family. Serve it, and set teacher.url.")
    spec = folder.spec(trained=False, quantization=own.quantization)
    return _with_vocabulary(
        RolePlan("teacher", own.path, own.revision, folder, spec), actor.spec.architecture.vocab_size
    )


def _plan_critic(own: CriticConfig, actor: RolePlan, weights: bool) -> RolePlan:
    path, revision = (own.path, own.revision) if own.path else (actor.path, actor.revision)
    critic = _plan_trained("critic", own, path, revision, weights)
    return replace(critic, spec=replace(critic.spec, lm_head=False, value_head=True))


def model_notices(config: Config, plan: ModelPlan) -> Iterator[str]:
    if plan.reference and plan.actor.adapter and not plan.reference.adapter and not config.reference.path:
        yield (
            f"The reference is {plan.actor.path} without the starting adapter {plan.actor.adapter.weights.where}, so "
            "KL starts above 0 and pulls the actor away from what the adapter has learnt. Set reference.adapter=true "
            "to include it, or name a merged model in reference.path."
        )
    if (config.rollout.top_k or 0) >= plan.actor.spec.architecture.vocab_size:
        yield f"rollout.top_k has no effect: the actor has only {plan.actor.spec.architecture.vocab_size} tokens."
    if plan.actor.spec.architecture.mixture and config.rollout.server and config.uses("algorithm"):
        yield (
            "The server does not report which experts it chose, so there is no routing replay: the trainer chooses its "
            "own, and now and then others. algorithm.correction can make up for that."
        )
    for role in filter(None, (plan.actor, plan.critic)):
        if role.spec.lora and role.spec.lora.dropout and config.generates:
            yield f"{role.name}.lora.dropout is unused: RL runs without dropout, to train what it sampled."
        if role.adapter and (missing := role.adapter.missing_projections(role.spec)):
            yield (
                f"{role.adapter.weights.where} leaves out {missing} projections of the kinds that it adapts. They get "
                "new adapters, which change nothing until they are trained."
            )
    for role in plan.reward_models.values():
        settings = role.folder.settings
        if "mean" in settings and not settings.get("normalize_reward"):
            yield (
                f"{role.path} gives raw scores. To apply its stored mean and deviation, as OpenRLHF's "
                "--normalize_reward does, set 'normalize_reward' to true in its config.json."
            )
        is_language_model = any(name.endswith("ForCausalLM") for name in settings.get("architectures") or [])
        if is_language_model and role.folder.weight_names() is None:
            yield f"{role.path} is declared a language model. Only its weights will show whether it has a reward head."


def _give_notice(folder: ModelFolder) -> None:
    if isinstance(folder, PaddleNLPFolder):
        logger.warning(
            "%s is not of a native family, so it runs in PaddleNLP's %s: slower, in more memory, and data "
            "parallel only.",
            folder.path,
            folder.outline.class_name,
        )
    if unused := folder.unused_weights():
        logger.warning(
            "%s has %d weights for which its config.json leaves no place, such as %s. They are ignored and will not "
            "be exported: check that the config belongs to them.",
            folder.path,
            len(unused),
            unused[0],
        )


def _refuse_options_if_plain(name: str, folder: ModelFolder, **options: object) -> None:
    if isinstance(folder, PaddleNLPFolder) and (used := [key for key, value in options.items() if value]):
        raise UserError(
            f"{name}.{used[0]} works only for native families, and {folder.path} runs in PaddleNLP's "
            f"{folder.outline.class_name}. Remove it."
        )


def _open(name: str, path: str, revision: str | None, weights: bool) -> ModelFolder:
    return open_model(resolve_model(path, key=f"{name}.path", revision=revision, weights=weights))


def _plan_trained(
    name: str, model: ActorConfig | CriticConfig, path: str, revision: str | None, weights: bool
) -> RolePlan:
    folder = _open(name, path, revision, weights)
    options = {key: getattr(model, key) for key in ("lora", "quantization", "frozen_layers", "recompute")}
    _refuse_options_if_plain(name, folder, **options)
    if model.frozen_layers >= folder.architecture.layers:
        raise UserError(
            f"{name}.frozen_layers leaves none of the {folder.architecture.layers} layers to train. Lower it."
        )
    adapter = None
    if model.lora and model.lora.path:
        adapter = open_adapter(resolve_model(model.lora.path, key=f"{name}.lora.path"), folder)
    lora = adapter.config if adapter else model.lora
    spec = folder.spec(lora=lora, quantization=model.quantization, frozen_layers=model.frozen_layers)
    return RolePlan(name, path, revision, folder, spec, adapter, model.recompute)


def _require_added_tokens(actor: RolePlan, tokenizer: Tokenizer) -> None:
    adapter, rows = actor.adapter, actor.folder.architecture.vocab_size
    if adapter and adapter.vocab_size > rows >= tokenizer.vocab_size and not has_tokenizer(adapter.weights.where):
        raise UserError(
            f"{adapter.weights.where} was trained with {adapter.vocab_size - rows} tokens that {actor.path} lacks, and "
            "has no tokenizer that names them. Set tokenizer.path to the one that it was trained with."
        )


def _with_vocabulary(role: RolePlan, size: int) -> RolePlan:
    architecture = role.spec.architecture
    if role.adapter:
        size = max(size, role.adapter.vocab_size)
    if isinstance(role.spec, PaddleNLPSpec) and size > architecture.vocab_size:
        raise UserError(
            f"The {role.name} has {architecture.vocab_size} tokens but needs {size}, and only native families can "
            "grow. Remove tokenizer.special_tokens, or resize the model with PaddleNLP first."
        )
    grown = replace(architecture, vocab_size=max(size, architecture.vocab_size))
    return replace(role, spec=replace(role.spec, architecture=grown))


def _reading_actors_tokens(role: RolePlan, actor: RolePlan, tokenizer: Tokenizer) -> RolePlan:
    """The reference and the critic are given the actor's ids, which must mean the same to them."""
    if role.folder.path != actor.folder.path:
        own = Tokenizer.load(role.folder.path).vocabulary_digest
        if own != tokenizer.vocabulary_digest and own != Tokenizer.load(actor.folder.path).vocabulary_digest:
            raise UserError(
                f"{role.name}.path: {role.path} has another vocabulary than the actor, whose token ids it would "
                "misread. Choose a model with the actor's tokenizer."
            )
    return _with_vocabulary(role, actor.spec.architecture.vocab_size)
