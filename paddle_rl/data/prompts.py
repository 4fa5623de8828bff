"""Load the `data` section: the training stream and the evaluation sets."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from paddle_rl.config.data import DataConfig, Kind
from paddle_rl.data.dataset import Dataset, Rewards
from paddle_rl.data.demonstrations import DemonstrationRenderer
from paddle_rl.data.first_version import is_read_otherwise
from paddle_rl.data.levels import split_by_level
from paddle_rl.data.pairs import PairRenderer
from paddle_rl.data.preferences import PreferenceRenderer
from paddle_rl.data.rendering import Renderer
from paddle_rl.data.skipped import SkippedRows
from paddle_rl.data.stream import PromptStream
from paddle_rl.errors import UserError
from paddle_rl.monitoring.diagnosis import diagnose_leak
from paddle_rl.records import Ints, Prompt
from paddle_rl.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# Tokenising a million prompts takes minutes, so a large set is measured on a sample and filtered as it is drawn.
_MEASURE_ALL_UP_TO = 20_000
_SAMPLE = 2_000
_RENDERERS = {one.kind: one for one in (Renderer, DemonstrationRenderer, PairRenderer, PreferenceRenderer)}


@dataclass(frozen=True)
class Prompts:
    train: PromptStream
    eval: dict[str, Sequence[Prompt]]  # a single unnamed set has the key ""
    fingerprint: str  # of the training rows' content
    leaked: dict[str, int]  # for the evaluation sets that have any, the prompts that are also trained on
    read_otherwise_in_version_1: bool = False  # so the fingerprint in such a checkpoint says nothing


def load_prompts(
    config: DataConfig,
    tokenizer: Tokenizer,
    seed: int,
    *,
    kind: Kind = "prompts",
    training: bool = True,
    rewards: Rewards | None = None,
    eval_rewards: Rewards | None = None,
) -> Prompts:
    """Reads and checks the training and evaluation data. Without `training`, the stream is empty.

    Demonstrations and pairs come with their `answers`. Rows that their rewards could never score are skipped.
    """
    renderer = _RENDERERS[kind](config, tokenizer)
    stream = PromptStream(None, {}, size=0, seed=seed, shuffle=False)
    fingerprint = ""
    trained_questions = np.zeros(0, np.int64)
    read_otherwise = False
    sets = {}  # by name, the data and its rows to evaluate on
    if config.train and (training or config.holdout is not None):
        train = Dataset(config.train, "data.train", "train", config, renderer, rewards)
        rows = train.rows
        read_otherwise = any(map(is_read_otherwise, train.row_formats))
        if config.holdout is not None:
            rows, held_out = _hold_out(train, config.holdout)
            name = "holdout" if config.eval else ""
            sets[name] = train.scored_by(eval_rewards), held_out
        trained_questions = train.questions[rows]
        if training:
            stream, fingerprint = _training_stream(train, train.items_of(rows), config, seed)
            tokenizer.taught_stop_tokens = renderer.chat.ends.taught & set(tokenizer.added_tokens)
            _report_stop_tokens(tokenizer)
    for name, sources in config.eval.items():
        data = Dataset(sources, f"data.eval.{name}".rstrip("."), "eval", config, renderer, eval_rewards)
        sets[name] = data, data.rows
    evaluation: dict[str, Sequence[Prompt]] = {}
    leaked = {}
    for name, (data, rows) in sets.items():
        prompts = _evaluation_prompts(data, data.items_of(rows), config)
        evaluation[name] = list(prompts.values())
        questions = data.questions[data.rows_of(np.array(list(prompts)))]
        if count := int(np.isin(questions, trained_questions).sum()):
            leaked[name] = count
            logger.warning("%s", diagnose_leak(name, count))
    return Prompts(stream, evaluation, fingerprint, leaked, read_otherwise)


def _report_stop_tokens(tokenizer: Tokenizer) -> None:
    if new := sorted(tokenizer.taught_stop_tokens - tokenizer.stop_tokens):
        logger.info("Replies end in %s, so the trained model will stop there too.", " or ".join(new))


def _fixed_order(count: int) -> Ints:
    """A shuffle that no seed or NumPy release changes, which only the legacy generator promises."""
    return np.random.RandomState(0).permutation(count)


def _hold_out(data: Dataset, fraction: float) -> tuple[Ints, Ints]:
    """Splits the rows into those to train on and those held out. Rows with the same question stay together."""
    questions = data.questions[data.rows]
    _, firsts = np.unique(questions, return_index=True)  # where each question first occurs
    firsts = np.sort(firsts)
    count = round(fraction * len(firsts))
    if not 0 < count < len(firsts):
        raise UserError(
            f"data.holdout: {fraction} of {len(firsts)} different prompts leaves one side empty. Change it."
        )
    drawn = firsts[_fixed_order(len(firsts))[:count]]
    held_out = np.isin(questions, questions[drawn])
    return data.rows[~held_out], data.rows[held_out]


def _training_stream(data: Dataset, items: Ints, config: DataConfig, seed: int) -> tuple[PromptStream, str]:
    """The stream of these items, and the fingerprint of their content."""
    exact = len(items) <= _MEASURE_ALL_UP_TO or config.overlong == "error"
    measured = items if exact else np.sort(items[_fixed_order(len(items))[:_SAMPLE]])
    report = data.check_items(measured)
    dropped = [one for one in report.overlong if config.overlong == "drop" or data.prompt(one, report.skipped) is None]
    dropped = [item for item in dropped if item not in data.unusable]
    report.skipped.report(len(measured), None if exact else len(items))
    overlong = [item for item in report.overlong if item not in data.unusable]
    _report_overlong(data, overlong, dropped, report.skipped, len(measured), len(items))
    # Unusable rows keep their place in the order and are passed over, so whether one is usable moves no other.
    size = round(len(items) * (1 - (len(dropped) + report.skipped.count) / len(measured)))
    if exact:
        fingerprint = report.digest
        items = np.setdiff1d(items, np.array(dropped, np.int64))
    else:
        fingerprint = hashlib.sha256(f"{report.digest} {len(items)} {data.checksum}".encode()).hexdigest()
    stream = partial(PromptStream, data, size=size, seed=seed, shuffle=config.shuffle)
    if config.curriculum is not None:
        pools = _usable(data, split_by_level(data, items, config, config.curriculum), "The level ")
        logger.info("Levels, easiest first: %s", ", ".join(f"{name} ({len(pool):,})" for name, pool in pools.items()))
        fingerprint = hashlib.sha256(fingerprint.encode() + np.concatenate(list(pools.values())).tobytes()).hexdigest()
        return stream(pools, curriculum=config.curriculum), fingerprint
    weights = [source.weight for source in config.train if source.weight is not None]
    if not weights:
        return stream({"data.train": items}), fingerprint
    sources = data.sources[data.rows_of(items)]
    pools = {f"data.train.{number}": items[sources == number] for number in range(len(weights))}
    return stream(_usable(data, pools, ""), weights=weights), fingerprint


def _usable(data: Dataset, pools: dict[str, Ints], noun: str) -> dict[str, Ints]:
    for name, pool in pools.items():
        if len(pool) <= len(data.unusable) and data.unusable.issuperset(pool.tolist()):
            raise UserError(
                f"{noun}{name} has no prompt left to train on. Mend its rows, raise {data.limit}, or remove it."
            )
    return pools


def _evaluation_prompts(data: Dataset, items: Ints, config: DataConfig) -> dict[int, Prompt]:
    prompts: dict[int, Prompt] = {}
    dropped, skipped = [], SkippedRows(data.key)
    for item in items[_fixed_order(len(items))].tolist():
        if len(prompts) == config.eval_limit:
            break
        if (prompt := data.prompt(item, skipped)) is not None:
            prompts[item] = prompt
        elif item not in data.unusable:
            dropped.append(item)
    seen = np.array(sorted([*prompts, *dropped]))
    count = len(seen) + skipped.count
    skipped.report(count)
    overlong = data.check_items(seen).overlong if config.overlong == "truncate" else sorted(dropped)
    _report_overlong(data, overlong, sorted(dropped), skipped, count, count)
    return dict(sorted(prompts.items()))


def _report_overlong(
    data: Dataset, overlong: list[int], dropped: list[int], skipped: SkippedRows, measured: int, total: int
) -> None:
    if len(dropped) + skipped.count == measured:
        raise UserError(f"{data.key}: every prompt is longer than {data.limit}, chat markers included. Raise it.")
    for verb, items in ("dropped", dropped), ("truncated", sorted(set(overlong) - set(dropped))):
        if items:
            count = f"{len(items):,}" if measured == total else f"about {round(len(items) * total / measured):,}"
            message = "%s: %s %s of %s prompts for being longer than %s, such as %s."
            logger.warning(message, data.key, verb, count, f"{total:,}", data.limit, data.where(items[0]))
