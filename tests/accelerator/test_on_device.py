"""Runs, each in a pytest of its own on the simulated device, the tests that need it inside their process."""

import re
import sys

import pytest

from tests.accelerator.support import simulate
from tests.support.layouts import slow

OWN = "tests/accelerator/on_device"


@pytest.mark.parametrize(
    ("paths", "environment"),
    [
        ([f"{OWN}/test_device.py", f"{OWN}/test_kernels.py", f"{OWN}/test_out_of_memory.py"], {}),
        ([f"{OWN}/test_decoding.py", f"{OWN}/test_training.py"], {}),
        slow([f"{OWN}/test_shapes.py"], {"SIM_SHAPES_ONLY": 1}),
        slow(["tests/training/test_bfloat16.py"], {}),
        slow(["tests/kernels", "tests/engine/test_engine.py", "tests/rollout"], {}),
    ],
    ids=["device", "decoding and training", "shapes", "bfloat16", "kernels and rollout"],
)
def test_on_the_simulated_device(paths, environment, tmp_path):
    pytest_there = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    status, output = simulate([*pytest_there, *paths], **environment)
    assert status == 0 and re.search(r"\d+ passed", output), output[-12000:]
