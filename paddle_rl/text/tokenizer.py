"""Text to token ids and back."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken

from paddle_rl.config.tokenizer import TokenizerConfig
from paddle_rl.errors import UserError, did_you_mean
from paddle_rl.hub import resolve_model
from paddle_rl.records import Ints, Message
from paddle_rl.text import tokenizer_files as files
from paddle_rl.text.chat import ChatTemplate

# Other programs read these in place of tokenizer.json.
_COPIED_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json", *files.SENTENCEPIECE_FILES)
# Without these, nothing loads a multimodal export as the class that it declares.
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_PROBES = ("Ann's 12345 APPLES,  cost $6.70!\n\n\tx = f(y);\r\n", " e\u0301 ﬁ Ａ 你好，世界 🙂 ")


class Tokenizer:
    def __init__(self, model_folder: Path, folder: Path, config: TokenizerConfig) -> None:
        self._folder, self._model_folder = folder, model_folder
        self._settings = files.read_tokenizer_config(folder)
        self._backend = files.read_backend(folder, self._settings)
        # Not flagged as special, or decoding would hide them from the rewards that look for them.
        self._backend.add_tokens([AddedToken(text, normalized=False) for text in config.special_tokens])
        self._template = self._read_template(config)
        self._variables = {**files.named_tokens(self._settings), **config.template_arguments}
        self.date = datetime.now()  # what the template's `strftime_now` gives; a run keeps the one it began with
        self.stop_token_ids = self._find_stop_tokens(model_folder, config)
        self.taught_stop_tokens: set[str] = set()  # those that SFT teaches, at which the saved model stops too
        self.equivalent_stop_ids: frozenset[int] = frozenset()  # all of them, if a teacher's are not the model's own

    @classmethod
    def load(cls, folder: Path, config: TokenizerConfig | None = None) -> "Tokenizer":
        """The tokenizer of the model in `folder`, with the changes that `config` asks for."""
        config = config or TokenizerConfig()
        if config.path is None:
            return cls(Path(folder), Path(folder), config)
        own = resolve_model(config.path, key="tokenizer.path", revision=config.revision, weights=False)
        return cls(Path(folder), own, config)

    def also_stop_at(self, ids: frozenset[int]) -> None:
        if ids != self.stop_token_ids:
            self.stop_token_ids = self.equivalent_stop_ids = self.stop_token_ids | ids

    @cached_property
    def token_ids(self) -> dict[str, int]:
        return self._backend.get_vocab()

    @cached_property
    def vocab_size(self) -> int:
        """One more than the largest id. A model's embedding may have more rows."""
        return max(self._backend.get_vocab().values()) + 1

    @cached_property
    def vocabulary_digest(self) -> str:
        return hashlib.sha256(json.dumps(self._backend.get_vocab(), sort_keys=True).encode()).hexdigest()

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """The special tokens, longest first."""
        special = [token.content for token in self._backend.get_added_tokens_decoder().values() if token.special]
        return tuple(sorted(special, key=lambda text: (-len(text), text)))

    @cached_property
    def added_tokens(self) -> tuple[str, ...]:
        """All texts that are always one token, longest first."""
        added = [token.content for token in self._backend.get_added_tokens_decoder().values()]
        return tuple(sorted(added, key=lambda text: (-len(text), text)))

    @property
    def stop_tokens(self) -> frozenset[str]:
        return frozenset(filter(None, map(self._backend.id_to_token, self.stop_token_ids)))

    @cached_property
    def bos(self) -> str:
        """What the tokenizer puts before every text: a BOS token, or nothing."""
        encoding = self._backend.encode("a")
        leading = next((place for place, added in enumerate(encoding.special_tokens_mask) if not added), 0)
        return "".join(encoding.tokens[:leading])

    @cached_property
    def eos_token(self) -> str:
        """What ends a plain text; nothing if the model declares no stop token."""
        return self._settings.get("eos_token") or self.decode(sorted(self.stop_token_ids)[:1], keep_special=True)

    @property
    def pad_token(self) -> str:
        return self._settings.get("pad_token") or ""

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @property
    def template_variables(self) -> set[str]:
        return self._template.variables if self._template else set()

    def encode(self, text: str, *, add_special_tokens: bool) -> Ints:
        """The ids of a text. With `add_special_tokens`, one that begins with the BOS token gets no second one."""
        if add_special_tokens:
            text = text.removeprefix(self.bos)
        return np.array(self._backend.encode(text, add_special_tokens=add_special_tokens).ids, np.int64)

    def encode_prompt(self, text: str) -> Ints:
        """The ids of plain text that is to be continued: one BOS token if any is used, and no closing token."""
        encoding = self._backend.encode(text.removeprefix(self.bos))
        is_added = encoding.special_tokens_mask
        closing_tokens = is_added[::-1].index(0) if 0 in is_added else 0
        return np.array(encoding.ids[: len(is_added) - closing_tokens], np.int64)

    def decode(self, ids: Sequence[int] | Ints, *, keep_special: bool = False) -> str:
        """The text of some ids. Those that the tokenizer does not know, as from a padded embedding, give none."""
        return self._backend.decode(np.asarray(ids, np.int64).tolist(), skip_special_tokens=not keep_special)

    def render_chat(
        self, messages: Sequence[Message], *, add_generation_prompt: bool, arguments: Mapping[str, Any] | None = None
    ) -> str:
        """Applies the chat template. The text holds its special tokens: encode it with `add_special_tokens=False`."""
        if self._template is None:
            raise UserError(
                "Chat messages need a chat template, and this tokenizer has none. "
                "Set tokenizer.chat_template to a Jinja file, or use an instruct model."
            )
        variables = {"strftime_now": self.date.strftime, **self._variables, **(arguments or {})}
        return self._template.render(messages, {**variables, "add_generation_prompt": add_generation_prompt})

    def identity(self) -> dict[str, str]:
        """Digests of what decides a text's ids, wherever the files lie and however they are spelled."""
        rules = json.loads(self._backend.to_str())
        # Probes stand for the rules around the vocabulary, whose JSON differs between releases of the library.
        probes = [self.encode(text, add_special_tokens=True).tolist() for text in _PROBES]
        merges = [one.split(" ") if isinstance(one, str) else one for one in rules["model"].get("merges", [])]
        parts = {
            "tokenizer": [self.vocabulary_digest, merges, probes, self.markers, files.named_tokens(self._settings)],
            "chat template": self._template and self._template.source.replace("\r\n", "\n").removesuffix("\n"),
            "stop tokens": sorted(self.stop_token_ids),
        }
        return {
            name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:12]
            for name, part in parts.items()
        }

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for source, names in (self._folder, _COPIED_FILES), (self._model_folder, _PROCESSOR_FILES):
            for name in names:
                if (source / name).is_file() and folder.resolve() != source.resolve():
                    shutil.copyfile(source / name, folder / name)
        (folder / "tokenizer.json").write_text(self._backend.to_str(), encoding="utf-8")
        settings = {name: value for name, value in self._settings.items() if name not in ("chat_template", "auto_map")}
        # A family's own class may rebuild the tokenizer by its own rules; this one reads tokenizer.json as it is.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        settings["added_tokens_decoder"] = {
            str(index): token.__getstate__() for index, token in self._backend.get_added_tokens_decoder().items()
        }
        if self._template is not None:
            settings["chat_template"] = self._template.source
        files.write_indented_json(folder / "tokenizer_config.json", settings)
        generation = files.read_optional_json(self._model_folder / "generation_config.json")
        stop_ids = self.stop_token_ids | set(map(self._backend.token_to_id, self.taught_stop_tokens))
        if set(np.ravel(generation.get("eos_token_id", [])).tolist()) != stop_ids:
            generation["eos_token_id"] = sorted(stop_ids)  # so that others stop where training did
            generation.pop("_from_model_config", None)
        files.write_indented_json(folder / "generation_config.json", generation)

    def _read_template(self, config: TokenizerConfig) -> ChatTemplate | None:
        if config.chat_template == "none":
            return None
        if config.chat_template is None:
            origin, source = self._folder, files.read_chat_template(self._folder, self._settings)
        elif config.has_inline_template:
            origin, source = Path("tokenizer.chat_template"), config.chat_template
        elif (origin := Path(config.chat_template).expanduser()).is_file():
            if origin.suffix == ".json":
                source = files.read_optional_json(origin).get("chat_template")
            else:
                source = files.read_text(origin)
            if not isinstance(source, str) or "messages" not in source:
                raise UserError(f"tokenizer.chat_template: {origin} holds no Jinja template that reads 'messages'.")
        else:
            raise UserError(f"tokenizer.chat_template: there is no file '{origin}'. Name a Jinja file, or 'none'.")
        template = ChatTemplate(source, str(origin)) if source else None
        known = template.variables if template else set()
        if unread := config.template_arguments.keys() - known:
            name = unread.pop()
            raise UserError(
                f"tokenizer.template_arguments: '{name}' has no effect, because the chat template does not read it."
                + (did_you_mean(name, known) or " Remove it.")
            )
        return template

    def _find_stop_tokens(self, model_folder: Path, config: TokenizerConfig) -> frozenset[int]:
        ids: list[int | None] = []
        for name in "config.json", "generation_config.json":
            settings = files.read_optional_json(model_folder / name)
            for level in settings, settings.get("text_config"):
                if isinstance(level, dict):
                    ids += np.ravel(level.get("eos_token_id", [])).tolist()
        if eos := self._settings.get("eos_token"):
            ids.append(self._backend.token_to_id(eos))
        for text in config.stop_tokens:
            stop_id = self._backend.token_to_id(text)
            if stop_id is None:
                raise UserError(
                    f"tokenizer.stop_tokens: '{text}' is not a token.{did_you_mean(text, self.markers)} "
                    "Other text goes in rollout.stop."
                )
            ids.append(stop_id)
        return frozenset(index for index in ids if index is not None and index >= 0)


def shared_length(first: Ints, second: Ints) -> int:
    """How many ids the two have in common at their start."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (character by character is what is wanted)
