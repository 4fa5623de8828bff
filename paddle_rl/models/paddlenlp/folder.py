"""The folders of models that run in PaddleNLP's own classes. Their weights keep PaddleNLP's names and orientation."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from paddle_rl.errors import UserError
from paddle_rl.models.architecture import Architecture
from paddle_rl.models.families import FAMILIES
from paddle_rl.models.folder import FileLayout, ModelFolder
from paddle_rl.models.paddlenlp.reading import refuse_quantized
from paddle_rl.models.parts import Block, Layouts, Part, UnsupportedModel
from paddle_rl.models.spec import ModelSpec
from paddle_rl.parallel.layout import Place
from paddle_rl.parallel.pieces import ParameterLayout, Piece, WeightSource
from paddle_rl.weights.model_files import WeightFiles, scan_folder, weight_files
from paddle_rl.weights.names import VALUE_BIAS, VALUE_WEIGHT
from paddle_rl.weights.settings_file import Settings, read_settings
from paddle_rl.weights.tensor_files import writer_of
from paddle_rl.weights.writing import FileTensor, read_chunks, write_folder

# A folder remembers how it was last run. Here every rank runs the whole model, with no optional kernel.
ONE_DEVICE_SETTINGS = {
    **{f"{kind}_parallel_degree": 1 for kind in ("tensor", "pipeline", "sep", "context")},
    **{f"use_{kernel}": False for kernel in ("flash_attention", "fused_rms_norm", "fused_rope", "fused_linear")},
    "tensor_parallel_rank": 0,
    "sequence_parallel": False,
    "recompute": False,
    "use_fused_linear_cross_entropy": False,
}
# The causal models of PaddleNLP 3.0.0b4 that are worth installing it for.
_ITS_MODEL_TYPES = (
    *("RefinedWeb", "bloom", "chatglm", "chatglm_v2", "codegen", "gemma", "gpt", "gptj", "opt", "qwen", "yuan"),
    *("llama", "mistral", "qwen2"),
)


@dataclass(frozen=True)
class _OpaqueLayer(Part):
    """Stands for a layer of PaddleNLP's in plans and estimates. Only its width is known."""

    hidden_size: int
    window: int = 0  # every sample is longer, so packing gives each its own copy of the prompt

    @property
    def weights(self) -> tuple[()]:
        return ()

    def activations(self, place: Place) -> float:
        """The least that a layer keeps: the inputs and outputs of two norms."""
        return 4 * self.hidden_size

    def splits_over(self, tensor: int) -> bool:
        return tensor == 1

    def build(self, context: object) -> NoReturn:
        raise TypeError("PaddleNLP builds its own layers.")


class PaddleNLPTensor(NamedTuple):
    names: tuple[str, ...]  # a tied weight has several
    shape: tuple[int, ...]
    trainable: bool = True

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def piece(self) -> Piece:
        height, width = (1, *self.shape)[-2:]
        return Piece(self.name, (height, width), range(height), range(width))


class Outline(NamedTuple):
    """What PaddleNLP builds from a config. A checkpoint keeps it, so that an export needs no PaddleNLP."""

    class_name: str
    backbone: str  # the attribute that holds everything but the head
    vocab_size: int
    hidden_size: int
    layers: int
    max_positions: int | None
    tensors: tuple[PaddleNLPTensor, ...]

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Outline":
        tensors = tuple(
            PaddleNLPTensor(tuple(names), tuple(shape), trains) for names, shape, trains in saved["tensors"]
        )
        return cls(**{**saved, "tensors": tensors})


@dataclass(frozen=True, kw_only=True)
class PaddleNLPSpec(ModelSpec):
    """A model in PaddleNLP's own class, in a role. A critic keeps the language model's head, unused."""

    outline: Outline
    folder: Path

    @property
    def tensors(self) -> tuple[PaddleNLPTensor, ...]:
        if not self.value_head:
            return self.outline.tensors
        weight, bias = (
            PaddleNLPTensor((VALUE_WEIGHT,), (self.outline.hidden_size, 1)),
            PaddleNLPTensor((VALUE_BIAS,), (1,)),
        )
        return *self.outline.tensors, weight, bias

    def layouts(self, place: Place) -> Layouts:
        return {
            tensor.name: ParameterLayout(tensor.shape, (tensor.piece,), self.trained and tensor.trainable)
            for tensor in self.tensors
        }


class PaddleNLPFolder(ModelFolder):
    def __init__(self, path: Path, outline: Outline) -> None:
        self.path, self.outline = path, outline
        self.file_layout, self.carried = FileLayout(), {}
        self.settings = self.text_settings = read_settings(path / "config.json")
        self.declared = self.architecture = Architecture(
            model_type=self.settings.get("model_type", outline.class_name),
            vocab_size=outline.vocab_size,
            hidden_size=outline.hidden_size,
            blocks=(Block(mixer=(_OpaqueLayer(outline.hidden_size),), feed_forward=()),) * outline.layers,
            max_positions=outline.max_positions,
        )

    def spec(self, **options: Any) -> PaddleNLPSpec:
        return PaddleNLPSpec(self.architecture, outline=self.outline, folder=self.path, **options)

    @cached_property
    def weights(self) -> WeightFiles:
        tensors, file = scan_folder(self.path), weight_files(self.path)[0]
        if file.suffix == ".safetensors" and writer_of(file) not in ("np", None):
            raise UserError(
                f"{self.path} is in the format of transformers, and this family runs only from PaddleNLP's. Convert a "
                "copy once: AutoModelForCausalLM.from_pretrained(COPY, convert_from_torch=True).save_pretrained(NEW), "
                "and put the tokenizer's files beside it."
            )
        for tensor in self.outline.tensors:
            # A folder may hold any of a tied weight's names, and a backbone saved alone has no prefix.
            names = [*tensor.names, *(name.removeprefix(f"{self.outline.backbone}.") for name in tensor.names)]
            if found := [tensors.pop(name) for name in names if name in tensors]:
                tensors[tensor.name] = found[0]
        return _PaddleWeightFiles(tensors, self.path)

    def unused_weights(self) -> list[str]:
        """Masks and cached frequencies aside."""
        return [name for name in super().unused_weights() if len(self.weights.tensors[name].shape) in (1, 2)]


class _PaddleWeightFiles(WeightFiles):
    def _is_transposed(self, name: str) -> bool:
        return False


class PaddleNLPWeights:
    """What a role starts from: the folder's weights, and a value head of zeros if it has none."""

    def __init__(self, folder: ModelFolder, spec: PaddleNLPSpec) -> None:
        self._files, self._spec = folder.weights, spec

    def check(self) -> None:
        shapes = {tensor.name: tensor.shape for tensor in self._spec.tensors}
        new = {name for name in (VALUE_WEIGHT, VALUE_BIAS) if name not in self._files}
        self._files.check_shapes({name: shape for name, shape in shapes.items() if name not in new})

    def read(self, name: str, rows: range, columns: range) -> np.ndarray:
        if name in (VALUE_WEIGHT, VALUE_BIAS) and name not in self._files:
            return np.zeros((len(rows), len(columns)), np.float32)
        return self._files.read(name, rows, columns)


def open_model(path: Path) -> ModelFolder:
    """A native model if it can be one, and otherwise one of PaddleNLP's."""
    try:
        return ModelFolder(path)
    except UnsupportedModel as error:
        settings = read_settings(path / "config.json")
        # PaddleNLP ignores what it does not know, such as a RoPE type, so a native family must be of its own saving.
        is_foreign = "transformers_version" in settings and "paddlenlp_version" not in settings
        if is_foreign and str(settings.get("model_type")) in FAMILIES:
            raise
        if importlib.util.find_spec("paddlenlp") is None:
            if settings.get("model_type") not in _ITS_MODEL_TYPES:
                raise
            raise UserError(
                f"{error} PaddleNLP has this family: `pip install 'paddle-rl[paddlenlp]'` adds it."
            ) from None
        from paddle_rl.models.paddlenlp.library import outline_of

        refuse_quantized(settings, str(path / "config.json"))
        outline = outline_of(path)
        if outline is None:
            raise
        return PaddleNLPFolder(path, outline)


def outlined_settings(original: Settings, dtype: str) -> dict[str, Any]:
    """The config.json of the trained model."""
    dropped = (*ONE_DEVICE_SETTINGS, "torch_dtype")
    return {**{key: value for key, value in original.items() if key not in dropped}, "dtype": dtype}


def write_outlined_model(folder: Path, spec: PaddleNLPSpec, source: WeightSource, settings: Settings) -> None:
    tensors = [
        FileTensor(name, tensor.shape, partial(read_chunks, tensor.piece, source, transposed=False))
        for tensor in spec.tensors
        for name in tensor.names
    ]
    write_folder(folder, tensors, settings, writer="np")
