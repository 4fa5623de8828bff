"""Chosen and rejected answers, as a policy learns from them: each is rendered as a demonstration would be."""

from dataclasses import replace

import numpy as np

from paddle_rl.config.data import Kind
from paddle_rl.data.demonstrations import DemonstrationRenderer
from paddle_rl.data.messages import weight_of
from paddle_rl.data.pairs import no_common_prompt, same_answers
from paddle_rl.data.prompt_format import Example
from paddle_rl.errors import RowError
from paddle_rl.records import Answer, Bools, Ints, Message, Prompt
from paddle_rl.text.tokenizer import shared_length

_Side = list[tuple[Ints, Bools]]  # an answer's sequences: their ids, and which of those are its own replies


class PreferenceRenderer(DemonstrationRenderer):
    kind: Kind = "preferences"

    def is_overlong(self, example: Example) -> bool:
        chosen, rejected = _as_demonstrations(example)
        if self._sequences(chosen) == self._sequences(rejected):
            raise same_answers(example)
        return super().is_overlong(chosen) or super().is_overlong(rejected)

    def prompt(self, example: Example, level: str | None) -> Prompt | None:
        """Renders a pair. None if it is too long, or if truncation leaves the two the same."""
        sides = self._sides(example)
        if (longest := max(len(ids) for side in sides for ids, _ in side)) > self.limit:
            self._refuse_overlong(longest)
            if self._config.overlong == "drop":
                return None
            sides = [self._truncated(side) for side in sides]
            if not all(sides):
                raise RowError(
                    f"the prompt fills data.{self.limit_key} ({self.limit}), so truncation leaves nothing of an "
                    "answer. Raise it."
                )
            if _are_same(*sides):
                return None
        first_ids, _ = sides[0][0]
        start = min(min(int(own.argmax()), shared_length(ids, first_ids)) for side in sides for ids, own in side)
        answers = tuple(
            Answer(ids[start:], own[start:], is_rejected)
            for is_rejected, side in zip((False, True), sides, strict=True)
            for ids, own in side
        )
        shared = first_ids[:start]
        text = self._tokenizer.decode(shared, keep_special=True)
        return Prompt(shared, text, self._content(example), level=level, columns=example.columns, answers=answers)

    def _sides(self, example: Example) -> list[_Side]:
        sides = []
        for one in _as_demonstrations(example):
            texts, chat = self._sequences(one)
            sequences = (self._tokens(stretches, chat) for stretches in texts)
            sides.append([(ids, own) for ids, own in sequences if own.any()])
        if not all(sides):
            raise RowError("chosen or rejected has no token to learn. Fill it in, or remove the row.")
        if _are_same(*sides):
            raise same_answers(example)
        if not example.content and all(isinstance(answer, str) for answer in example.answers):
            _take_common_start_as_prompt(sides[0][0], sides[1][0])
        return sides

    def _truncated(self, side: _Side) -> _Side:
        return [(ids[: self.limit], own[: self.limit]) for ids, own in side if own[: self.limit].any()]

    def _weighted(self, example: Example, opening: list[Message], answer: list[Message]) -> list[Message]:
        """Replies before the two part are the prompt's, and would only dilute the losses that divide by length."""
        given = [{**one, "weight": 0} if one["role"] == "assistant" else one for one in opening]
        if not any(one["role"] == "assistant" and weight_of(one) for one in answer):
            raise RowError("the weights of chosen or rejected exclude all its replies. Mend or remove the row.")
        return [*given, *answer]


def _as_demonstrations(example: Example) -> list[Example]:
    return [replace(example, answers=(answer,)) for answer in example.answers]


def _are_same(chosen: _Side, rejected: _Side) -> bool:
    return [ids.tolist() for ids, _ in chosen] == [ids.tolist() for ids, _ in rejected]


def _take_common_start_as_prompt(*texts: tuple[Ints, Bools]) -> None:
    (chosen, _), (rejected, _) = texts
    start = min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
    if not start:
        raise no_common_prompt()
    for ids, own in texts:
        own &= np.arange(len(ids)) >= start
