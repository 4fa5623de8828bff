"""The folder of a run: its lock, what the run owns in it, and atomic changes to it."""

import logging
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock, Timeout

from paddle_rl.errors import UserError
from paddle_rl.weights.checkpoint import Checkpoint, write_json
from paddle_rl.weights.checksums import Damaged, read_object

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FINAL_NOTE = "paddle_rl.json"  # which checkpoint `final` was exported from, and its checksums
_MARKER = ".paddle-rl"
# All that a run writes and `overwrite` deletes. train.log is kept across everything.
_CONTENTS = (
    "checkpoints",
    "final",
    "eval",
    "config.yaml",
    "metrics.jsonl",
    "samples.jsonl",
    "report.html",
    "comparison.html",
    "comparison.json",
    "run.json",
    "selected.jsonl",
    "summary.json",
    "unscored.jsonl",
    "visualdl",
    "tensorboard",
    "wandb",
)
_PATTERNS = (*_CONTENTS, "judgements-*.jsonl", "*.jsonl.damaged")
# In these folders a run that does not overwrite touches only such names.
_SHARED = {"checkpoints": "step-*", "eval": "step-*", "visualdl": "vdlrecords.*", "tensorboard": "events.out.*"}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.final = self.path / "final"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Create and lock the folder. The lock ends with the process, however that ends."""
        foreign = [name for name in _CONTENTS if (self.path / name).exists()]
        if foreign and not (self.path / _MARKER).exists():
            raise UserError(
                f"output_dir: {self.path} holds a {foreign[0]} that no run wrote. Choose another folder. If this is a "
                f"run that has lost its hidden files, create an empty {self.path / _MARKER}."
            )
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"output_dir: another process is training in {self.path}. End it, or choose another folder."
            ) from None
        except OSError as error:
            raise UserError(
                f"output_dir: cannot write to {self.path} ({error.strerror}). Choose another folder."
            ) from None
        try:
            self._check_version()
            self._remove_drafts()
            yield
        finally:
            lock.release()

    def _check_version(self) -> None:
        marker = self.path / _MARKER
        try:
            version = read_object(marker).get("format_version")
        except Damaged:  # or not there yet. It holds nothing else, and each checkpoint states its own version
            version = None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"output_dir: {marker} says that a newer release wrote this run. Upgrade Paddle RL.")
        if version != FORMAT_VERSION:
            write_json(marker, {"format_version": FORMAT_VERSION})

    def _remove_drafts(self) -> None:
        for folder in [*self.path.glob(".draft-*"), *self.path.glob(".discard-*")]:
            shutil.rmtree(folder)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def saved_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(?P<step>\d+)", path.name) for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(match["step"]) for match in matches if match)

    def holds(self, path: Path) -> bool:
        """Whether `path` is among the things that `clear` deletes."""
        return any(self._places(path))

    def writes(self, path: Path) -> bool:
        """Whether `path` is among the things that any run here may replace."""
        for top, *below in self._places(path):
            if top not in _SHARED or not below or fnmatchcase(below[0], _SHARED[top]):
                return True
        return False

    def _places(self, path: Path) -> Iterator[tuple[str, ...]]:
        """Where `path`, or a link on the way to it, lies among the run's contents, as the parts of a relative path."""
        real = path.resolve()
        root = self.path.resolve()
        links = (one.parent.resolve() / one.name for one in (path, *path.parents) if one.is_symlink())
        for candidate in real, *links:
            if not candidate.is_relative_to(root):
                continue
            parts = candidate.relative_to(root).parts
            if parts and any(fnmatchcase(parts[0], pattern) for pattern in _PATTERNS):
                yield parts
        for name in "checkpoints", "final", "eval":
            if (self.path / name).is_symlink():
                target = (self.path / name).resolve()
                if real.is_relative_to(target):
                    yield name, *real.relative_to(target).parts

    def newest_model(self) -> Path | None:
        """The folder of the run's current model, whose files are not checked here.

        That is `final`, or a checkpoint if training has gone on, or back, since `final` was written.
        """
        steps = self.saved_steps()
        if not steps:
            return self.final if self.final.exists() else None
        current = steps[-1]
        state = Checkpoint(self.checkpoint(current)).state
        best_config = state["config"]["train"]["best"] or {}
        if best_config.get("as_final") and state["progress"]["best"]["step"]:
            current = state["progress"]["best"]["step"]
        note = self.final / FINAL_NOTE
        if note.exists() and (read_object(note).get("step") == current or current not in steps):
            return self.final
        return self.checkpoint(current)

    def set_aside(self, reason: str, paths: Sequence[Path]) -> Path:
        """Move these where no run resumes or rotates them, and return that folder."""
        stem = time.strftime(f"{reason}-%Y%m%d-%H%M%S")
        aside = self.path / "checkpoints" / stem
        number = 1
        while aside.exists():
            number += 1
            aside = self.path / "checkpoints" / f"{stem}-{number}"
        aside.mkdir(parents=True)
        for path in paths:
            shutil.move(path, aside / path.name)
        return aside

    def clear(self, but: str = "") -> None:
        """Deletes all that a run writes, except the file named `but`."""
        paths = [path for pattern in _PATTERNS for path in self.path.glob(pattern) if path.name != but]
        for path in paths:
            self.discard(path)

    def draft(self, name: str) -> Path:
        """Where a folder is built until `publish`."""
        return self.path / f".draft-{name}"

    def publish(self, draft: Path, destination: Path) -> None:
        """Flushes `draft` to the disk and renames it, so that `destination` appears whole or not at all."""
        for folder, _, files in os.walk(draft):
            for name in [*files, "."]:
                _sync(Path(folder, name))
        destination.parent.mkdir(exist_ok=True)
        self.discard(destination)
        draft.rename(destination)
        _sync(destination.parent)
        _sync(self.path)

    def discard(self, path: Path) -> None:
        if path.is_dir() and not path.is_symlink():
            # Renamed first: a half-deleted checkpoint must not look like one.
            shutil.rmtree(path.rename(self.path / f".discard-{path.name}"))
        else:
            path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
