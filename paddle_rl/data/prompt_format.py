"""What one table's columns mean, and the examples that its rows give."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from paddle_rl.config.data import DataConfig, Kind, Source
from paddle_rl.data import columns, context, erniekit
from paddle_rl.data.columns import (
    Column,
    Content,
    NothingToLearn,
    TableRow,
    as_label,
    as_level,
    choose_column,
    describe_columns,
    fold,
)
from paddle_rl.data.context import RowContext, is_mask, read_context
from paddle_rl.data.joining import without_reply
from paddle_rl.data.messages import as_content, first_roles
from paddle_rl.data.tables import Row, Table
from paddle_rl.data.template import fill_template, spaced_fields, template_fields
from paddle_rl.errors import RowError, UserError
from paddle_rl.text import think_blocks

logger = logging.getLogger(__name__)

_ROWS_SEARCHED = 100


@dataclass(frozen=True)
class Example:
    """A prompt before the tokenizer sees it."""

    content: Content  # empty for plain text that has no prompt
    prefill: str  # the row's own start of the reply
    label: str | None
    columns: Row
    preformatted: bool  # PaddleNLP's `src` already holds its role markers
    answers: tuple[Content, ...] = ()  # a demonstration, or a chosen and a rejected answer
    context: RowContext = field(default_factory=RowContext)


def as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def header_names(config: DataConfig, source: Source, kind: Kind) -> list[str]:
    """Names by which a CSV's header can be told from a title above it."""
    chosen = source.prompt_key or config.prompt_key
    names = [chosen] if chosen else list(columns.PROMPT_NAMES)
    for template in as_list(config.prompt_template):
        names += template_fields(template)
    if kind == "demonstrations":
        names += as_list(config.response_key) or ["text"]
    elif kind != "prompts":
        names.append(config.chosen_key or "chosen")
    return names


class PromptFormat:
    """Finds the columns of a table of prompts from its first rows, and reads examples through them."""

    def __init__(self, table: Table, rows: range, source: Source, config: DataConfig) -> None:
        # The section's keys describe the user's files, not a task's own columns.
        keys = DataConfig() if source.task else config
        self._ignored = set(map(fold, keys.ignore_columns))
        self.head = head = [
            {name: cell for name, cell in row.items() if fold(name) not in self._ignored}
            for row in table.scan(rows[:_ROWS_SEARCHED])
        ]
        self._templates = as_list(config.prompt_template)
        self._level = source.level
        self._level_column = None
        if source.level is None:
            self._level_column = choose_column(head, keys.level_key, ["level"], "data.level_key", table.name)
        prompt_key = source.prompt_key or keys.prompt_key
        self.prompt = choose_column(head, prompt_key, columns.PROMPT_NAMES, "data.prompt_key", table.name)
        self._erniekit = fold(str(self.prompt)) == "src" and erniekit.is_erniekit(head)
        self.label: Column | None = None
        self.label_is_guessed = not (source.label_key or keys.label_key)
        self._label_after = source.label_after or keys.label_after
        self._response_template = config.response_template
        self._find_answers(head, table.name, source, keys)
        self.fields = self._find_fields(head, table.name)
        if self._templates and self.prompt not in self.fields.values():
            self.prompt = None
        self._others = [column for column in self.fields.values() if column != self.prompt]
        self._prompt_name = fold(str(self.prompt))
        self._taken = self._ignored | {fold(column.path[0]) for column in self._named_columns()}
        self._expected = context.usable_columns(head)
        # By name, whether a single 0 or 1 is a mask too.
        self._masks = {name: self._is_row_mask(name) for name in self._mask_names() if name not in self._taken}
        self._input: Column | None = None  # Alpaca's, which follows the instruction
        if self._prompt_name == "instruction" and "input" not in self._taken:
            self._input = Column.find(head, "input") or Column(("input",))

    def __str__(self) -> str:
        return f"prompt: {self.prompt or 'the template'}, label: {self.label or 'none'}"

    def _named_columns(self) -> list[Column]:
        return list(filter(None, (self.prompt, self.label, self._level_column, *self.fields.values())))

    def _mask_names(self) -> list[str]:
        """The columns that may say which replies are learnt."""
        return ["label"] if self._prompt_name in ("src", *columns.CONVERSATION_NAMES) else []

    def _is_row_mask(self, name: str) -> bool:
        """Whether a single 0 or 1 in this column is a mask for the whole row."""
        if name == "label":
            return self._erniekit
        cells = [cell for row in self.head if (cell := Column((name,)).of(row)) not in (None, "")]
        return "mask" in name or (bool(cells) and all(is_mask(name, cell, alone=True) for cell in cells))

    def uses(self, name: str, values: Collection[Any]) -> str | None:
        """What a column with such values is used as: nothing if `str(self)` says it, and None if it is unused."""
        folded = fold(name)
        if folded in self._ignored:
            return "ignored"
        if self._level_column and name == self._level_column.path[0]:
            return "level"
        if any(name == column.path[0] for column in self._others):
            return "in the template"
        if folded in self._taken:
            return ""
        if self._input and folded == "input":
            return "after the prompt"
        if self._prompt_name == "src" and folded in ("tgt", "is_system") and self._erniekit:
            return "earlier turns"
        if folded in self._masks and any(is_mask(folded, value, alone=self._masks[folded]) for value in values):
            return "mask"
        if folded in context.USES and any(context.is_usable(folded, value) for value in values):
            return context.USES[folded]
        return None

    def _find_label(self, head: Sequence[Row], where: str, source: Source, keys: DataConfig) -> None:
        chosen = source.label_key or keys.label_key
        names = list(columns.LABEL_NAMES)
        if fold(str(self.prompt)) in ("instruction", "input"):
            names.append("output")
        found = {name: column for name in names if (column := Column.find(head, name))}
        # A column counts only if it is filled, and with `label_after` only if it has that text.
        needed = (self._label_after or "").strip()
        usual = [
            name
            for name, one in found.items()
            if any(needed in (as_label(one.of(row)) or "") and one.of(row) not in (None, "") for row in head)
        ]
        if chosen is None and "label" in usual and self._label_is_flag(head, where, has_other=len(usual) > 1):
            usual.remove("label")
            names.remove("label")
        self.label = choose_column(head, chosen, usual or names, "data.label_key", where)
        if self.label is None and self._label_after:
            raise missing_column(head, where, "label")

    def _label_is_flag(self, head: Sequence[Row], where: str, *, has_other: bool) -> bool:
        """Whether the column `label` says which replies are learnt, as ERNIEKit's does, and is no answer."""
        cells = [cell for row in head if (cell := erniekit.FLAGS.of(row)) not in (None, "")]
        if fold(str(self.prompt)) == "src":
            return has_other and all(is_mask("label", cell, alone=self._erniekit) for cell in cells)
        if not self.prompt or fold(str(self.prompt)) not in columns.CONVERSATION_NAMES:
            return False
        if first_roles(head, self.prompt)[-1:] != ["assistant"]:
            return False
        if all(isinstance(cell, bool) for cell in cells):
            logger.warning(
                "%s: 'label' is true or false, and is taken as the answer. If it only rates the last reply, list it "
                "in data.ignore_columns, and that reply becomes the label.",
                where,
            )
        return all(is_mask("label", cell) for cell in cells)

    def _find_answers(self, head: Sequence[Row], where: str, source: Source, keys: DataConfig) -> None:
        self._find_label(head, where, source, keys)
        if self.prompt is None and not self._templates:
            raise missing_column(head, where, "prompt")

    def _find_fields(self, head: Sequence[Row], where: str) -> dict[str, Column]:
        """The column of each field in the prompt templates."""
        fields = {}
        for template in self._templates:
            spaced = {name: column for name in spaced_fields(template) if (column := Column.find(head, name))}
            names = template_fields(template)
            if not names and not spaced:
                raise UserError("data.prompt_template has no {prompt} or {column}, so all prompts would be the same.")
            for name in names:
                column = self.prompt if name == "prompt" else Column.find(head, name)
                if column is None:
                    raise UserError(
                        f"data.prompt_template: {where} has no column '{name}'.{describe_columns(head, name)} "
                        f"To keep the braces as text, write {{{{{name}}}}}."
                    )
                fields[name] = column
            fields |= spaced
        return fields

    @property
    def columns_read(self) -> set[str]:
        """The columns that `question_of` and `level_of` read."""
        return {column.path[0] for column in (*self._named_columns(), self._input) if column}

    def level_of(self, row: Row) -> str | None:
        return as_level(self._level_column.of(row)) if self._level_column else self._level

    def _cell(self, value_of: Callable[[Column], Any], column: Column) -> Any:
        if self.prompt and self._prompt_name == "src" and fold(str(column)) == "tgt":
            return erniekit.last_reply(value_of(self.prompt), value_of(column))
        return value_of(column)

    def _label_in(self, value: Any) -> str | None:
        label = as_label(value)
        if self._label_after is None:
            return label
        _, found, rest = (label or "").rpartition(self._label_after.strip() or self._label_after)
        if not found or not rest.strip():
            raise RowError(
                f"'{self.label}' has nothing after {self._label_after!r} (label_after). Mend or remove the row."
            )
        return rest.strip()

    def question_of(self, row: Row) -> str:
        """Checks the row, and gives the text by which the same question is recognised in another set."""
        if self.label and self._label_after:
            self._label_in(self._cell(lambda column: column.of(row), self.label))
        text = ""
        if self.prompt:
            value = self.prompt.of(row)
            if self._prompt_name == "src" and (turns := erniekit.turns_in(value)):
                value = "\n".join(map(str, turns))
            elif self._input:
                value = _with_input(value, self._input.of(row))
            content = as_content(value, self.prompt)
            text = content if isinstance(content, str) else asked_in(content, self.prompt)
        for column in self._others:
            if (value := column.of(row)) is None:
                raise RowError(f"'{column}' is missing, and data.prompt_template needs it. Fill it in.")
            text += f"\n{value}"
        return text.strip().lower()

    def example(self, table: Table, index: int, template: int) -> Example:
        row = TableRow(table, index)
        content, reply = self._content(row), ""
        label = self._label_in(self._cell(row.__getitem__, self.label)) if self.label else None
        # A whole conversation ends in its answer; a prompt that ends in a reply asks for it to be continued.
        if self._prompt_name not in columns.CONVERSATION_NAMES:
            content, reply = without_reply(content)
        elif isinstance(content, list) and content[-1]["role"] == "assistant":
            if not label:
                _, answer = think_blocks.split_block(content[-1]["content"])
                label = as_label(answer)
            content = content[:-1]
        example = self._example(row, self._filled(content, row, template), reply)
        mask = example.context.mask
        last_weight = mask[-1] if isinstance(mask, Sequence) else mask
        if last_weight == 0:
            raise NothingToLearn("its 'label' excludes the last reply from training.")
        return replace(example, label=label)

    def _content(self, row: TableRow) -> Content:
        if not self.prompt:
            return ""
        value = erniekit.last_turn(row) if self._prompt_name == "src" else row[self.prompt]
        if self._input:
            value = _with_input(value, row[self._input])
        return as_content(value, self.prompt)

    def _example(self, row: TableRow, content: Content, prefill: str) -> Example:
        around = read_context(row, self._taken, self._expected, self._masks)
        if self._prompt_name == "src":
            around = erniekit.with_earlier_turns(around, row)
        preformatted = self._prompt_name == "src" and not (
            self._erniekit or around.system or around.history or around.mask is not None
        )
        return Example(content, prefill, label=None, columns=row.columns, preformatted=preformatted, context=around)

    def _filled(self, content: Content, row: TableRow, template: int) -> Content:
        """Puts the text, or the user's last message, into a prompt template."""

        def filled(text: str) -> str:
            values = {name: text if column == self.prompt else row[column] for name, column in self.fields.items()}
            return fill_template(self._templates[template], values)

        if not self._templates:
            return content
        if isinstance(content, str):
            return filled(content)
        last = max(place for place, message in enumerate(content) if message["role"] == "user")
        return [*content[:last], {**content[last], "content": filled(content[last]["content"])}, *content[last + 1 :]]


def _with_input(instruction: Any, given: Any) -> Any:
    """Alpaca's two columns, joined as LLaMA-Factory joins them."""
    if not isinstance(instruction, str | None) or as_label(given) is None:
        return instruction
    return "\n".join(filter(None, [instruction, given if isinstance(given, str) else as_label(given)]))


def missing_column(head: Sequence[Row], where: str, role: str) -> UserError:
    return UserError(
        f"{where} has no {role} column.{describe_columns(head, role)} Name the right one with data.{role}_key=NAME."
    )


def asked_in(content: Content, column: Column) -> str:
    """All that the user says in a prompt. Raises if that is nothing."""
    if isinstance(content, str):
        return content
    if len(content) == 1 and content[0]["role"] == "user":  # most of a million rows
        text = content[0]["content"]
    else:
        text = "\n".join([message["content"] for message in content if message["role"] == "user"])
    if not text or text.isspace():
        raise RowError(f"the messages in '{column}' hold no text with the role 'user'. Add some.")
    return text
