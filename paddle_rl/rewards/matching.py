"""Rewards that compare text: exact match, multiple choice and regular expressions."""

import re
import unicodedata
from collections.abc import Sequence

from paddle_rl.batch.records import Verdict
from paddle_rl.config.rewards import ExactMatchRewardConfig, PlainRuleConfig, RegexRewardConfig
from paddle_rl.errors import UserError
from paddle_rl.rewards import pattern_search
from paddle_rl.rewards.base import Attempt, Reward, each, excerpt, right_or_wrong
from paddle_rl.rewards.extraction import answer_or_reply, last_box, last_statement
from paddle_rl.rewards.pool import Limits, TooCostly, WorkerPool

_DECORATION = re.compile(r"\\(?:text|textbf|mathrm|mathbf)|\\[()]|[{}$*_]")
_CHOICE = re.compile(r"\s*(?:[Oo]ption |[Cc]hoice )?[(\[]?([A-Z])(?:[)\].:]|\s*$|,? (?:because|since|as|which)\b)")
_FURTHER_CHOICE = re.compile(r"(?<![\w'])[A-J]\)|\b(?:or|and) \(?[A-J]\b")


def exact_match(config: ExactMatchRewardConfig, attempt: Attempt) -> Verdict:
    label, answer = attempt.required_label(), answer_or_reply(attempt.reply)
    label, answer = (" ".join((text.casefold() if config.ignore_case else text).split()) for text in (label, answer))
    # Normalising a long run of combining marks takes quadratic time, and no text shrinks by more than this.
    comparable = len(answer) <= 4 * len(label)
    return right_or_wrong(comparable and unicodedata.normalize("NFC", answer) == unicodedata.normalize("NFC", label))


def multiple_choice(config: PlainRuleConfig, attempt: Attempt) -> Verdict:
    label = attempt.required_label().strip()
    expected = _choice(label.upper() if len(label) <= 3 else label)
    if expected is None:
        raise UserError(f"the label {excerpt(label, 80)} is not an option's letter. Check data.label_key.")
    chosen = _choice(answer_or_reply(attempt.reply))
    return right_or_wrong(chosen == expected, well_formed=chosen is not None)


def _choice(text: str) -> str | None:
    marked = [found for found in (last_box(text), last_statement(text)) if found]
    for candidate in [found.text for found in sorted(marked, reverse=True)] or [text]:
        plain = _DECORATION.sub("", candidate[:1000]).strip()
        line = plain.partition("\n")[0] if marked else plain
        if match := _CHOICE.match(line):
            return None if _FURTHER_CHOICE.search(line, match.end(1)) else match[1]
    return None


class RegexReward(Reward):
    """A pattern can backtrack for ever, so it runs where it can be killed."""

    def __init__(self, config: RegexRewardConfig) -> None:
        self._compares = "answer" in re.compile(config.pattern).groupindex
        factory = f"{pattern_search.__name__}:load_search"
        self._pool = WorkerPool(factory, (config.pattern,), size=1, limits=Limits.of_processor(config.time_limit))

    def check_row(self, attempt: Attempt) -> None:
        if self._compares:
            attempt.required_label()

    async def score(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return await each(self._judge, attempts)

    async def _judge(self, attempt: Attempt) -> Verdict:
        label = attempt.required_label().strip() if self._compares else None
        try:
            found = await self._pool.call(attempt.reply)
        except TooCostly:
            found = None
        if label is None:
            return Verdict(float(found is not None), well_formed=found is not None)
        return right_or_wrong(found is not None and found.strip() == label, well_formed=found is not None)

    async def close(self) -> None:
        self._pool.close()
