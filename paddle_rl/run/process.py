"""One process's part in a run: check, load, loop, finish."""

import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from paddle_rl import kernels
from paddle_rl.config.algorithm import PRESETS, AlgorithmConfig
from paddle_rl.config.files import dump_config
from paddle_rl.config.schema import Config
from paddle_rl.device import Device
from paddle_rl.errors import UserError
from paddle_rl.methods import MethodContext, method_class
from paddle_rl.models.loading import kernel_shape
from paddle_rl.monitoring import Monitor, check_loggers
from paddle_rl.parallel.layout import Layout
from paddle_rl.parallel.phases import Phases
from paddle_rl.parallel.sides import Sides
from paddle_rl.parallel.stopping import AgreedStop, Signals
from paddle_rl.parallel.storage import require_writes_through_views
from paddle_rl.parallel.world import Mesh, World
from paddle_rl.run.final import check_exported_model, reachable_best
from paddle_rl.run.folder import RunFolder
from paddle_rl.run.generating_rank import serve
from paddle_rl.run.history import History
from paddle_rl.run.identity import run_identity
from paddle_rl.run.input_files import own_code, protect_inputs
from paddle_rl.run.layout import choose_layout, generating_layout, training_ranks
from paddle_rl.run.loop import Callback, Loop, is_finished
from paddle_rl.run.plan import plan_models
from paddle_rl.run.progress import BestTracker, Progress
from paddle_rl.run.resume import (
    buffer_to_continue,
    check_evaluated,
    check_resume,
    comparable_identity,
    refuse_repeated_overwrite,
    report_changes,
)
from paddle_rl.run.saving import Saver
from paddle_rl.training.generation.on_server import check_server
from paddle_rl.training.inputs import Inputs
from paddle_rl.training.plan import ModelPlan
from paddle_rl.training.role import RoleContext
from paddle_rl.training.roles import Roles
from paddle_rl.user_code import code_digests
from paddle_rl.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

SHARED_FOLDER_PATIENCE = 10.0  # network file systems may show a new file late


@dataclass(frozen=True)
class StageContext:
    """What a pipeline gives the run of each stage. The defaults are for a run outside a pipeline."""

    stage: int | None = None
    date: datetime = field(default_factory=datetime.now)  # for the chat template, unless a checkpoint has one
    signals: Signals = field(default_factory=Signals)


@dataclass(frozen=True)
class _CheckedRun:
    """All that is known of a run once it has been checked, before any model is loaded."""

    inputs: Inputs
    history: History
    checkpoint: Checkpoint | None  # to start from
    resumed_step: int | None  # the checkpoint's step, if it is in this run's own folder
    buffer_from: Path | None  # the checkpoint, if the run goes on with its buffer
    progress: Progress
    plan: ModelPlan
    layout: Layout
    rollout_tensor: int
    identity: dict[str, Any]
    code: dict[str, str]  # digests of the user's own code
    finished: bool  # no step is left to take
    describes_run: bool  # false if the run has finished, and the config has changes that came too late


def run(
    config: Config,
    folder: RunFolder,
    world: World,
    device: Device,
    callbacks: Sequence[Callback],
    stage_context: StageContext,
) -> dict[str, float]:
    """Collective. Starts or continues the run in `folder`, and returns the metrics of its last step."""
    dtype = device.choose_dtype(config.dtype)
    world.watchdog.configure(config.parallel.stall_seconds, folder.path / "train.log" if world.rank == 0 else None)
    require_shared_folder(folder.path, world)
    parallel = config.parallel
    if not parallel.rollout_ranks:
        return _train(config, folder, world, None, device, dtype, callbacks, stage_context)
    training_ranks(parallel, world.ranks)
    sides = Sides(world, parallel.rollout_ranks, parallel.rollout_degree)
    if sides.generates:
        return serve(config, folder.path, sides, dtype, stage_context.signals)
    try:
        metrics = _train(config, folder, sides.world, sides, device, dtype, callbacks, stage_context)
    except AgreedStop as stop:
        sides.order("stop", failure=[str(stop), stop.exit_status])
        sides.rejoin()
        raise
    sides.order("stop", failure=None, metrics=metrics)
    sides.rejoin()
    return metrics


def _train(
    config: Config,
    folder: RunFolder,
    world: World,
    sides: Sides | None,
    device: Device,
    dtype: str,
    callbacks: Sequence[Callback],
    stage_context: StageContext,
) -> dict[str, float]:
    """Collective over `world`, which has the ranks that train."""
    history = History(folder, world)
    checkpoint = _starting_point(config, history)
    own_date = checkpoint.date if checkpoint else stage_context.date
    date = datetime.fromisoformat(world.gather(own_date.isoformat())[0])
    if world.rank == 0:
        protect_inputs(config, folder, clears=config.overwrite)

    with ExitStack() as stack:
        inputs = stack.enter_context(Inputs(config, folder.path, stage_context.stage or 0, date))
        checked = _check(inputs, history, checkpoint, world)
        if sides and not checked.finished:
            buffer_from = checked.buffer_from and str(checked.buffer_from)
            state = inputs.generation_state()
            sides.order("load", stage=inputs.stage, date=date.isoformat(), state=state, buffer_from=buffer_from)
        phases = stack.enter_context(Phases(world))
        roles = _load(checked, phases, world, device, dtype)

        world.barrier()  # only now, with nothing left to refuse, is the folder changed
        if world.rank == 0 and config.overwrite:
            folder.clear(but="config.yaml")  # it may be the very config of this run, and is replaced below
        history.set_aside_after(checked.progress.step)
        monitor = None
        if world.rank == 0:
            monitor = stack.enter_context(_open_records(checked))
            phases.on_phase = monitor.phase
            _warn_of_missing_steps(checked, monitor)

        saver = Saver(history, inputs, checked.identity, world, saved_step=checked.resumed_step or 0)
        if roles:
            context = MethodContext(
                inputs=inputs,
                roles=roles,
                phases=phases,
                folder=folder.path,
                monitor=monitor,
                resumed_step=checked.resumed_step,
                signals=stage_context.signals,
                sides=sides,
                buffer_from=checked.buffer_from,
            )
            own_callbacks = callbacks if world.rank == 0 else ()
            in_pipeline = stage_context.stage is not None
            Loop(context, checked.progress, own_callbacks, saver, code=checked.code, in_pipeline=in_pipeline).run()
        _finish(checked, saver, monitor)
    world.barrier()
    return checked.progress.metrics


def _check(inputs: Inputs, history: History, checkpoint: Checkpoint | None, world: World) -> _CheckedRun:
    """Collective. Refuses a run that cannot start or continue. The checks that need no weights come first."""
    config = inputs.config
    folder = history.folder
    same_run = checkpoint is not None and folder.holds(checkpoint.path)
    code = world.gather(code_digests(own_code(config).values()))[0]
    outline = plan_models(config, inputs.tokenizer, weights=False)
    layout, rollout_tensor = choose_layout(config.parallel, world.ranks + config.parallel.rollout_ranks, outline)
    ended_earlier = checkpoint is not None and same_run and is_finished(Progress.of(checkpoint.state), inputs)
    if not ended_earlier and world.rank == 0:
        check_loggers(config.logging)
        inputs.probe()
        method_class(config).check_servers(inputs, world)
        check_server(config, outline)
    if config.parallel.rollout_ranks or config.rollout.server:
        rollout_tensor = 1  # these ranks run no engine
    elif not ended_earlier and world.rank % rollout_tensor == 0:
        inputs.agent_setup.open()

    plan = plan_models(config, inputs.tokenizer)
    _check_models(config, plan, world)
    _check_preset(config.algorithm)
    identity = run_identity(config, plan, inputs.tokenizer, inputs.prompts)
    progress = _restore_progress(checkpoint, inputs, plan, identity, same_run)
    progress.best = reachable_best(progress.best, progress.step, config.train.best, history, world)
    if world.rank == 0 and same_run:
        last_metrics = progress.unrecorded or progress.metrics
        method_class(config).check_records(folder.path, progress.step, progress.records, last_metrics)

    finished = is_finished(progress, inputs)
    describes_run = True
    buffer_from = buffer_to_continue(checkpoint, config, identity, same_run=same_run)
    if checkpoint and config.takes_steps:
        describes_run = report_changes(checkpoint, config, finished=finished)
        if not finished:
            _warn_of_changed_code(progress, code, inputs.steps, has_buffer=buffer_from is not None)
    return _CheckedRun(
        inputs=inputs,
        history=history,
        checkpoint=checkpoint,
        resumed_step=progress.step if same_run else None,
        buffer_from=buffer_from,
        progress=progress,
        plan=plan,
        layout=layout,
        rollout_tensor=rollout_tensor,
        identity=identity,
        code=code,
        finished=finished,
        describes_run=describes_run,
    )


def _load(checked: _CheckedRun, phases: Phases, world: World, device: Device, dtype: str) -> Roles | None:
    """Collective. Chooses the kernels and loads the models. Returns None for a finished run, which needs no model."""
    config = checked.inputs.config
    parallel = config.parallel
    with phases("start-up", measured=False):
        require_writes_through_views(dtype)
        kernels_in_use = kernels.prepare(dtype, kernel_shape(checked.plan.actor.spec, checked.layout.tensor))
    logger.info("Device %s, dtype %s, %s, %s", device, dtype, kernels_in_use, checked.layout)
    if parallel.rollout_ranks:
        logger.info("Generation has ranks of its own: %s", generating_layout(parallel))
    if checked.finished:
        return None
    with phases("load"):
        mesh = Mesh(world, checked.layout, checked.rollout_tensor)
        placement = RoleContext(mesh, dtype, config.train.micro_batch_tokens, config.seed)
        roles = Roles(config, checked.plan, placement, checked.checkpoint, checked.history.folder.path)
    logger.debug("Loaded: %s", phases.take_metrics())
    return roles


def _finish(checked: _CheckedRun, saver: Saver, monitor: Monitor | None) -> None:
    """Collective. Removes old checkpoints, exports the final model and completes the records."""
    config = checked.inputs.config
    progress = checked.progress
    if progress.best.out_of_patience(config.train.best):
        logger.info("Stopped early: the best evaluation was at step %s.", progress.best.step)
    checked.history.rotate(config.train, progress.best.step)  # an earlier process may have been killed before it did
    if config.trains:
        saver.export_final(progress, checked.plan.actor.folder.path)
    if monitor:
        method_class(config).check_result(checked.history.folder.path)
        monitor.finish()


def _starting_point(config: Config, history: History) -> Checkpoint | None:
    """Collective. The checkpoint to continue from or to evaluate, if there is one."""
    folder = history.folder
    if config.trains and not folder.final.exists():
        refuse_repeated_overwrite(config, folder)
    if config.takes_steps:
        return history.starting_point(config.resume_from, config.overwrite)
    if (folder.saved_steps() or folder.final.exists()) and not config.overwrite:
        raise UserError(f"output_dir: {folder.path} holds a training run. Give the evaluation a folder of its own.")
    return history.starting_point(config.resume_from, overwrite=True)


def _open_records(checked: _CheckedRun) -> Monitor:
    """Writes config.yaml and opens the metrics and samples.

    A run that has finished keeps the settings that it was trained with, and its loggers' files.
    """
    inputs = checked.inputs
    folder = checked.history.folder
    if checked.describes_run:
        dump_config(inputs.config, folder.path / "config.yaml")
    logging_config = inputs.config.logging
    if checked.finished:
        logging_config = logging_config.model_copy(update={"loggers": []})
    return Monitor(
        folder.path,
        logging_config,
        total_steps=inputs.steps,
        resumed_step=checked.resumed_step,
        leaked=inputs.prompts.leaked,
        describes_run=checked.describes_run,
    )


def _warn_of_missing_steps(checked: _CheckedRun, monitor: Monitor) -> None:
    if checked.resumed_step is None:
        return
    last_recorded = checked.resumed_step
    if checked.progress.unrecorded is not None:
        last_recorded -= 1
    monitor.warn_of_missing_steps(last_recorded, branched=checked.inputs.config.resume_from is not None)


def _warn_of_changed_code(progress: Progress, code: dict[str, str], total_steps: int, *, has_buffer: bool) -> None:
    names = ", ".join(progress.changed_code(code))
    if names:
        first = min(progress.step + 1, total_steps)
        ahead = " Rounds that were generated ahead keep their scores." if has_buffer else ""
        logger.warning("Your code has changed (%s). Step %d is the first to run with it.%s", names, first, ahead)


def _check_preset(algorithm: AlgorithmConfig) -> None:
    """Warns if the estimator or the loss is not the preset's own.

    An override of `name` alone leaves those of the config file in force, and with them perhaps another algorithm.
    """
    for part in ("estimator", "loss"):
        own = getattr(algorithm, part)
        preset = PRESETS[algorithm.name].get(part)
        if preset and own != preset:
            logger.warning("algorithm.%s is '%s', in place of %s's own '%s'.", part, own, algorithm.name, preset)


def _check_models(config: Config, plan: ModelPlan, world: World) -> None:
    """Collective. Verifies the models that another run exported, and warns of sequences too long for the actor."""
    sources = [role.folder.path for role in plan.roles]
    sources += [role.adapter.weights.where for role in plan.roles if role.adapter]
    for source in dict.fromkeys(sources):
        check_exported_model(source, world)
    longest = max(one.data.max_prompt_tokens + one.max_episode_tokens for one in config.by_source.values())
    limit = plan.actor.spec.architecture.max_positions
    if config.generates and limit and longest > limit:
        logger.warning("Prompt and response may have %d tokens, but the model was made for %d.", longest, limit)


def _restore_progress(
    checkpoint: Checkpoint | None, inputs: Inputs, plan: ModelPlan, identity: dict[str, Any], same_run: bool
) -> Progress:
    """Checks that the run can go on from `checkpoint`, and puts `inputs` in the state that was saved there."""
    if checkpoint is None:
        return Progress(parts=inputs.state())
    if not inputs.config.takes_steps:
        check_evaluated(checkpoint, identity, plan)
        return Progress(parts=inputs.state())
    if same_run:
        identity = comparable_identity(checkpoint, identity, inputs.prompts)
    check_resume(checkpoint, inputs.config, identity, plan, same_run=same_run)
    progress = Progress.of(checkpoint.state)
    if progress.step > inputs.steps or (progress.step == inputs.steps and not same_run):
        raise UserError(f"{checkpoint.path} is already at step {progress.step}. Raise train.steps above that.")
    if not same_run:  # these belong to the other folder
        progress.best = BestTracker()
        progress.unrecorded = None
    trained_on = checkpoint.state["identity"]["data.train"]
    if identity.get("data.train", trained_on) != trained_on:
        del progress.parts["data"]
    inputs.restore(progress.parts)
    progress.parts = inputs.state()
    logger.info("Continuing from %s", checkpoint.path)
    return progress


def require_shared_folder(path: Path, world: World) -> None:
    """Collective. Refuses a folder in which some rank cannot see the files of rank 0."""
    if world.ranks == 1:
        return
    probe = path / f".shared-{world.gather(secrets.token_hex(8))[0]}"
    if world.rank == 0:
        probe.touch()
    world.barrier()
    deadline = time.monotonic() + SHARED_FOLDER_PATIENCE
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    without_access = [str(rank) for rank, sees in enumerate(world.gather(probe.exists())) if not sees]
    if world.rank == 0:
        probe.unlink()
    if without_access:
        raise UserError(
            f"output_dir: rank {', '.join(without_access)} cannot see rank 0's files in {path}. Each rank writes a "
            "part of every checkpoint, so put the folder on a file system that all nodes mount (NFS, Lustre or the "
            "like)."
        )
