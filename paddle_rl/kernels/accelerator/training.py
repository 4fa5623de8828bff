"""The head's softmax, weights' gradients and AdamW, each in as few passes over memory as Paddle allows."""

import functools

import paddle
from paddle import Tensor, _C_ops

from paddle_rl.kernels.accelerator.layers import require_operator
from paddle_rl.kernels.portable import softmax as portable
from paddle_rl.kernels.portable.layers import AdamWStep


def softmax_statistics(logits: Tensor, scale: float, columns: Tensor, with_entropy: bool) -> Tensor:
    """The largest probability gives the normaliser. A target's would not: it may be too small for float32."""
    z = logits if scale == 1 else logits * scale
    top, probabilities = z.max(-1), _C_ops.softmax(z, -1)
    total = probabilities.max(-1).reciprocal()
    moment = (probabilities.multiply_(z).sum(-1) - top) * total if with_entropy else total
    return paddle.stack([top, total, moment, portable.pick(z, columns)])


def softmax_gradient(logits: Tensor, scale: float, columns: Tensor, factors: Tensor, with_entropy: bool) -> Tensor:
    """The operator writes bfloat16. A label outside the chunk adds nothing, except that -100 zeroes its row."""
    if with_entropy or logits.shape[1] % 4:  # it reads four numbers at a time, even across the end of a row
        return portable.softmax_gradient(logits, scale, columns, factors, with_entropy)
    normaliser, by_probability, _, _ = (factor.unsqueeze(1) for factor in factors.unbind(0))
    probabilities = (logits if scale == 1 else logits.scale_(scale)).subtract_(normaliser).exp_()
    labels = columns.clip(-1, logits.shape[1]).unsqueeze(1)
    return _C_ops.cross_entropy_with_softmax_bwd_w_downcast(labels, probabilities, by_probability)


def add_outer_product(total: Tensor, x: Tensor, grad: Tensor) -> None:
    """The operator writes into the gradient that it is given."""
    _C_ops.fused_linear_param_grad_add(x, grad, total, None, x.dtype != paddle.float32, False)


def adamw_update(param: Tensor, grad: Tensor, moment1: Tensor, moment2: Tensor, step: AdamWStep) -> None:
    """The first moment's correction is in the step size already, so the operator is told of none."""
    require_operator("adamw")
    step_size, first_power, second_power = _on_device(step, paddle.get_device())
    if step.grad_scale != 1:
        grad.scale_(step.grad_scale)
    decay = (1 - step.decay) / step.step_size if step.step_size else 0.0
    tensors = param, grad, step_size, moment1, moment2, None, first_power, second_power, None, None
    # After the decay: lazy_mode and its threshold, multi_precision, use_global_beta_pow (leave the powers), amsgrad.
    _C_ops.adamw_(*tensors, step.beta1, step.beta2, step.eps, 1.0, decay, decay != 0, False, 1000, False, True, False)


@functools.lru_cache(maxsize=2)  # with and without decay
def _on_device(step: AdamWStep, place: str) -> list[Tensor]:
    return [paddle.full([1], number, "float32") for number in (step.step_size, 0, 1 - step.second_correction**-2)]
