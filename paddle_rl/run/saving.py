"""Write a run's checkpoints and its final model."""

import logging
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_rl.device import Cpu, current_device
from paddle_rl.errors import RunStopped
from paddle_rl.parallel.world import World
from paddle_rl.rollout.buffer import Buffer, write_buffer
from paddle_rl.run.checkpoint_writer import Cancelled, CheckpointWriter
from paddle_rl.run.export import describe_role, export_checkpoint, write_model_files
from paddle_rl.run.final import is_export_of, verified_note, write_note
from paddle_rl.run.history import History
from paddle_rl.run.progress import Progress
from paddle_rl.training.inputs import Inputs
from paddle_rl.training.roles import Roles
from paddle_rl.weights.checkpoint import FORMAT_VERSION, Checkpoint, write_state
from paddle_rl.weights.checksums import Damaged, FileSums, sum_folder

logger = logging.getLogger(__name__)

FREE_MEMORY_SHARE = 0.25  # of the host's, for the copies that wait to be written
SILENT_SECONDS = 60  # in which no file of a draft has grown: the other ranks may be dead


@dataclass
class _Pending:
    step: int
    best_step: int | None
    writer: CheckpointWriter
    is_copied: bool = False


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
        self._pending: _Pending | None = None

    def save(self, roles: Roles, progress: Progress, buffer: Buffer, *, in_background: bool = False) -> None:
        """Collective. Writes a checkpoint. It appears whole or not at all, and older ones go only after that.

        `in_background`, this returns once the tensors are copied, and `finish` must follow.
        """
        self.finish()
        step = progress.step
        if step == 0:
            return
        destination = self._folder.checkpoint(step)
        with self._drafting(destination) as draft:
            if step == self.saved_step and self._history.is_whole(step):
                if self._world.rank == 0:  # only an evaluation or a setting can be new
                    write_state(destination, Checkpoint(destination).state | self._state(progress))
                self._history.trust(step)
                self._conclude(step, progress.best.step)
                return
            self._history.set_aside_after(step - 1)
            buffer_bytes = self._buffer_bytes() if in_background else 0
            self._start_writing(draft, roles, progress, buffer, buffer_bytes)
        if not in_background or self._inputs.config.train.save_buffer_gib == 0:
            self.finish()

    @property
    def is_writing(self) -> bool:
        return self._pending is not None

    def finish(self, *, wait: bool = True) -> None:
        """Collective. Concludes a save that is under way. Without `wait`, only if it has ended or failed."""
        pending, world = self._pending, self._world
        if pending is None:
            return
        writer = pending.writer
        if not wait:
            states = world.gather([writer.has_ended, writer.error is not None])
            if not (all(has_ended for has_ended, _ in states) or any(has_failed for _, has_failed in states)):
                return
        writer.wait_until_written()
        shares = world.gather(writer.sums)
        if None in shares:
            writer.cancel()
        else:
            writer.finish({name: one for share in shares for name, one in share.items()})
        self._pending = None
        self._raise_any_failure(pending)
        if world.rank != 0:
            self._history.trust(pending.step)
        with self._drafting(self._folder.checkpoint(pending.step)):
            self._conclude(pending.step, pending.best_step)

    def leave(self, *, at_once: bool) -> None:
        """After an error, when no collective is safe. Unless `at_once`, a save that is under way may still end."""
        pending = self._pending
        if pending is None:
            return
        try:
            if pending.is_copied and not at_once and self._world.ranks == 1:
                with suppress(RunStopped):  # which must not hide the first error
                    self.finish()
            elif pending.is_copied and not at_once:
                self._await_publication(pending)
        finally:
            self._pending = None
            pending.writer.cancel()

    def _await_publication(self, pending: _Pending) -> None:
        """The rank that leaves ends all others, so it stays for as long as any of them is still writing."""
        destination = self._folder.checkpoint(pending.step)
        draft = self._folder.draft(destination.name)
        pending.writer.wait_until_written()
        written, deadline = -1, time.monotonic() + SILENT_SECONDS
        while pending.writer.error is None and not destination.is_dir() and time.monotonic() < deadline:
            with suppress(OSError):  # it may be renamed at any moment
                if (size := sum(path.stat().st_size for path in draft.rglob("*"))) != written:
                    written, deadline = size, time.monotonic() + SILENT_SECONDS
            time.sleep(0.1)
        if destination.is_dir():
            self.saved_step = pending.step

    def _raise_any_failure(self, pending: _Pending) -> None:
        """Collective."""
        error, destination = pending.writer.error, self._folder.checkpoint(pending.step)
        own = None if error is None or isinstance(error, Cancelled) else getattr(error, "strerror", None) or repr(error)
        causes = [cause for cause in self._world.gather(own) if cause]
        if causes:
            shutil.rmtree(self._folder.draft(destination.name), ignore_errors=True)
            if own and not isinstance(error, OSError):
                assert error is not None
                raise error
            raise self._failure(destination, causes[0]) from error

    def _conclude(self, step: int, best_step: int | None) -> None:
        self._history.rotate(self._inputs.config.train, best_step)
        self.saved_step = step
        self._world.barrier()

    def _buffer_bytes(self) -> int:
        gib = self._inputs.config.train.save_buffer_gib
        return int(FREE_MEMORY_SHARE * Cpu().spare_bytes() if gib is None else gib * 2**30)

    def _start_writing(self, draft: Path, roles: Roles, progress: Progress, buffer: Buffer, buffer_bytes: int) -> None:
        """Whatever the checkpoint holds is taken here, before training changes it."""
        world, step, with_state = self._world, progress.step, self._inputs.config.train.save_optimizer
        draft.mkdir(exist_ok=True)
        described, entries = {}, {}
        for learner in roles.learners:
            plan = learner.role.plan
            (draft / plan.name).mkdir(parents=True, exist_ok=True)
            entries[plan.name] = list(learner.entries(with_state=with_state))
            if world.rank == 0:
                write_model_files(draft / plan.name, plan, self._inputs.tokenizer, learner.role.context.dtype)
                described[plan.name] = describe_role(plan) | learner.state(with_state=with_state)
        write_buffer(draft, buffer, world.rank)
        state = {"format_version": FORMAT_VERSION, "roles": described, **self._state(progress)}

        def publish(written: FileSums) -> None:
            write_state(draft, {**state, "files": sum_folder(draft, written)})
            self._folder.publish(draft, self._folder.checkpoint(step))
            self._history.trust(step)
            logger.info("Saved %s", self._folder.checkpoint(step))

        writer = CheckpointWriter(draft, world.rank, world.ranks, buffer_bytes)
        writer.start(entries, publish)
        self._pending = pending = _Pending(step, progress.best.step, writer)
        for learner in roles.learners:
            with learner.role.trained.resident():
                writer.copy(entries[learner.role.plan.name])
        pending.is_copied = True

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
            raise self._failure(destination, error.strerror or str(error)) from error

    def _failure(self, destination: Path, cause: str) -> RunStopped:
        steps = [step for step in self._folder.saved_steps() if step not in self._history.damaged]
        whole = f" The checkpoint of step {steps[-1]} is whole." if steps else ""
        return RunStopped(f"Could not write {destination}: {cause}.{whole} Make room, and run the same command.")
