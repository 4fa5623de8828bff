"""The `paddle-rl` command."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from paddle_rl.errors import PaddleRLError
from paddle_rl.user_code import code_held

COMMANDS = (
    *("train", "eval", "chat", "serve", "check", "show", "score"),
    *("selftest", "convert", "export", "report", "serve-reward"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    parsed = _parse(list(sys.argv[1:] if arguments is None else arguments))
    try:
        with code_held():
            return parsed.run(parsed)
    except PaddleRLError as error:
        _show(str(error))
        return error.exit_status
    except KeyboardInterrupt:
        _show("Interrupted.")
        return 130


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="paddle-rl", description="RLHF for PaddlePaddle.", allow_abbrev=False)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    with_options = set()
    for name in COMMANDS:
        module = import_module(f"paddle_rl.cli.{name.replace('-', '_')}")
        summary = (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run, options=[])
        if getattr(module, "ACCEPTS_OPTIONS", False):
            with_options.add(name)
    # Another tool's options follow the config, or stand in for it, and only the command knows them.
    if arguments and arguments[0] in with_options and not {"-h", "--help"} & set(arguments):
        first = arguments[1] if len(arguments) > 1 else "-"
        names_config = not first.startswith("-") and ("=" not in first or os.path.exists(first))
        first_option = 2 if names_config else 1
        parsed = parser.parse_args(arguments[:first_option])
        parsed.options = arguments[first_option:]
        return parsed
    parsed, rest = parser.parse_known_args(arguments)
    if rest and (not hasattr(parsed, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse loses the overrides that follow an option
        parsed.overrides += rest
    return parsed


def _show(message: str) -> None:
    """Prints an error. Under the launcher every rank has it, so the first on each node prints and the others wait."""
    if os.environ.get("PADDLE_RANK_IN_NODE", "0") != "0":
        time.sleep(3)
        return
    printable = "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in message)
    print(printable, file=sys.stderr, flush=True)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(version("paddle-rl"))
        parser.exit()
