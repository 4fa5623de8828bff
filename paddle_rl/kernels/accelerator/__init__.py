"""Paddle's own fused operators for accelerators, behind the portable kernels' signatures.

None is used until the guard has passed it, so a device may lack any of them.
"""

from collections.abc import Callable
from typing import Any

from paddle_rl.kernels.accelerator import attention, decoding, layers, training


def fused_kernels(dtype: str) -> dict[str, Callable[..., Any]]:
    kernels: dict[str, Callable[..., Any]] = {
        "split_and_rotate": layers.split_and_rotate,
        "add_outer_product": training.add_outer_product,
        "adamw_update": training.adamw_update,
    }
    if dtype != "float16":  # for which CUDA has no such norm
        kernels.update(rms_norm=layers.rms_norm)
    if dtype != "float32":  # Paddle's attention operators are 16-bit only
        kernels.update(
            packed_attention=attention.packed_attention,
            prefill_attention=attention.prefill_attention,
            decode_attention=attention.decode_attention,
            decode_projected=decoding.decode_projected,
            bind_projection=layers.bind_projection,
            softmax_statistics=training.softmax_statistics,
        )
    if dtype == "bfloat16":
        kernels.update(softmax_gradient=training.softmax_gradient)
    return kernels
