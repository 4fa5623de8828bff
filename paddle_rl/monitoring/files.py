"""The JSON Lines files of a run."""

import codecs
import json
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddle_rl.records import Episode

logger = logging.getLogger(__name__)

Row = dict[str, Any]
_EVALUATION_NAME = re.compile(r"step-(?P<step>\d+)(?:-(?P<name>.+))?\.jsonl")
# Valid in JSON, but line breaks or terminal commands to the programs that show the file.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def to_line(row: Mapping[str, Any]) -> bytes:
    """Strict JSON: numbers that are not finite become null."""
    text = json.dumps(_plain(row), ensure_ascii=False, allow_nan=False, default=str)
    return (_UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n").encode()


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def episode_row(step: int, episode: Episode) -> Row:
    sample, score = episode.sample, episode.score
    row = {
        "step": step,
        "group": sample.group,
        "sample": sample.index,
        "prompt": sample.prompt.text,
        "response": sample.text,
        "reward": score.value,
        "parts": score.parts,
        "correct": score.correct,
        "label": sample.prompt.label,
        "level": sample.prompt.level,
        "tokens": len(sample),
        "finish": sample.finish,
    }
    if sample.prompt.source.name:
        row["source"] = sample.prompt.source.name
    if not score.is_rewarded:
        row |= {"reward": None, "is_rewarded": False}
    content = sample.prompt.content
    asked = [content] if isinstance(content, str) else [one["content"] for one in content if one["role"] == "user"]
    row["question"] = asked[-1] if asked and asked[-1] else sample.prompt.text
    if (dialogue := sample.dialogue) and (activity := sample.activity):
        row |= {"messages": dialogue.messages, "ending": activity.ending, "turns": activity.turns}
        row |= {"prompt_messages": dialogue.prompt_messages}
        row |= {"side_conversations": dialogue.side_conversations} if dialogue.side_conversations else {}
    if sample.versions is not None:
        versions, counts = np.unique(sample.versions, return_counts=True)
        row["tokens_by_version"] = dict(zip(map(str, versions), counts.tolist(), strict=True))
    return row | ({"error": score.error} if score.error else {})


def _lines(file: Path) -> Iterator[tuple[Row | None, bytes]]:
    """Each line, with its row if it holds one."""
    if not file.is_file():
        return
    with file.open("rb") as lines:
        for line in lines:
            try:
                row = json.loads(line.decode("utf-8-sig"))
            except ValueError:
                row = None
            yield row if isinstance(row, dict) and isinstance(row.get("step"), int) else None, line


def read_rows(file: Path) -> Iterator[Row]:
    """Passes over blank lines, and those that are torn or damaged."""
    return (row for row, _ in _lines(file) if row)


def _as_written(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip() + b"\n"


class StepFile:
    """A file of rows in the order of their steps. Opening it drops those after `last_step`, which will be redone."""

    def __init__(self, path: Path, last_step: int | None, *, one_row_a_step: bool = False) -> None:
        self._path, self._one_row_a_step = path, one_row_a_step
        self._file = path.open("ab", buffering=0)
        if last_step is None:
            self._file.truncate(0)
        else:
            self.keep_until(last_step)

    def keep_until(self, last_step: int) -> None:
        size, dropped, regular, damaged = 0, False, True, []
        for keep, line in self._judged(last_step):
            if keep:
                size, regular = size + len(line), regular and not dropped and line == _as_written(line)
            else:
                dropped = True
                damaged += [line] * (keep is None)
        if damaged:
            aside = self._path.with_name(f"{self._path.name}.damaged")
            with aside.open("ab") as file:
                file.writelines(damaged)
            logger.warning("%s has damaged lines (%d), which were moved to %s.", self._path, len(damaged), aside)
        if regular:
            self._file.truncate(size)
            return
        partial = self._path.with_name(f".{self._path.name}.partial")
        with partial.open("wb") as file:
            file.writelines(_as_written(line) for keep, line in self._judged(last_step) if keep)
            file.flush()
            os.fsync(file.fileno())
        self._file.close()
        self._file = partial.replace(self._path).open("ab", buffering=0)

    def _judged(self, last_step: int) -> Iterator[tuple[bool | None, bytes]]:
        """Each line, and whether it stays. None is for damage, but not for the torn end that a kill leaves."""
        previous = -1
        for row, line in _lines(self._path):
            ended = line.endswith(b"\n")
            if row is None:
                yield None if ended and _as_written(line).strip() else False, line
            else:
                repeats = self._one_row_a_step and row["step"] <= previous
                yield row["step"] <= last_step and (ended or not repeats), line
                previous = row["step"]

    def append(self, rows: Iterable[Mapping[str, Any]]) -> None:
        rest = memoryview(b"".join(map(to_line, rows)))
        while rest:
            rest = rest[self._file.write(rest) :]

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def write_whole(file: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    partial.write_bytes(content)
    partial.replace(file)


def evaluation_file(output_dir: Path, step: int, name: str) -> Path:
    return output_dir / "eval" / (f"step-{step}-{name}.jsonl" if name else f"step-{step}.jsonl")


def evaluation_files(output_dir: Path) -> dict[str, dict[int, Path]]:
    """By the name of the set, then by rising step."""
    matches = filter(None, (_EVALUATION_NAME.fullmatch(file.name) for file in output_dir.glob("eval/*")))
    files: dict[str, dict[int, Path]] = {}
    for step, name in sorted((int(match["step"]), match["name"] or "") for match in matches):
        files.setdefault(name, {})[step] = evaluation_file(output_dir, step, name)
    return files
