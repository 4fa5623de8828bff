"""Print a config of PaddleNLP, TRL or verl as native YAML."""

import argparse
import sys

from paddle_rl.errors import UserError

ACCEPTS_OPTIONS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", help="their YAML or JSON file, if there is one")
    parser.add_argument(
        "options",
        nargs="*",
        metavar="--key value",
        help="their options, or key.path=value overrides; for TRL also method=rl, sft or dpo",
    )
    parser.add_argument("--ranks", metavar="N", help="the size of the job, on which batches and sharding may depend")


def run(args: argparse.Namespace) -> int:
    from paddle_rl.config.files import convert_config
    from paddle_rl.monitoring import log_to

    # Everything after the config arrives unparsed, since most of it is the other tool's.
    own = argparse.ArgumentParser(prog="paddle-rl convert", allow_abbrev=False)
    own.add_argument("--ranks", type=int)
    known, options = own.parse_known_args(args.options)
    if known.ranks is not None and known.ranks < 1:
        raise UserError("--ranks must be at least 1.")
    with log_to(None):
        text = convert_config(args.config or {}, options, known.ranks)
    sys.stdout.buffer.write(text.encode())  # a config is UTF-8 under any locale
    return 0
