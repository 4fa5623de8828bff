"""Write a run's checkpoints and its final model."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paddle_rl.device import current_device
from paddle_rl.errors import RunStopped
from paddle_rl.parallel.world import World
from paddle_rl.rollout.buffer import Buffer, write_buffer
from paddle_rl.run.export import describe_role, export_checkpoint, write_model_files
from paddle_rl.run.final import is_export_of, verified_note, write_note
from paddle_rl.run.history import History
from paddle_rl.run.progress import Progress
from paddle_rl.training.inputs import Inputs
from paddle_rl.training.roles import Roles
from paddle_rl.weights.checkpoint import FORMAT_VERSION, Checkpoint, write_rank, write_state
from paddle_rl.weights.checksums import Damaged, FileSums, sum_folder

logger = logging.getLogger(__name__)


class Saver:
    def __init__(
        self, history: History, inputs: Inputs, identity: Mapping[str, Any], world: World, saved_step: int
    ) -> None:
        """`saved_step` is the step whose weights the folder already has; step 0 needs no checkpoint."""
        self._history = history
        self._folder = history.folder
        self._world = world
        self._inputs = inputs
        self._identity = identity
        self.saved_step = saved_step

    def save(self, roles: Roles, progress: Progress, buffer: Buffer) -> None:
        """Collective. Writes a checkpoint. It appears whole or not at all, and older ones go only after that."""
        step = progress.step
        if step == 0:
            return
        destination = self._folder.checkpoint(step)
        with self._drafting(destination) as draft:
            if step == self.saved_step and self._history.is_whole(step):
                if self._world.rank == 0:  # only an evaluation or a setting can be new
                    write_state(destination, Checkpoint(destination).state | self._state(progress))
            else:
                self._history.set_aside_after(step - 1)
                self._write(draft, roles, progress, buffer)
                if self._world.rank == 0:
                    self._folder.publish(draft, destination)
                    logger.info("Saved %s", destination)
            self._history.trust(step)
            self._history.rotate(self._inputs.config.train, progress.best.step)
        self.saved_step = step
        self._world.barrier()

    def _write(self, draft: Path, roles: Roles, progress: Progress, buffer: Buffer) -> None:
        draft.mkdir(exist_ok=True)
        with_state = self._inputs.config.train.save_optimizer
        described = {}
        own: FileSums = {}
        for learner in roles.learners:
            plan = learner.role.plan
            (draft / plan.name).mkdir(parents=True, exist_ok=True)
            with learner.role.trained.resident():
                own |= write_rank(draft / plan.name, self._world.rank, learner.entries(with_state=with_state))
            if self._world.rank == 0:
                write_model_files(draft / plan.name, plan, self._inputs.tokenizer, learner.role.context.dtype)
                described[plan.name] = describe_role(plan) | learner.state(with_state=with_state)
        write_buffer(draft, buffer, self._world.rank)
        written = {name: one for share in self._world.gather(own) for name, one in share.items()}
        if self._world.rank == 0:
            files = sum_folder(draft, written)
            write_state(
                draft, {"format_version": FORMAT_VERSION, "roles": described, **self._state(progress), "files": files}
            )

    def _state(self, progress: Progress) -> dict[str, Any]:
        return {
            "progress": progress.to_json(),
            "identity": self._identity,
            "date": self._inputs.tokenizer.date.isoformat(),
            "config": self._inputs.config.model_dump(mode="json"),
        }

    def export_final(self, progress: Progress, base: Path) -> None:
        """Collective. Exports `final/` unless it is up to date. `base` is where the actor's starting model is now."""
        final = self._folder.final
        best_config = self._inputs.config.train.best
        step = progress.step
        if best_config and best_config.as_final and progress.best.step:
            step = progress.best.step
        is_whole = step in self._history.steps() and self._history.is_whole(step)
        note = None
        damage = None
        try:
            note = verified_note(final, self._world)
        except Damaged as error:
            damage = error
        is_exported = note is not None and note.get("step") == step
        if not is_whole and not is_exported:
            lost = self._history.damaged.get(step)
            cause = lost.finding if lost else f"{self._folder.checkpoint(step)} is missing"
            raise Damaged(f"{final} cannot be exported: {cause}", "Restore it, and run the same command.")
        if self._world.rank == 0:
            if is_whole:
                checkpoint = Checkpoint(self._folder.checkpoint(step))
                if not is_export_of(note, checkpoint):
                    self._export(checkpoint, base, damage)
            logger.info("The model of step %d is in %s", step, final)

    def _export(self, checkpoint: Checkpoint, base: Path, damage: Damaged | None) -> None:
        final = self._folder.final
        with self._drafting(final) as draft:
            moved = not Path(checkpoint.state["roles"]["actor"]["base"]).is_dir()
            export_checkpoint(checkpoint, draft, base=str(base) if moved else None)
            write_note(draft, checkpoint)
            if damage:  # it may be the user's own edit
                aside = self._folder.set_aside("damaged", [final])
                logger.warning("%s, so it is exported again. The old folder is in %s.", damage.finding, aside)
            self._folder.publish(draft, final)

    @contextmanager
    def _drafting(self, destination: Path) -> Iterator[Path]:
        """Yields the folder to build `destination` in. If writing fails, removes it and says what is still whole."""
        draft = self._folder.draft(destination.name)
        try:
            yield draft
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if current_device().is_out_of_memory(error):  # Paddle's errors are OSErrors too
                raise
            steps = [step for step in self._folder.saved_steps() if step not in self._history.damaged]
            whole = f" The checkpoint of step {steps[-1]} is whole." if steps else ""
            raise RunStopped(
                f"Could not write {destination}: {error.strerror or error}.{whole} Make room, and run the same command."
            ) from error
