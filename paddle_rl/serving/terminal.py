"""A conversation in the terminal."""

import itertools
import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress

from paddle_rl.engine import Request
from paddle_rl.errors import RowError
from paddle_rl.monitoring.terminal import printable
from paddle_rl.records import Message
from paddle_rl.serving.drafts import Deltas, draft, message_of
from paddle_rl.serving.model import ServedModel

_HELP = (
    "/reset forgets the conversation, and /exit or Ctrl-D leaves. End a line with \\ to go on. Ctrl-C stops a reply."
)


def converse(model: ServedModel, system: str | None, seed: int | None) -> None:
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    messages, seed = list(opening), secrets.randbits(63) if seed is None else seed
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (which gives `input` its editing keys)
        _note(_HELP)
    for text in itertools.takewhile(lambda text: text.lower() not in ("/exit", "/quit"), _typed()):
        if text.lower() == "/reset":
            messages = list(opening)
            continue
        asked = [*messages, {"role": "user", "content": text}]
        try:
            messages = [*asked, _reply(model, asked, seed)]
        except RowError as error:
            _note(f"{error} /reset starts afresh.")
        except KeyboardInterrupt:
            model.engine.release()  # it may have come in the middle of a step
            _note("\nStopped. That question and its reply are forgotten.")


def _typed() -> Iterator[str]:
    prompts = ("> ", "  ") if sys.stdin.isatty() else ("", "")
    with suppress(EOFError):
        while True:
            text = input(prompts[0])
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{input(prompts[1])}"
            if text.strip():
                yield text.strip()


def _reply(model: ServedModel, messages: list[Message], seed: int) -> Message:
    """Prints the reply as it is written."""
    context, engine, deltas = model.context(messages, {}), model.engine, Deltas()
    sampling = model.within_context(model.sampling, len(context.token_ids), is_demanded=False)
    request = Request(context.token_ids, sampling, (seed, len(messages)))
    shown: set[str] = set()

    def show(message: Message, *, is_final: bool) -> None:
        for field, text in deltas.of(message, is_final=is_final).items():
            after_reasoning = field not in shown and bool(shown)
            print("\n\n" * after_reasoning + printable(text), end="", flush=True)
            shown.add(field)

    engine.add(request)
    while (completion := engine.step().get(request)) is None:
        show(draft(model.format, context, engine.responses()[request], sampling.stop), is_final=False)
    message = message_of(model.format.read(context, completion, ""), model.format)
    show(message, is_final=True)
    print(flush=True)
    if completion.finish == "length":
        _note(f"Cut off at {sampling.max_new_tokens} tokens (rollout.max_new_tokens).")
    return message


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
