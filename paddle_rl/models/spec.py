"""A model in a role: which tensors it has on a rank, how they map to the whole weights, and which of them train."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from paddle_rl.config.models import LoraConfig, Quantization
from paddle_rl.models.architecture import Architecture, block_prefix
from paddle_rl.models.parts import Layouts, Tuning, ValueHead
from paddle_rl.parallel.layout import Place
from paddle_rl.parallel.pieces import ParameterLayout, Piece, share


def scales_key(key: str) -> str:
    """The tensor that holds the scales of a quantised matrix, whose codes are in `key`."""
    return f"{key}.scales"


def _whole(layouts: Iterable[ParameterLayout]) -> dict[str, Piece]:
    """A weight with several sections comes in as many pieces, even on one rank."""
    pieces = (piece for layout in layouts for piece in layout.pieces)
    return {one.name: one._replace(rows=range(one.whole[0]), columns=range(one.whole[1])) for one in pieces}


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
        """The tensors of the rank at `place`, block by block."""
        if place not in self._known_layouts:  # a search for a layout asks for the same few thousands of times
            self._known_layouts[place] = self._make_layouts(place)
        return dict(self._known_layouts[place])

    def layers(self, place: Place) -> range:
        """The layers of the pipeline stage at `place`."""
        return share(self.architecture.layers, place.stages, place.stage)

    def whole_weights(self) -> dict[str, Piece]:
        """Every weight of the model, by its standard name."""
        return _whole(self.layouts(Place()).values())

    def trained_weights(self) -> dict[str, Piece]:
        """The weights of the tensors that train."""
        return _whole(layout for layout in self.layouts(Place()).values() if layout.trainable)

    def is_held(self, name: str) -> bool:
        """Whether a weight must stay as it is although the fused tensor that it is a part of trains."""
        if self.lora is None or self.lora.bias != "lora_only" or not self.architecture.is_projection(name, "bias"):
            return False
        return not self._tuning.adapts(name.removesuffix(".bias"))

    def is_quantized(self, name: str) -> bool:
        """Whether a tensor or a whole weight is stored in 4 or 8 bits."""
        return self.quantization is not None and self.architecture.is_projection(name, "weight")

    def frozen_tensors(self, place: Place) -> list[str]:
        """The keys in `Decoder.weights` of the tensors that do not train, with the scales of quantised ones."""
        return self._with_scales([key for key, layout in self.layouts(place).items() if not layout.trainable])

    def shared_tensors(self, other: "ModelSpec", place: Place) -> list[str]:
        """The frozen tensors that `other` would load with the same values from the same folder, and never change."""
        if other.architecture != self.architecture:
            return []
        theirs = other.layouts(place)
        keys = [
            key for key, layout in self.layouts(place).items() if not layout.trainable and theirs.get(key) == layout
        ]
        if other.quantization != self.quantization:
            keys = [key for key in keys if not self.architecture.is_projection(key, "weight")]
        return self._with_scales(keys)

    def frozen(self) -> "ModelSpec":
        """The starting weights alone."""
        return replace(self, trained=False, lora=None, value_head=False, frozen_layers=0)

    def _with_scales(self, keys: list[str]) -> list[str]:
        return keys + [scales_key(key) for key in keys if self.is_quantized(key)]

    @cached_property
    def _known_layouts(self) -> dict[Place, Layouts]:
        return {}

    @property
    def _tuning(self) -> Tuning:
        return Tuning(self.trained, self.lora)

    def _make_layouts(self, place: Place) -> Layouts:
        model = self.architecture
        layouts: Layouts = {}
        if place.is_first_stage:
            layouts |= model.embedding.layouts(place, trainable=self._trains_embedding)
        for layer in self.layers(place):
            tuning = Tuning(trained=False) if layer < self.frozen_layers else self._tuning
            layouts |= model.blocks[layer].layouts(block_prefix(layer), place, tuning)
        if place.is_last_stage:
            layouts |= model.final_norm.layouts("", place, self._tuning)
            layouts |= self._head_layouts(place)
        return layouts

    def _head_layouts(self, place: Place) -> Layouts:
        model = self.architecture
        layouts: Layouts = {}
        if self.lm_head and not model.tied:
            layouts |= model.lm_head.layouts(place, trainable=self._tuning.trains_whole("lm_head"))
        elif self.lm_head and not place.is_first_stage:
            layouts |= model.embedding.layouts(place, trainable=self._trains_embedding, counted=False)
        if self.value_head:
            head = ValueHead(model.hidden_size, bias=not self.scores_sequences)
            layouts |= head.layouts(place, trainable=self.trained)
        return layouts

    @property
    def _trains_embedding(self) -> bool:
        if self.frozen_layers:
            return False
        as_head = self.architecture.tied and self._tuning.trains_whole("lm_head")
        return as_head or self._tuning.trains_whole("embed_tokens")
