"""ERNIEKit's rows: `src` and `tgt` list the turns of a conversation, and `label` says which replies are learnt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from paddle_rl.data.columns import Cells, Column, Content, RowError
from paddle_rl.data.context import Context, as_turns, is_mask
from paddle_rl.data.messages import parsed
from paddle_rl.data.tables import Row

SOURCE, TARGET, FLAGS, IS_SYSTEM = (Column((name,)) for name in ("src", "tgt", "label", "is_system"))
_OWN_COLUMNS = (Column(("system",)), IS_SYSTEM, Column(("sort",)))


def is_erniekit(head: Sequence[Row]) -> bool:
    """A `src` of one text and nothing else is PaddleNLP's, which holds its role markers already."""
    return any(
        len(turns_in(SOURCE.of(row))) > 1
        or (TARGET.of(row) is not None and is_mask("label", FLAGS.of(row)))
        or any(column.of(row) is not None for column in _OWN_COLUMNS)
        for row in head
    )


def turns_in(value: Any) -> list[Any]:
    """The texts of a cell that lists several, and otherwise nothing."""
    listed = parsed(value) if isinstance(value, str) and value.startswith('["') else value
    return listed if isinstance(listed, list) and listed and isinstance(listed[0], str) else []


def last_turn(value: Any) -> Any:
    turns = turns_in(value)
    return turns[-1] if turns else value


def last_reply(source: Any, target: Any) -> Any:
    """The reply to the last turn of `src`. Beside a single turn, a list of several texts is one structured answer."""
    asked, answered = turns_in(source), turns_in(target)
    if len(asked) > 1:
        return answered[-1] if len(answered) == len(asked) else None
    in_a_sheet = bool(asked) and isinstance(source, str)
    return answered[0] if in_a_sheet and len(answered) == 1 else target


def with_earlier_turns(context: Context, row: Cells) -> Context:
    if len(asked := turns_in(row[SOURCE])) < 2:
        return context
    answered = turns_in(row[TARGET]) or [row[TARGET]] * (row[TARGET] is not None)
    if len(answered) not in (len(asked), len(asked) - 1):
        raise RowError(f"'src' has {len(asked)} turns and 'tgt' {len(answered)}. Give one reply for each.")
    if str(row[IS_SYSTEM]).lower() in ("1", "true"):  # the first reply only acknowledges it
        mask = context.mask[1:] if isinstance(context.mask, Sequence) else context.mask
        context, asked, answered = replace(context, system=asked[0], mask=mask), asked[1:], answered[1:]
    texts = [text for pair in zip(asked[:-1], answered, strict=False) for text in pair]
    return replace(context, history=[*context.history, *as_turns(texts, "src' or 'tgt")])


def chosen_and_rejected(responses: Any, ranks: Any) -> list[Content]:
    responses, ranks = parsed(responses), parsed(ranks)
    are_two = all(isinstance(one, list) and len(one) == 2 for one in (responses, ranks))
    if not are_two or not all(isinstance(rank, int | float) for rank in ranks) or ranks[0] == ranks[1]:
        raise RowError("'response' must list two answers, and 'sort' two different numbers. Mend or remove the row.")
    ordered = responses if ranks[0] > ranks[1] else responses[::-1]
    answers = [as_turns(one if isinstance(one, list) else [one], "response", first="assistant") for one in ordered]
    if any(len(turns) % 2 == 0 for turns in answers):
        raise RowError("an answer in 'response' does not end in a reply. Give it an odd number of turns.")
    return [turns[0]["content"] if len(turns) == 1 else turns for turns in answers]
