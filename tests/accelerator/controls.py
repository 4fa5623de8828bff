"""What a process under tests/accelerator/run can read and set of its simulated devices."""

import ctypes
import os
from collections import Counter
from contextlib import contextmanager
from functools import cache

import paddle


@cache
def _library():
    library = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], "libsim.so"))
    library.sim_counts.restype = ctypes.c_char_p
    library.sim_set_memory_budget.argtypes = [ctypes.c_int, ctypes.c_size_t]
    return library


def counts():
    """Since the process began. docs/development.md lists the names."""
    lines = _library().sim_counts().decode().splitlines()
    return Counter({name: int(count) for name, count in map(str.split, lines)})


@contextmanager
def counting():
    """Yields a Counter that holds the block's counts once it has ended."""
    before, counted = counts(), Counter()
    yield counted
    counted.update(counts() - before)


def set_memory_budget(size=None, device=0):
    """In bytes; by default what the process began with. What Paddle has cached is given back, so that it counts."""
    if size is None:
        size = float(os.environ.get("SIM_MEMORY_MB") or 16384) * 2**20
    paddle.device.empty_cache()
    _library().sim_set_memory_budget(device, int(size))


@contextmanager
def operator_calls():
    """Yields a Counter of the block's calls by Paddle's own count, which has those that only make a view too."""
    calls = Counter()
    paddle.set_flags({"FLAGS_low_precision_op_list": 1})
    paddle.base.core.clear_low_precision_op_list()
    try:
        yield calls
        by_dtype = paddle.base.core.get_low_precision_op_list()
        calls.update({name: sum(map(int, numbers.split(","))) for name, numbers in by_dtype.items()})
    finally:
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})
