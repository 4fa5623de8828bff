"""Which changes a run may continue with."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_rl.config.schema import Config
from paddle_rl.data import Prompts
from paddle_rl.errors import UserError
from paddle_rl.rollout.buffer import read_index
from paddle_rl.run.folder import RunFolder
from paddle_rl.run.identity import differences, flattened, saved_identity
from paddle_rl.training.plan import ModelPlan
from paddle_rl.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_NEVER_REPORTED = ("output_dir", "overwrite", "resume_from")
# These still mean something to a run that has no step left.
_EFFECTIVE_WHEN_FINISHED = (
    "train.steps",
    "train.epochs",
    "train.keep_checkpoints",
    "train.best.as_final",
    "train.best.patience",
)


def refuse_repeated_overwrite(config: Config, folder: RunFolder) -> None:
    """Refuses `overwrite` if the same command began the unfinished run in `folder`.

    Repeating a stopped command, as a scheduler does, must not delete what it achieved.
    """
    if not config.overwrite:
        return
    steps = folder.saved_steps()
    if not steps:
        return
    try:
        old = dict(flattened(Checkpoint(folder.checkpoint(steps[-1])).state["config"]))
    except UserError:  # a damaged run may be replaced
        return
    new = dict(flattened(config.model_dump(mode="json")))
    # Only the old keys count, because a later release knows more. A doubt ends in a refusal, which loses nothing.
    if all(key in new and new[key] == value for key, value in old.items()):
        raise UserError(
            f"overwrite: this same command began the run in {folder.path}, which stopped at step {steps[-1]}. Continue "
            "with overwrite=false (in PaddleNLP's form, --overwrite_output_dir false), or delete the folder."
        )


def comparable_identity(checkpoint: Checkpoint, identity: Mapping[str, Any], prompts: Prompts) -> dict[str, Any]:
    """Returns `identity` without the digests of rows that the checkpoint's release read differently."""
    if checkpoint.state["format_version"] > 1 or not prompts.read_otherwise_in_version_1:
        return dict(identity)
    logger.warning(
        "%s was written by a release that read these rows less fully, so their content cannot be compared. From here "
        "on they are read as `paddle-rl show` prints them.",
        checkpoint.path,
    )
    return {key: value for key, value in identity.items() if key not in ("data.train", "evaluation for train.best")}


def check_resume(
    checkpoint: Checkpoint, config: Config, identity: Mapping[str, Any], plan: ModelPlan, *, same_run: bool
) -> None:
    """Refuse what cannot continue. A new folder may branch off more freely."""
    changed = _changes(checkpoint, config, identity)
    if same_run and changed:
        raise UserError(
            f"The run in {config.output_dir} cannot continue with a changed {', '.join(changed[:5])}. Restore "
            "that, start afresh with overwrite=true, or branch off with a new output_dir and "
            f"resume_from={checkpoint.path}"
        )
    if config.trains:
        check_weights(checkpoint, plan)
    if changed:
        logger.warning("Branching off with a changed %s.", ", ".join(changed))


def _changes(checkpoint: Checkpoint, config: Config, identity: Mapping[str, Any]) -> list[str]:
    changed = differences(saved_identity(checkpoint), identity)
    if len(checkpoint.state["config"]["rewards"]) != len(config.rewards):
        changed.append("rewards")
    return changed


def buffer_to_continue(
    checkpoint: Checkpoint | None, config: Config, identity: Mapping[str, Any], *, same_run: bool
) -> Path | None:
    """The checkpoint's folder, if it has a buffer that suits this run. Samples of another experiment do not."""
    if checkpoint is None or not config.takes_steps or read_index(checkpoint.path) is None:
        return None
    if same_run or not _changes(checkpoint, config, identity):
        return checkpoint.path
    logger.warning("This branch leaves out the prompts that %s had drawn for later steps.", checkpoint.path)
    return None


def check_evaluated(checkpoint: Checkpoint, identity: Mapping[str, Any], plan: ModelPlan) -> None:
    """Checks a checkpoint for an evaluation, which takes only the weights from it and all else from the config."""
    check_weights(checkpoint, plan)
    current = {key: identity[key] for key in ("tokenizer", "chat template", "config.json of the actor")}
    changed = differences(saved_identity(checkpoint), current)
    if changed:
        logger.warning("%s is evaluated with another %s than it was trained with.", checkpoint.path, ", ".join(changed))


def report_changes(checkpoint: Checkpoint, config: Config, *, finished: bool) -> bool:
    """Gives notice of every changed setting. Returns whether `config` describes the run: it does if a step is left."""
    old = dict(flattened(checkpoint.state["config"]))
    new = dict(flattened(config.model_dump(mode="json")))
    changed = [key for key, value in new.items() if key not in _NEVER_REPORTED and old.get(key, value) != value]
    idle = [key for key in changed if finished and key not in _EFFECTIVE_WHEN_FINISHED]
    for key in changed:
        if key in idle:
            message = "The run has finished, so the changed %s (%s → %s) has no effect. Raise train.steps to go on."
        else:
            message = "Continuing with a changed %s: %s → %s"
        logger.warning(message, key, old[key], new[key])
    return not idle


def check_weights(checkpoint: Checkpoint, plan: ModelPlan) -> None:
    """Refuses a checkpoint whose weights are not those that the plan trains, or belong on another base model."""
    for role in plan.actor, plan.critic:
        if role is None:
            continue
        saved = checkpoint.role(role.name)
        if saved is None:
            logger.warning("The checkpoint has no %s, so that starts afresh.", role.name)
            continue
        trained = {name: piece.whole for name, piece in role.spec.trained_weights().items()}
        lora = role.spec.lora
        all_trained = trained.keys() == role.spec.whole_weights().keys()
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
