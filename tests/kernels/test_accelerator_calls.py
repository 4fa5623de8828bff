"""What is handed to an accelerator's operators, checked on any device. tests/accelerator/ runs the calls themselves."""

import numpy as np
import paddle
import pytest

from paddle_rl.kernels import accelerator, guard, plans, selection
from paddle_rl.packing import pack
from tests.support.trees import random_tree


def expand(indices):
    rows = np.arange(indices.shape[2])
    return (rows[:, None] >= rows) & (rows[:, None] < indices[0, 0, :, 0])


def mask_of(plan):
    """For a packed plan with one key head, in which addresses are rows."""
    mask = np.zeros((len(plan.positions),) * 2, bool)
    for address, keys, position, first, last in plan.spans:
        age = plan.positions[first:last, None] - (position + np.arange(keys))
        mask[first:last, address : address + keys] |= (age >= 0) & (age < plan.window)
    return mask


@pytest.mark.parametrize("window", [None, 1, 12, 30])
@pytest.mark.parametrize("seed", range(8))
def test_flashmask_indices_expand_to_the_portable_mask(seed, window):
    items = [[path] for path in random_tree(seed, paths=14, longest_step=12)]
    for batch in pack(items, 150, window=window, row_multiple=4):
        indices = accelerator.attention.flashmask_indices(batch.visible_until, batch.positions, window)
        assert indices.dtype == np.int32 and indices.shape == (1, 1, len(batch), 1) and indices.max() <= len(batch)
        np.testing.assert_array_equal(expand(indices), mask_of(plans.packed_plan(batch, 1, window, 7)))


@pytest.mark.skipif(paddle.get_device() != "cpu", reason="needs a device that lacks the operators")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_operators_that_the_device_lacks_are_replaced_without_a_warning(dtype, caplog):
    guarded = selection.GuardedKernels(accelerator.fused_kernels(dtype), dtype, by_shape=True)
    faults = guarded.check(selection.USUAL_SHAPE)
    assert faults.pop("softmax_statistics", None) is None  # which is made of basic operators
    assert set(faults.values()) == {guard.ABSENT}
    assert guarded.kernel("rms_norm", (128,)) is selection.PORTABLE["rms_norm"]
    assert caplog.text == ""
