"""A PaddleNLP model behind the decoder's interface: padded rows, whole logits, no shared prompts."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_rl import kernels
from paddle_rl.device import current_device
from paddle_rl.errors import UserError
from paddle_rl.models.decoder import OutputOptions, Outputs
from paddle_rl.models.paddlenlp.folder import PaddleNLPSpec
from paddle_rl.models.paddlenlp.library import build
from paddle_rl.packing import PackedBatch
from paddle_rl.parallel.layout import Place
from paddle_rl.parallel.storage import release, unallocated_parameter
from paddle_rl.records import Ints
from paddle_rl.tensors import to_tensor
from paddle_rl.weights.names import VALUE_BIAS, VALUE_WEIGHT

_LEAST_FILL = 0.75  # of a padded row


class Rows(NamedTuple):
    """What the model made of a packed batch, with padding in between."""

    logits: Tensor  # [padded rows, vocabulary]
    hidden: Tensor | None  # [padded rows, hidden], for a value head
    places: Ints  # [rows], where each row of the batch is


class PaddleNLPModel(nn.Layer):
    """A model in PaddleNLP's own class. Its tensors have no memory until they are loaded."""

    borrowed: frozenset[str] = frozenset()
    needs_probe = False

    def __init__(self, spec: PaddleNLPSpec, dtype: str) -> None:
        super().__init__()
        if dtype != "float32" and not current_device().is_accelerator:
            raise UserError(f"PaddleNLP's {spec.outline.class_name} cannot run in {dtype} on a CPU. Set dtype=float32.")
        kernels.prepare(dtype)
        self.spec, self.architecture, self.dtype_name = spec, spec.architecture, dtype
        self.model, self.layouts = build(spec.folder, dtype), spec.layouts(Place())
        self.weights, built = {}, self.model.state_dict()
        for key, layout in self.layouts.items():
            is_head = key in (VALUE_WEIGHT, VALUE_BIAS)
            self.weights[key] = unallocated_parameter(layout.shape, dtype, layout.trainable) if is_head else built[key]
            self.weights[key].stop_gradient = not layout.trainable
            release(self.weights[key])
        accepted = inspect.signature(self.model.forward).parameters
        self._takes_positions = "position_ids" in accepted
        self._cache_argument = next((name for name in ("past_key_values", "cache") if name in accepted), None)

    def forward(self, batch: PackedBatch, received: None = None, **options: Any) -> Rows:
        """Each tree is one whole sequence. Padding goes on the right, where a causal model needs no mask.

        The decoder's options concern recomputation and LoRA, which a plan refuses for these models.
        """
        logits, hidden, places, filled = [], [], np.zeros(len(batch), np.int64), 0
        for trees in _of_similar_length(batch.trees):
            width = len(trees[0])
            ids = np.zeros((len(trees), width), np.int64)
            for row, tree in zip(ids, trees, strict=True):
                row[: len(tree)] = batch.token_ids[tree.start : tree.stop]
                places[tree.start : tree.stop] = filled + np.arange(len(tree))
                filled += width
            own_logits, own_hidden = self._with_hidden(ids) if self.spec.value_head else (self._call(ids).logits, None)
            logits.append(own_logits.flatten(0, 1))
            hidden.append(own_hidden)
        return Rows(paddle.concat(logits), paddle.concat(hidden) if self.spec.value_head else None, places)

    def can_drop_rows(self, dropout_seed: int | None) -> bool:
        return False

    def outputs(self, computed: Rows, rows: Ints, targets: Ints, wanted: OutputOptions) -> Outputs:
        chosen, outputs = to_tensor(computed.places[rows]), Outputs()
        # An expert that no token visited, or a critic's unused head, must still get a gradient: zero.
        trained = [one for one in self.weights.values() if not one.stop_gradient and paddle.is_grad_enabled()]
        zero = 0.0 * sum(weight.flatten()[:1].astype("float32") for weight in trained)
        if wanted.values:
            weight, bias = (self.weights[key].astype("float32") for key in (VALUE_WEIGHT, VALUE_BIAS))
            hidden = paddle.gather(computed.hidden, chosen).astype("float32")
            outputs.values = (paddle.matmul(hidden, weight) + bias).flatten() + zero
        if wanted.logprobs:
            logits = paddle.gather(computed.logits, chosen).astype("float32") / wanted.temperature
            everything = logits - paddle.logsumexp(logits, axis=1, keepdim=True)
            outputs.logprobs = paddle.index_sample(everything, to_tensor(targets[:, None])).flatten() + zero
            if wanted.entropy != "none":
                everything = everything if wanted.entropy == "gradient" else everything.detach()
                outputs.entropy = -(everything.exp() * everything).sum(axis=1)
        return outputs

    def next_logits(self, sequences: Ints, cache: Any, *, cached: bool) -> tuple[Tensor, Any]:
        """For generation: [sequences, vocabulary] after [sequences, length] ids, and the cache for one token more."""
        if not cached or self._cache_argument is None:
            return self._call(sequences).logits[:, -1].astype("float32").contiguous(), None
        known = 0 if cache is None else sequences.shape[1] - 1
        result = self._call(sequences, known, use_cache=True, **{self._cache_argument: cache})
        return result.logits[:, -1].astype("float32").contiguous(), result.past_key_values

    def _call(self, ids: Ints, known: int = 0, **options: Any) -> Any:
        """The first `known` columns are in the cache."""
        if self._takes_positions:
            options["position_ids"] = to_tensor(np.tile(np.arange(known, ids.shape[1]), (len(ids), 1)))
        # Without a mask, some families take every pad token for padding.
        inputs = {
            "input_ids": to_tensor(ids[:, known:].copy()),
            "attention_mask": paddle.ones(ids.shape, "int64"),
        }
        try:
            return self.model(**inputs, **{"use_cache": False, **options}, return_dict=True)
        except (AssertionError, AttributeError, IndexError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(
                f"PaddleNLP's {self.spec.outline.class_name} fails on {ids.shape[1]} tokens with Paddle "
                f"{paddle.__version__} ({cause}). If the model takes that many, choose another model."
            ) from error

    def _with_hidden(self, ids: Ints) -> tuple[Tensor, Tensor]:
        seen: list[Any] = []
        backbone = getattr(self.model, self.spec.outline.backbone)
        hook = backbone.register_forward_post_hook(lambda layer, inputs, result: seen.append(result[0]))
        try:
            logits = self._call(ids).logits
        finally:
            hook.remove()
        # ChatGLM's backbones put the sequence axis first, which a square batch would hide.
        if self.spec.outline.class_name.startswith("ChatGLM"):
            seen = [hidden.transpose([1, 0, 2]) for hidden in seen]
        if [tuple(hidden.shape) for hidden in seen] != [(*ids.shape, self.architecture.hidden_size)]:
            raise UserError(
                f"PaddleNLP's {self.spec.outline.class_name} does not give the hidden states that a critic needs. "
                "Choose an algorithm without one, such as grpo, or set critic.path."
            )
        return logits, seen[0].flatten(0, 1)


def _of_similar_length(trees: Sequence[range]) -> Iterator[list[range]]:
    """The longest first, in each group too."""
    group: list[range] = []
    for tree in sorted(trees, key=len, reverse=True):
        if group and len(tree) < _LEAST_FILL * len(group[0]):
            yield group
            group = []
        group.append(tree)
    yield group
