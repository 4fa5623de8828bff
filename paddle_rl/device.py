"""Everything but arithmetic that differs by device: the choice, dtypes, memory, pinning, graphs and collectives.

Importing this module does not import Paddle.
"""

import functools
import logging
import os
import resource
import shutil
import subprocess
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import psutil

from paddle_rl.environment import local_ranks
from paddle_rl.errors import RunStopped, UserError

if TYPE_CHECKING:
    from paddle import Tensor

logger = logging.getLogger(__name__)


class Graph(Protocol):
    """Recorded work, on the very addresses that it had then."""

    def replay(self) -> None: ...

    def reset(self) -> None: ...


# Records what a function asks of the device, without doing it. Each replay fills the tensor that the function returned.
Capture = Callable[[Callable[[], "Tensor"]], tuple[Graph, "Tensor"]]


class Device(ABC):
    """The device that this process computes on."""

    backend: str  # of collectives, as Paddle names it
    has_graphs = False
    # What an error says when an allocation has failed, in lower case.
    out_of_memory_signs: tuple[str, ...] = ("out of memory", "resourceexhausted", "bad_alloc", "fail to alloc")

    def __init__(self, kind: str, index: int = 0) -> None:
        """`kind` is Paddle's name: "cpu", "gpu" (a DCU too), "xpu", or a plug-in's own, such as "npu"."""
        self.kind, self.index = kind, index
        self.is_accelerator = kind != "cpu"
        self.place = f"{kind}:{index}" if self.is_accelerator else kind

    def __str__(self) -> str:
        return self.place

    def activate(self) -> None:
        """Make new tensors and process groups use this device."""
        import_paddle().set_device(self.place)
        if self.backend == "gloo" or os.environ.get("PADDLE_DISTRI_BACKEND") != "flagcx":  # which serves any vendor
            os.environ["PADDLE_DISTRI_BACKEND"] = self.backend

    @abstractmethod
    def choose_dtype(self, wanted: str) -> str:
        """Resolve "auto", and refuse a dtype that the device lacks."""

    @abstractmethod
    def total_bytes(self) -> int: ...

    @abstractmethod
    def free_bytes(self, at_most: int) -> int:
        """What this rank could still allocate, or `at_most` if that is less."""

    @abstractmethod
    def reset_peak(self) -> None: ...

    @abstractmethod
    def peak_bytes(self) -> int:
        """The most memory in use since `reset_peak`, once all queued work is done."""

    @abstractmethod
    def release_cached_memory(self) -> None:
        """Give back what Paddle keeps of freed tensors, so that one large tensor can use it."""

    def graph_capture(self) -> Capture:
        """The graphs of one capture share their memory, so a replay voids the results of the others."""
        raise NotImplementedError(f"The device {self} has no graphs.")

    def library_versions(self) -> dict[str, str]:
        """Of the vendor's libraries that Paddle was built with."""
        return {}

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Whether the error or any of its causes is a failed allocation. One in a backward hook arrives wrapped."""
        seen: list[BaseException] = []
        cause: BaseException | None = error
        while cause is not None and cause not in seen:
            if isinstance(cause, MemoryError) or any(sign in str(cause).lower() for sign in self.out_of_memory_signs):
                return True
            seen.append(cause)
            cause = cause.__cause__ or cause.__context__
        return False


class Cpu(Device):
    backend = "gloo"

    def __init__(self) -> None:
        super().__init__("cpu")
        self._peak_at_reset = 0

    def choose_dtype(self, wanted: str) -> str:
        if wanted == "float16":
            raise UserError("Paddle has no float16 kernels for a CPU. Set dtype=float32.")
        if wanted == "bfloat16":
            logger.warning("A CPU emulates bfloat16, which is slower than dtype=float32.")
        return "float32" if wanted == "auto" else wanted

    def total_bytes(self) -> int:
        return psutil.virtual_memory().total

    def free_bytes(self, at_most: int) -> int:
        free = psutil.virtual_memory().available
        limit = Path("/sys/fs/cgroup/memory.max")  # a container sees the host's memory but may use only this
        if limit.exists() and (allowed := limit.read_text(encoding="ascii").strip()).isdigit():
            free = min(free, int(allowed) - local_ranks() * psutil.Process().memory_info().rss)
        return min(at_most, max(0, free) // local_ranks())

    def spare_bytes(self) -> int:
        """What would be free if this rank were at its peak again."""
        return max(0, self.free_bytes(sys.maxsize) - max(0, self._lifetime_peak() - psutil.Process().memory_info().rss))

    def reset_peak(self) -> None:
        self._peak_at_reset = self._lifetime_peak()

    def peak_bytes(self) -> int:
        """The process's peak if that has risen since the reset, and else its present use: the system keeps no more."""
        peak = self._lifetime_peak()
        return peak if peak > self._peak_at_reset else psutil.Process().memory_info().rss

    def release_cached_memory(self) -> None:
        """Paddle keeps none on a CPU."""

    @staticmethod
    def _lifetime_peak() -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Accelerator(Device):
    def choose_dtype(self, wanted: str) -> str:
        has_bfloat16 = import_paddle().amp.is_bfloat16_supported(self.place)
        if wanted == "bfloat16" and not has_bfloat16:
            raise UserError(f"The device {self} has no bfloat16. Set dtype=float16 or dtype=float32.")
        if wanted == "auto":
            return "bfloat16" if has_bfloat16 else "float32"
        return wanted

    def reset_peak(self) -> None:
        import_paddle().device.reset_max_memory_allocated(self.index)

    def peak_bytes(self) -> int:
        paddle = import_paddle()
        paddle.device.synchronize(self.place)
        return paddle.device.max_memory_allocated(self.index)

    def release_cached_memory(self) -> None:
        import_paddle().device.empty_cache()

    def to_host(self, tensor: "Tensor") -> "Tensor":
        """A copy in host memory, which is pinned where Paddle can do that."""
        return tensor.detach().pin_memory()

    def from_host(self, tensor: "Tensor") -> "Tensor":
        return tensor._copy_to(import_paddle().framework._current_expected_place(), True)


class Gpu(Accelerator):
    """NVIDIA's, under CUDA."""

    backend = "nccl"
    has_graphs = True
    # cuBLAS and NCCL allocate outside Paddle's pool, and have their own words.
    out_of_memory_signs = (
        *Device.out_of_memory_signs,
        *("cudaerrormemoryallocation", "hiperroroutofmemory", "status_alloc_failed", "cublas error(3)"),
        *("failed to cuda calloc", "failed to cuda malloc"),
    )

    def __str__(self) -> str:
        return f"{self.place} ({import_paddle().device.cuda.get_device_name(self.index)})"

    def activate(self) -> None:
        super().activate()
        import_paddle().base.core.set_cublas_switch(False)  # float32 must not quietly be TF32

    def total_bytes(self) -> int:
        return import_paddle().device.cuda.get_device_properties(self.index).total_memory

    def free_bytes(self, at_most: int) -> int:
        self.release_cached_memory()
        free, _ = import_paddle().cuda.mem_get_info(self.index)
        return min(at_most, int(free))

    def graph_capture(self) -> Capture:
        paddle = import_paddle()
        from paddle.device.cuda.graphs import CUDAGraph

        pool = paddle.base.core.CUDAGraph.gen_new_memory_pool_id()

        def capture(function: Callable[[], "Tensor"]) -> tuple[Graph, "Tensor"]:
            graph = CUDAGraph(paddle.CUDAPlace(self.index), "thread_local", pool)
            paddle.device.synchronize(self.place)
            graph.capture_begin()
            try:
                return graph, function()
            finally:
                try:
                    graph.capture_end()
                except Exception as error:
                    if paddle.base.core.is_cuda_graph_capturing():  # and no call ends that state
                        raise RunStopped(
                            "Capturing a CUDA graph failed in a way from which Paddle does not recover. Set "
                            "PADDLE_RL_GRAPHS=off, and run the same command."
                        ) from error
                    raise

        return capture

    def library_versions(self) -> dict[str, str]:
        version = import_paddle().version
        return {"cuda": str(version.cuda()), "cudnn": str(version.cudnn()), "nccl": str(version.nccl())}


class Dcu(Gpu):
    """Under ROCm, which Paddle counts as CUDA but builds without CUDA's runtime calls."""

    def free_bytes(self, at_most: int) -> int:
        """Blind to other processes on the same device."""
        self.release_cached_memory()
        return min(at_most, self.total_bytes() - import_paddle().device.memory_reserved(self.index))


class Xpu(Accelerator):
    backend = "bkcl"
    out_of_memory_signs = (*Device.out_of_memory_signs, "xpuerr_nomem")
    _FULL_PRODUCTS = "XPU_PADDLE_FC_FLOAT"
    _set_by_user = _FULL_PRODUCTS in os.environ

    def choose_dtype(self, wanted: str) -> str:
        """Also asks for full-precision products under float32 only, since that slows 16-bit ones."""
        dtype = super().choose_dtype(wanted)
        if dtype == "float32":
            os.environ.setdefault(self._FULL_PRODUCTS, "1")
        elif not self._set_by_user:
            os.environ.pop(self._FULL_PRODUCTS, None)
        return dtype

    def total_bytes(self) -> int:
        return import_paddle().device.xpu.memory_total(self.index)

    def free_bytes(self, at_most: int) -> int:
        self.release_cached_memory()
        return min(at_most, self.total_bytes() - import_paddle().device.xpu.memory_used(self.index))

    def library_versions(self) -> dict[str, str]:
        version = import_paddle().version
        return {"xre": str(version.xpu_xre()), "xccl": str(version.xpu_xccl())}


class PlugIn(Accelerator):
    """A device from a package of its vendor's, such as an NPU."""

    backend = "xccl"
    # A plug-in only returns a status, and 2 is the one for an exhausted resource.
    out_of_memory_signs = (*Device.out_of_memory_signs, "customdevice error, the error code is : 2.")
    _LARGEST_BYTES, _SMALLEST_PROBE_BYTES = 1 << 38, 1 << 16
    _peak_before_probe = 0

    def activate(self) -> None:
        super().activate()
        os.environ["PADDLE_XCCL_BACKEND"] = self.kind

    def total_bytes(self) -> int:
        return self.free_bytes(self._LARGEST_BYTES) + import_paddle().device.memory_reserved(self.index)

    def free_bytes(self, at_most: int) -> int:
        """Found by allocating it in ever smaller parts: Paddle does not pass on a plug-in's own figure."""
        paddle = import_paddle()
        held = []
        found, size = 0, at_most
        self._peak_before_probe = self.peak_bytes()
        self.release_cached_memory()
        while found < at_most and size >= min(at_most, self._SMALLEST_PROBE_BYTES):
            try:
                held.append(paddle.empty([size], "uint8"))
                found += size
            except Exception as error:
                if not self.is_out_of_memory(error):
                    raise
            size //= 2
        held.clear()
        self.release_cached_memory()
        super().reset_peak()  # the probe is no use of memory
        return found

    def reset_peak(self) -> None:
        self._peak_before_probe = 0
        super().reset_peak()

    def peak_bytes(self) -> int:
        return max(self._peak_before_probe, super().peak_bytes())

    def to_host(self, tensor: "Tensor") -> "Tensor":
        return tensor.detach().cpu()


def select_device(wanted: str) -> Device:
    """Make a device current. `wanted` is "auto" or a kind, and the launcher's environment says which of that kind."""
    usable = _usable_accelerators()
    kind = "gpu" if wanted == "dcu" else wanted
    if kind == "auto":
        kind = usable[0] if usable else "cpu"
    if kind != "cpu" and kind not in usable:
        choices = " or ".join(f"device={one}" for one in (*usable, "cpu"))
        raise UserError(f"device is {wanted}, but Paddle can use none. {_how_to_enable(kind)}, or set {choices}.")
    if kind == "cpu":
        _warn_of_unused(usable)
    index, _, _ = os.environ.get(f"FLAGS_selected_{kind}s", "0").partition(",")
    device = _device(kind, int(index or 0))
    device.activate()
    return device


def current_device() -> Device:
    kind, _, index = import_paddle().get_device().partition(":")
    return _device(kind, int(index or 0))


@functools.cache
def _device(kind: str, index: int) -> Device:
    if kind == "cpu":
        return Cpu()
    if kind == "gpu":
        return Dcu(kind, index) if import_paddle().is_compiled_with_rocm() else Gpu(kind, index)
    return Xpu(kind, index) if kind == "xpu" else PlugIn(kind, index)


def _usable_accelerators() -> list[str]:
    """The kinds of device that Paddle can use. Plug-ins come first, as for its launcher."""
    paddle = import_paddle()
    plug_ins = paddle.device.get_all_custom_device_type() or []
    kinds = [kind for kind in plug_ins if paddle.base.core.get_custom_device_count(kind) > 0]
    if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0:
        kinds.append("gpu")
    if paddle.is_compiled_with_xpu() and paddle.device.xpu.device_count() > 0:
        kinds.append("xpu")
    return kinds


class _Driver(NamedTuple):
    """How to find hardware that Paddle may not see."""

    command: list[str]  # lists the devices
    word: str  # is in that list if there is one
    hiding_variable: str


_DRIVERS = {
    "gpu": _Driver(["nvidia-smi", "-L"], "GPU", "CUDA_VISIBLE_DEVICES"),
    "dcu": _Driver(["hy-smi"], "DCU", "HIP_VISIBLE_DEVICES"),
    "xpu": _Driver(["xpu-smi", "-L"], "XPU", "XPU_VISIBLE_DEVICES"),
    "npu": _Driver(["npu-smi", "info", "-l"], "NPU", "ASCEND_RT_VISIBLE_DEVICES"),
}
_PACKAGES = {
    "gpu": "paddlepaddle-gpu",
    "dcu": "paddlepaddle-dcu",
    "xpu": "paddlepaddle-xpu",
    "npu": "paddle-custom-npu",
}


def _warn_of_unused(usable: list[str]) -> None:
    if usable:
        remedies = dict.fromkeys(usable, "Remove device=cpu")
    else:
        remedies = {kind: _how_to_enable(kind) for kind in _DRIVERS if _driver_lists_a_device(kind)}
    for kind, remedy in remedies.items():
        logger.warning("Running on the CPU although this machine has an accelerator (%s). %s to use it.", kind, remedy)


def _how_to_enable(kind: str) -> str:
    paddle = import_paddle()
    built_for = {
        "gpu": paddle.is_compiled_with_cuda(),
        "dcu": paddle.is_compiled_with_rocm(),
        "xpu": paddle.is_compiled_with_xpu(),
    }
    if built_for.get(kind) or kind in (paddle.device.get_all_custom_device_type() or []):
        hiding = _DRIVERS[kind].hiding_variable if kind in _DRIVERS else "the variable that selects devices"
        return f"This Paddle is built for it, so check {hiding}, and that the driver is new enough for this build"
    if kind in _PACKAGES:
        return f"Install {_PACKAGES[kind]} as the README shows"
    return "Check the spelling and install its Paddle plug-in"


def _driver_lists_a_device(kind: str) -> bool:
    command, word, hiding = _DRIVERS[kind]
    if shutil.which(command[0]) is None or os.environ.get(hiding) in ("", "-1"):
        return False
    try:
        listing = subprocess.run(command, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return word.encode() in listing.stdout


@functools.cache
def import_paddle() -> ModuleType:
    """Imports Paddle without its side effects: needless advice against threads, and a verbose root logger."""
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    try:
        with warnings.catch_warnings(), redirect_stderr(_WithoutThreadAdvice(sys.stderr)):
            warnings.filterwarnings("ignore", message="No ccache found")
            import paddle
            import paddle.distributed.fleet
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        raise UserError(
            "PaddlePaddle is not installed: run `pip install 'paddlepaddle>=3.3.1,<3.4'`, or see the README for GPUs."
        ) from None
    root.handlers = handlers
    root.setLevel(level)
    return paddle


class _WithoutThreadAdvice:
    """A stream that drops that advice. It passes all else on, because the log handlers that Paddle creates keep it."""

    def __init__(self, stderr: Any) -> None:
        self._stderr = stderr

    def write(self, text: str) -> int:
        return len(text) if "OMP_NUM_THREADS" in text else self._stderr.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stderr, name)
