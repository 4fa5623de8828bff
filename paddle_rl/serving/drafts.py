"""A reply while it is written: the part of it that later tokens can no longer change."""

import re
from collections.abc import Sequence

from paddle_rl.agents.contexts import Context
from paddle_rl.agents.replies import Reply
from paddle_rl.agents.transcript import ChatFormat
from paddle_rl.records import Ints, Message
from paddle_rl.text import think_blocks

_OPEN_TAG = re.compile(r"[<\[][^\s<>\[\]]{0,40}\Z")  # which may become a think tag or start a call
_TEXT_FIELDS = ("reasoning_content", "content")


def settled(text: str, stops: Sequence[str]) -> str:
    """Without half a character, or the start of a stop string, at its end."""
    text = text.rstrip("\ufffd")
    begun = (length for stop in stops for length in range(1, len(stop) + 1) if text.endswith(stop[:length]))
    return text[: len(text) - max(begun, default=0)]


def message_of(reply: Reply, chat_format: ChatFormat) -> Message:
    """Reasoning that has not ended goes where finished reasoning would."""
    if chat_format.separates_reasoning and think_blocks.opens_block(reply.message["content"]) and not reply.text:
        return {"role": "assistant", "content": "", "reasoning_content": think_blocks.inside(reply.reasoning).strip()}
    return reply.message


class Deltas:
    """Turns ever longer forms of a message into what is new in each."""

    def __init__(self) -> None:
        self._sent = dict.fromkeys(_TEXT_FIELDS, "")

    def of(self, message: Message, *, is_final: bool) -> dict[str, str]:
        delta = {}
        for field, sent in self._sent.items():
            text = message.get(field) or ""
            if text.startswith(sent):
                new = text[len(sent) :]
            elif text.startswith(sent.lstrip()):  # beside calls, text loses its margins
                new = text[len(sent.lstrip()) :]
            else:  # what was sent has turned out to be reasoning, which had no opening tag
                new = text if is_final else ""
            if new:
                delta[field] = new
                self._sent[field] += new
        return delta


def draft(chat_format: ChatFormat, context: Context, so_far: Ints, stops: Sequence[str]) -> Message:
    """Once the reply may have begun a call, it has no draft: calls can be told from text only at the end."""
    written = context.prefill + settled(chat_format.tokenizer.decode(so_far, keep_special=True), stops)
    written = _OPEN_TAG.sub("", written).rstrip()
    reply = chat_format.reader.read(written, [], "")
    if context.arguments.get("tools"):
        rest = written[len(reply.reasoning) :].strip()
        text, calls = chat_format.reader.parser(rest)
        if calls or text.strip() != rest or rest.startswith("{"):
            return {}
    message = chat_format.markers.defused(message_of(reply, chat_format))
    return {field: message.get(field, "").rstrip() for field in _TEXT_FIELDS}
