"""What a failing reward leaves behind, on simulated devices."""

import pytest

from tests.accelerator.support import train_on_devices
from tests.rewards.failing import assert_failure_recorded_once, failing_on_the_second_rank


@pytest.mark.slow
def test_a_failure_on_another_rank_is_recorded_once(tmp_path, tiny_model):
    (folder,) = train_on_devices(2, failing_on_the_second_rank(tmp_path, tiny_model))
    assert_failure_recorded_once(folder)
