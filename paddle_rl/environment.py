"""Settings that Paddle's math libraries read once, when they are loaded."""

import os
import platform
import re
from pathlib import Path


def configure_math_libraries() -> None:
    """Choose a thread count and MKL's code path, never over the user's own values."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // local_ranks())))
    os.environ.setdefault("GLOG_minloglevel", "1")  # Paddle announces every socket it opens
    if _is_amd_with_avx2():
        # Without this the bundled MKL runs matrix products at a third of their speed.
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")


def local_ranks() -> int:
    return int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _read("/sys/fs/cgroup/cpu.max").split()
    if len(quota) == 2 and quota[0].isdigit():  # a container sees the host's cores but may use only its quota
        cores = min(cores, max(1, int(quota[0]) // int(quota[1])))
    return cores


def processor_name() -> str:
    named = re.search(r"^model name\s*: (.*)$", _read("/proc/cpuinfo"), re.MULTILINE)
    return named[1] if named else platform.machine()


def _is_amd_with_avx2() -> bool:
    cpu = _read("/proc/cpuinfo")
    return "AuthenticAMD" in cpu and " avx2" in cpu


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
