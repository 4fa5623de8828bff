"""A judge with the user's own prompt and scale: what it is asked, and the rating in what it says."""

import re

from paddle_rl.config.rewards import JudgeRewardConfig
from paddle_rl.data.template import fill_template, spaced_fields, template_fields
from paddle_rl.errors import UserError, did_you_mean
from paddle_rl.records import Message
from paddle_rl.rewards import reasoning
from paddle_rl.rewards.base import MISSING, Attempt, excerpt
from paddle_rl.rewards.http import BadReply

_NUMBER = r"[-+]?\d{1,9}(?:\.\d{1,9})?"
_NAME = r"\b(?:rating|score|verdict|grade)\b[\"'*]{0,3} ?"
_GAP = r"[\s\"'*`(\[]{0,8}"
_MARK = rf"(?:\[\[|\[result\]|<(?:rating|score|verdict)>|{_NAME}[:=：]){_GAP}"
_WEAK_MARK = rf"(?:\\boxed\{{|<answer>){_GAP}"  # which a judge also uses to discuss the task
_MARGINS = " \t\r\n\"'*`.!#"


def fill_prompt(template: str, attempt: Attempt) -> str:
    """Raises UserError if the row lacks a column that the template names."""
    values = {name: attempt.cell(name) for name in (*template_fields(template), *spaced_fields(template))}
    values |= {"prompt": _as_text(attempt.asked), "response": attempt.reply}
    if "label" in values:
        values["label"] = attempt.required_label()
    for name in template_fields(template):
        if values[name] is MISSING or values[name] is None:
            raise UserError(
                f"the judge's prompt has {{{name}}}, and the row has no such column."
                f"{did_you_mean(name, attempt.columns)} Write {{{{{name}}}}} for the braces themselves."
            )
    return fill_template(template, {name: value for name, value in values.items() if value is not MISSING})


def _as_text(asked: str | list[Message]) -> str:
    if isinstance(asked, str):
        return asked
    if len(asked) == 1:
        return asked[0]["content"]
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in asked)


class Scale:
    def __init__(self, config: JudgeRewardConfig) -> None:
        given = config.scale
        self._words = {word.lower(): value for word, value in given.items()} if isinstance(given, dict) else {}
        self._low: float = given[0] if isinstance(given, tuple) else 1
        self._high: float = given[1] if isinstance(given, tuple) else given if isinstance(given, int) else 1
        rating = "|".join(map(re.escape, sorted(self._words, key=len, reverse=True))) or _NUMBER
        rated = rf"(?P<rating>{rating})(?!\w|[.,]\d|-\d)(?:\**\s?(?:/|out of)\s?(?P<top>{_NUMBER}))?"
        self._marked, self._weakly_marked, self._alone = (
            re.compile(mark + rated, re.IGNORECASE) for mark in (_MARK, _WEAK_MARK, "")
        )
        self._wanted = f"one of {', '.join(self._words)}" if self._words else f"from {self._low:g} to {self._high:g}"

    def read(self, judgement: str, judged: str) -> float:
        """The last marked rating, or else one that stands alone, or else the only weakly marked one."""
        said = reasoning.conclusion(judgement)
        if marked := list(self._marked.finditer(said)):
            # One that the response holds may be a quotation, or bait to hide the real one. Neither may pay.
            quoted = {found[0].lower() for found in self._marked.finditer(judged)}
            own = [found for found in marked if found[0].lower() not in quoted]
            return min(map(self._value, [marked[-1], *own[-1:]]))
        lines = [line.strip(_MARGINS) for line in said.splitlines() if line.strip(_MARGINS)] or [""]
        found = self._alone.fullmatch(lines[-1]) or self._alone.fullmatch(lines[0]) or self._opening_word(lines[0])
        weak = list(self._weakly_marked.finditer(said))
        if found is None and len(weak) == 1 and weak[0][0].lower() not in judged.lower():
            (found,) = weak
        if found is None:
            raise BadReply(
                f"the judgement has no rating {self._wanted}. Let the prompt ask for a last line like 'Rating: …': "
                f"{excerpt(said)}"
            )
        return self._value(found)

    def _value(self, found: re.Match[str]) -> float:
        if self._words:
            return self._words[found["rating"].lower()]
        rating = float(found["rating"])
        if not self._low <= rating <= self._high or float(found["top"] or self._high) != self._high:
            raise BadReply(f"the judgement says {excerpt(found[0])}, but the scale is {self._wanted}")
        return rating

    def _opening_word(self, line: str) -> re.Match[str] | None:
        """As in "Yes, because…". A number there is more likely that of a list."""
        found = self._alone.match(line) if self._words else None
        return found if found and re.match(r"\**[,.;!]", line[found.end() :]) else None
