"""The math reward: find the final answer here, and compare it in a worker that can be killed."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from paddle_rl.batch.records import Verdict
from paddle_rl.config.rewards import MathRewardConfig
from paddle_rl.errors import UserError
from paddle_rl.rewards.base import Attempt, Reward, each, excerpt, right_or_wrong
from paddle_rl.rewards.extraction import boxes, last_box, last_statement, last_tagged
from paddle_rl.rewards.pool import Limits, TooCostly, WorkerPool

MAX_ANSWER_LENGTH = 1000
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_DOUBTFUL_COMMA = re.compile(r"\$?(?!-?[1-9]\d{0,2},\d{3}(?!\d))-?\d+,\d+(?: ?[^\d,]*)")
_JOINT = re.compile(r"(?:[\s$,;{}]|\\[()\[\], ]|\\q?quad|\\text|and|or|[a-z](?:_\d)? ?=){0,20}")
_DELIMITED = re.compile(r"\$\$(.+?)\$\$|\$([^$\n]+)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_SENTENCE_END = re.compile(r"\n|。|(?<!\\right)\.(?!\S)|\.?\*\*(?!\s*[\d(])")
_PROSE = re.compile(
    r",? \(?(?!(?:and|or|pi|sqrt|sin|cos|tan|log|ln|[ap]m|\w+illion|thousand|hundred)\b)[A-Za-z]{2,}\b(?!\()"
)
_LOOKS_LIKE_MATH = re.compile(r"[$\\\d(\[−-]|[a-z] ?=")


class MathReward(Reward):
    def __init__(self, config: MathRewardConfig) -> None:
        limits = Limits.of_processor(config.time_limit, config.memory_limit_mb)
        self._pool = WorkerPool(f"{__package__}.math_compare:load_checker", (), size=config.workers, limits=limits)

    def check_row(self, attempt: Attempt) -> None:
        _expected(attempt)

    def doubt(self, attempt: Attempt) -> str | None:
        if "," in attempt.required_label() and _DOUBTFUL_COMMA.fullmatch(_expected(attempt)):
            return "a comma between digits is read as a list of two numbers. Write a decimal as 3.5, and a list as 3, 5"
        return None

    async def probe(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            _expected(attempt)
        await self._pool.start_one()

    async def score(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return await each(self._judge, attempts)

    async def _judge(self, attempt: Attempt) -> Verdict:
        expected, answer = _expected(attempt), final_answer(attempt.reply)
        if answer is None:
            return _verdict(False, found=False)
        if answer == expected or _is_rambling(answer, expected) or all(map(_INTEGER.fullmatch, (answer, expected))):
            return _verdict(answer == expected)
        try:
            return _verdict(await self._pool.call(expected, answer))
        except TooCostly:
            return _verdict(False, too_costly=True)

    async def close(self) -> None:
        self._pool.close()


def _is_rambling(answer: str, expected: str) -> bool:
    """Early in training such answers are common, and the parser would spend its whole time limit on each."""
    if len(answer) > 200 + 4 * len(expected):
        return True
    return len(_PROSE.findall(answer)) > 5 + len(expected.split()) or _nesting(answer) > 8 + _nesting(expected)


def _nesting(text: str) -> int:
    return max(accumulate((letter in "([{") - (letter in ")]}") for letter in text), default=0)


def _verdict(correct: bool, *, found: bool = True, too_costly: bool = False) -> Verdict:
    return replace(right_or_wrong(correct, well_formed=found), metrics={"too_costly": float(too_costly)})


def _expected(attempt: Attempt) -> str:
    """A label is the answer itself, or a worked solution that ends in it."""
    label = attempt.required_label()
    answer = final_answer(label)
    if answer is None and (len(label) > MAX_ANSWER_LENGTH or len(_PROSE.findall(label)) > 12):
        raise UserError(
            f"the label {excerpt(label, 80)} is prose with no boxed or stated answer. Check data.label_key."
        )
    return answer or label.strip()


def final_answer(text: str) -> str | None:
    tagged = last_tagged(text)
    if tagged and tagged.text:
        return _boxed_or_stated(tagged.text) or tagged.text
    return _boxed_or_stated(text)


def _boxed_or_stated(text: str) -> str | None:
    box, statement = last_box(text), last_statement(text)
    # "This answer is consistent with…" after a box does not withdraw it.
    if statement and (box is None or (statement.start >= box.end and _LOOKS_LIKE_MATH.match(statement.text))):
        return _stated(statement.text) or None
    return _joined_boxes(text[max(0, box.start - MAX_ANSWER_LENGTH) : box.end], box.text) if box else None


def _joined_boxes(text: str, last: str) -> str:
    r"""`\boxed{1} and \boxed{2}` is one answer with two parts, so listing guesses earns nothing."""
    parts = [last]
    for (start, _, _), (_, content, end) in pairwise(reversed(boxes(text) if len(last) < MAX_ANSWER_LENGTH else [])):
        if end > start or not _JOINT.fullmatch(text, end + 1, start):
            break
        parts.insert(0, text[content:end].strip())
    return ", ".join(dict.fromkeys(filter(None, parts)))


def _stated(text: str) -> str:
    """The mathematics with which `text` starts."""
    parts, position = [], 0
    for match in _DELIMITED.finditer(text):
        if not _JOINT.fullmatch(text, position, match.start()):
            break
        parts.append(next(filter(None, match.groups())).strip().removesuffix("."))
        position = match.end()
    if parts:
        return ", ".join(dict.fromkeys(parts))
    sentence = _SENTENCE_END.split(text, maxsplit=1)[0].strip()
    prose = _PROSE.search(sentence) if _LOOKS_LIKE_MATH.match(sentence) and "\\text" not in sentence else None
    return sentence[: prose.start()] if prose else sentence
