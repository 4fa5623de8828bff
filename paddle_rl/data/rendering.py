"""From an example to a prompt: system prompt, chat template, prefill, token ids and the length limit."""

import copy
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from paddle_rl.config.data import DataConfig, Kind
from paddle_rl.data.columns import Content
from paddle_rl.data.prompt_format import Example
from paddle_rl.errors import RowError, UserError
from paddle_rl.records import Ints, Message, Prompt
from paddle_rl.text import think_blocks
from paddle_rl.text.conversation import Chat, Conversation
from paddle_rl.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_SHORTEST_CUT = 32  # characters; room for the role's name that follows a marker
_UNSEEN_TOKENS = 4  # a BOS token and word-start marks, which no byte of the text stands for


class Overlong(RowError):
    """A row is too long, and `overlong: error` asks for a refusal."""


class _PromptText(NamedTuple):
    text: str
    prefill: str  # the end of `text` that starts the reply
    is_chat: bool  # whether the chat template made it


class Renderer:
    """Turns the examples of a set of prompts into token ids."""

    kind: Kind = "prompts"
    limit_key = "max_prompt_tokens"

    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        if config.chat and not tokenizer.has_chat_template:
            raise UserError("data.chat is true, but there is no chat template. Set tokenizer.chat_template to a file.")
        self._config = config
        self._tokenizer = tokenizer
        any_marker = "|".join(map(re.escape, tokenizer.markers)) or "(?!)"  # without any, nothing matches
        self._markers = re.compile(f"({any_marker})")
        self._warned_of_bos = False
        self.limit: int = getattr(config, self.limit_key)
        self.notes: set[str] = set()  # about the rows just rendered, for the caller to report with their place
        self.chat = Chat(tokenizer, self.notes.add)

    def with_config(self, config: DataConfig) -> "Renderer":
        """For a source with settings of its own. Notes and what is known of the chat template stay shared."""
        other = copy.copy(self)
        other._config, other.limit = config, getattr(config, self.limit_key)
        return other

    def without_needless_history(self, example: Example) -> Example:
        """Drops the earlier turns that the messages hold already, or that have no place in plain text."""
        content, around = example.content, example.context
        if not around.history:
            return example
        if isinstance(content, list):
            turns = [content, *(answer for answer in example.answers if isinstance(answer, list))]
            said = [one["content"] for messages in turns for one in messages if one["role"] != "system"]
            if said[: len(around.history)] != [one["content"] for one in around.history]:
                return example
            return replace(example, context=replace(around, history=()))
        if content and self._is_chat(example, content):
            return example
        self.notes.add("the prompt is plain text, so earlier turns are left out. See data.chat and the chat template.")
        mask = around.mask[-1:] if isinstance(around.mask, Sequence) else around.mask
        return replace(example, context=replace(around, history=(), mask=mask))

    def is_overlong(self, example: Example) -> bool:
        """Whether the example is above the limit. Raises if it cannot be rendered."""
        text, _, is_chat = self._text(example, self._content(example))
        return self._may_be_overlong(text) and len(self._encode(text, is_chat)) > self.limit

    def _may_be_overlong(self, text: str) -> bool:
        """A token is at least a byte, so most texts are known to fit without being tokenised."""
        return len(text.encode()) + _UNSEEN_TOKENS > self.limit

    def prompt(self, example: Example, level: str | None) -> Prompt | None:
        """Renders an example. None if it is too long, even after truncation where that is allowed."""
        content = self._content(example)
        prompt = self._prompt(example, content, level)
        if len(prompt.token_ids) <= self.limit:
            return prompt
        self._refuse_overlong(len(prompt.token_ids))
        if self._config.overlong == "drop":
            return None
        fitting = None  # the longest cut that fits, found by bisection
        low, high = _SHORTEST_CUT, len(prompt.text)
        while low <= high:
            characters = (low + high) // 2
            shorter = self._prompt(example, self._shorten(content, characters), level)
            if len(shorter.token_ids) <= self.limit:
                fitting, low = shorter, characters + 1
            else:
                high = characters - 1
        return fitting

    def _refuse_overlong(self, tokens: int) -> None:
        if self._config.overlong == "error":
            raise Overlong(
                f"the row has {tokens} tokens, and data.{self.limit_key} is {self.limit}. "
                "Raise it, or set data.overlong to drop or truncate."
            )

    def _system(self, example: Example) -> str | None:
        return example.context.system or self._config.system_prompt

    def _content(self, example: Example) -> Content:
        """The prompt as text, or as messages with the system message and any earlier turns."""
        content, history = example.content, example.context.history
        if isinstance(content, str) and not history:
            if self._config.system_prompt is not None and self._has_markers(content):
                raise RowError("the prompt has its own chat markers, so data.system_prompt has no place. Remove it.")
            return content
        if self._config.chat is False:
            raise RowError("the prompt is a list of chat messages, but data.chat is false. Remove data.chat.")
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        opening = list(takewhile(lambda message: message["role"] == "system", messages))
        messages = [*opening, *history, *messages[len(opening) :]]
        if messages[0]["role"] != "system":
            return self._with_system(example, messages)
        if example.context.system and example.context.system.strip() not in messages[0]["content"]:
            self.notes.add("the messages have a system message of their own, so the system column is left out.")
        return messages

    def _with_system(self, example: Example, messages: list[Message]) -> list[Message]:
        system = self._system(example)
        return messages if system is None else [{"role": "system", "content": system}, *messages]

    def _has_markers(self, text: str) -> bool:
        return self._config.chat is not True and self._markers.match(text.lstrip()) is not None

    def _is_chat(self, example: Example, content: Content) -> bool:
        if not isinstance(content, str) or self._config.chat is not None:
            return self._config.chat is not False
        if not self._tokenizer.has_chat_template or self._has_markers(content):
            return False
        if example.preformatted and isinstance(example.columns.get("src"), list) and not self._markers.search(content):
            self.notes.add(
                "'src' is taken as plain text, as in PaddleNLP. Set data.chat=true to apply the chat template, as "
                "ERNIEKit does, or data.chat=false to confirm this."
            )
        return not example.preformatted

    def _messages(self, example: Example, content: Content) -> list[Message]:
        if isinstance(content, str):
            return self._with_system(example, [{"role": "user", "content": content}])
        return content

    def _conversation(self, example: Example, messages: Sequence[Message]) -> Conversation:
        return Conversation(self.chat, messages, example.context.arguments)

    def _text(self, example: Example, content: Content) -> _PromptText:
        prefill = self._config.prefill
        if not self._is_chat(example, content):
            text = self._plain_text(example, str(content))
            if think_blocks.opens_block(prefill):
                text, prefill = think_blocks.with_prefill(text, prefill)
            else:
                text += prefill
            return _PromptText(text, prefill, is_chat=False)
        conversation = self._conversation(example, self._messages(example, content))
        if example.prefill:
            text, prefill = conversation.continued(example.prefill + prefill)
        else:
            text, prefill = think_blocks.with_prefill(conversation.prompt(), prefill)
        self._check_bos(text)
        return _PromptText(text, prefill, is_chat=True)

    def _plain_text(self, example: Example, content: str) -> str:
        if example.context.arguments:
            self.notes.add("the prompt is plain text, so its tools and template arguments are left out. See data.chat.")
        system = self._system(example)
        if system and self._has_markers(content):
            if system.strip() not in content:
                self.notes.add("the prompt has its own chat markers, so the system column is left out.")
            return content
        return f"{system}\n\n{content}" if system else content

    def _check_bos(self, text: str) -> None:
        if not text.startswith(self._tokenizer.bos) and not self._warned_of_bos:
            self._warned_of_bos = True
            logger.warning(
                "The tokenizer begins plain text with %s and the chat template does not. As in transformers, the "
                "template decides; if the model needs the token, begin the template with {{ bos_token }}.",
                self._tokenizer.bos,
            )

    def _encode(self, text: str, chat: bool) -> Ints:
        return self._tokenizer.encode(text, add_special_tokens=False) if chat else self._tokenizer.encode_prompt(text)

    def _prompt(self, example: Example, content: Content, level: str | None) -> Prompt:
        text, prefill, chat = self._text(example, content)
        ids = self._encode(text, chat)
        if not len(ids):
            raise RowError("the prompt gives no tokens. Fill it in, or remove the row.")
        return Prompt(
            ids,
            text=text,
            content=content,
            prefill=prefill,
            label=example.label,
            level=level,
            columns=example.columns,
            messages=self._messages(example, content) if chat else [],
            template_arguments=example.context.arguments if chat else {},
        )

    def _shorten(self, content: Content, characters: int) -> Content:
        """Cuts the middle out of each stretch between markers that is longer than `characters`."""

        def cut(text: str) -> str:
            pieces = self._markers.split(text)
            for place in range(0, len(pieces), 2):
                if len(piece := pieces[place]) > characters:
                    pieces[place] = piece[: characters - characters // 2] + piece[-(characters // 2) :]
            return "".join(pieces)

        if isinstance(content, str):
            return cut(content)
        return [{**message, "content": cut(message["content"])} for message in content]
