"""The checkpoint format. docs/runs.md describes it; reading needs no Paddle.

A rank writes its tensors as they are, with an index that says where their pieces sit in the whole weights. A reader
assembles any rectangle from those, so a checkpoint opens under any layout.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_rl.errors import UserError
from paddle_rl.parallel.pieces import ParameterLayout, Piece
from paddle_rl.parallel.ranks import Ranks
from paddle_rl.weights.checksums import Checksum, Damaged, FileSums, find_damage, require_readable, sealed, unsealed
from paddle_rl.weights.settings_file import read_json
from paddle_rl.weights.tensor_files import open_tensors, tensor_blocks, write_blocks

FORMAT_VERSION = 2
STATE_FILE = "state.json"


class Entry(NamedTuple):
    """A local float32 tensor, read only when its turn comes."""

    key: str
    prefix: str  # "" for weights, "<slot>/" for optimiser state
    layout: ParameterLayout
    read: Callable[[], np.ndarray]  # gives a copy

    def is_written(self) -> bool:
        """Not if other ranks write all of its pieces."""
        return any(piece.counted for piece in self.layout.pieces)


def write_json(path: Path, content: Any) -> None:
    """Durably, and all or nothing."""
    draft = path.with_name(path.name + ".draft")
    with draft.open("w", encoding="utf-8") as file:
        json.dump(content, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def write_state(folder: Path, state: dict[str, Any]) -> None:
    write_json(folder / STATE_FILE, sealed(state) if "files" in state else state)


def write_rank(folder: Path, rank: int, entries: Iterable[Entry]) -> FileSums:
    """Returns the checksums of what it wrote, by the paths within the checkpoint."""
    kept, index = {}, {}
    for entry in filter(Entry.is_written, entries):
        pieces = tuple(piece._replace(name=entry.prefix + piece.name) for piece in entry.layout.pieces if piece.counted)
        kept[entry.prefix + entry.key] = entry
        index[entry.prefix + entry.key] = replace(entry.layout, pieces=pieces).to_json()
    if not kept:
        return {}
    header = {name: (entry.layout.stored_shape, np.float32) for name, entry in kept.items()}
    contents = {
        f"rank-{rank}.safetensors": tensor_blocks(header, (entry.read() for entry in kept.values())),
        f"rank-{rank}.json": iter([memoryview(json.dumps(index).encode())]),
    }
    sums = {}
    for name, blocks in contents.items():
        checksum = Checksum()
        write_blocks(folder / name, checksum.passing(blocks))
        sums[f"{folder.name}/{name}"] = checksum.result()
    return sums


class _SavedPiece(NamedTuple):
    file: Path
    key: str
    layout: ParameterLayout
    piece: Piece


class RoleCheckpoint:
    """The trained weights of one role, and its optimiser state under the names "<slot>/<weight>"."""

    def __init__(self, path: Path, state: dict[str, Any]) -> None:
        self.path, self.state = path, state
        self._pieces: defaultdict[str, list[_SavedPiece]] = defaultdict(list)
        for index in sorted(path.glob("rank-*.json")):
            for key, saved in read_json(index).items():
                layout = ParameterLayout.from_json(saved)
                for piece in layout.pieces:
                    self._pieces[piece.name].append(_SavedPiece(index.with_suffix(".safetensors"), key, layout, piece))

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def weight_shapes(self) -> dict[str, tuple[int, int]]:
        return {name: saved[0].piece.whole for name, saved in self._pieces.items() if "/" not in name}

    def read(self, name: str, rows: range, columns: range) -> np.ndarray:
        values, found = np.empty((len(rows), len(columns)), np.float32), 0
        for path, key, layout, piece in self._pieces.get(name, ()):
            if part := piece.within(rows, columns):
                top, left = part.rows.start - rows.start, part.columns.start - columns.start
                with open_tensors(path) as file:
                    values[top : top + len(part.rows), left : left + len(part.columns)] = layout.view(
                        file.get_slice(key), part
                    )
                found += part.size
        if found != values.size:
            raise UserError(f"{self.path} lacks a part of {name}. Copy all of its files, or use an earlier checkpoint.")
        return values


class Checkpoint:
    """Opening it checks its state, and `verify` the other files."""

    def __init__(self, path: Path) -> None:
        file = path / STATE_FILE
        if not file.exists() and not (path.is_dir() and (path.name.startswith("step-") or (path / "actor").is_dir())):
            raise UserError(f"{path} is not a checkpoint: it has no {STATE_FILE}. Name a checkpoints/step-N folder.")
        self.path, (self.state, is_sealed) = path, unsealed(file)
        version = self.state.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(
                f"{file} has checkpoint format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade Paddle RL."
            )
        if not self.state.keys() >= {"format_version", "roles", "progress", "identity", "config"}:
            raise Damaged(f"{file} is incomplete")
        if (version != 1 or "files" in self.state) and not (is_sealed and "files" in self.state):
            raise Damaged(f"{file} has lost its checksums")
        self.files: FileSums | None = self.state.get("files")  # version 1 has no checksums
        self.step: int = self.state["progress"]["step"]

    @property
    def date(self) -> datetime:
        """What the run's chat template is told. Version 1 told it the time of day, so the file's is nearest."""
        if "date" in self.state:
            return datetime.fromisoformat(self.state["date"])
        return datetime.fromtimestamp((self.path / STATE_FILE).stat().st_mtime)

    def verify(self, world: Ranks) -> None:
        """Collective. Raises `Damaged` on every rank, or on none."""
        own = None
        try:
            if world.rank == 0:
                self._check_listing()
        except Damaged as damage:
            own = damage.finding
        findings = [*find_damage(self.path, self.files or {}, world).values(), world.gather(own)[0]]
        if findings[0]:
            raise Damaged(findings[0])

    def _check_listing(self) -> None:
        if self.files is not None:
            for index in self.path.glob("*/rank-*.json"):  # which a reader would take for a part
                if index.relative_to(self.path).as_posix() not in self.files:
                    raise Damaged(f"{index} does not belong to this checkpoint")
            return
        require_readable(self.path)
        for role in (self.path / name for name in self.state["roles"]):
            ranks = {path.stem for path in role.glob("rank-*") if path.suffix in (".json", ".safetensors")}
            parts = [rank + suffix for rank in sorted(ranks or {"rank-0"}) for suffix in (".json", ".safetensors")]
            for name in "config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json", *parts:
                if not (role / name).exists():
                    raise Damaged(f"{role / name} is missing")

    def role(self, name: str) -> RoleCheckpoint | None:
        state = self.state["roles"].get(name)
        return None if state is None else RoleCheckpoint(self.path / name, state)
