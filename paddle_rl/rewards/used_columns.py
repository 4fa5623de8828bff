"""Which of a row's columns the rewards are given, beside its prompt and label."""

import inspect
from collections.abc import Sequence

from paddle_rl.config.rewards import JudgeRewardConfig, PythonRewardConfig, RewardConfig, ServerRewardConfig
from paddle_rl.data.template import spaced_fields, template_fields
from paddle_rl.rewards.code import layouts
from paddle_rl.text.substrings import before_first
from paddle_rl.user_code import load_object

_OF_RULES = {
    "countdown": ("numbers", "nums", "target"),
    "blocksworld": ("init", "goal", "plan"),
    "code": layouts.COLUMNS,
}
_OF_VERL = ("data_source", "extra_info", "reward_model")


def reads_column(rewards: Sequence[RewardConfig], name: str) -> bool:
    """Whether any reward is given this column. A function that takes any keyword reads them all."""
    read: list[str] = []
    for reward in rewards:
        read += [*reward.only, *_OF_RULES.get(reward.type, ())]
        if isinstance(reward, ServerRewardConfig):
            read += reward.columns
        if isinstance(reward, JudgeRewardConfig) and reward.prompt:
            read += [*template_fields(reward.prompt), *spaced_fields(reward.prompt)]
        if isinstance(reward, PythonRewardConfig):
            spec = reward.function
            function = load_object(spec, key="function") if isinstance(spec, str) else spec
            parameters = inspect.signature(function).parameters
            if "solution_str" in parameters:
                read += _OF_VERL
            elif any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
                return True
            else:
                read += parameters
    return any(_plain(name) in (_plain(one), before_first(_plain(one), ".")) for one in read)


def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")
