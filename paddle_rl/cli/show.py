"""Print rows as the model will see them, with the trained tokens marked, or a run's episodes. No weights are loaded."""

import argparse
import logging
import os
import sys
from collections.abc import Iterator
from itertools import chain, groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import paddle_rl
from paddle_rl.errors import UserError

if TYPE_CHECKING:
    from paddle_rl.config.schema import Config
    from paddle_rl.data.prompts import Prompts
    from paddle_rl.data.showing import Shown
    from paddle_rl.records import Prompt

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a YAML or JSON file, a packaged recipe, or a run's folder or .jsonl file")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value", help="settings to change; values are YAML")
    parser.add_argument("--rows", type=int, default=10, metavar="N", help="the first N rows (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="one object for each sequence: text, trained and label")


def run(args: argparse.Namespace) -> int:
    if args.rows < 1:
        raise UserError("--rows must be above 0.")

    from paddle_rl.monitoring import log_to
    from paddle_rl.monitoring.files import to_line

    coloured = sys.stdout.isatty() and "NO_COLOR" not in os.environ
    if _is_records(Path(args.config)):
        _show_episodes(Path(args.config), args, coloured=coloured)
        return 0
    with log_to(None):
        for stage, config in _configs(args):
            for shown in _sequences(config, args.rows):
                if args.json:
                    fields = shown.to_json()
                    if stage:
                        fields["stage"] = stage
                    sys.stdout.buffer.write(to_line(fields))
                else:
                    _write(_as_text(shown, stage, coloured=coloured))
            sys.stdout.flush()
    return 0


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding or "utf-8", "backslashreplace"))


def _is_records(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl" or (path / "config.yaml").is_file()


def _show_episodes(path: Path, args: argparse.Namespace, *, coloured: bool) -> None:
    """The first ones of the last step."""
    from paddle_rl.data.showing import shown_episode
    from paddle_rl.monitoring.files import read_rows, to_line

    if args.overrides:
        raise UserError(f"{path} holds records, so there is no setting to change. Remove '{args.overrides[0]}'.")
    file = path / "samples.jsonl" if path.is_dir() else path
    rows: list[dict[str, Any]] = []
    for _, of_step in groupby((row for row in read_rows(file) if "response" in row), lambda row: row.get("step")):
        rows = list(islice(of_step, args.rows))
    if not rows:
        raise UserError(f"{file} holds no episodes. Name a run's or a stage's folder, or a file in its 'eval' folder.")
    for shown in map(shown_episode, rows):
        if args.json:
            sys.stdout.buffer.write(to_line(shown.to_json()))
        else:
            _write(_as_text(shown, "", coloured=coloured))
    sys.stdout.flush()


def _as_text(shown: "Shown", stage: str, *, coloured: bool) -> str:
    """A title, the sequence with its trained parts in double brackets, and its label."""
    from paddle_rl.monitoring.terminal import printable

    marked = "\x1b[32m[[{}]]\x1b[0m" if coloured else "[[{}]]"
    body = ""
    for stretch in shown.stretches:
        text = printable(stretch.text)
        body += marked.format(text) if stretch.trained else text
    title = f"{stage}, {shown.title}" if stage else shown.title
    label = "" if shown.label is None else f"label: {printable(shown.label)}\n"
    return f"--- {title}\n{body}\n{label}\n"


def _configs(args: argparse.Namespace) -> "Iterator[tuple[str, Config]]":
    """Each config that has rows to show, after the name of its stage. Outside a pipeline that name is empty."""
    from paddle_rl.device import import_paddle

    config = paddle_rl.load_config(args.config, args.overrides)
    import_paddle()  # before anything imports it with its verbose logging
    from paddle_rl.run.stages import awaits_data, with_stand_ins

    if isinstance(config, paddle_rl.Config):
        yield "", config
        return
    for stage in config.stages:
        if awaits_data(stage.config, config):
            logger.info("Stage %s trains on what an earlier stage writes, so it has no rows yet.", stage.name)
        else:
            yield stage.name, with_stand_ins(stage.config, config)


def _sequences(config: "Config", rows: int) -> "Iterator[Shown]":
    from paddle_rl.data import load_prompts
    from paddle_rl.data.showing import shown
    from paddle_rl.training.inputs import Inputs
    from paddle_rl.training.plan import load_tokenizer

    training = config.takes_steps

    def first_rows(prompts: "Prompts") -> "list[Prompt]":
        return list(islice(prompts.train.in_order() if training else chain(*prompts.eval.values()), rows))

    try:
        with Inputs(config) as inputs:
            tokenizer = inputs.tokenizer
            if any(agent.program for agent in config.all_agents.values()):
                logger.info("These are the rows as 'messages'. The model sees what the program makes of them.")
            examples = [inputs.agent_setup.preview(prompt) for prompt in first_rows(inputs.prompts)]
    except UserError as error:  # the rows may explain it, and an error of their own is raised again here
        tokenizer = load_tokenizer(config)
        examples = first_rows(
            load_prompts(config.data, tokenizer, config.seed, kind=config.data_kind, training=training)
        )
        logger.warning("A run would not start: %s", error)
    for number, prompt in enumerate(examples, 1):
        yield from shown(prompt, number, config.data_kind, tokenizer)
