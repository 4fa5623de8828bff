"""Direct preference optimisation and its relatives: the policy itself learns from chosen and rejected answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl.algorithms.preferences import PREFERENCE_LOSSES, Responses
from paddle_rl.config.schema import Config
from paddle_rl.methods.base import RequiredRoles
from paddle_rl.methods.supervised import Supervised
from paddle_rl.models.decoder import OutputOptions, Outputs
from paddle_rl.packing import Item
from paddle_rl.records import Prompt, TokenPath
from paddle_rl.tensors import to_tensor

_TIE = 1e-4  # a smaller margin is rounding, as all are before the first update


@dataclass(frozen=True, eq=False)
class _PairPath(TokenPath):
    is_rejected: bool = False
    prompt_targets: int = 0  # how many of its trained tokens are the prompt's, for the likelihood term alone


class PreferenceOptimisation(Supervised):
    outputs = OutputOptions(logprobs=True)

    @staticmethod
    def required_roles(config: Config) -> RequiredRoles:
        return RequiredRoles(reference=config.needs_reference)

    def items(self, example: Prompt) -> list[Item]:
        """One item, of the chosen answer's paths and then the rejected one's. A reply of one turn has one."""
        paths: list[TokenPath] = []
        for answer in example.answers:
            path = TokenPath.of(example.token_ids, answer.token_ids, answer.train_mask)
            prompt_targets = 0
            if self.config.preference.learns_prompt and not paths:
                prompt_targets = int(path.train_mask.argmax()) - 1
                path.train_mask[1 : 1 + prompt_targets] = True
            paths.append(_PairPath(path.token_ids, path.train_mask, None, answer.is_rejected, prompt_targets))
        return [paths]

    def count(self, examples: Sequence[Prompt]) -> int:
        return len(examples)

    def begin_batch(self, examples: Sequence[Prompt]) -> None:
        paths = _as_pair_paths([path for example in examples for item in self.items(example) for path in item])
        chosen_tokens = sum(int(path.train_mask.sum()) for path in paths if not path.is_rejected)
        self._tokens_per_pair = chosen_tokens / len(examples)

    def sums(
        self, paths: Sequence[TokenPath], outputs: Outputs, reference_logprobs: Tensor | None
    ) -> dict[str, Tensor]:
        config, logprobs = self.config.preference, outputs.logprobs
        pair_paths = _as_pair_paths(paths)
        spans = _response_spans(pair_paths)
        chosen, rejected = (_responses(own, logprobs, reference_logprobs) for own in (spans[::2], spans[1::2]))
        losses, margins = PREFERENCE_LOSSES[config.loss](chosen, rejected, config)
        loss = losses.sum()
        if config.likelihood_weight:  # a mean over the step's tokens, once the step has divided by its pairs
            is_chosen = np.concatenate([np.full(one.train_mask.sum(), not one.is_rejected) for one in pair_paths])
            likelihood = (logprobs * to_tensor(is_chosen.astype(np.float32))).sum()
            loss = loss - config.likelihood_weight * likelihood / self._tokens_per_pair
        margins = margins.detach()
        wins = (margins > _TIE).astype("float32") + (margins >= -_TIE).astype("float32")  # a tie counts half
        sums = {"loss": loss, "accuracy": wins.sum() / 2, "margin": margins.sum()}
        for name, side in ("chosen", chosen), ("rejected", rejected):
            sums[f"{name}_logprob"] = (side.logprob.detach() / side.length).sum()
            if side.log_ratio is not None:
                sums[f"{name}_log_ratio"] = side.log_ratio.detach().sum()
        return sums


def _as_pair_paths(paths: Sequence[TokenPath]) -> list[_PairPath]:
    return [path for path in paths if isinstance(path, _PairPath)]


def _response_spans(paths: Sequence[_PairPath]) -> list[range]:
    """Where each response lies among the trained tokens. Chosen and rejected ones alternate."""
    spans, end = [], 0
    for _, of_side in groupby(paths, lambda path: path.is_rejected):
        own = list(of_side)
        start = end + own[0].prompt_targets
        end += sum(int(path.train_mask.sum()) for path in own)
        spans.append(range(start, end))
    return spans


def _responses(spans: Sequence[range], logprobs: Tensor, reference_logprobs: Tensor | None) -> Responses:
    def summed(numbers: Tensor) -> Tensor:
        return paddle.stack([numbers[span.start : span.stop].sum() for span in spans])

    # Token by token, since the two sums are large and nearly equal.
    log_ratio = None if reference_logprobs is None else summed(logprobs - reference_logprobs)
    return Responses(summed(logprobs), log_ratio, to_tensor(np.array([len(span) for span in spans], np.float32)))


METHOD = PreferenceOptimisation
