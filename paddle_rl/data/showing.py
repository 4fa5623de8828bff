"""Examples as text again, read back from the very ids and masks that are trained on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_rl.config.data import Kind
from paddle_rl.monitoring.conversations import speeches
from paddle_rl.monitoring.terminal import printable
from paddle_rl.records import Answer, Prompt
from paddle_rl.text.conversation import Stretch
from paddle_rl.text.tokenizer import Tokenizer, shared_start


@dataclass(frozen=True)
class Shown:
    title: str
    stretches: list[Stretch]
    label: str | None

    def to_json(self) -> dict[str, Any]:
        text = "".join(stretch.text for stretch in self.stretches)
        trained = [stretch.text for stretch in self.stretches if stretch.trained and stretch.text]
        return {"text": text, "trained": trained, "label": self.label}


def shown(prompt: Prompt, number: int, kind: Kind, tokenizer: Tokenizer) -> Iterator[Shown]:
    """Each sequence that a row is trained as."""
    if not prompt.answers:
        text = tokenizer.decode(prompt.token_ids, keep_special=True)
        yield Shown(f"row {number}, {len(prompt.token_ids)} tokens", [Stretch(text, False)], prompt.label)
    for place, answer in enumerate(prompt.answers):
        title = f"row {number}"
        stretches = _stretches(prompt, answer, tokenizer)
        if kind == "pairs":  # each reply counts as a whole, also where the two begin alike
            title += ", chosen" if place == 0 else ", rejected"
            text = "".join(stretch.text for stretch in stretches)
            start = len(prompt.text) - len(prompt.prefill)
            stretches = [Stretch(text[:start], False), Stretch(text[start:], True)]
        elif kind == "preferences":
            title += ", rejected" if answer.is_rejected else ", chosen"
        elif len(prompt.answers) > 1:
            title += f", sequence {place + 1} of {len(prompt.answers)}"
        tokens = len(prompt.token_ids) + len(answer.token_ids)
        yield Shown(f"{title}, {tokens} tokens", stretches, prompt.label)


def shown_episode(row: dict[str, Any]) -> Shown:
    """A row of samples.jsonl."""
    stretches = [Stretch(row.get("prompt", ""), False), Stretch(row["response"], True)]
    if "messages" in row:
        stretches = []
        for speech in speeches(row):
            stretches += [
                Stretch("\n" * bool(stretches) + f"{speech.speaker}: ", False),
                Stretch(speech.text, speech.is_sampled),
            ]
    notes = [f"{name} {row[name]}" for name in ("step", "group", "sample") if name in row]
    notes.append("unscored" if row.get("reward") is None else f"reward {row['reward']:.4g}")
    notes += [f"ended by {row['ending']}"] if "ending" in row else []
    return Shown(printable(", ".join(notes)), stretches, row.get("label"))


def _stretches(prompt: Prompt, answer: Answer, tokenizer: Tokenizer) -> list[Stretch]:
    ids = np.concatenate([prompt.token_ids, answer.token_ids])
    trained = np.concatenate([np.zeros(len(prompt.token_ids), bool), answer.train_mask])
    text = tokenizer.decode(ids, keep_special=True)
    mask_changes = np.flatnonzero(np.diff(trained)) + 1
    stretches, done = [], 0
    for end in [*mask_changes, len(ids)]:
        # Decoded from the start, because a token may hold half a character or a space that depends on its place.
        reached = len(shared_start(tokenizer.decode(ids[:end], keep_special=True), text))
        stretches.append(Stretch(text[done:reached], bool(trained[end - 1])))
        done = reached
    return stretches
