"""Which changes a run may continue with."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from paddle_rl.config.data import data_identity
from paddle_rl.config.rewards import ModelRewardConfig, RewardConfig, reward_identity
from paddle_rl.config.schema import Config
from paddle_rl.data.prompts import Prompts
from paddle_rl.errors import UserError
from paddle_rl.training.checkpoint import Checkpoint
from paddle_rl.training.plan import ModelPlan, scorer_key
from paddle_rl.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

_UNREMARKABLE = ("output_dir", "overwrite", "resume_from")
_FREE_FORM = ("only.", "arguments.", "rubric.", "request.")  # compared whole, since their keys are the user's


def run_identity(config: Config, plan: ModelPlan, prompts: Prompts) -> dict[str, Any]:
    """What makes a run one experiment. Models and data count by content, so their files may move."""
    settings = config.model_dump(mode="json")
    identity = {
        "method": config.method,
        "seed": config.seed,
        "selection": settings["selection"],
        "train.batch_size": config.train.batch_size,
        "algorithm": {key: value for key, value in settings["algorithm"].items() if not key.endswith("_coef")},
        "tokenizer": {key: value for key, value in settings["tokenizer"].items() if key not in ("path", "revision")},
        "data": {**data_identity(config.data), "train": f"content {prompts.fingerprint[:12]}"},
        "rewards": {str(place): _reward_identity(reward, plan) for place, reward in enumerate(config.rewards)},
        "scoring": {key: value for key, value in settings["scoring"].items() if key != "max_unscored"},
        "rollout": {key: settings["rollout"][key] for key in ("prompts_per_step", "samples_per_prompt", "temperature")},
        "optimizer.name": config.optimizer.name,
        "train.best": config.train.best and f"{config.train.best.mode} {config.train.best.metric}",
    }
    for role in filter(None, (plan.actor, plan.reference, plan.critic)):
        identity[role.name] = {"path": f"weights {role.fingerprint}", "quantization": role.spec.quantization}
    if config.train.best:  # its score can be compared only with those of the same evaluation
        identity["evaluation for train.best"] = _evaluation_digest(config, plan, prompts)
    return dict(_flattened(identity))


def _reward_identity(reward: RewardConfig, plan: ModelPlan) -> dict[str, Any]:
    identity = reward_identity(reward)
    if isinstance(reward, ModelRewardConfig) and (model := plan.reward_models.get(scorer_key(reward))):
        del identity["path"], identity["revision"]
        identity["model"] = f"weights {model.fingerprint}"
    return identity


def _evaluation_digest(config: Config, plan: ModelPlan, prompts: Prompts) -> str:
    sets = {name: [(one.text, one.label) for one in own] for name, own in prompts.eval.items()}
    rewards = [_reward_identity(reward, plan) for reward in config.eval_rewards or []]
    described = json.dumps([sets, rewards, config.evaluation.model_dump(mode="json")], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:12]


def refuse_repeated_overwrite(config: Config, folder: RunFolder) -> None:
    """For an unfinished run. Repeating a stopped command, as a scheduler does, must not delete what it achieved."""
    steps = folder.saved_steps() if config.overwrite else []
    if not steps:
        return
    try:
        old = dict(_flattened(Checkpoint(folder.checkpoint(steps[-1])).state["config"]))
    except UserError:  # a damaged run may be replaced
        return
    new = dict(_flattened(config.model_dump(mode="json")))
    # Only the old keys count, because a later release knows more. A doubt ends in a refusal, which loses nothing.
    if all(key in new and new[key] == value for key, value in old.items()):
        raise UserError(
            f"overwrite: this same command began the run in {folder.path}, which stopped at step {steps[-1]}. Continue "
            "with overwrite=false (in PaddleNLP's form, --overwrite_output_dir false), or delete the folder."
        )


def check_resume(
    checkpoint: Checkpoint, config: Config, identity: Mapping[str, Any], plan: ModelPlan, *, same_run: bool
) -> None:
    """Refuse what cannot continue, and give notice of every other change. A new folder may branch off more freely."""
    before = checkpoint.state["identity"]
    # Only keys on both sides count: a later release may know more of them. Added or removed rewards do count.
    changed = [key for key in identity if key in before and identity[key] != before[key]]
    changed = [key for key in changed if key != "train.best" or (identity[key] and before[key])]
    if len(checkpoint.state["config"]["rewards"]) != len(config.rewards):
        changed.append("rewards")
    if same_run and changed:
        details = (f"{key} ({before[key]} → {identity[key]})" if key in before else key for key in changed[:5])
        raise UserError(
            f"The run in {config.output_dir} cannot continue with a changed {', '.join(details)}. Restore the "
            "setting, start afresh with overwrite=true, or branch off with a new output_dir and "
            f"resume_from={checkpoint.path}"
        )
    if config.trains:
        check_weights(checkpoint, plan)
    old, new = dict(_flattened(checkpoint.state["config"])), dict(_flattened(config.model_dump(mode="json")))
    for key, value in new.items():
        if key not in _UNREMARKABLE and old.get(key, value) != value:
            logger.warning("Continuing with a changed %s: %s → %s", key, old[key], value)


def check_weights(checkpoint: Checkpoint, plan: ModelPlan) -> None:
    for role in filter(None, (plan.actor, plan.critic)):
        saved = checkpoint.role(role.name)
        if saved is None:
            logger.warning("The checkpoint has no %s, so that starts afresh.", role.name)
            continue
        trained = {name: piece.whole for name, piece in role.spec.trained_weights().items()}
        lora, all_trained = role.spec.lora, trained.keys() == role.spec.whole_weights().keys()
        same_base = all_trained or saved.state["base_fingerprint"] == role.folder.weights.fingerprint
        same_scale = not lora or not saved.state["lora"] or saved.state["lora"]["alpha"] == lora.alpha
        stored = saved.weight_shapes()
        if not role.spec.value_head:  # an evaluation has no use for a value head
            stored = {name: shape for name, shape in stored.items() if not name.startswith("score.")}
        if trained != stored or not same_base or not same_scale:
            raise UserError(
                f"{checkpoint.path} holds other {role.name} weights than this config trains: it is incomplete, or "
                f"{role.name}.path, lora, frozen_layers or critic.shared differ. Restore them, or start a new run "
                "from the checkpoint's `paddle-rl export`."
            )


def _flattened(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value and not prefix.endswith(_FREE_FORM):
        for key, item in value.items():
            yield from _flattened(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), list(value) if isinstance(value, tuple) else value
