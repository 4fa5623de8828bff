"""Changes to the model's own tokenizer."""

from typing import Any

from pydantic import model_validator

from paddle_rl.config.section import Section


class TokenizerConfig(Section):
    """The actor's tokenizer and chat template. By default both are the model's own."""

    path: str | None = None
    """A hub name or folder from which to take the tokenizer instead."""
    revision: str | None = None
    """The branch, tag or commit of `path` on the hub."""
    chat_template: str | None = None
    """A Jinja file or text that replaces the model's chat template, or `none` to use no template."""
    template_arguments: dict[str, Any] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    special_tokens: list[str] = []
    """Strings to add as single tokens. Rewards see them in the response."""
    stop_tokens: list[str] = []
    """Tokens that end a response, besides those that the model declares."""

    @property
    def has_inline_template(self) -> bool:
        return "{{" in (self.chat_template or "")

    @model_validator(mode="after")
    def _check(self) -> "TokenizerConfig":
        if self.path is None:
            self.refuse_changed("revision", because="without 'path'")
        if self.chat_template == "none":
            self.refuse_changed("template_arguments", because="without a chat template")
        if "" in self.special_tokens:
            raise ValueError("'special_tokens' holds an empty string. Remove it.")
        return self
