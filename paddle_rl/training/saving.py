"""Write a run's checkpoints and its final model."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paddle_rl.device import current_device
from paddle_rl.errors import RunStopped
from paddle_rl.models.folder import read_json
from paddle_rl.parallel.world import World
from paddle_rl.training.checkpoint import FORMAT_VERSION, STATE_FILE, Checkpoint, write_json, write_rank
from paddle_rl.training.export import describe_role, export_checkpoint, write_model_files
from paddle_rl.training.inputs import Inputs
from paddle_rl.training.progress import Progress
from paddle_rl.training.roles import Roles
from paddle_rl.training.run_folder import FINAL_NOTE, RunFolder

logger = logging.getLogger(__name__)


class Saver:
    def __init__(
        self, folder: RunFolder, inputs: Inputs, identity: Mapping[str, Any], world: World, saved_step: int
    ) -> None:
        """`saved_step` is the step whose weights the folder already has; step 0 needs no checkpoint."""
        self._folder, self._inputs, self._identity, self._world = folder, inputs, identity, world
        self._saved_step = saved_step

    def save(self, roles: Roles, progress: Progress) -> None:
        """Collective. The checkpoint appears whole or not at all, and older ones go only after that."""
        step, train, leads = progress.step, self._inputs.config.train, self._world.rank == 0
        if step == 0:
            return
        destination = self._folder.checkpoint(step)
        with self._explaining(destination) as draft:
            if step != self._saved_step:
                self._write(draft, roles, progress)
                if leads:
                    self._folder.publish(draft, destination)
                    logger.info("Saved %s", destination)
            elif leads:  # only an evaluation or a setting can be new
                write_json(destination / STATE_FILE, read_json(destination / STATE_FILE) | self._state(progress))
            if leads:
                self._folder.rotate(train.keep_checkpoints, progress.best.step)
        self._saved_step = step
        self._world.barrier()

    def _write(self, draft: Path, roles: Roles, progress: Progress) -> None:
        draft.mkdir(exist_ok=True)
        with_state, described = self._inputs.config.train.save_optimizer, {}
        for learner in roles.learners:
            plan = learner.role.plan
            (draft / plan.name).mkdir(parents=True, exist_ok=True)
            with learner.role.trained.resident():
                write_rank(draft / plan.name, self._world.rank, learner.entries(with_state=with_state))
            if self._world.rank == 0:
                write_model_files(draft / plan.name, plan, self._inputs.tokenizer, learner.role.placement.dtype)
                described[plan.name] = describe_role(plan) | learner.state(with_state=with_state)
        self._world.barrier()
        if self._world.rank == 0:
            write_json(
                draft / STATE_FILE, {"format_version": FORMAT_VERSION, "roles": described, **self._state(progress)}
            )

    def _state(self, progress: Progress) -> dict[str, Any]:
        config = self._inputs.config.model_dump(mode="json")
        return {"progress": progress.to_json(), "identity": self._identity, "config": config}

    def export_final(self, progress: Progress) -> None:
        best = self._inputs.config.train.best
        step = progress.best.step if best and best.as_final and progress.best.step else progress.step
        checkpoint = Checkpoint(self._folder.checkpoint(step))
        # A checkpoint's weights never change, and its folder's time tells a step that was run again.
        origin = {"step": step, "written": (checkpoint.path / "actor" / "config.json").stat().st_mtime_ns}
        note = self._folder.final / FINAL_NOTE
        if not note.exists() or read_json(note) != origin:
            with self._explaining(self._folder.final) as draft:
                export_checkpoint(checkpoint, draft)
                write_json(draft / note.name, origin)
                self._folder.publish(draft, self._folder.final)
        logger.info("The model of step %d is in %s", step, self._folder.final)

    @contextmanager
    def _explaining(self, destination: Path) -> Iterator[Path]:
        draft = self._folder.draft(destination.name)
        try:
            yield draft
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if current_device().is_out_of_memory(error):  # Paddle's errors are OSErrors too
                raise
            steps = self._folder.saved_steps()
            whole = f" The checkpoint of step {steps[-1]} is whole." if steps else ""
            raise RunStopped(
                f"Could not write {destination}: {error.strerror or error}.{whole} Make room, and run the same command."
            ) from error
