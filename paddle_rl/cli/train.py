"""Train a model, or continue a run from its newest checkpoint."""

import argparse
from pathlib import Path

import paddle_rl
from paddle_rl.text.substrings import before_last

ACCEPTS_OPTIONS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", help="a YAML or JSON file, ours or another tool's, or a packaged recipe")
    parser.add_argument(
        "options",
        nargs="*",
        metavar="key.path=value",
        help="settings to change; values are YAML. The options of PaddleNLP, TRL and verl work too",
    )


def run(args: argparse.Namespace) -> int:
    from paddle_rl.config.files import config_from, read_settings
    from paddle_rl.monitoring import log_to
    from paddle_rl.run.input_files import protect_config_files

    with log_to(None):
        settings, origins, name = read_settings(args.config or {}, args.options)
        files = {Path(before_last(origin, ", line ")) for origin in origins.values() if ", line " in origin}
        config = config_from(settings, origins, name)
        protect_config_files(config, files)
        paddle_rl.Trainer(config).train()
    return 0
