"""Which implementation of each kernel is in use."""

import functools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_rl.device import current_device
from paddle_rl.errors import UserError
from paddle_rl.kernels import accelerator, guard
from paddle_rl.kernels.cpu import build, memory, operators
from paddle_rl.kernels.portable import attention, blocks, delta_rule, experts, layers, sampling, softmax
from paddle_rl.kernels.trials import Kernel, Shape

logger = logging.getLogger(__name__)

PORTABLE: dict[str, Kernel] = {
    "rms_norm": layers.rms_norm,
    "swiglu": layers.swiglu,
    "linear": layers.linear,
    "add_adapters": layers.add_adapters,
    "head_logits": layers.head_logits,
    "split_and_rotate": layers.split_and_rotate,
    "before_attention": layers.before_attention,
    "project": layers.project,
    "run_blocks": blocks.run_blocks,
    "bind_projection": layers.bind_projection,
    "feed_forward": layers.feed_forward,
    "add_outer_product": layers.add_outer_product,
    "packed_attention": attention.packed_attention,
    "prefill_attention": attention.prefill_attention,
    "decode_attention": attention.decode_attention,
    "decode_projected": attention.decode_projected,
    "softmax_statistics": softmax.softmax_statistics,
    "softmax_gradient": softmax.softmax_gradient,
    "draw": sampling.draw,
    "adamw_update": layers.adamw_update,
    "sum_of_squares": layers.sum_of_squares,
    "dequantize": layers.dequantize,
    "grouped_product": experts.grouped_product,
    "combine": experts.combine,
    "combine_gradient": experts.combine_gradient,
    "delta_scan": delta_rule.ChunkedScan,
    "delta_step": delta_rule.delta_step,
    "sigmoid": paddle.nn.functional.sigmoid,
}


# Kernels whose operators are not compiled for certain widths.
ANY_SHAPE = ("bind_projection", "add_outer_product", "softmax_statistics", "softmax_gradient", "adamw_update")


class ModelShape(NamedTuple):
    """The widths of a model on one rank."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int

    def shapes_for(self, name: str) -> list[Shape]:
        """What the kernel of that name is called with. Some families have a norm on each head."""
        if name == "rms_norm":
            return [(self.hidden,), (self.head_dim,)]
        if name in ANY_SHAPE:
            return [()]
        return [(self.heads, self.kv_heads, self.head_dim)]


USUAL_SHAPE = ModelShape(128, 4, 2, 64)


class GuardedKernels:
    """Fused kernels for one device and dtype, each in use only where it has passed its checks.

    An accelerator's operators are compiled for certain shapes, so with `by_shape` a verdict holds for one shape, and
    one model's failure costs another nothing. Without, it holds for all.
    """

    def __init__(self, fused: dict[str, Kernel], dtype: str, *, by_shape: bool) -> None:
        self.fused = fused
        self._dtype = dtype
        self._by_shape = by_shape
        self._faults: dict[tuple[str, Shape | None], str | None] = {}
        self._passed: dict[tuple[str, Shape | None], Kernel] = {}

    def kernel(self, name: str, shape: Shape) -> Kernel:
        return self._passed.get(self._key(name, shape)) or PORTABLE[name]

    def check(self, model: ModelShape) -> dict[str, str | None]:
        """What is wrong with each kernel at this model's shapes. Only new shapes are tried."""
        model = model if self._by_shape else USUAL_SHAPE
        faults: dict[str, str | None] = {}
        for name, fused in self.fused.items():
            for shape in model.shapes_for(name):
                if self._key(name, shape) not in self._faults:
                    self._record(name, shape, guard.find_fault(name, fused, PORTABLE[name], self._dtype, shape))
                faults[name] = faults.get(name) or self._faults[self._key(name, shape)]
        return faults

    def check_activations(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, layer: int) -> None:
        shape = guard.heads_of(q, k)
        for name in guard.ATTENTION_KERNELS:
            fused = self._passed.get(self._key(name, shape))
            if fused is None:
                continue
            fault = guard.find_attention_fault(name, fused, PORTABLE[name], q, k, v, window=window)
            if fault:
                self._record(name, shape, f"{fault} on the model's own activations in layer {layer}")

    def _key(self, name: str, shape: Shape) -> tuple[str, Shape | None]:
        if self._by_shape:
            return name, shape
        return name, None

    def _record(self, name: str, shape: Shape, fault: str | None) -> None:
        key = self._key(name, shape)
        self._faults[key] = fault
        if fault is None:
            self._passed[key] = self.fused[name]
            return
        self._passed.pop(key, None)
        if fault != guard.ABSENT:  # for which the start-up line is enough
            where = f" for the shape {' × '.join(map(str, shape))}" if self._by_shape and shape else ""
            logger.warning("The fused %s kernel %s. The slower, portable one takes its place%s.", name, fault, where)


# By whether a tensor is on the CPU, and its dtype.
_in_use: dict[tuple[bool, Any], GuardedKernels] = {}
_accelerator_in_use = False  # asking a tensor for its place takes longer than a small kernel


def prepare(dtype: str, model: ModelShape | None = None) -> str:
    """Switch from the portable kernels to the current device's fused ones, and say which in a few words.

    Call it with the shape of each model. Repeated calls cost nothing.
    """
    faults = verdicts(dtype, model)
    if all(faults.values()):
        return "portable kernels"
    replaced = [name for name, fault in faults.items() if fault]
    exceptions = f" except {', '.join(replaced)}" if replaced else ""
    return f"fused {current_device().kind.upper()} kernels{exceptions}"


def verdicts(dtype: str, model: ModelShape | None = None) -> dict[str, str | None]:
    """Switches to the fused kernels as `prepare` does. Returns what is wrong with each, or None where nothing is."""
    return _switch_on(dtype).check(model or USUAL_SHAPE)


def offered(dtype: str) -> dict[str, Kernel]:
    """The fused kernels that the current device may use, before any check."""
    return _switch_on(dtype).fused


def _switch_on(dtype: str) -> GuardedKernels:
    global _accelerator_in_use
    choice = os.environ.get("PADDLE_RL_KERNELS") or "auto"
    if choice not in ("auto", "portable"):
        raise UserError(f"The environment variable PADDLE_RL_KERNELS is '{choice}'. Set it to 'auto' or 'portable'.")
    if choice == "portable":
        _in_use.clear()
        return GuardedKernels({}, dtype, by_shape=False)
    if not current_device().is_accelerator:
        _in_use[True, paddle.float32] = _cpu_kernels()
        return _cpu_kernels()
    _accelerator_in_use = True
    _in_use[False, getattr(paddle, dtype)] = _accelerator_kernels(dtype)
    return _accelerator_kernels(dtype)


def kernel(name: str, like: Tensor, shape: Shape = ()) -> Kernel:
    """The implementation for tensors with the device and dtype of `like`."""
    guarded = _guarded_for(like)
    return guarded.kernel(name, shape) if guarded else PORTABLE[name]


def float32_kernel(name: str, like: Tensor) -> Kernel:
    """The implementation of a kernel that takes float32 whatever the model's dtype, for the device of `like`."""
    on_cpu = not _accelerator_in_use or like.place.is_cpu_place()
    offers = (guarded.kernel(name, ()) for (is_cpu, _), guarded in _in_use.items() if is_cpu == on_cpu)
    return next(offers, PORTABLE[name])


def check_activations(q: Tensor, k: Tensor, v: Tensor, window: int | None, layer: int) -> None:
    """Try the fused attention kernels on one sequence's activations from real weights, and replace any that fails."""
    guarded = _guarded_for(q)
    if guarded:
        guarded.check_activations(q, k, v, window, layer)


def _guarded_for(tensor: Tensor) -> GuardedKernels | None:
    on_cpu = not _accelerator_in_use or tensor.place.is_cpu_place()
    return _in_use.get((on_cpu, tensor.dtype))


def fuses_blocks(hidden: Tensor) -> bool:
    """Whether these rows are few, and there are kernels for whole parts of a block that beat those they are made of."""
    names = "before_attention", "project", "feed_forward", "run_blocks"
    return operators.is_skinny(hidden) and all(kernel(name, hidden) != PORTABLE[name] for name in names)


def fuses_decoding(like: Tensor, heads: Shape) -> bool:
    """Whether `DecodingAttention` may be used. Its FlashAttention is checked on real weights as `decode_attention`."""
    return all(kernel(name, like, heads) != PORTABLE[name] for name in ("decode_projected", "decode_attention"))


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Inside, the fused CPU kernels give a row the same bits whatever else is in its batch. No others promise it."""
    guarded = _in_use.get((True, paddle.float32))
    if current_device().is_accelerator or not (guarded and guarded.fused):
        yield
        return
    operators.set_batch_invariant(True)
    try:
        yield
    finally:
        operators.set_batch_invariant(False)


@functools.cache
def _cpu_kernels() -> GuardedKernels:
    memory.reuse_freed_memory()
    try:
        build.load_operators()
    except build.BuildFailed as error:
        logger.warning(
            "The fused CPU kernels are not available: %s. The portable ones give the same results more slowly. "
            "Install g++ or name a compiler in CXX; PADDLE_RL_KERNELS=portable silences this notice.",
            error,
        )
        return GuardedKernels({}, "float32", by_shape=False)
    return GuardedKernels(operators.KERNELS, "float32", by_shape=False)


@functools.cache
def _accelerator_kernels(dtype: str) -> GuardedKernels:
    return GuardedKernels(accelerator.fused_kernels(dtype), dtype, by_shape=True)
