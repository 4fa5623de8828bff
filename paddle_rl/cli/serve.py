"""Serve a model with OpenAI's API: chat completions with tools, completions, and the model list."""

import argparse
import signal
import sys

from paddle_rl.cli import listening, served_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    served_model.add_arguments(parser)
    listening.add_arguments(parser, 8000)
    parser.add_argument("--max-body-mb", type=float, default=4, help="largest request (default: %(default)s)")
    parser.add_argument(
        "--max-open-sequences", type=int, default=1024, help="running or waiting; more get 429 (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    from paddle_rl.monitoring import log_to
    from paddle_rl.rewards.http import read_token

    listening.require_positive(args, "max_context", "max_body_mb", "max_open_sequences")
    token = read_token(args.token_env, "--token-env")
    with log_to(None):
        config = served_model.read_config(args)
        listener, url = listening.listen(args)
        model = served_model.load(args, config)

        from paddle_rl.serving.server import Limits, Server

        rollout = config.rollout
        limits = Limits(
            model.max_context,
            rollout.max_new_tokens,
            rollout.usual_sequences,
            args.max_open_sequences,
            args.max_body_mb,
        )
        # Paddle reports SIGTERM as a crash, and a script's background job starts with SIGINT ignored.
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
        print(f"Serving {args.model} at {url}/v1")
        print(
            f"Limits: {limits.max_context} tokens of context, {limits.max_sequences} sequences at once and "
            f"{limits.max_open_sequences} open, {limits.max_body_mb:g} MB a request. Replies have up to "
            f"{limits.max_new_tokens} tokens unless the request sets max_tokens.",
            flush=True,
        )
        Server(model, limits, token).run(listener)
    return 1  # only a fault of the routes ends it without a signal
