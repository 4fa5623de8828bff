"""Chosen and rejected answers, as a reward model reads them."""

import logging
from functools import cache, lru_cache, partial

import numpy as np

from paddle_rl.config.data import Kind
from paddle_rl.data.columns import Content
from paddle_rl.data.prompt_format import Example
from paddle_rl.data.rendering import Renderer
from paddle_rl.errors import RowError, UserError
from paddle_rl.records import Answer, Ints, Prompt
from paddle_rl.text import think_blocks
from paddle_rl.text.conversation import Chat, Conversation
from paddle_rl.text.substrings import after_last, before_first
from paddle_rl.text.template_probe import SAID
from paddle_rl.text.tokenizer import Tokenizer, shared_length, shared_start

logger = logging.getLogger(__name__)


def scored_text(tokenizer: Tokenizer, prompt: Content, response: str) -> str:
    """A conversation as a reward model reads it, in its training and in use alike."""
    try:
        return _scored_text(_chat_of(tokenizer), prompt, response)
    except RowError as error:
        raise UserError(f"The reward model cannot read a conversation: {error}") from None


@lru_cache(maxsize=8)
def _chat_of(tokenizer: Tokenizer) -> Chat:
    return Chat(tokenizer, cache(partial(logger.warning, "For the reward model, %s")))  # each warning once


def _scored_text(chat: Chat, prompt: Content, response: str) -> str:
    if not chat.tokenizer.has_chat_template:
        if not isinstance(prompt, str):
            prompt = "".join(f"{message['content']}\n" for message in prompt)
        return prompt + response
    if isinstance(prompt, str) and _is_rendered(chat, prompt):
        # As in PaddleNLP's data and in requests to the server: only the turn's end is missing.
        if think_blocks.opens_block(response):
            text, _ = think_blocks.with_prefill(prompt, response)
        else:
            text = prompt + response
        return text + after_last(_scored_text(chat, "?", SAID), SAID)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return Conversation(chat, [*messages, {"role": "assistant", "content": response}], {}).whole()


def _is_rendered(chat: Chat, prompt: str) -> bool:
    return any(marker in prompt for marker in chat.tokenizer.markers)


class PairRenderer(Renderer):
    kind: Kind = "pairs"
    limit_key = "max_example_tokens"

    def is_overlong(self, example: Example) -> bool:
        return any(
            self._may_be_overlong(text) and len(self._ids(example, text)) > self.limit for text in self._texts(example)
        )

    def prompt(self, example: Example, level: str | None) -> Prompt | None:
        """Renders a pair. None if it is too long, or if truncation leaves the two the same."""
        sequences = [self._ids(example, text) for text in self._texts(example)]
        chosen, rejected = (ids[: self.limit] for ids in sequences)
        if (longest := max(map(len, sequences))) > self.limit:
            self._refuse_overlong(longest)
            if self._config.overlong == "drop" or np.array_equal(chosen, rejected):
                return None
        start = shared_length(chosen, rejected)
        if not start:
            raise no_common_prompt()
        answers = tuple(Answer(ids[start:], np.ones(len(ids) - start, bool)) for ids in (chosen, rejected))
        content = self._content(example)
        text = self._tokenizer.decode(chosen[:start], keep_special=True)
        prefill = ""  # what the two replies have in common at their start
        if example.content:
            asked = shared_start(text, before_first(self._scored(example, SAID), SAID))
            prefill = text[len(asked) :]
        return Prompt(chosen[:start], text, content, prefill, level=level, columns=example.columns, answers=answers)

    def _texts(self, example: Example) -> list[str]:
        chosen, rejected = (self._scored(example, answer) for answer in example.answers)
        if chosen == rejected:
            raise same_answers(example)
        if chosen[:1] != rejected[:1] and not self._tokenizer.bos:
            raise no_common_prompt()
        return [chosen, rejected]

    def _scored(self, example: Example, answer: Content) -> str:
        """The example's prompt with one answer, as the reward model reads it."""
        content = self._content(example)
        if not content and self._config.system_prompt is not None:
            raise RowError("this is plain text without a prompt, so data.system_prompt has no place. Remove it.")
        if isinstance(answer, str):
            if not content:
                return answer
            if not self._is_chat(example, content):
                return _scored_text(self.chat, self._plain_text(example, str(content)), answer)
            answer = [{"role": "assistant", "content": example.prefill + answer}]
        opening = self._messages(example, content) if content else []
        *history, last = [*opening, *answer]
        if self._tokenizer.has_chat_template:
            return self._conversation(example, [*history, last]).whole()
        if "tool_calls" in last:
            self.notes.add("there is no chat template, so tool calls are left out. Set tokenizer.chat_template.")
        return _scored_text(self.chat, history, think_blocks.text_with_reasoning(last))

    def _ids(self, example: Example, text: str) -> Ints:
        templated = bool(example.content) and self._tokenizer.has_chat_template
        return self._tokenizer.encode(text, add_special_tokens=not templated)


def same_answers(example: Example) -> RowError:
    if example.answers[0] == example.answers[1]:
        return RowError("chosen and rejected are the same. Mend or remove the row.")
    return RowError(
        "chosen and rejected are the same once rendered, because they differ only in what the chat template drops, "
        "such as reasoning. Set tokenizer.chat_template to one that keeps it."
    )


def no_common_prompt() -> RowError:
    return RowError("chosen and rejected do not begin alike, so they answer no common prompt. Add one.")
