"""Reward-model training by Bradley and Terry's loss: the mean over pairs of −log σ(chosen score − rejected score)."""

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl.methods.base import evaluation_prefix
from paddle_rl.methods.metrics import accuracy_interval
from paddle_rl.methods.supervised import Supervised
from paddle_rl.models.decoder import OutputOptions, Outputs
from paddle_rl.packing import Item
from paddle_rl.records import Prompt, TokenPath
from paddle_rl.training.reward_model import scored_path, up_to_scored_token


class RewardModelling(Supervised):
    outputs = OutputOptions(values=True)

    def items(self, example: Prompt) -> list[Item]:
        pad_token_id = self.roles.actor.plan.folder.text_settings.get("pad_token_id")
        conversations = [np.concatenate([example.token_ids, answer.token_ids]) for answer in example.answers]
        return [[scored_path(up_to_scored_token(token_ids, pad_token_id)) for token_ids in conversations]]

    def count(self, examples: Sequence[Prompt]) -> int:
        return len(examples)

    def sums(
        self, paths: Sequence[TokenPath], outputs: Outputs, reference_logprobs: Tensor | None
    ) -> dict[str, Tensor]:
        chosen, rejected = outputs.values.reshape([-1, 2]).unbind(axis=1)
        margins = chosen - rejected
        accuracy = (paddle.sign(margins.detach()) + 1) / 2  # a tie counts half
        return {
            "loss": paddle.nn.functional.softplus(-margins).sum(),
            "accuracy": accuracy.sum(),
            "margin": margins.detach().sum(),
        }

    def evaluate(self, step: int, name: str, prompts: Sequence[Prompt]) -> dict[str, float]:
        prefix, metrics = evaluation_prefix(name), super().evaluate(step, name, prompts)
        pairs = [example.answers for example in prompts]
        longer = np.mean([np.sign(len(chosen.token_ids) - len(rejected.token_ids)) for chosen, rejected in pairs])
        # What always choosing the longer answer, or always the shorter, would score: a model must beat that too.
        metrics[f"{prefix}/length_baseline"] = float(1 + abs(longer)) / 2
        questions = {repr(one.content or one.text) for one in prompts}  # the pairs of one are not independent
        return metrics | accuracy_interval(metrics[f"{prefix}/accuracy"], len(questions), prefix)


METHOD = RewardModelling
