"""Fill a decoder's tensors, each from its own slices of the files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paddle_rl.kernels import ModelShape
from paddle_rl.models.decoder import Decoder, shape_on_rank
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.layers import Weights
from paddle_rl.models.paddlenlp.folder import PaddleNLPSpec
from paddle_rl.models.quantization import quantize
from paddle_rl.models.spec import ModelSpec, scales_key
from paddle_rl.models.starting_weights import StartingWeights
from paddle_rl.parallel.layout import Place
from paddle_rl.parallel.pieces import WeightSource
from paddle_rl.parallel.storage import adopt, dtype_name, from_numpy, numpy_dtype


def build_decoder(
    spec: ModelSpec, place: Place, dtype: str, tensor_group: Any, shared: Weights, expert_group: Any = None
) -> Decoder:
    """The decoder, or a model of PaddleNLP behind the same interface."""
    if not isinstance(spec, PaddleNLPSpec):
        return Decoder(spec, place, dtype, tensor_group, shared, expert_group)
    from paddle_rl.models.paddlenlp.model import PaddleNLPModel

    return PaddleNLPModel(spec, dtype)


def kernel_shape(spec: ModelSpec, tensor: int) -> ModelShape | None:
    """The sizes that kernels are checked at. None for a model in PaddleNLP's own class, which uses its own."""
    return None if isinstance(spec, PaddleNLPSpec) else shape_on_rank(spec.architecture, tensor)


def load_weights(decoder: Decoder, source: WeightSource, keys: Iterable[str]) -> None:
    for key in keys:
        layout = decoder.layouts[key]
        if decoder.spec.quantization and decoder.spec.is_quantized(key):
            codes, scales = quantize(layout, source, decoder.spec.quantization)
            adopt(decoder.weights[key], from_numpy(codes))
            adopt(decoder.weights[scales_key(key)], from_numpy(scales))
        else:
            values = layout.assemble(source, numpy_dtype(dtype_name(decoder.weights[key])))
            adopt(decoder.weights[key], from_numpy(values))


def load_decoder(path: Path, dtype: str = "float32") -> Decoder:
    """A whole language model in one process."""
    folder = ModelFolder(Path(path))
    spec = ModelSpec(folder.architecture)
    source = StartingWeights(folder, spec)
    source.check()
    decoder = Decoder(spec, Place(), dtype)
    load_weights(decoder, source, decoder.layouts)
    return decoder
