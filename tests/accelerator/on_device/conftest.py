import gc

import pytest

from paddle_rl.device import select_device
from tests.accelerator.controls import set_memory_budget


@pytest.fixture(autouse=True)
def device():
    """Every test starts on the first simulated device, with all of its memory."""
    gc.collect()
    yield select_device("sim")
    select_device("sim")
    set_memory_budget()
