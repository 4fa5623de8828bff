"""A config with `stages`: several runs in a row, each of which may start from an earlier one's result."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_rl.config.methods import METHODS, USED_BY, MethodInfo, Result, methods_leaving
from paddle_rl.config.schema import Config
from paddle_rl.config.validation import validate
from paddle_rl.errors import UserError, did_you_mean

MAX_STAGES = 256
_REFERENCE = "stage:"
_RESULT_FILES: dict[Result, str] = {
    "language model": "final",
    "reward model": "final",
    "selection": "selected.jsonl",
    "evaluation": "eval/step-0.jsonl",
}
# Which results may stand under each key.
_ACCEPTS: dict[str, list[Result]] = {
    "actor": ["language model"],
    "reference": ["language model"],
    "teacher": ["language model"],
    "critic": ["language model", "reward model"],
    "rewards": ["reward model"],
    "eval_rewards": ["reward model"],
    "data": ["selection"],
    "data.curriculum.measured": ["evaluation"],
}


@dataclass(frozen=True)
class Stage:
    name: str
    config: Config

    @property
    def result(self) -> Path:
        return Path(self.config.output_dir).expanduser() / _RESULT_FILES[self.config.method_info.result]

    @property
    def has_result(self) -> bool:
        return self.result.exists() and not self.config.overwrite


@dataclass(frozen=True)
class Pipeline:
    output_dir: str
    stages: tuple[Stage, ...]

    def results(self) -> dict[str, Stage]:
        return {str(stage.result): stage for stage in self.stages}

    @property
    def last_model(self) -> Stage | None:
        return _last_language_model(self.stages)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`. Sections are merged key by key; lists and single values are replaced."""
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result


def usable_by(method: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the keys that only other methods use."""
    kept = copy.deepcopy(dict(settings))
    for path, methods in USED_BY.items():
        section, _, key = path.rpartition(".")
        holder = kept.get(section) if section else kept
        if method not in methods and isinstance(holder, dict):
            holder.pop(key, None)
    return kept


def load_pipeline(settings: dict[str, Any], origins: Mapping[str, str], name: str) -> Pipeline:
    """Validates a config with `stages`. The keys beside them are defaults for each stage that has a use for them."""
    shared = {key: value for key, value in settings.items() if key != "stages"}
    listed = settings["stages"]
    if not isinstance(listed, list) or not listed or not all(isinstance(one, dict) for one in listed):
        raise UserError(f"{origins.get('stages', name)}: 'stages' must be a list of sections, each with a name.")
    if len(listed) > MAX_STAGES:
        raise UserError(f"{origins.get('stages', name)}: there are more than {MAX_STAGES} stages. Split the pipeline.")
    if not isinstance(shared.get("output_dir"), str):
        raise UserError(f"{name}: 'output_dir' is missing. Add it.")
    if shared.get("resume_from"):
        raise UserError(
            f"{origins.get('resume_from', name)}: a checkpoint belongs to one stage. Move 'resume_from' there."
        )
    stages: list[Stage] = []
    for place, own in enumerate(listed):
        prefix = f"stages.{place}."
        where = {**origins, **{key.removeprefix(prefix): at for key, at in origins.items() if key.startswith(prefix)}}
        label = own.get("name", _method_of(shared, own))
        try:
            if not re.fullmatch(r"\w[\w-]*", str(label)) or label in ("final", *(stage.name for stage in stages)):
                raise UserError(
                    f"{origins.get(f'stages.{place}', name)}: give it a 'name' of its own, of letters and digits."
                )
            stage = _stage_settings(shared, {key: value for key, value in own.items() if key != "name"}, stages)
            stage["output_dir"] = str(Path(shared["output_dir"]) / str(label))
            config = validate(stage, where, name)
            if "seed" not in own:
                config = _with_new_order(config, stages)
            stages.append(Stage(str(label), config))
        except UserError as error:
            raise UserError(f"Stage {label}: {error}") from None
    _check_pipeline(shared, stages, origins, name)
    return Pipeline(shared["output_dir"], tuple(stages))


def _method_of(shared: dict[str, Any], own: dict[str, Any]) -> Any:
    return own.get("method", shared.get("method", "rl"))


def _stage_settings(shared: dict[str, Any], own: dict[str, Any], earlier: list[Stage]) -> dict[str, Any]:
    """A stage's own settings over those that it inherits, with each `stage:NAME` replaced by a path."""
    if "output_dir" in own:
        raise UserError("a stage runs in the folder of its name inside the pipeline's. Remove its 'output_dir'.")
    method = _method_of(shared, own)
    if not isinstance(method, str) or method not in METHODS:
        return merged(shared, own)  # for validation to refuse
    inherited = usable_by(method, shared)
    info = METHODS[method]
    if isinstance(inherited.get("data"), dict) and isinstance(own.get("data", {}), dict):
        inherited["data"] = _inherited_data(info, inherited["data"], own.get("data", {}))
    previous = _last_language_model(earlier)
    actor = inherited.get("actor", {})
    if previous and isinstance(actor, dict):
        inherited["actor"] = {**actor, "path": _REFERENCE + previous.name, "revision": None}
        if isinstance(actor.get("lora"), dict) and actor["lora"].get("path"):
            raise UserError("the adapter in actor.lora.path is already merged in here. Move it to the first stage.")
    stage = merged(inherited, own)
    return {key: _resolved(value, key, earlier, info) if key in _ACCEPTS else value for key, value in stage.items()}


def _inherited_data(method: MethodInfo, shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The part of the pipeline's `data` section that a stage with the section `own` inherits."""
    if not method.generates and own:
        # Prompts for generation say nothing of its columns and templates, but rows that are held out must stay so.
        same_rows = own.get("train", shared.get("train")) == shared.get("train")
        if not same_rows:
            return {}
        return {key: shared[key] for key in ("train", "holdout") if key in shared}
    dropped = {"train", "eval"} & own.keys()  # two sources merged key by key would be neither
    if method.result == "selection":
        dropped |= {"eval", "eval_limit"}
    return {key: value for key, value in shared.items() if key not in dropped}


def _with_new_order(config: Config, earlier: Sequence[Stage]) -> Config:
    """Advances the seed for each earlier stage on the same data, or each would begin with the same prompts."""
    if not config.takes_steps:
        return config
    rounds = sum(stage.config.takes_steps and stage.config.data.train == config.data.train for stage in earlier)
    return config.model_copy(update={"seed": (config.seed + rounds) % 2**32})


def _last_language_model(stages: Sequence[Stage]) -> Stage | None:
    return next((stage for stage in reversed(stages) if stage.config.method_info.result == "language model"), None)


def _resolved(value: Any, section: str, earlier: list[Stage], method: MethodInfo, key: str = "") -> Any:
    """`value`, found under `key` in `section`, with each `stage:NAME` in it replaced by that stage's result."""
    if isinstance(value, dict):
        return {
            name: item
            if name in ("rows", "arguments")
            else _resolved(item, "rewards" if name == "rewards" else section, earlier, method, name)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_resolved(item, section, earlier, method, key) for item in value]
    if key not in ("path", "train", "measured") or not isinstance(value, str) or not value.startswith(_REFERENCE):
        return value
    return _result_path(value, section, key, earlier, method)


def _result_path(value: str, section: str, key: str, earlier: list[Stage], method: MethodInfo) -> str:
    """The path that `stage:NAME` stands for. Refuses a stage whose result is of no use under this key."""
    stages = {stage.name: stage for stage in earlier}
    wanted = value.removeprefix(_REFERENCE)
    if key == "measured":
        section = "data.curriculum.measured"
    results = _ACCEPTS[section]
    if section == "actor" and method.result == "reward model":  # which may start from one, as a critic may
        results = _ACCEPTS["critic"]
    accepted = methods_leaving(*results)
    if wanted not in stages:
        raise UserError(f"{section}: no earlier stage is named '{wanted}'.{did_you_mean(wanted, stages)}")
    origin = stages[wanted].config
    if origin.method not in accepted:
        either = " or ".join(filter(None, (", ".join(accepted[:-1]), accepted[-1])))
        raise UserError(f"{section} takes the result of a stage with method {either}, not '{value}'.")
    if section == "data" and method.data != "demonstrations":
        raise UserError(f"data: '{value}' holds prompts with their responses, which are for a stage with method sft.")
    if key == "measured" and (list(origin.data.eval) != [""] or origin.data.holdout):
        raise UserError(f"{section}: '{value}' must evaluate one set, without a name and without 'holdout'.")
    return str(stages[wanted].result)


def _check_pipeline(shared: dict[str, Any], stages: list[Stage], origins: Mapping[str, str], name: str) -> None:
    for path, methods in USED_BY.items():
        section, _, key = path.rpartition(".")
        holder = shared.get(section) if section else shared
        if isinstance(holder, dict) and key in holder and not any(stage.config.method in methods for stage in stages):
            raise UserError(f"{origins.get(path, name)}: no stage has a use for '{path}'. Remove it.")
    degrees = {"tensor", "sequence", "pipeline", "sharding", "sharding_stage"}
    first = stages[0].config
    for stage in stages:
        if stage.config.parallel.model_dump(include=degrees) != first.parallel.model_dump(include=degrees):
            raise UserError(f"Stage {stage.name}: all stages share one layout. Set the degrees beside 'stages'.")
        if stage.config.device != first.device:
            raise UserError(f"Stage {stage.name}: all stages run on one device. Set 'device' beside 'stages'.")
