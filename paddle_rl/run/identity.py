"""What makes a run one experiment. Models, templates and data count by content, so their files may move."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from paddle_rl.config.agent import AgentConfig, McpConfig, OpenEnvConfig, PythonToolConfig
from paddle_rl.config.data import Source, data_identity
from paddle_rl.config.methods import METHODS
from paddle_rl.config.rewards import ModelRewardConfig, RewardConfig, qualified_name, reward_identity
from paddle_rl.config.schema import Config
from paddle_rl.data.prompts import Prompts
from paddle_rl.models.architecture import Architecture
from paddle_rl.models.families.family import LLAMA_DEFAULTS
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.paddlenlp.folder import ONE_DEVICE_SETTINGS, Outline, PaddleNLPFolder
from paddle_rl.models.parts import GatedMLP
from paddle_rl.models.rope import ROPE_KEYS, rope_settings
from paddle_rl.models.settings_file import NativeModel
from paddle_rl.text.tokenizer import Tokenizer
from paddle_rl.training.plan import ModelPlan, RolePlan, scorer_key
from paddle_rl.weights.checkpoint import Checkpoint
from paddle_rl.weights.settings_file import Settings

_FREE_FORM = ("only.", "arguments.", "rubric.", "request.")  # compared whole, since their keys are the user's
_NAMES_CODE = re.compile(r"(data\.train\.\d+\.)?rewards\.\d+\.function|algorithm\.(estimator|loss)")
_ROPE_KEYS = (*ROPE_KEYS["llama3"], *ROPE_KEYS["yarn"])
_STANDARD_KEYS = {*NativeModel.model_fields, *LLAMA_DEFAULTS, "sliding_window"}  # any others are a family's own
# Of a model in PaddleNLP's own class, every other setting may shape the computation.
_INERT_KEYS = (
    *ONE_DEVICE_SETTINGS,
    *("transformers_version", "paddlenlp_version", "_name_or_path", "dtype", "torch_dtype", "use_cache"),
    *("initializer_range", "architectures", "auto_map"),
)


def run_identity(config: Config, plan: ModelPlan, tokenizer: Tokenizer, prompts: Prompts) -> dict[str, Any]:
    settings, places = config.model_dump(mode="json"), ("path", "revision", "chat_template")
    identity = {
        "method": config.method,
        "seed": config.seed,
        "selection": settings["selection"],
        "preference": {key: value for key, value in settings["preference"].items() if not key.endswith("_coef")},
        "distill": {key: value for key, value in settings["distill"].items() if key != "coef"},
        "teacher is a server": config.teacher.url is not None,
        "train.batch_size": config.train.batch_size,
        "algorithm": {key: value for key, value in settings["algorithm"].items() if not key.endswith("_coef")},
        "tokenizer": {key: value for key, value in settings["tokenizer"].items() if key not in places},
        "data": {**data_identity(config.data), "train": f"content {prompts.fingerprint[:12]}"},
        "rewards": {str(place): _reward_identity(reward, plan) for place, reward in enumerate(config.rewards)},
        "scoring": {key: value for key, value in settings["scoring"].items() if key != "max_unscored"},
        "rollout": {key: settings["rollout"][key] for key in ("prompts_per_step", "samples_per_prompt", "temperature")},
        "agent": _agent_identity(config.agent),
        "optimizer.name": config.optimizer.name,
        "train.best": f"{config.train.best.mode} {config.train.best.metric}" if config.train.best else None,
    }
    contents: dict[str, Any] = _tokenizer_identity(tokenizer)
    for role in filter(None, (plan.actor, plan.reference, plan.critic, plan.teacher)):
        identity[role.name] = {"path": f"weights {role.fingerprint}", "quantization": role.spec.quantization}
        contents[f"config.json of the {role.name}"] = _computation(role.folder)
    for key, reward in config.training_rewards.items():
        contents |= _reward_model_contents(reward, plan, key)
    for place, source in enumerate(config.data.train):
        identity[f"data.train.{place}"] = _source_identity(source, plan)
    if config.train.best:  # its score can be compared only with those of the same evaluation
        identity["evaluation for train.best"] = _evaluation_digest(config, plan, prompts)
        for place, reward in enumerate(config.eval_rewards or []):
            contents |= _reward_model_contents(reward, plan, f"eval_rewards.{place}")
    return dict(flattened(identity)) | contents


def saved_identity(checkpoint: Checkpoint) -> dict[str, Any]:
    """A checkpoint's identity. In version 1, its copies of the model's files supply what its state does not say."""
    identity: dict[str, Any] = {"agent": _agent_identity(None), **checkpoint.state["identity"]}
    if "tokenizer" in identity or "actor" not in checkpoint.state["roles"]:
        return identity
    contents: dict[str, Any] = _tokenizer_identity(Tokenizer.load(checkpoint.path / "actor"))
    if not METHODS[checkpoint.state["config"]["method"]].generates:  # nothing was sampled
        del contents["stop tokens"]
    for name, role in checkpoint.state["roles"].items():
        path, outline = checkpoint.path / name, role["paddlenlp"]
        folder = PaddleNLPFolder(path, Outline.from_json(outline)) if outline else ModelFolder(path)
        contents[f"config.json of the {name}"] = _computation(folder)
    return identity | contents


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """What differs between two identities, in words. Only shared keys count: a later release may know more."""
    found = []
    for key in (key for key in now if key in before):
        old, new = before[key], now[key]
        if key.startswith("config.json"):
            names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
            details = ", ".join(f"{name}: {old.get(name)} → {new.get(name)}" for name in names)
            if names:
                found.append(f"{key} ({details})")
        elif _NAMES_CODE.fullmatch(key) and _is_same_function(old, new):
            continue
        elif old != new and (key != "train.best" or (old and new)):
            found.append(f"{key} ({old} → {new})")
    return found


def _is_same_function(old: str, new: str) -> bool:
    """Whether two "file:function" differ at most in the file, which may have moved."""
    return ":" in old and ":" in new and old.split(":")[-1] == new.split(":")[-1]


def _tokenizer_identity(tokenizer: Tokenizer, owner: str = "") -> dict[str, str]:
    return {name + owner: f"content {digest}" for name, digest in tokenizer.identity().items()}


def _computation(folder: ModelFolder) -> dict[str, Any]:
    """What a config.json decides besides the weights' shapes, however it is spelled."""
    if isinstance(folder, PaddleNLPFolder):
        return {key: value for key, value in folder.settings.items() if key not in _INERT_KEYS}
    model, settings = folder.declared, folder.declared.family.complete(folder.settings)
    attention, mlp, rope = model.attention, model.find(GatedMLP), rope_settings(settings, model.family)
    return {
        **{key: settings[key] for key in model.family.defaults if key not in _STANDARD_KEYS},
        "model_type": model.model_type,
        "num_hidden_layers": model.layers,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "rms_norm_eps": model.norm_eps,
        "biases": [attention.qkv_bias, attention.output_bias, mlp is not None and mlp.bias],
        "sliding_window": model.windows if model.smallest_window else None,
        "rope_type": rope["rope_type"],
        "rope_theta": rope["rope_theta"],
        **{f"rope {key}": rope[key] for key in _ROPE_KEYS if key in rope and rope["rope_type"] != "default"},
        **_as_resolved(settings, model),
    }


def _as_resolved(settings: Settings, model: Architecture) -> dict[str, Any]:
    """A family's own keys for which a file may have its say in another place."""
    resolved: dict[str, Any] = {}
    if "partial_rotary_factor" in model.family.defaults:
        resolved["partial_rotary_factor"] = rope_settings(settings, model.family)["partial_rotary_factor"]
    if model.window_rope:
        resolved["rope_local_base_freq"] = rope_settings(settings, model.family, in_window=True)["rope_theta"]
    return resolved


def _agent_identity(agent: AgentConfig | None) -> str:
    """Its parts by name. Files and servers may move, and bounds may change, as rollout.max_new_tokens may."""
    if agent is None:
        return "none"
    parts = [f"{key.split('.')[1]} {qualified_name(code).split(':')[-1]}" for key, code in agent.own_code().items()]
    parts += ["the Python tool" for tool in agent.tools if isinstance(tool, PythonToolConfig)]
    parts += ["an MCP server" for tool in agent.tools if isinstance(tool, McpConfig)]
    parts += ["an OpenEnv server"] if isinstance(agent.environment, OpenEnvConfig) else []
    return ", ".join(parts)


def _source_identity(source: Source, plan: ModelPlan) -> dict[str, Any]:
    """What a source has of its own. Its template shows in the rows' content."""
    rewards = source.rewards or []
    return {
        **source.model_dump(include={"system_prompt", "max_prompt_tokens", "max_example_tokens"}),
        "number of rewards": len(rewards),
        "rewards": [_reward_identity(reward, plan) for reward in rewards],
        "agent": _agent_identity(source.agent),
    }


def _reward_model(reward: RewardConfig, plan: ModelPlan) -> RolePlan | None:
    return plan.reward_models.get(scorer_key(reward)) if isinstance(reward, ModelRewardConfig) else None


def _reward_identity(reward: RewardConfig, plan: ModelPlan) -> dict[str, Any]:
    identity = reward_identity(reward)
    model = _reward_model(reward, plan)
    if model:
        del identity["path"], identity["revision"]
        identity["model"] = f"weights {model.fingerprint}"
    return identity


def _reward_model_contents(reward: RewardConfig, plan: ModelPlan, key: str) -> dict[str, Any]:
    model = _reward_model(reward, plan)
    if model is None:
        return {}
    # The pad token and the length decide where a conversation's score is read, and whether it has one.
    scoring = {name: model.folder.text_settings.get(name) for name in ("pad_token_id", "max_position_embeddings")}
    contents: dict[str, Any] = _tokenizer_identity(Tokenizer.load(model.folder.path), f" of {key}")
    del contents[f"stop tokens of {key}"]
    return contents | {f"config.json of {key}": _computation(model.folder) | scoring}


def _evaluation_digest(config: Config, plan: ModelPlan, prompts: Prompts) -> str:
    sets = {name: [(one.text, one.label) for one in own] for name, own in prompts.eval.items()}
    rewards = [_reward_identity(reward, plan) for reward in config.eval_rewards or []]
    sources = [source for own in config.data.eval.values() for source in own if source.changes_episodes]
    rewards += [_source_identity(source, plan) | {"max_new_tokens": source.max_new_tokens} for source in sources]
    described = json.dumps([sets, rewards, config.evaluation.model_dump(mode="json")], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:12]


def flattened(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value and not prefix.endswith(_FREE_FORM):
        for key, item in value.items():
            yield from flattened(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), list(value) if isinstance(value, tuple) else value
