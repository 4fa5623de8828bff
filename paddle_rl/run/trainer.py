"""The public entry: a config in, a trained model out."""

import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from paddle_rl.config.pipeline import Pipeline
from paddle_rl.config.schema import Config
from paddle_rl.device import Device, select_device
from paddle_rl.errors import PaddleRLError
from paddle_rl.monitoring import log_to
from paddle_rl.parallel.stopping import AgreedStop, Interrupted, Signals
from paddle_rl.run.folder import RunFolder
from paddle_rl.user_code import code_held

if TYPE_CHECKING:
    from paddle_rl.parallel.world import World
    from paddle_rl.run.loop import Callback
    from paddle_rl.run.process import StageContext

logger = logging.getLogger(__name__)


class Trainer:
    """Trains as `config` says, alone or as one rank under `paddle.distributed.launch`.

    Each callback is called on rank 0 as `callback(step, metrics)`, with a row of metrics.jsonl. One that returns True
    ends the run (in a pipeline, the stage) there, from step 1 on.
    """

    def __init__(self, config: Config | Pipeline, *, callbacks: Sequence["Callback"] = ()) -> None:
        self._config = config
        self._callbacks = callbacks

    def train(self) -> dict[str, float]:
        """Start or continue the run, and return the metrics of its last step."""
        config = self._config
        with log_to(None), code_held():
            first = first_config(config)
            world, device = join_job(first.device, first.parallel.stall_seconds)
            if isinstance(config, Pipeline):
                return self._run_stages(config, world, device)
            return run_in_folder(config, world, device, self._callbacks)

    def _run_stages(self, pipeline: Pipeline, world: "World", device: Device) -> dict[str, float]:
        """Runs each stage in turn. One that has finished returns at once, so the same command resumes a pipeline."""
        from paddle_rl.run.process import StageContext
        from paddle_rl.run.stages import check_stages, date_of, is_evaluated, link_final, start_afresh

        with _working_in(pipeline.output_dir, world, logged=False) as folder:
            check_stages(pipeline, world)
            world.barrier()
            if world.rank == 0:
                start_afresh(pipeline, folder)
            date = date_of(pipeline)
            signals = Signals()
            for number, stage in enumerate(pipeline.stages):
                received = max(world.gather(signals.received))  # in the last step of the stage before
                if received:
                    raise Interrupted(received)
                logger.info("Stage %d of %d: %s", number + 1, len(pipeline.stages), stage.name)
                evaluated = world.rank == 0 and is_evaluated(stage, pipeline)
                if not world.gather(evaluated)[0]:
                    stage_context = StageContext(number, date, signals)
                    metrics = run_in_folder(stage.config, world, device, self._callbacks, stage_context)
            if world.rank == 0:
                link_final(pipeline, folder)
        return metrics


def run_in_folder(
    config: Config,
    world: "World",
    device: Device,
    callbacks: Sequence["Callback"],
    stage_context: "StageContext | None" = None,
) -> dict[str, float]:
    """Collective. Locks the config's folder, and carries out the run in it."""
    from paddle_rl.run.process import StageContext, run

    with _working_in(config.output_dir, world) as folder:
        return run(config, folder, world, device, callbacks, stage_context or StageContext())


def first_config(config: Config | Pipeline) -> Config:
    return config.stages[0].config if isinstance(config, Pipeline) else config


def join_job(device: str, stall_seconds: float | None) -> tuple["World", Device]:
    """Selects the device, connects to the other ranks and sets up the watchdog."""
    chosen = select_device(device)
    # What needs Paddle is imported only after that, so that a missing Paddle is one clear line.
    from paddle_rl.parallel.world import join_world

    world = join_world()
    if chosen.is_accelerator:  # one process can wait for ever too
        world.watchdog.start()
    world.watchdog.configure(stall_seconds)
    return world, chosen


@contextmanager
def _working_in(output_dir: str, world: "World", *, logged: bool = True) -> Iterator[RunFolder]:
    """Rank 0 locks the folder and, if `logged`, writes train.log there. Errors of any rank are reported."""
    folder = RunFolder(output_dir)
    with ExitStack() as stack, reporting_errors(world):
        if world.rank == 0:
            stack.enter_context(folder.claim())
            stack.enter_context(log_to(folder.path if logged else None))
        yield folder


@contextmanager
def reporting_errors(world: "World") -> Iterator[None]:
    """Puts an error in train.log. One that the other ranks may know nothing of ends them all."""
    try:
        yield
    except BaseException as error:
        logger.debug("The run ended with an error.", exc_info=error)
        if world.ranks == 1 or isinstance(error, AgreedStop):
            raise
        if isinstance(error, PaddleRLError):
            world.watchdog.fail(str(error), error.exit_status)
        world.watchdog.fail(f"Rank {world.rank} failed:\n{traceback.format_exc()}", 1)
