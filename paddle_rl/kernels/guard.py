"""Compares a fused kernel with the portable one, forward and backward, on a small input."""

from collections.abc import Callable

import numpy as np
import paddle
from paddle import Tensor

from paddle_rl.device import current_device
from paddle_rl.kernels.cache import CacheShape, PagedBatch
from paddle_rl.kernels.portable.attention import storing
from paddle_rl.kernels.trials import Kernel, KernelTrial, Shape
from paddle_rl.packing import pack
from paddle_rl.records import TokenPath
from paddle_rl.tensors import to_tensor

ATTENTION_KERNELS = ("packed_attention", "prefill_attention", "decode_attention")
FLOAT32_KERNELS = ("softmax_statistics", "adamw_update")  # whatever the dtype of the model
ABSENT = "is not among this device's operators"

# Of the largest entry of a row. Well above rounding, and far below the effect of a wrong mask, pairing or address.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 8e-2}
# The same for attention's output alone, when some channels are so large that scores need all of float32's bits.
ACTIVATION_TOLERANCES = {"float32": 1e-2, "float16": 2e-2, "bfloat16": 4e-2}
# The largest channels that have been reported of Qwen2.5-7B.
OUTLIER_QUERY = 70
OUTLIER_KEY = 175
DECODED_BEGINNINGS = 10


def heads_of(q: Tensor, k: Tensor) -> Shape:
    return q.shape[1], k.shape[1], q.shape[2]


def find_fault(
    name: str, fused: Kernel, portable: Kernel, dtype: str, shape: Shape, length_factor: int = 1
) -> str | None:
    """What is wrong with `fused`, in a few words, or None. `length_factor` multiplies the lengths of attention."""

    def results(kernel: Kernel) -> list[np.ndarray]:
        return KernelTrial(kernel, dtype, shape, length_factor).results(name)

    fault = _compare(results, fused, portable, TOLERANCES["float32" if name in FLOAT32_KERNELS else dtype])
    if fault or name not in ATTENTION_KERNELS:
        return fault
    q, k, v = _with_outliers(dtype, shape, 80 * length_factor)
    fault = find_attention_fault(name, fused, portable, q, k, v, window=None)
    if fault:
        return f"{fault} when queries and keys have large channels"
    return None


def find_attention_fault(
    name: str, fused: Kernel, portable: Kernel, q: Tensor, k: Tensor, v: Tensor, *, window: int | None
) -> str | None:
    """What is wrong with `fused` on one sequence with these activations, each [rows, its heads, head_dim], or None.

    Gradients are left out: with large channels, those of a sound kernel are mostly the rounding of its 16-bit output.
    """
    if not all(np.isfinite(tensor.astype("float32").numpy()).all() for tensor in (q, k, v)):
        return None  # the model has overflowed, which says nothing about the kernel
    tolerance = ACTIVATION_TOLERANCES[str(q.dtype).removeprefix("paddle.")]
    with paddle.no_grad():
        return _compare(lambda kernel: [_attend(name, kernel, q, k, v, window)], fused, portable, tolerance)


def _compare(
    results: Callable[[Kernel], list[np.ndarray]], fused: Kernel, portable: Kernel, tolerance: float
) -> str | None:
    expected = results(portable)
    if not all(np.isfinite(result).all() for result in expected):
        return "cannot be checked, because the portable one gives NaN or infinity on this device"
    try:
        actual = results(fused)
    except Exception as error:  # whatever a device or driver raises, the portable kernel takes over
        if current_device().is_out_of_memory(error):  # but this says nothing about the kernel
            raise
        if "is not registered" in str(error):
            return ABSENT
        return f"raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if [result.shape for result in actual] != [result.shape for result in expected]:
        return "returned the wrong shapes"
    for ours, theirs in zip(actual, expected, strict=True):
        size = np.abs(np.atleast_1d(theirs))
        scale = np.maximum(size.max(-1, keepdims=True), size.mean())
        if not (np.abs(ours - theirs) <= tolerance * scale).all():
            return f"differs from the portable one by {np.abs(ours - theirs).max():.2g}"
    return None


def _with_outliers(dtype: str, shape: Shape, rows: int) -> list[Tensor]:
    """Queries, keys and values in which a bias makes a few channels far larger than the rest."""
    heads, kv_heads, head_dim = shape
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((rows, count, head_dim), np.float32) for count in (heads, kv_heads, kv_heads))
    large = slice(0, max(1, head_dim // 32))
    q[..., large] += OUTLIER_QUERY
    k[..., large] = OUTLIER_KEY + 0.3 * k[..., large]  # nearly constant, or a single key would get all the attention
    return [to_tensor(values).astype(dtype) for values in (q, k, v)]


def _attend(name: str, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> np.ndarray:
    """Causal attention over the rows as one sequence, which each of the three kernels can compute."""
    rows, kv_heads, head_dim = k.shape
    if name == "packed_attention":
        [packed] = pack([[TokenPath.of(np.zeros(rows, np.int64), np.zeros(1, np.int64))]], rows, window=window)
        return kernel(packed, kv_heads, window)(q, k, v).astype("float32").numpy()
    size = CacheShape.for_device(1, kv_heads, head_dim, "float32").block_size
    table = np.arange(-(-rows // size))
    cache = [paddle.zeros([len(table), kv_heads, size, head_dim], k.dtype) for _ in range(2)]
    batch = PagedBatch(table[None], np.array([rows]), np.array([rows]), size)
    if name == "decode_attention":  # some beginnings of the sequence decode their last token, each in its own blocks
        for new, stored in zip((k, v), cache, strict=True):
            storing(batch, kv_heads)(new, stored)
        lengths = np.arange(rows, 0, -max(1, rows // DECODED_BEGINNINGS))
        cache = [paddle.concat([stored] * len(lengths)) for stored in cache]
        tables = table + len(table) * np.arange(len(lengths))[:, None]
        batch = PagedBatch(tables, lengths, np.ones_like(lengths), size)
        q, k, v = (paddle.gather(tensor, to_tensor(lengths - 1)) for tensor in (q, k, v))
    return kernel(batch, kv_heads, window)(q, k, v, *cache).astype("float32").numpy()
