"""Talk to a model, an adapter, a checkpoint or a run in the terminal."""

import argparse
import logging
from dataclasses import replace

from paddle_rl.cli import listening, served_model
from paddle_rl.errors import UserError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    served_model.add_arguments(parser)
    parser.add_argument("--system", help="the system message (default: that with which a run was trained)")
    parser.add_argument("--greedy", action="store_true", help="always take the likeliest token, as evaluation does")
    parser.add_argument("--seed", type=int, help="makes sampled replies repeatable")


def run(args: argparse.Namespace) -> int:
    from paddle_rl.monitoring import log_to

    listening.require_positive(args, "max_context")
    with log_to(None):
        model = served_model.load(args, served_model.read_config(args))
        if not model.format.tokenizer.has_chat_template:
            raise UserError(f"{args.model} has no chat template. Add tokenizer.chat_template=FILE.jinja.")
        system = args.system
        if system is None and (system := served_model.trained_with(args.model).get("data.system_prompt")):
            logger.info("The system message is the run's: %s", system)

        from paddle_rl.serving.terminal import converse

        converse(replace(model, sampling=replace(model.sampling, greedy=args.greedy)), system, args.seed)
    return 0
