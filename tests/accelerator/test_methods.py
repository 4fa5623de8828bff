"""Distillation and DPO on simulated devices."""

import pytest

from tests.accelerator.support import train_on_devices
from tests.support.answering import distilling, supervised
from tests.support.layouts import EVERYTHING, rare, sharded, slow
from tests.support.runs import SENSITIVE_OPTIMIZER, assert_equivalent_runs, read_metrics, train
from tests.support.tiny import write_tiny_model


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Padded, and with a further stop token."""
    own = {"hidden_size": 64, "vocab_size": 270, "eos_token_id": [0, 2]}
    return write_tiny_model(tmp_path_factory.mktemp("teacher"), seed=1, **own)


def jobs(folder, student, teacher, **changes):
    changes = {"optimizer": SENSITIVE_OPTIMIZER, "dtype": "float32", "train": {"steps": 2}, **changes}
    forms = [distilling(folder / one, student, teacher, distill={"form": one}, **changes) for one in ("full", "top_k")]
    return [*forms, supervised("dpo", folder / "dpo", student, **changes)]


@pytest.mark.parametrize(
    "parallel", [slow({"tensor": 2, "offload": EVERYTHING}), rare({"pipeline": 2}), rare(sharded(3))], ids=str
)
def test_two_devices_equal_one_process_on_the_cpu(parallel, tmp_path, tiny_model, teacher):
    runs = train_on_devices(2, *jobs(tmp_path / "devices", tiny_model, teacher, parallel=parallel))
    for run, config in zip(runs, jobs(tmp_path / "cpu", tiny_model, teacher), strict=True):
        assert_equivalent_runs(run, train(config), tiny_model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_give_nearly_the_same_first_step(dtype, tmp_path, tiny_model, teacher):
    runs = train_on_devices(1, *jobs(tmp_path / "devices", tiny_model, teacher, dtype=dtype))
    for run, config in zip(runs, jobs(tmp_path / "cpu", tiny_model, teacher), strict=True):
        ours, theirs = read_metrics(run), read_metrics(train(config))
        key = "loss" if "loss" in theirs[0] else "distill/kl"
        assert ours[0][key] == pytest.approx(theirs[0][key], rel=0.1)
