"""What a pipeline adds to its stages' runs: a check of all before the first, and the final model."""

import logging
from collections.abc import Container, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from paddle_rl.config.data import DataConfig, Source
from paddle_rl.config.files import load_config
from paddle_rl.config.pipeline import Pipeline, Stage
from paddle_rl.config.rewards import LengthRewardConfig, ModelRewardConfig, RewardConfig
from paddle_rl.config.schema import Config
from paddle_rl.errors import UserError
from paddle_rl.methods import method_class
from paddle_rl.monitoring import check_loggers
from paddle_rl.parallel.world import World
from paddle_rl.run.folder import RunFolder
from paddle_rl.run.input_files import protect_inputs
from paddle_rl.run.layout import choose_layout
from paddle_rl.run.plan import plan_models
from paddle_rl.run.resume import refuse_repeated_overwrite
from paddle_rl.training.generation.on_server import check_server
from paddle_rl.training.inputs import Inputs
from paddle_rl.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_STAND_IN_SOURCE = Source(rows=[{"prompt": "?", "response": "!"}])


def check_stages(pipeline: Pipeline, world: World) -> None:
    """Checks the inputs and layout of every stage, and on the first rank its loggers and rewards.

    A stage that has finished is not probed, as it needs its reward server no more.
    """
    _protect_inputs(pipeline)
    probe = world.rank == 0
    for stage in pipeline.stages:
        config = with_stand_ins(stage.config, pipeline)
        try:
            with Inputs(config) as inputs:
                if probe and not stage.has_result:
                    check_loggers(config.logging)
                    inputs.probe()
                    method_class(config).check_servers(inputs, world)
            plan = plan_models(config, inputs.tokenizer)
            choose_layout(config.parallel, world.ranks, plan)
            if probe and not stage.has_result:
                check_server(config, plan)
        except UserError as error:
            raise UserError(f"Stage {stage.name}: {error}") from None


def _protect_inputs(pipeline: Pipeline) -> None:
    """Refuses a pipeline in which one stage would destroy what another reads.

    The results of earlier stages are exempt, since they are made again before they are read.
    """
    for place, reader in enumerate(pipeline.stages):
        made = {str(stage.result) for stage in pipeline.stages[:place]}
        for number, stage in enumerate(pipeline.stages):
            if stage.config.overwrite or number >= place:
                try:
                    folder = RunFolder(stage.config.output_dir)
                    protect_inputs(reader.config, folder, clears=stage.config.overwrite, yet_to_make=made)
                except UserError as error:
                    raise UserError(f"Stage {reader.name}: {error}") from None


def date_of(pipeline: Pipeline) -> datetime:
    """The date on which the first stage began, which all stages give to their chat templates."""
    for stage in pipeline.stages:
        folder = RunFolder(stage.config.output_dir)
        for step in folder.saved_steps():
            with suppress(UserError):  # the stage itself reports damage
                return Checkpoint(folder.checkpoint(step)).date
    return datetime.now()


def awaits_data(config: Config, pipeline: Pipeline) -> bool:
    """Whether this config trains on rows that an earlier stage writes."""
    return any(source.path in pipeline.results() for source in config.data.train)


def with_stand_ins(config: Config, pipeline: Pipeline) -> Config:
    """Returns the config with stand-ins for earlier stages' results, so that it can be checked before they exist.

    A model that a stage is yet to train has the shape and the tokenizer of the one that it starts from.
    """
    results = pipeline.results()
    changes: dict[str, Any] = {}
    for role in "actor", "critic", "reference", "teacher":
        section = getattr(config, role)
        if section.path in results:
            origin = with_stand_ins(results[section.path].config, pipeline)
            changes[role] = section.model_copy(update={"path": origin.actor.path, "revision": origin.actor.revision})
            if role == "actor" and not config.tokenizer.model_fields_set:
                changes["tokenizer"] = origin.tokenizer
    changes["rewards"] = _stand_in_rewards(config.rewards, results)
    changes["eval_rewards"] = _stand_in_rewards(config.eval_rewards or [], results) or None
    changes["data"] = _stand_in_data(config.data, results).with_sources(
        lambda source: source.model_copy(update={"rewards": _stand_in_rewards(source.rewards or [], results) or None})
    )
    return config.model_copy(update=changes)


def _stand_in_rewards(rewards: Sequence[RewardConfig], results: Container[str]) -> list[RewardConfig]:
    """Replaces each reward model that is not there yet by a rule. Any that scores every response will do."""
    replaced: list[RewardConfig] = []
    for reward in rewards:
        if isinstance(reward, ModelRewardConfig) and reward.path in results:
            name = reward.name or reward.type
            replaced.append(LengthRewardConfig(type="length", target=0, name=name, only=reward.only))
        else:
            replaced.append(reward)
    return replaced


def _stand_in_data(data: DataConfig, results: Container[str]) -> DataConfig:
    if data.curriculum and data.curriculum.measured in results:
        data = data.model_copy(update={"curriculum": None})
    if any(source.path in results for source in data.train):
        sources = [
            _STAND_IN_SOURCE.model_copy(update={"weight": source.weight}) if source.path in results else source
            for source in data.train
        ]
        data = data.model_copy(update={"train": sources, "holdout": None, "curriculum": None})
    return data


def is_evaluated(stage: Stage, pipeline: Pipeline) -> bool:
    """Whether this is an evaluation that the pipeline has gone past, and nothing that it rests on has changed."""
    folder = RunFolder(stage.config.output_dir).path
    summary = folder / "summary.json"
    place = pipeline.stages.index(stage)
    later = pipeline.stages[place + 1 :]
    if stage.config.takes_steps or not summary.exists() or not (folder / "config.yaml").exists():
        return False
    if list(stage.config.data.eval) == [""] and not stage.result.exists():  # a later stage may read it
        return False
    results = [one.result for one in pipeline.stages[:place] if one.config.trains]
    return (
        any(RunFolder(one.config.output_dir).saved_steps() for one in later)
        and all(result.stat().st_mtime_ns <= summary.stat().st_mtime_ns for result in results)
        and load_config(folder / "config.yaml") == stage.config
    )


def start_afresh(pipeline: Pipeline, folder: RunFolder) -> None:
    """Clears all stages that have `overwrite`, at once: a stop must not leave later ones that belong to the old run."""
    if folder.saved_steps() or (folder.final.exists() and not folder.final.is_symlink()):
        raise UserError(f"output_dir: {folder.path} holds a run without stages. Choose another folder.")
    if pipeline.last_model and not folder.final.exists():
        for stage in pipeline.stages:
            refuse_repeated_overwrite(stage.config, RunFolder(stage.config.output_dir))
    for stage in pipeline.stages:
        own = RunFolder(stage.config.output_dir)
        if stage.config.overwrite and own.path.exists():
            with own.claim():
                own.clear()
            folder.final.unlink(missing_ok=True)


def link_final(pipeline: Pipeline, folder: RunFolder) -> None:
    """Points the pipeline's `final` to that of the last stage that leaves a language model."""
    stage = pipeline.last_model
    if stage:
        folder.final.unlink(missing_ok=True)
        folder.final.symlink_to(f"{stage.name}/final", target_is_directory=True)
        logger.info("The pipeline's model is in %s", folder.final)
