"""What the methods that learn from given answers share: one update from a batch of examples."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from paddle import Tensor

from paddle_rl.methods.base import Method, evaluation_prefix
from paddle_rl.models.decoder import OutputOptions, Outputs
from paddle_rl.packing import Item
from paddle_rl.parallel.balance import ItemSize
from paddle_rl.parallel.stopping import agreeing
from paddle_rl.records import Floats, Prompt, TokenPath
from paddle_rl.tensors import to_tensor
from paddle_rl.training.optimizers import learning_rate


class Supervised(Method, ABC):
    outputs: ClassVar[OutputOptions]  # what the loss needs of the actor

    @abstractmethod
    def items(self, example: Prompt) -> list[Item]:
        """The token paths to run. Those of one item reach `sums` together and in order."""

    @abstractmethod
    def count(self, examples: Sequence[Prompt]) -> int:
        """What the summed loss of these examples is divided by."""

    def begin_batch(self, examples: Sequence[Prompt]) -> None:
        """Sees all examples of a step or an evaluation before `sums` does, for a term with its own divisor."""

    @abstractmethod
    def sums(
        self, paths: Sequence[TokenPath], outputs: Outputs, reference_logprobs: Tensor | None
    ) -> dict[str, Tensor]:
        """The "loss" and other metrics of a micro-batch, undivided, from numbers for the trained tokens of `paths`."""

    def step(self, step: int) -> dict[str, float]:
        learner, steps = self.roles.learners[0], self.inputs.steps
        with agreeing(self.world):
            examples = self.inputs.prompts.train.take(self.config.train.batch_size, step=step, total_steps=steps)
        items = self._own_items(examples)
        reference = self._reference_logprobs(items)
        rate = learning_rate(self.config.optimizer, step, steps)
        with self.phases("update"), learner.role.resident(changes=True):
            dropout_key = self.config.seed, self.inputs.stage, step
            metrics = self._run(items, reference, self.count(examples), learner.loss_scale, dropout_key)
            norms = learner.apply_gradients({"actor": rate})
        tokens = sum(len(one.token_ids) + sum(len(answer.token_ids) for answer in one.answers) for one in examples)
        update = {"grad_norm": norms["actor"] if norms else 0.0, "lr": rate, "skipped_updates": float(norms is None)}
        return metrics | update | learner.role.expert_load.take_metrics(self.world) | {"tokens/trained": tokens}

    def evaluate(self, step: int, name: str, prompts: Sequence[Prompt]) -> dict[str, float]:
        examples = list(prompts)
        items = self._own_items(examples)
        reference = self._reference_logprobs(items)
        with self.roles.actor.resident():
            metrics = self._run(items, reference, self.count(examples)) | {"count": len(examples)}
        return {f"{evaluation_prefix(name)}/{key}": value for key, value in metrics.items()}

    def _own_items(self, examples: Sequence[Prompt]) -> list[Item]:
        """Those that this rank's replica runs. Every rank has drawn the same examples."""
        self.begin_batch(examples)
        actor, items, sizes = self.roles.actor, [], []
        for group, example in enumerate(examples):
            shared = len(example.token_ids)
            for item in self.items(example):
                items.append(item)
                sizes.append(ItemSize(group, shared, sum(max(0, len(path.token_ids) - 1 - shared) for path in item)))
        return [item for item, replica in zip(items, actor.assign(sizes), strict=True) if replica is actor.replica]

    def _reference_logprobs(self, items: Sequence[Item]) -> dict[int, Floats]:
        if self.roles.reference is None:
            return {}
        with self.phases("reference"):
            return self.roles.reference.per_token(items, "logprobs")

    def _run(
        self,
        items: Sequence[Item],
        reference: dict[int, Floats],
        count: int,
        loss_scale: float | None = None,
        dropout_key: Sequence[int] = (),
    ) -> dict[str, float]:
        """Collective. The metrics over all replicas. With a loss scale, leaves the gradient of the mean loss."""
        actor, totals = self.roles.actor, Counter[str]()

        def loss_of(members: Sequence[int], outputs: Outputs) -> Tensor:
            of_reference = to_tensor(np.concatenate([reference[member] for member in members])) if reference else None
            sums = self.sums([path for member in members for path in items[member]], outputs, of_reference)
            if actor.reports:
                totals.update({key: value.item() for key, value in sums.items()})
            return sums["loss"] * ((loss_scale or 1.0) / count)

        actor.run(items, self.outputs, loss_of, backward=loss_scale is not None, dropout_key=dropout_key)
        shares = self.world.gather(totals)
        return {key: sum(share.get(key, 0.0) for share in shares) / count for key in sorted(set().union(*shares))}
