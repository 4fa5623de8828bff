"""Fill a decoder's tensors, each from its own slices of the files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paddle_rl.kernels import ModelShape
from paddle_rl.models.decoder import Decoder, shape_on_rank
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.layers import Weights
from paddle_rl.models.paddlenlp.plain import PlainSpec
from paddle_rl.models.quantization import quantize
from paddle_rl.models.spec import ModelSpec
from paddle_rl.models.starting_weights import StartingWeights
from paddle_rl.parallel.layout import Place
from paddle_rl.parallel.pieces import WeightSource
from paddle_rl.parallel.storage import adopt, dtype_name, from_numpy, numpy_dtype


def build_decoder(spec: ModelSpec, place: Place, dtype: str, tensor_group: Any, shared: Weights) -> Decoder:
    """The decoder, or the adapter that stands in for it."""
    if not isinstance(spec, PlainSpec):
        return Decoder(spec, place, dtype, tensor_group, shared)
    from paddle_rl.models.paddlenlp.model import PlainModel

    return PlainModel(spec, dtype)


def kernel_shape(spec: ModelSpec, tensor: int) -> ModelShape | None:
    """None for a model in PaddleNLP's own class, which brings its own attention and norms."""
    return None if isinstance(spec, PlainSpec) else shape_on_rank(spec.architecture, tensor)


def load_weights(decoder: Decoder, source: WeightSource, keys: Iterable[str]) -> None:
    for key in keys:
        layout = decoder.layouts[key]
        if decoder.spec.quantization and decoder.spec.is_quantized(key):
            codes, scales = quantize(layout, source, decoder.spec.quantization)
            adopt(decoder.weights[key], from_numpy(codes))
            adopt(decoder.weights[f"{key}.scales"], from_numpy(scales))
        else:
            adopt(
                decoder.weights[key], from_numpy(layout.assemble(source, numpy_dtype(dtype_name(decoder.weights[key]))))
            )


def load_decoder(path: Path, dtype: str = "float32") -> Decoder:
    """A whole language model in one process."""
    folder = ModelFolder(Path(path))
    spec = ModelSpec(folder.architecture)
    source = StartingWeights(folder, spec)
    source.check()
    decoder = Decoder(spec, Place(), dtype)
    load_weights(decoder, source, decoder.layouts)
    return decoder
