"""One process's part in a run: check, load, loop, export."""

import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from paddle_rl import kernels
from paddle_rl.config.algorithm import PRESETS, AlgorithmConfig
from paddle_rl.config.files import dump_config
from paddle_rl.config.schema import Config
from paddle_rl.device import Device
from paddle_rl.errors import UserError
from paddle_rl.models.loading import kernel_shape
from paddle_rl.monitoring import Monitor, check_loggers
from paddle_rl.parallel.storage import require_writes_through_views
from paddle_rl.parallel.world import Mesh, World
from paddle_rl.training.checkpoint import Checkpoint
from paddle_rl.training.inputs import Inputs
from paddle_rl.training.loop import Callback, Loop, is_finished
from paddle_rl.training.methods import Context
from paddle_rl.training.phases import Phases
from paddle_rl.training.plan import ModelPlan, choose_layout, plan_models
from paddle_rl.training.progress import Best, Progress
from paddle_rl.training.resume import check_resume, check_weights, refuse_repeated_overwrite, run_identity
from paddle_rl.training.role import Placement
from paddle_rl.training.roles import Roles
from paddle_rl.training.run_folder import RunFolder
from paddle_rl.training.saving import Saver

logger = logging.getLogger(__name__)

SHARED_FOLDER_PATIENCE = 10.0  # network file systems may show a new file late


def run(
    config: Config, folder: RunFolder, world: World, device: Device, callbacks: Sequence[Callback], stage: int | None
) -> dict[str, float]:
    """`stage` is the run's place in its pipeline, if it has one."""
    leads, dtype = world.rank == 0, device.choose_dtype(config.dtype)
    world.watchdog.configure(config.parallel.stall_seconds, folder.path / "train.log" if leads else None)
    require_shared_folder(folder.path, world)
    checkpoint = _starting_point(config, folder)
    same_run = checkpoint is not None and folder.holds(checkpoint.path)
    with ExitStack() as stack:
        inputs = stack.enter_context(Inputs(config, folder.path, stage or 0))
        outline = plan_models(config, inputs.tokenizer, weights=False)
        layout, rollout_tensor = choose_layout(config.parallel, world.ranks, outline)
        if leads and not (checkpoint and same_run and is_finished(Progress.of(checkpoint.state), inputs)):
            check_loggers(config.logging)
            inputs.probe_rewards()
        plan = plan_models(config, inputs.tokenizer)
        _check_models(config, plan, folder)
        _check_preset(config.algorithm)
        identity = run_identity(config, plan, inputs.prompts)
        progress = _progress(checkpoint, inputs, plan, identity, same_run)
        phases, roles = stack.enter_context(Phases(world)), None
        with phases("start-up", measured=False):
            require_writes_through_views(dtype)
            kernels_in_use = kernels.prepare(dtype, kernel_shape(plan.actor.spec, layout.tensor))
        logger.info("Device %s, dtype %s, %s, %s", device, dtype, kernels_in_use, layout)

        if not is_finished(progress, inputs):
            with phases("load"):
                mesh = Mesh(world, layout, rollout_tensor)
                placement = Placement(mesh, dtype, config.train.micro_batch_tokens, config.seed)
                roles = Roles(config, plan, placement, checkpoint, folder.path)
            logger.debug("Loaded: %s", phases.take_metrics())

        world.barrier()  # only now, with nothing left to refuse, is the folder changed
        resumed = progress.step if same_run else None
        monitor = stack.enter_context(_open_folder(folder, inputs, progress.step, resumed)) if leads else None
        if monitor:
            phases.on_phase = monitor.phase
        saver = Saver(folder, inputs, identity, world, saved_step=resumed or 0)
        if roles:
            context = Context(inputs, roles, phases, folder.path, monitor, resumed)
            Loop(context, progress, callbacks if leads else (), saver, in_pipeline=stage is not None).run()
        if monitor:
            if progress.best.out_of_patience(config.train.best):
                logger.info("Stopped early: the best evaluation was at step %s.", progress.best.step)
            folder.rotate(config.train.keep_checkpoints, progress.best.step)  # a kill may have come before it
            if config.trains:
                saver.export_final(progress)
            monitor.finish()
    world.barrier()
    return progress.metrics


def _starting_point(config: Config, folder: RunFolder) -> Checkpoint | None:
    if config.trains and not folder.final.exists():
        refuse_repeated_overwrite(config, folder)
    if config.method != "eval":
        return folder.starting_point(config.resume_from, config.overwrite)
    if (folder.saved_steps() or folder.final.exists()) and not config.overwrite:
        raise UserError(f"output_dir: {folder.path} holds a training run. Give the evaluation a folder of its own.")
    return folder.starting_point(config.resume_from, overwrite=True)


def _open_folder(folder: RunFolder, inputs: Inputs, step: int, resumed_step: int | None) -> Monitor:
    config = inputs.config
    if config.overwrite:
        folder.clear()
    folder.set_aside_after(step)
    dump_config(config, folder.path / "config.yaml")
    leaked = inputs.prompts.leaked
    return Monitor(folder.path, config.logging, total_steps=inputs.steps, resumed_step=resumed_step, leaked=leaked)


def _check_preset(algorithm: AlgorithmConfig) -> None:
    """An override of `name` alone leaves the file's parts in force, and with them perhaps another algorithm."""
    for part in ("estimator", "loss"):
        own, preset = getattr(algorithm, part), PRESETS[algorithm.name].get(part)
        if preset and own != preset:
            logger.warning("algorithm.%s is '%s', in place of %s's own '%s'.", part, own, algorithm.name, preset)


def _check_models(config: Config, plan: ModelPlan, folder: RunFolder) -> None:
    """Warnings about the models, and the one refusal that needs both them and the folder."""
    for role in plan.roles:
        sources = [role.folder.path, *([role.adapter.weights.where] if role.adapter else [])]
        if any(map(folder.holds, sources)):
            raise UserError(
                f"The {role.name} is read from inside output_dir, where this run would replace it. Choose a new one."
            )
        if role.spec.lora and role.spec.lora.dropout and config.method == "rl":
            logger.warning("%s.lora.dropout is unused: RL runs without dropout, to train what it sampled.", role.name)
    longest = config.data.max_prompt_tokens + config.rollout.max_new_tokens
    if config.generates and longest > (limit := plan.actor.spec.architecture.max_positions or longest):
        logger.warning("Prompt and response may have %d tokens, but the model was made for %d.", longest, limit)


def _progress(
    checkpoint: Checkpoint | None, inputs: Inputs, plan: ModelPlan, identity: dict[str, Any], same_run: bool
) -> Progress:
    if checkpoint is None:
        return Progress(parts=inputs.state())
    if inputs.config.method == "eval":  # which takes only the weights
        check_weights(checkpoint, plan)
        return Progress(parts=inputs.state())
    check_resume(checkpoint, inputs.config, identity, plan, same_run=same_run)
    progress = Progress.of(checkpoint.state)
    if progress.step > inputs.steps or (progress.step == inputs.steps and not same_run):
        raise UserError(f"{checkpoint.path} is already at step {progress.step}. Raise train.steps above that.")
    if not same_run:
        progress.best, progress.unrecorded = Best(), None  # those belong to the other folder
    if checkpoint.state["identity"]["data.train"] != identity["data.train"]:
        del progress.parts["data"]
    inputs.restore(progress.parts)
    progress.parts = inputs.state()
    logger.info("Continuing from %s", checkpoint.path)
    return progress


def require_shared_folder(path: Path, world: World) -> None:
    if world.ranks == 1:
        return
    probe = path / f".shared-{world.gather(secrets.token_hex(8))[0]}"
    if world.rank == 0:
        probe.touch()
    world.barrier()
    deadline = time.monotonic() + SHARED_FOLDER_PATIENCE
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    blind = [str(rank) for rank, sees in enumerate(world.gather(probe.exists())) if not sees]
    if world.rank == 0:
        probe.unlink()
    if blind:
        raise UserError(
            f"output_dir: rank {', '.join(blind)} cannot see rank 0's files in {path}. Each rank writes a part of "
            "every checkpoint, so put the folder on a file system that all nodes mount (NFS, Lustre or the like)."
        )
