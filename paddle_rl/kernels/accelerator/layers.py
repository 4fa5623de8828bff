"""The norm, the rotation and the projections."""

import functools
from collections.abc import Callable

import paddle
from paddle import Tensor, _C_ops
from paddle.incubate.nn import functional as incubate

from paddle_rl.device import current_device
from paddle_rl.kernels.portable.layers import Dense, Quantized, dequantize, rotate, split_heads
from paddle_rl.kernels.rotary import Rotary


def require_operator(name: str) -> None:
    """For an operator that the CPU has too. Where a device lacks it, Paddle would silently run it on the host."""
    if not _has_operator(name, current_device().kind):
        raise NotImplementedError(f"The operator {name} is not registered for this device.")


@functools.cache
def _has_operator(name: str, kind: str) -> bool:
    keys = paddle.base.core._get_registered_phi_kernels().get(name, [])
    return kind != "cpu" and any(key.lower().startswith((f"({kind},", "(custom,")) for key in keys)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.stop_gradient != weight.stop_gradient and paddle.is_grad_enabled():
        # The operator's backward pass is only checked with both gradients wanted, so a frozen input gets a stand-in.
        if x.stop_gradient:
            x = _with_gradient(x)
        else:
            weight = _with_gradient(weight)
    return _C_ops.fused_rms_norm_ext(x, weight, eps)[0]


def _with_gradient(frozen: Tensor) -> Tensor:
    alias = frozen.detach()
    alias.stop_gradient = False
    return alias


def split_and_rotate(qkv: Tensor, rotary: Rotary, heads: int, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = split_heads(qkv, heads, kv_heads)
    if rotary.channels < q.shape[2]:  # the operator turns whole heads
        return rotate(q, rotary), rotate(k, rotary), v
    cos, sin = rotary.per_channel(qkv.dtype)
    # Paddle's "neox" style turns adjacent channels, the opposite of what other libraries mean by the name.
    q, k, _ = incubate.fused_rotary_position_embedding(
        q.unsqueeze(0), k.unsqueeze(0), sin=sin, cos=cos, use_neox_rotary_style=rotary.interleaved
    )
    return q.squeeze(0), k.squeeze(0), v


def bind_projection(dense: Dense) -> Callable[[Tensor, Tensor | None], Tensor]:
    """A function of the input and a residual, which adds that or the bias inside the product.

    It holds the adapter as it is now.
    """
    require_operator("linear_v2")
    require_operator("addmm")
    stored, bias, down = dense.weight, dense.bias, dense.down
    is_quantized = isinstance(stored, Quantized)
    up = None if dense.up is None else (dense.up * dense.mask).flatten(0, 1)

    def project(x: Tensor, residual: Tensor | None) -> Tensor:
        weight = dequantize(*stored).astype(x.dtype) if is_quantized else stored
        if bias is not None:
            result = _C_ops.linear_v2(x, weight, bias, False)
            if residual is not None:
                result = _C_ops.add(residual, result)
        elif residual is not None:
            result = _C_ops.addmm(residual, x, weight, 1.0, 1.0)
        else:
            result = _C_ops.matmul(x, weight, False, False)
        return result if down is None else _C_ops.addmm(result, _C_ops.matmul(x, down, False, False), up, 1.0, 1.0)

    return project
