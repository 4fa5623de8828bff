"""A teacher that the run has loaded. Its layers give hidden states, and its head is applied a few rows at a time."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
from paddle import Tensor

from paddle_rl.config.distill import DistillConfig
from paddle_rl.kernels import VocabularySlice
from paddle_rl.kernels.divergence import Columns, FullDistribution, TeacherDistribution
from paddle_rl.models.decoder import OutputOptions, Outputs
from paddle_rl.parallel.offload import OffloadedTensors, OffloadStore
from paddle_rl.parallel.storage import from_numpy, numpy_dtype
from paddle_rl.records import Episode, EpisodeSummary, Ints, SharedVocabulary
from paddle_rl.rollout.exchange import EpisodeExchange
from paddle_rl.tensors import to_tensor
from paddle_rl.training.passes import own_episodes
from paddle_rl.training.plan import RolePlan
from paddle_rl.training.role import Role, RoleContext
from paddle_rl.training.teachers.base import Scored, Teacher


class TeacherHead:
    """Apart from the layers, since the update needs it alone, and cut where the student's head is cut."""

    def __init__(self, plan: RolePlan, student_tokens: int, context: RoleContext, store: OffloadStore | None) -> None:
        model, mesh = plan.spec.architecture, context.mesh
        (layout,) = replace(model.lm_head, vocab_size=student_tokens).layouts(mesh.place, trainable=False).values()
        tokens = layout.pieces[0].rows
        self.own = VocabularySlice(tokens.start, len(tokens), mesh.tensor)
        self.logit_scale = model.scales.logits
        self._weights = {}
        if mesh.place.is_last_stage:
            values = layout.assemble(plan.starting_weights(context.seed), numpy_dtype(context.dtype))
            self._weights["head"] = from_numpy(values)
        self.offloaded = OffloadedTensors(lambda: self._weights, store)
        self.offloaded.park()

    @property
    def weight(self) -> Tensor:
        return self._weights["head"]


class LocalTeacher(Teacher):
    def __init__(
        self, role: Role, head: TeacherHead, config: DistillConfig, vocabulary: SharedVocabulary, temperature: float
    ) -> None:
        super().__init__(config, vocabulary)
        self._role, self._head, self._scale = role, head, head.logit_scale / temperature

    def score(self, episodes: Sequence[EpisodeSummary], exchange: EpisodeExchange) -> None:
        own = own_episodes(self._role, exchange, episodes)

        def visit(members: Sequence[int], outputs: Outputs) -> None:
            samples = [own[member].sample for member in members]
            targets = [sample.token_ids[sample.train_mask] for sample in samples]
            scored, end = self._scored(outputs.hidden, np.concatenate(targets)), 0
            for member, its_targets in zip(members, targets, strict=True):
                start, end = end, end + len(its_targets)
                self._attach(own[member], scored.part(slice(start, end)))

        with self._role.resident(), self._head.offloaded.resident():
            self._role.run([one.sample.paths for one in own], OutputOptions(hidden=True), visit, backward=False)

    def _scored(self, hidden: Tensor, targets: Ints) -> Scored:
        weight, parts = self._head.weight, []
        columns = Columns(weight.shape[0], self._head.own, self.vocabulary)
        for rows in columns.chunks(hidden):
            logprobs = columns.logprobs(hidden[rows], weight, self._scale)
            top = []
            if self.config.form == "top_k":
                top = [one.numpy() for one in columns.likeliest(logprobs, min(self.config.top_k, self.vocabulary.size))]
            parts.append(Scored(columns.picked(logprobs, targets[rows]).numpy(), *top))
        scored = Scored.joined(parts)
        if self.config.form != "full":
            return scored
        # Normalised states are well within float16's range, which holds them more exactly than bfloat16 does.
        stored = "float32" if self._role.context.dtype == "float32" else "float16"
        return scored._replace(hidden=hidden.astype("float32").numpy().astype(stored, copy=False))

    def _distribution(self, episodes: Sequence[Episode]) -> TeacherDistribution:
        if self.config.form != "full" or not episodes:
            return super()._distribution(episodes)
        hidden = np.concatenate([one.teacher_hidden for one in episodes if one.teacher_hidden is not None], dtype="f4")
        return FullDistribution(to_tensor(hidden).astype(self._head.weight.dtype), self._head.weight, self._scale)

    def during_update(self) -> AbstractContextManager[None]:
        return self._head.offloaded.resident() if self.config.form == "full" else super().during_update()
