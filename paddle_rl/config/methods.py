"""The values of `method`, and what checking a config must know of each without importing Paddle."""

from dataclasses import dataclass
from typing import Literal

from paddle_rl.config.data import Kind

Result = Literal["language model", "reward model", "selection", "evaluation"]

_OF_GENERATING = "agent rewards rollout parallel.rollout_tensor parallel.bucket_mb"
_OF_SUPERVISED = "train.batch_size"
_OF_TRAINING = "optimizer actor.recompute train.eval_every train.best train.save_optimizer train.save_buffer_gib"
_OF_STEPS = "train.steps train.epochs train.save_every train.keep_checkpoints"
_OF_RL = (
    "algorithm critic reference scoring evaluation eval_rewards train.mini_batch_prompts train.epochs_per_rollout "
    "train.max_logprob_gap train.max_mean_logprob_gap rollout.staleness rollout.partial_tokens rollout.server "
    "parallel.rollout_ranks"
)


@dataclass(frozen=True)
class MethodInfo:
    data: Kind  # what a row of `data.train` is
    result: Result  # what a run leaves
    own_keys: str = ""  # the config keys that it reads, besides those that follow from `data` and `result`

    @property
    def generates(self) -> bool:
        return self.data == "prompts"

    @property
    def trains(self) -> bool:
        return self.result in ("language model", "reward model")

    @property
    def takes_steps(self) -> bool:
        return self.result != "evaluation"

    @property
    def keys(self) -> list[str]:
        """Of those that only some methods use."""
        keys = [self.own_keys, _OF_GENERATING if self.generates else _OF_SUPERVISED]
        if self.trains:
            keys.append(_OF_TRAINING)
        if self.takes_steps:
            keys.append(_OF_STEPS)
        return " ".join(keys).split()


# The code of each is in paddle_rl/methods/, in the file of its name.
METHODS = {
    "rl": MethodInfo("prompts", "language model", _OF_RL),
    "distill": MethodInfo("prompts", "language model", f"{_OF_RL} teacher distill"),
    "sft": MethodInfo("demonstrations", "language model"),
    "dpo": MethodInfo("preferences", "language model", "preference reference"),
    "reward_model": MethodInfo("pairs", "reward model"),
    "rejection_sampling": MethodInfo("prompts", "selection", "selection"),
    "eval": MethodInfo("prompts", "evaluation", "evaluation eval_rewards"),
}

# For each key that only some methods use, those methods.
USED_BY = {
    key: [name for name, user in METHODS.items() if key in user.keys] for info in METHODS.values() for key in info.keys
}


def methods_leaving(*results: Result) -> list[str]:
    return [name for name, info in METHODS.items() if info.result in results]
