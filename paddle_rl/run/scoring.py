"""`paddle-rl score`: what do the rewards make of these responses?"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from paddle_rl.config.pipeline import Pipeline
from paddle_rl.config.rewards import ModelRewardConfig, RewardConfig
from paddle_rl.config.schema import Config
from paddle_rl.errors import UserError
from paddle_rl.records import Prompt, Sample, Score
from paddle_rl.rewards import Scorer
from paddle_rl.rewards.base import Attempt
from paddle_rl.rewards.code.layouts import SOLUTION_COLUMNS
from paddle_rl.rewards.failures import Tracebacks
from paddle_rl.rewards.label_reply import label_reply
from paddle_rl.rewards.reasoning import opened_by
from paddle_rl.rewards.responses import Response, find_rows, read_responses
from paddle_rl.run.stages import awaits_data, with_stand_ins
from paddle_rl.training.inputs import Inputs

logger = logging.getLogger(__name__)

TRAIN = "data.train"
LABELS_SCORED = 20
_LONG_SEARCH = 20_000


@dataclass(frozen=True)
class ScoredResponses:
    title: str
    responses: list[Response]
    scores: list[Score]


def score_config(config: Config | Pipeline, file: Path | None, limit: int | None) -> Iterator[ScoredResponses]:
    """Scores the responses in `file`, or else the first labels of each set of data."""
    responses = read_responses(file, limit) if file else []
    for title_prefix, own in _configs_with_rewards(config, file):
        with Inputs(_in_file_order(own)) as inputs:
            inputs.probe_rewards()
            sets = _match_to_rows(inputs, responses, file) if file else _labels(inputs, limit or LABELS_SCORED)
            for name, members in sets.items():
                title = f"{file} as {name}" if file else f"The labels of {name}"
                yield ScoredResponses(title_prefix + title, members, _score(inputs, _scorer_of(inputs, name), members))


def _scorer_of(inputs: Inputs, set_name: str) -> Scorer:
    return inputs.scorer if set_name == TRAIN else inputs.eval_scorer


def _configs_with_rewards(config: Config | Pipeline, file: Path | None) -> list[tuple[str, Config]]:
    """The configs to score with, each after the prefix of its titles. Stages with equal rewards and data count once."""
    if isinstance(config, Config):
        if not config.generates:
            raise UserError(f"method {config.method} has no rewards to try. 'paddle-rl show' prints its rows.")
        if not config.all_rewards and not config.is_rewarded:
            raise UserError("There are no rewards to try. Add 'rewards' or 'eval_rewards'.")
        if not config.all_rewards:
            raise UserError("The agent gives the only reward, and only by playing. Try it with method=eval.")
        return [("", config)]
    stages = [one for one in config.stages if one.config.generates and not awaits_data(one.config, config)]
    if file:  # one in a stage's folder is scored by that stage alone
        holders = [one for one in stages if file.resolve().is_relative_to(Path(one.config.output_dir).resolve())]
        if holders:
            stages = holders
    chosen: dict[str, tuple[str, Config]] = {}
    for stage in stages:
        rewards = _available(stage.name, stage.config.rewards, config)
        changes = {
            "rewards": rewards,
            "eval_rewards": _available(stage.name, stage.config.eval_rewards or [], config) or None,
        }
        own = with_stand_ins(stage.config, config).model_copy(update=changes)
        if own.training_rewards:
            chosen.setdefault(repr((changes, own.data)), (f"Stage {stage.name}: ", own))
    if not chosen:
        raise UserError("No stage has a reward that can be tried before the pipeline has run.")
    return list(chosen.values())


def _available(stage: str, rewards: Sequence[RewardConfig], pipeline: Pipeline) -> list[RewardConfig]:
    """The rewards without the reward models that the pipeline has yet to train."""
    results = pipeline.results()
    kept = []
    for one in rewards:
        if isinstance(one, ModelRewardConfig) and one.path in results and not Path(one.path).exists():
            logger.warning(
                "Stage %s: the reward model is left out, as stage %s has yet to train it.",
                stage,
                results[one.path].name,
            )
        else:
            kept.append(one)
    return kept


def _in_file_order(config: Config) -> Config:
    sources = [source.model_copy(update={"weight": None}) for source in config.data.train]
    data = config.data.model_copy(update={"shuffle": False, "curriculum": None, "train": sources})
    return config.model_copy(update={"data": data})


@dataclass(frozen=True)
class _PromptSet:
    size: int
    rows: Iterator[Prompt]  # they can be gone through once


def _sets(inputs: Inputs) -> dict[str, _PromptSet]:
    """The training set and the evaluation sets, by their keys in the config."""
    sets = {}
    if inputs.steps:
        sets[TRAIN] = _PromptSet(len(inputs.prompts.train), _training_rows(inputs))
    for name, rows in inputs.prompts.eval.items():
        sets[f"data.eval.{name}".rstrip(".")] = _PromptSet(len(rows), iter(rows))
    return sets


def _training_rows(inputs: Inputs) -> Iterator[Prompt]:
    train = inputs.prompts.train
    for number in range(len(train)):
        if number == _LONG_SEARCH:
            logger.info("Looking for the responses' prompts among all %s training rows.", f"{len(train):,}")
        yield from train.take(1, step=1, total_steps=1)


def _labels(inputs: Inputs, count: int) -> dict[str, list[Response]]:
    """The labels of each set's first `count` rows, written as responses."""
    sets: dict[str, list[Response]] = {}
    wanted, remedy = "label", "Set data.label_key"
    for name, prompt_set in _sets(inputs).items():
        rewards_of, rows = _scorer_of(inputs, name).rewards_of, list(islice(prompt_set.rows, count))
        replies = [(row, label_reply(Attempt.to(row, ""), rewards_of(row))) for row in rows]
        labelled = [
            Response(f"row {number}", text, row).answering(row)
            for number, (row, text) in enumerate(replies, 1)
            if text is not None
        ]
        if any(one.type == "code" for row in rows for one in rewards_of(row)):
            wanted, remedy = "solution", f"Put one in a column {' or '.join(map(repr, SOLUTION_COLUMNS))}"
        if missing := len(replies) - len(labelled):
            logger.warning("%s: %d of the first %d rows have no %s.", name, missing, len(replies), wanted)
        if labelled:
            sets[name] = labelled
    if not sets:
        raise UserError(f"The rows have no {wanted}s to score. {remedy}, or give responses with --responses FILE.")
    return sets


def _match_to_rows(inputs: Inputs, responses: list[Response], file: Path) -> dict[str, list[Response]]:
    """Each response with its row, under the name of the set whose rewards score it."""
    sets = _sets(inputs)
    names = _search_order(list(sets), file)
    if not any(one.keys or one.prompt.label for one in responses):
        for name in names:
            if sets[name].size == len(responses):
                logger.info("The responses name no prompts, and are taken to answer the rows of %s in order.", name)
                return {name: [one.answering(row) for one, row in zip(responses, sets[name].rows, strict=True)]}
    prefill = _common_prefill(inputs)
    found = find_rows(responses, ((name, row) for name in names for row in sets[name].rows))
    matched: dict[str, list[Response]] = {}
    unknown_prompts = 0
    for response, match in zip(responses, found, strict=True):
        if match:
            name, row = match
            matched.setdefault(name, []).append(response.answering(row))
            continue
        likeliest_set = names[0]
        alone = response.alone(prefill)
        cause = _scorer_of(inputs, likeliest_set).unusable(alone.prompt)
        if cause:
            first_sentence, _, _ = cause.partition(". ")
            raise UserError(
                f"{response.where}: the response has no prompt that is in the data, and cannot be scored on its own "
                f"({first_sentence.rstrip('.')}). Add a 'prompt' from the data, or the 'label' and columns."
            )
        matched.setdefault(likeliest_set, []).append(alone)
        if response.keys:
            unknown_prompts += 1
    if unknown_prompts:
        logger.warning(
            "%d of the prompts are not in the data, so their responses have only the file's columns.", unknown_prompts
        )
    return matched


def _search_order(names: list[str], file: Path) -> list[str]:
    """The sets, those that `file` most likely answers first. A file in an `eval` folder answers evaluation sets."""
    training = [name for name in names if name == TRAIN]
    evaluation = [name for name in names if name != TRAIN]
    if file.resolve().parent.name == "eval":
        return evaluation + training
    return training + evaluation


def _common_prefill(inputs: Inputs) -> str:
    """The text with which the first prompts all begin their responses. It is empty if they differ."""
    rows = inputs.prompts.train.preview(8)
    if not rows:
        rows = [row for eval_rows in inputs.prompts.eval.values() for row in eval_rows]
    prefills = {row.prefill or opened_by(row.text) for row in rows}
    return prefills.pop() if len(prefills) == 1 else ""


def _score(inputs: Inputs, scorer: Scorer, responses: list[Response]) -> list[Score]:
    """Scores the responses. As in training, each call of a reward gets the responses to one prompt."""
    by_prompt = groupby(responses, lambda one: (one.prompt.text, one.prompt.label, one.prompt.columns))
    groups = []
    for number, (_, members) in enumerate(by_prompt):
        groups.append([_sample(inputs, one, number, index) for index, one in enumerate(members)])
    futures = [scorer.submit(group) for group in groups]
    samples = [sample for group in groups for sample in group]
    model_scores = scorer.model_scores(samples, _model_scores)
    verdicts = [verdict for future in futures for verdict in future.result()]
    Tracebacks(logging.WARNING).log(verdicts)
    return scorer.combine(samples, verdicts, model_scores, training=False)


def _model_scores(reward: ModelRewardConfig, samples: Sequence[Sample]) -> list[float]:
    if not samples:
        return []
    from paddle_rl.training.reward_model import load_text_scorer  # the only part that needs Paddle

    return load_text_scorer(reward)(
        [one.prompt.content for one in samples], [one.prompt.prefill + one.text for one in samples]
    )


def _sample(inputs: Inputs, response: Response, group: int, index: int) -> Sample:
    raw_text = response.text
    if not response.cut_off:
        raw_text += inputs.tokenizer.eos_token
    ids = inputs.tokenizer.encode(raw_text, add_special_tokens=False)
    return Sample(
        response.prompt,
        group,
        index,
        token_ids=ids,
        logprobs=np.zeros(len(ids), np.float32),
        finish="length" if response.cut_off else "stop_token",
        train_mask=np.ones(len(ids), bool),
        text=response.text,
        raw_text=raw_text,
    )
