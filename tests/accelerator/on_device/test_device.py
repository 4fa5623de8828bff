"""Choosing a device, and its memory and counts."""

import numpy as np
import paddle
import pytest

from paddle_rl.device import select_device
from paddle_rl.errors import UserError
from paddle_rl.tensors import to_tensor
from tests.accelerator.controls import counting, set_memory_budget
from tests.support.runs import assert_identical_runs, read_rows, settings, train
from tests.support.tiny import write_tiny_model

MB = 2**20


def test_auto_takes_the_device_and_the_first_line_names_it(tmp_path, tiny_model):
    run = train(settings(tmp_path / "run", tiny_model))
    assert "Device sim:0, dtype bfloat16, fused SIM kernels, " in (run / "train.log").read_text()
    assert 0 < read_rows(run)[0]["memory/update"] < 0.1  # the device's, and not the process's


def test_a_device_that_is_present_but_unused_gets_a_warning(tmp_path, tiny_model):
    with counting() as counted:
        log = (train(settings(tmp_path / "run", tiny_model, device="cpu")) / "train.log").read_text()
    assert "has an accelerator (sim). Remove device=cpu" in log and "Device cpu, dtype float32" in log
    assert counted["operators"] == 0


def test_a_device_that_is_absent_is_refused_with_those_that_are_present():
    with pytest.raises(UserError, match=r"device is npu.*paddle-custom-npu.*device=sim or device=cpu"):
        select_device("npu")


def test_a_rank_takes_the_device_that_the_launcher_gave_it(monkeypatch):
    monkeypatch.setenv("FLAGS_selected_sims", "5")
    assert str(select_device("auto")) == "sim:5" and "sim:5" in str(paddle.ones([1]).place)
    monkeypatch.undo()


def test_float16_trains_with_a_scaled_loss(tmp_path, tiny_model):
    rounded, exact = (train(settings(tmp_path / dtype, tiny_model, dtype=dtype)) for dtype in ("float16", "float32"))
    assert "fused SIM kernels, " in (rounded / "train.log").read_text()
    assert read_rows(rounded)[0]["grad_norm"] == pytest.approx(read_rows(exact)[0]["grad_norm"], rel=0.02)


def test_free_and_peak_memory_follow_the_budget(device):
    set_memory_budget(paddle.device.memory_reserved(0) + 300 * MB)
    device.reset_peak()
    before = device.peak_bytes()
    held = paddle.empty([100 * MB], "uint8")
    assert device.peak_bytes() - before == pytest.approx(100 * MB, abs=MB)
    assert device.free_bytes(10 * MB) == 10 * MB
    assert device.free_bytes(2**40) == pytest.approx(200 * MB, abs=20 * MB)
    assert device.peak_bytes() - before == pytest.approx(100 * MB, abs=MB)  # asking is not using
    with pytest.raises(OSError) as failure:
        paddle.empty([250 * MB], "uint8")
    assert device.is_out_of_memory(failure.value) and not device.is_out_of_memory(OSError("No space left on device"))
    del held


def test_the_cache_is_sized_by_the_devices_memory_and_not_the_hosts(tmp_path):
    """The 48 sequences could need 200 MB of cache. They stop early, so 60 MB serve."""
    model = write_tiny_model(tmp_path / "model", head_dim=64, alphabet="Say x")
    rollout = {"samples_per_prompt": 12, "max_new_tokens": 2048}
    roomy, tight = (settings(tmp_path / name, model, dtype="float32", rollout=rollout) for name in ("roomy", "tight"))
    roomy = train(roomy, "train.steps=1")
    assert read_rows(roomy)[0]["memory/rollout"] * 1024 > 150
    set_memory_budget(paddle.device.memory_reserved(0) + 100 * MB)
    assert_identical_runs(train(tight, "train.steps=1"), roomy)


def test_offload_leaves_the_device_and_changes_no_bit(tmp_path):
    model = write_tiny_model(tmp_path / "model", hidden_size=256, intermediate_size=1024)
    offloaded, resident = (
        train(settings(tmp_path / name, model, algorithm={"kl_coef": 0.1}, parallel={"offload": offload}))
        for name, offload in [("offloaded", ["frozen", "trained", "optimizer"]), ("resident", [])]
    )
    assert_identical_runs(offloaded, resident)
    assert read_rows(offloaded)[1]["memory/rollout"] < 0.4 * read_rows(resident)[1]["memory/rollout"]


def test_operators_uploads_and_downloads_are_counted():
    with counting() as counted:
        values = to_tensor(np.ones(5, np.float32))
        total = (values + values + values).numpy()
    assert total.tolist() == [3] * 5
    assert counted.pop("downloaded_bytes") >= 20  # Paddle copies the whole allocation
    assert counted == {"operators": 2, "operator/add": 2, "uploads": 1, "uploaded_bytes": 20, "downloads": 1}
