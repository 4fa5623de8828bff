"""The files that a run reads, none of which it may delete or write over."""

import glob
import inspect
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from paddle_rl.config.pipeline import Pipeline
from paddle_rl.config.rewards import ModelRewardConfig, PythonRewardConfig
from paddle_rl.config.schema import Config
from paddle_rl.data.readers import SUFFIXES, suffix_of
from paddle_rl.errors import UserError
from paddle_rl.run.folder import RunFolder
from paddle_rl.user_code import code_digests, loaded_code

Code = str | Callable[..., Any]


def own_code(config: Config) -> dict[str, Code]:
    """The user's functions, by their keys."""
    code: dict[str, Code] = {}
    for key, reward in config.all_rewards.items():
        if isinstance(reward, PythonRewardConfig):
            code[f"{key}.function"] = reward.function
    for key, agent in config.all_agents.items():
        code |= {key.removesuffix("agent") + name: one for name, one in agent.own_code().items()}
    for part in "estimator", "loss":
        if ":" in getattr(config.algorithm, part):
            code[f"algorithm.{part}"] = getattr(config.algorithm, part)
    return code


def protect_inputs(config: Config, folder: RunFolder, *, clears: bool, yet_to_make: Container[str] = ()) -> None:
    """Refuses what `config` reads and a run in `folder` would destroy. `clears` says whether that run overwrites."""
    named = list(_named_paths(config))
    if clears:  # otherwise these may name the run's own files: a checkpoint, or records that a reward follows
        named += [("resume_from", config.resume_from), *_reward_arguments(config)]
    paths = [(key, Path(name).expanduser()) for key, name in named if name and name not in yet_to_make]
    _protect([*paths, *_data_files(config, folder, yet_to_make), *_code_files(config)], folder, clears=clears)


def protect_config_files(config: Config | Pipeline, files: Collection[Path]) -> None:
    """Refuses config files that the run would destroy.

    A run's own config.yaml may start it again, since the run writes that anew with the same settings.
    """
    if isinstance(config, Pipeline):
        for stage in config.stages:
            named = [("The config", file) for file in files]
            _protect(named, RunFolder(stage.config.output_dir), clears=stage.config.overwrite)
        return
    folder = RunFolder(config.output_dir)
    others = (file for file in files if file.resolve() != (folder.path / "config.yaml").resolve())
    _protect((("The config", file) for file in others), folder, clears=config.overwrite)


def _protect(files: Iterable[tuple[str, Path]], folder: RunFolder, *, clears: bool) -> None:
    if not folder.path.exists():
        return
    for key, path in files:
        at_risk = folder.holds(path) if clears else folder.writes(path)
        if at_risk and path.exists():
            fate = "overwrite would delete" if clears else "this run would replace"
            raise UserError(
                f"{key}: {path} is read from inside output_dir, where {fate} it. Move it out of {folder.path}, or "
                "choose a new output_dir."
            )


def _named_paths(config: Config) -> Iterator[tuple[str, str | None]]:
    for name in "actor", "critic", "reference", "teacher", "tokenizer":
        yield f"{name}.path", getattr(config, name).path
    for name, model in ("actor", config.actor), ("critic", config.critic):
        if model.lora:
            yield f"{name}.lora.path", model.lora.path
    if not config.tokenizer.has_inline_template:
        yield "tokenizer.chat_template", config.tokenizer.chat_template
    if config.data.curriculum:
        yield "data.curriculum.measured", config.data.curriculum.measured
    for key, reward in config.all_rewards.items():
        if isinstance(reward, ModelRewardConfig):
            yield f"{key}.path", reward.path


def _reward_arguments(config: Config) -> Iterator[tuple[str, str]]:
    """The arguments of the user's reward functions that name a file or folder."""
    for key, reward in config.all_rewards.items():
        if isinstance(reward, PythonRewardConfig):
            for name, value in reward.arguments.items():
                if isinstance(value, str) and glob.glob(glob.escape(value)):
                    yield f"{key}.arguments.{name}", value


def _data_files(config: Config, folder: RunFolder, yet_to_make: Container[str]) -> Iterator[tuple[str, Path]]:
    sets = {"data.train": config.data.train}
    sets |= {f"data.eval.{name}".rstrip("."): sources for name, sources in config.data.eval.items()}
    for key, sources in sets.items():
        for source in sources:
            if source.path and not source.task and source.path not in yet_to_make:
                for file in _source_files(Path(source.path).expanduser(), folder):
                    yield key, file


def _source_files(path: Path, folder: RunFolder) -> Iterator[Path]:
    """What a data source reads: a file, the matches of a pattern, or a folder and the data in it."""
    if not path.exists():
        yield from map(Path, sorted(glob.glob(str(path), recursive=True)))
        return
    yield path
    if path.is_dir():
        for file in path.rglob("*"):
            # A folder of data may have the run's own folder in it, whose records are no data.
            if suffix_of(file.name) in SUFFIXES and (file.is_symlink() or not folder.writes(file)):
                yield file


def _code_files(config: Config) -> Iterator[tuple[str, Path]]:
    for key, code in own_code(config).items():
        code_digests([code])  # which finds its file, and the user's modules that it imports
        yield from ((key, path) for sources in loaded_code().values() for path in sources)
        if callable(code):
            function = getattr(code, "func", code)  # of a partial
            file = getattr(inspect.getmodule(function), "__file__", None)
            if file:
                yield key, Path(file)
