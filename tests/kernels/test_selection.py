"""The start-up guard, and building the CPU operators."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

from paddle_rl import kernels
from paddle_rl.device import current_device
from paddle_rl.errors import UserError
from paddle_rl.kernels import guard, selection
from paddle_rl.kernels.cpu import build
from paddle_rl.kernels.portable import attention, layers

ON_CPU = pytest.mark.skipif(paddle.get_device() != "cpu", reason="about the CPU operators")


@pytest.fixture
def offer(monkeypatch):
    """Starts up with the given functions as the device's fused kernels."""

    def start(**fused):
        guarded = selection.GuardedKernels(fused, "float32", by_shape=False)
        monkeypatch.delenv("PADDLE_RL_KERNELS", raising=False)
        monkeypatch.setattr(selection, "_in_use", {})
        monkeypatch.setattr(selection, "_cpu_kernels", lambda: guarded)
        monkeypatch.setattr(selection, "_accelerator_kernels", lambda dtype: guarded)
        return kernels.prepare("float32")

    return start


def raising(*arguments):
    raise OSError("no kernel image is available")


def right_only_forwards(x, weight, eps):
    result = layers.rms_norm(x, weight, eps)
    return result * 2 - result.detach()


@pytest.mark.parametrize(
    ("name", "faulty", "complaint"),
    [
        ("rms_norm", raising, "raised OSError: no kernel image"),
        ("rms_norm", lambda x, weight, eps: layers.rms_norm(x, weight, 1e-6), "differs"),
        ("rms_norm", right_only_forwards, "differs"),
        ("rms_norm", lambda *arguments: layers.rms_norm(*arguments) * float("nan"), "differs"),
        ("rms_norm", lambda *arguments: layers.rms_norm(*arguments).unsqueeze(0), "wrong shapes"),
        ("packed_attention", lambda batch, heads, window: attention.packed_attention(batch, heads, None), "differs"),
        ("decode_attention", lambda batch, heads, window: attention.decode_attention(batch, heads, 3), "differs"),
    ],
)
def test_a_faulty_kernel_is_replaced_with_a_warning_and_a_sound_one_is_kept(offer, caplog, name, faulty, complaint):
    def sound(gate_up):
        return layers.swiglu(gate_up)

    assert offer(swiglu=sound, **{name: faulty}).endswith(f"kernels except {name}")
    assert name in caplog.text and complaint in caplog.text
    assert selection.kernel(name, paddle.ones([1])) is selection.PORTABLE[name]
    assert selection.kernel("swiglu", paddle.ones([1])) is sound


def test_a_kernel_does_not_pass_where_the_portable_one_is_broken_too():
    def broken(*arguments):
        return layers.rms_norm(*arguments) * float("nan")

    assert "cannot be checked" in guard.find_fault("rms_norm", raising, broken, "float32", (8,))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_fused_kernel_of_this_device_passes(monkeypatch, dtype):
    monkeypatch.delenv("PADDLE_RL_KERNELS", raising=False)
    assert (
        kernels.prepare(dtype, kernels.ModelShape(1536, 12, 2, 128)) == f"fused {current_device().kind.upper()} kernels"
    )


def test_a_misspelt_choice_is_refused(monkeypatch):
    monkeypatch.setenv("PADDLE_RL_KERNELS", "potable")
    with pytest.raises(UserError, match="PADDLE_RL_KERNELS"):
        kernels.prepare("float32")


@ON_CPU
@pytest.mark.parametrize(
    ("compiler", "notice"), [("no-such-compiler", "no C++ compiler"), ("false", "compiler failed")]
)
def test_without_a_working_compiler_the_portable_kernels_serve(monkeypatch, tmp_path, caplog, compiler, notice):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    assert selection._cpu_kernels.__wrapped__().fused == {}
    assert notice in caplog.text
    assert not list(tmp_path.rglob("*.so"))


@ON_CPU
def test_ranks_that_start_together_compile_once(monkeypatch, tmp_path):
    compiler = tmp_path / "slow compiler"
    compiler.write_text(
        f'#!/bin/sh\necho run >> "{tmp_path}/runs"\nwhile [ "$1" != -o ]; do shift; done\n'
        'echo first > "$2"; sleep 0.3; echo second >> "$2"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    monkeypatch.setenv("CXX", f"'{compiler}'")
    with ThreadPoolExecutor(4) as ranks:
        libraries = list(ranks.map(lambda _: build.build_library().read_text(), range(4)))
    assert libraries == ["first\nsecond\n"] * 4
    assert (tmp_path / "runs").read_text() == "run\n"


@ON_CPU
def test_tensors_that_do_not_fit_raise_instead_of_crashing(monkeypatch):
    monkeypatch.delenv("PADDLE_RL_KERNELS", raising=False)
    kernels.prepare("float32")
    with paddle.no_grad(), pytest.raises(Exception, match="does not fit"):
        kernels.linear(paddle.ones([2, 3]), paddle.ones([4, 5]))
    cache = kernels.KVCache(kernels.CacheShape(1, 1, 4, "float32", 16))
    cache.grow(2)
    attend = kernels.PagedAttention(cache, kernels.PagedBatch(np.array([[2]]), np.array([1]), np.array([1]), 16))
    with pytest.raises(Exception, match="outside"):
        attend(0, *[paddle.ones([1, 1, 4])] * 3, None)


@ON_CPU
@pytest.mark.parametrize(
    "settings",
    [
        {"OMP_NUM_THREADS": "3", "KMP_BLOCKTIME": "0"},
        pytest.param({"CXXFLAGS": "-mno-avx512f"}, marks=pytest.mark.exhaustive),
        pytest.param({"CXXFLAGS": "-mno-avx"}, marks=pytest.mark.exhaustive),
    ],
    ids=["three threads", "AVX2", "SSE"],
)
def test_other_thread_counts_and_vector_widths(settings):
    names = "training_kernels", "draw", "fused_blocks"
    tests = [os.path.join(os.path.dirname(__file__), f"test_{name}.py") for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "-k", "not portable", *tests]
    result = subprocess.run(command, env={**os.environ, **settings}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
