"""The checked rows of one or more sources, from which prompts are made on demand."""

import copy
import hashlib
import json
import logging
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from paddle_rl.config.data import DataConfig, Source, source_names
from paddle_rl.data.answer_formats import DemonstrationFormat, PairFormat
from paddle_rl.data.columns import as_label, fold
from paddle_rl.data.prompt_format import Example, PromptFormat, as_list, header_names
from paddle_rl.data.readers import suffix_of
from paddle_rl.data.rendering import Overlong, Renderer
from paddle_rl.data.skipped import SkippedRows
from paddle_rl.data.sources import Purpose, open_source
from paddle_rl.data.tables import ListTable, RowStore, Table
from paddle_rl.data.usage import report_columns, warn_of_unused
from paddle_rl.errors import RowError, UserError
from paddle_rl.records import Ints, Prompt, PromptSource

logger = logging.getLogger(__name__)

_FORMATS: dict[str, type[PromptFormat]] = {
    "prompts": PromptFormat,
    "demonstrations": DemonstrationFormat,
    "pairs": PairFormat,
    "preferences": PairFormat,
}
_SUMMARY_WORDS = ("total", "totals", "grand total", "subtotal", "sum", "average", "mean", "合计", "总计")
_TOKENISED = 100  # checked rows that are tokenised whatever their length
_NO_TOKENS = np.zeros(0, np.int64)


class Rewards(Protocol):
    """What loading asks of those who will score the rows."""

    def unusable(self, prompt: Prompt) -> str | None: ...

    def reads_column(self, name: str) -> bool: ...


@dataclass(frozen=True)
class _TableSlice:
    """The rows that a source takes of one table, and what that table's columns mean."""

    table: Table
    rows: range
    row_format: PromptFormat
    renderer: Renderer
    source: PromptSource


@dataclass(frozen=True)
class ItemReport:
    overlong: list[int]  # the items that are too long as they stand
    skipped: SkippedRows
    digest: str  # of all that is the same in any file format


class Dataset:
    """The rows of some sources. Row r gives the items r·T … r·T + T − 1, one for each of T prompt templates."""

    def __init__(
        self,
        sources: Sequence[Source],
        key: str,
        purpose: Purpose,
        config: DataConfig,
        renderer: Renderer,
        rewards: Rewards | None = None,
    ) -> None:
        self.key, self.rewards = key, rewards
        self.limit = f"data.{renderer.limit_key} ({renderer.limit})"
        if any(getattr(source, renderer.limit_key) for source in sources):
            self.limit += " or the source's own"
        self.unusable: set[int] = set()  # the items that have been reported
        self._notes = renderer.notes
        self._templates = len(as_list(config.prompt_template)) or 1
        self._store = RowStore()
        self._parts: list[_TableSlice] = []
        self._starts = [0]
        self._questions, self._levels, self._sources = array("q"), array("q"), array("q")
        self._broken = array("q")  # the rows that cannot be read
        self._summaries: set[int] = set()  # the rows that look like a spreadsheet's total
        self._level_numbers: dict[str | None, int] = {}
        self._noted: set[str] = set()
        for number, (source, name) in enumerate(zip(sources, source_names(list(sources)), strict=True)):
            own, origin = config.for_source(source), PromptSource(f"{key}.{number}", name, source.max_new_tokens)
            tables = open_source(source, key, purpose, self._store, header_names(own, source, renderer.kind))
            format_class, own_renderer = _FORMATS[renderer.kind], renderer.with_config(own)
            parts = [
                _TableSlice(table, rows, format_class(table, rows, source, own), own_renderer, origin)
                for table, rows in tables
            ]
            self._add_source(source, number, parts, f"{key}.{number}" if len(sources) > 1 else key)
        self.level_names = list(self._level_numbers)
        self.questions = np.asarray(self._questions)  # [rows], equal for equal questions within this process
        self.sources = np.asarray(self._sources)  # [rows], places in `sources`
        first_spellings: dict[str | None, int] = {}  # "Easy" and "easy" are one level
        same = [first_spellings.setdefault(name and fold(name), place) for place, name in enumerate(self.level_names)]
        self.levels = np.array(same)[np.asarray(self._levels)]  # [rows], places in `level_names`
        kept = np.concatenate([self._kept(number, source) for number, source in enumerate(sources)])
        kept[np.asarray(self._broken, np.int64)] = False
        self.rows = np.flatnonzero(kept)

    @property
    def row_formats(self) -> list[PromptFormat]:
        return [part.row_format for part in self._parts]

    def scored_by(self, rewards: Rewards | None) -> "Dataset":
        """The same rows for other rewards, as when they are held out for evaluation."""
        other = copy.copy(self)
        other.rewards = rewards
        return other

    def _add_source(self, source: Source, number: int, parts: list[_TableSlice], key: str) -> None:
        skipped = SkippedRows(key)
        values: dict[str, list[Any]] = {}
        for part in parts:
            self._add(part, skipped, values)
            self._sources.extend(array("q", [number]) * len(part.rows))
        count = sum(len(part.rows) for part in parts)
        name = source.path or "a list"
        reads = self.rewards.reads_column if self.rewards else lambda _: False
        unused = report_columns(f"{self.key}: {count:,} rows of {name}", parts[-1].row_format, values, reads)
        skipped.report(count)
        if not source.task:
            warn_of_unused(self.key, name, unused)

    def _add(self, part: _TableSlice, skipped: SkippedRows, values: dict[str, list[Any]]) -> None:
        """Checks every row now, before any long work. `values` collects some cells of each column."""
        row_format, level_numbers = part.row_format, self._level_numbers
        unlabelled = array("q")
        for row in part.table.scan(part.rows[: len(row_format.head)]):
            for name, cell in row.items():
                values.setdefault(name, []).append(cell)
        question = ""
        known, label = values.keys(), row_format.label
        for index, row in zip(part.rows, part.table.scan(part.rows, row_format.columns_read), strict=True):
            try:
                question = row_format.question_of(row)
                if label and label.of(row) in (None, ""):
                    unlabelled.append(index)
            except RowError as error:
                question = ""
                self._broken.append(len(self._questions))
                skipped.add(part.table.where(index), error)
            self._questions.append(hash(question))
            self._levels.append(level_numbers.setdefault(row_format.level_of(row), len(level_numbers)))
            if not row.keys() <= known:
                values |= {name: [cell] for name, cell in row.items() if name not in known and cell is not None}
        is_sheet = suffix_of(part.table.name) in (".csv", ".tsv")
        has_last_row = len(part.table) > 1 and part.rows.stop == len(part.table)
        if is_sheet and has_last_row and question.rstrip(":：") in _SUMMARY_WORDS:
            self._summaries.add(len(self._questions) - 1)
        if unlabelled:
            logger.warning(
                "No label in %d of the rows ('%s'), so they are skipped if a reward needs one. The first is %s.",
                len(unlabelled),
                row_format.label,
                part.table.where(unlabelled[0]),
            )
        self._parts.append(part)
        self._starts.append(self._starts[-1] + len(part.rows))

    def _kept(self, number: int, source: Source) -> np.ndarray:
        """For each row of a source, whether it is of a level that the source asks for."""
        levels = self.levels[self.sources == number]
        if source.levels is None or source.task is not None:
            return np.ones(len(levels), bool)
        present = {name: level for level in np.unique(levels) if (name := self.level_names[level])}
        by_folded_name = {fold(name): level for name, level in present.items()}
        for level in source.levels:
            if fold(level) not in by_folded_name:
                raise UserError(
                    f"{self.key}: '{source.path or 'rows'}' has no row of level '{level}'. "
                    f"Its levels are: {', '.join(list(present)[:30]) or 'none (see data.level_key)'}."
                )
        return np.isin(levels, [by_folded_name[fold(level)] for level in source.levels])

    def items_of(self, rows: Ints) -> Ints:
        return (rows[:, None] * self._templates + np.arange(self._templates)).ravel()

    def rows_of(self, items: Ints) -> Ints:
        return items // self._templates

    def where(self, item: int) -> str:
        part, index = self._locate(item)
        return part.table.where(index)

    def example(self, item: int) -> Example:
        part, index = self._locate(item)
        return part.renderer.without_needless_history(
            part.row_format.example(part.table, index, item % self._templates)
        )

    def level(self, item: int) -> str | None:
        return self.level_names[self.levels[item // self._templates]]

    def prompt(self, item: int, skipped: SkippedRows | None = None) -> Prompt | None:
        """Renders an item. None if it is too long, or unusable: that is reported once, in `skipped` if given."""
        if item not in self.unusable:
            with self._reporting_faults(item, skipped):
                example = self.example(item)
                self._check_use(item, example)
                part, _ = self._locate(item)
                prompt = part.renderer.prompt(example, self.level(item))
                return prompt and replace(prompt, source=part.source)
        return None

    def check_items(self, items: Ints) -> ItemReport:
        """Finds the items that are too long or unusable, and digests their content."""
        overlong = []
        skipped = SkippedRows(self.key)
        digest = hashlib.sha256()
        for number, item in enumerate(items.tolist()):
            with self._reporting_faults(item, skipped):
                example = self.example(item)
                columns = {fold(name): as_label(value) or "" for name, value in example.columns.items()}
                content = [example.content, example.prefill, example.label, example.answers, self.level(item)]
                digest.update(json.dumps([*content, sorted(columns.items())], sort_keys=True, default=str).encode())
                self._check_use(item, example)
                part, _ = self._locate(item)
                if part.renderer.is_overlong(example):
                    overlong.append(item)
                elif number < _TOKENISED:
                    part.renderer.prompt(example, None)
        return ItemReport(overlong, skipped, digest.hexdigest())

    def _check_use(self, item: int, example: Example) -> None:
        if item // self._templates in self._summaries:
            raise RowError("this last row looks like a spreadsheet's total. If it is a prompt, move it up.")
        if self.rewards:
            row = Prompt(
                _NO_TOKENS,
                text="",
                content=example.content,
                label=example.label,
                level=self.level(item),
                columns=example.columns,
                source=self._locate(item)[0].source,
            )
            if cause := self.rewards.unusable(row):
                raise RowError(cause)

    @property
    def checksum(self) -> int:
        """A checksum of all rows as they are stored, which differs between file formats."""
        checksum = self._store.checksum
        for part in self._parts:
            if isinstance(part.table, ListTable):
                for row in part.table.scan(part.rows):
                    checksum = zlib.crc32(json.dumps(row, default=str).encode(), checksum)
        return checksum

    def _locate(self, item: int) -> tuple[_TableSlice, int]:
        row = item // self._templates
        number = bisect_right(self._starts, row) - 1
        part = self._parts[number]
        return part, part.rows[row - self._starts[number]]

    @contextmanager
    def _reporting_faults(self, item: int, skipped: SkippedRows | None) -> Iterator[None]:
        """Reports what is wrong with the row, and goes on. To end a run would lose it: mended data cannot resume."""
        try:
            yield
        except Overlong as error:
            raise UserError(f"{self.where(item)}: {error}") from None
        except (RowError, UnicodeEncodeError) as error:
            cause = error if isinstance(error, RowError) else RowError("the text is not valid Unicode. Mend the row.")
            self.unusable.add(item)
            if skipped:
                skipped.add(self.where(item), cause)
            else:
                logger.warning("Skipped %s: %s", self.where(item), cause)
        else:
            for note in sorted(self._notes - self._noted):
                self._noted.add(note)
                logger.warning("%s, and any row like it: %s", self.where(item), note)
        finally:
            self._notes.clear()
