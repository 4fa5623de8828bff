"""Which tensors a model has on a rank, how they map to the whole weights, and which of them train."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from paddle_rl.config.models import LoraConfig, Quantization
from paddle_rl.models.architecture import Architecture
from paddle_rl.parallel.layout import Place
from paddle_rl.parallel.pieces import ParameterLayout, Piece, share

EMBEDDING, LM_HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
VALUE_WEIGHT, VALUE_BIAS = "score.weight", "score.bias"
Layouts = dict[str, ParameterLayout]


@dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    lm_head: bool = True
    value_head: bool = False
    trained: bool = True
    lora: LoraConfig | None = None
    quantization: Quantization | None = None
    frozen_layers: int = 0
    scores_sequences: bool = False  # a reward model in training: its head has no bias, as in transformers

    def layouts(self, place: Place) -> Layouts:
        """The tensors of the rank at `place`, in the order of use."""
        layouts: Layouts = {}
        if place.is_first_stage:
            layouts[EMBEDDING] = self._vocabulary(EMBEDDING, place, counted=True)
        for layer in self.layers(place):
            layouts.update(self._layer(layer, place))
        if place.is_last_stage:
            layouts.update(self._heads(place))
        return layouts

    def layers(self, place: Place) -> range:
        return share(self.architecture.layers, place.stages, place.stage)

    def whole_weights(self) -> dict[str, Piece]:
        """Every weight of the model, by its Hugging Face name."""
        return {piece.name: piece for layout in self.layouts(Place()).values() for piece in layout.pieces}

    def trained_weights(self) -> dict[str, Piece]:
        """The weights of the tensors that train."""
        return {piece.name: piece for one in self.layouts(Place()).values() if one.trainable for piece in one.pieces}

    def is_held(self, name: str) -> bool:
        """Whether a weight must stay as it is although the fused tensor that it is a part of trains."""
        lora = self.lora
        if lora is None or lora.bias != "lora_only" or lora.target_modules == "all-linear":
            return False
        return name.endswith("_proj.bias") and name.split(".")[-2] not in lora.target_modules

    def is_quantized(self, key: str) -> bool:
        return self.quantization is not None and key.endswith("_proj.weight")

    def _fully_trained(self, module: str) -> bool:
        return self.trained and (self.lora is None or module in self.lora.modules_to_save)

    def _vocabulary(self, name: str, place: Place, counted: bool) -> ParameterLayout:
        size, hidden = self.architecture.vocab_size, self.architecture.hidden_size
        height = -(-size // place.tensor)
        rows = range(size)[place.tensor_rank * height :][:height]
        modules = [name.split(".")[-2]] if not self.architecture.tied else ["embed_tokens", "lm_head"]
        trainable = any(map(self._fully_trained, modules)) and not (name == EMBEDDING and self.frozen_layers)
        piece = Piece(name, (size, hidden), rows, range(hidden), counted=counted)
        return ParameterLayout((height, hidden), (piece,), trainable)

    def _heads(self, place: Place) -> Iterator[tuple[str, ParameterLayout]]:
        hidden = self.architecture.hidden_size
        yield FINAL_NORM, _vector(FINAL_NORM, hidden, place, place.sequence_parallel, self._fully_trained("norm"))
        if self.lm_head and not self.architecture.tied:
            yield LM_HEAD, self._vocabulary(LM_HEAD, place, counted=True)
        elif self.lm_head and not place.is_first_stage:
            yield EMBEDDING, self._vocabulary(EMBEDDING, place, counted=False)
        if self.value_head:
            height = -(-hidden // place.tensor)
            piece = Piece(VALUE_WEIGHT, (hidden, 1), range(hidden)[place.tensor_rank * height :][:height], range(1))
            yield VALUE_WEIGHT, ParameterLayout((height, 1), (piece,), self.trained)
        if self.value_head and not self.scores_sequences:
            yield VALUE_BIAS, _vector(VALUE_BIAS, 1, place, partial=False, trainable=self.trained)

    def _layer(self, layer: int, place: Place) -> Iterator[tuple[str, ParameterLayout]]:
        model, prefix = self.architecture, f"model.layers.{layer}."
        trained = self.trained and layer >= self.frozen_layers
        norms = [("input_layernorm", model.hidden_size), ("post_attention_layernorm", model.hidden_size)]
        norms += [("self_attn.q_norm", model.head_dim), ("self_attn.k_norm", model.head_dim)] * model.qk_norm
        for module, width in norms:
            # A norm sees a share of the rows under sequence parallelism, and a per-head one a share of the heads.
            partial = place.sequence_parallel or module.startswith("self_attn")
            name = f"{prefix}{module}.weight"
            yield name, _vector(name, width, place, partial, trained and self._fully_trained("norm"))
        for projection in _projections(model, place):
            yield from self._projection(prefix, projection, place, is_frozen=layer < self.frozen_layers)

    def _projection(
        self, prefix: str, projection: "_Projection", place: Place, is_frozen: bool
    ) -> Iterator[tuple[str, ParameterLayout]]:
        key, lora, trained = prefix + projection.name, self.lora, self.trained and not is_frozen
        rows, width = projection.rows, sum(len(part.columns) for part in projection.parts)
        split_by_rows = len(rows) < projection.inputs
        adapted = [
            part
            for part in projection.parts
            if lora and (lora.target_modules == "all-linear" or part.name.split(".")[-1] in lora.target_modules)
        ]
        weights, biases, ups = [], [], []
        downs: list[Piece] = []
        column = 0
        for part in projection.parts:
            name, copied = prefix + part.name, part.copies > 1
            first_copy = place.tensor_rank % part.copies == 0
            weight = Piece(f"{name}.weight", (projection.inputs, part.outputs), rows, part.columns, 0, column)
            weights.append(weight._replace(counted=first_copy, partial=copied))
            by_column = weights[-1]._replace(counted=place.tensor_rank == 0) if split_by_rows else weights[-1]
            bias = by_column._replace(name=f"{name}.bias", whole=(1, part.outputs), rows=range(1))
            biases.append(bias._replace(partial=copied or (split_by_rows and place.sequence_parallel)))
            if lora and part in adapted:
                ranks, everywhere = range(lora.rank), place.tensor > 1 and not split_by_rows
                at = len(downs) * lora.rank
                down = Piece(f"{name}.lora_A.weight", (projection.inputs, lora.rank), rows, ranks, 0, at)
                downs.append(down._replace(counted=split_by_rows or place.tensor_rank == 0, partial=everywhere))
                up = by_column._replace(name=f"{name}.lora_B.weight", whole=(lora.rank, part.outputs), rows=ranks)
                ups.append(up._replace(partial=copied or split_by_rows))
            column += len(part.columns)
        yield f"{key}.weight", ParameterLayout((len(rows), width), tuple(weights), trained and lora is None)
        if projection.bias:
            bias_trains = lora is None or lora.bias == "all" or (lora.bias == "lora_only" and bool(adapted))
            yield f"{key}.bias", ParameterLayout((width,), tuple(biases), trained and bias_trains)
        if lora and adapted and not is_frozen:
            yield f"{key}.lora_A", ParameterLayout((len(rows), lora.rank * len(adapted)), tuple(downs), trained)
            yield f"{key}.lora_B", ParameterLayout((lora.rank, width), tuple(ups), trained)

    def frozen(self) -> "ModelSpec":
        """The starting weights alone."""
        return replace(self, trained=False, lora=None, value_head=False, frozen_layers=0)


class _Part(NamedTuple):
    name: str
    outputs: int
    columns: range  # those on this rank
    copies: int = 1  # tensor ranks that hold the same columns and rows


class _Projection(NamedTuple):
    """Hugging Face projections with the same input, side by side in one matrix."""

    name: str
    inputs: int
    rows: range
    parts: list[_Part]
    bias: bool


def _projections(model: Architecture, place: Place) -> list[_Projection]:
    hidden, inner = model.hidden_size, model.intermediate_size
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    copies = max(1, place.tensor // model.kv_heads)
    own_queries = share(queries, place.tensor, place.tensor_rank)
    own_keys = share(keys, place.tensor // copies, place.tensor_rank // copies)
    own_inner, everything = share(inner, place.tensor, place.tensor_rank), range(hidden)
    qkv = [_Part("self_attn.q_proj", queries, own_queries)]
    qkv += [_Part(f"self_attn.{name}_proj", keys, own_keys, copies) for name in "kv"]
    gate_up = [_Part(f"mlp.{name}_proj", inner, own_inner) for name in ("gate", "up")]
    output, down = [_Part("self_attn.o_proj", hidden, everything)], [_Part("mlp.down_proj", hidden, everything)]
    return [
        _Projection("self_attn.qkv_proj", hidden, everything, qkv, model.qkv_bias),
        _Projection("self_attn.o_proj", queries, own_queries, output, model.output_bias),
        _Projection("mlp.gate_up_proj", hidden, everything, gate_up, model.mlp_bias),
        _Projection("mlp.down_proj", inner, own_inner, down, model.mlp_bias),
    ]


def _vector(name: str, width: int, place: Place, partial: bool, trainable: bool) -> ParameterLayout:
    """A vector of which every tensor rank holds a copy."""
    piece = Piece(name, (1, width), range(1), range(width), 0, 0, place.tensor_rank == 0, partial and place.tensor > 1)
    return ParameterLayout((width,), (piece,), trainable)
