"""Bytes that Paddle allocates, against the size of the matrices that must never exist."""

import gc

import numpy as np
import paddle
import pytest
from paddle.base import core

from paddle_rl import kernels
from paddle_rl.kernels import head
from paddle_rl.packing import pack
from paddle_rl.records import TokenPath
from paddle_rl.tensors import to_tensor

pytestmark = [
    pytest.mark.usefixtures("each_implementation"),
    pytest.mark.skipif(paddle.get_device() != "cpu", reason="reads the host allocator's figures"),
]


def allocated():
    return core.host_memory_stat_current_value("Allocated", 0)


def peak_of(function):
    core.host_memory_stat_reset_peak_value("Allocated", 0)
    before = allocated()
    function()
    return core.host_memory_stat_peak_value("Allocated", 0) - before


def trainable(*shape):
    return paddle.to_tensor(np.random.default_rng(0).standard_normal(shape, np.float32), stop_gradient=False)


def attend(length):
    [batch] = pack([[TokenPath.of(np.zeros(1, np.int64), np.zeros(length, np.int64))]], length)
    return kernels.PackedAttention(batch)(0, *(trainable(length, 1, 16) for _ in range(3)), None)


@pytest.mark.parametrize("kept", [0, 1 << 20])
def test_the_head_holds_no_more_logits_than_a_chunk_and_those_it_may_keep(monkeypatch, kept):
    monkeypatch.setattr(head, "CPU_CHUNK_LOGITS", 1 << 17)
    monkeypatch.setattr(head, "CPU_KEPT_LOGITS", kept)
    rows, vocabulary = 128, 40_000
    hidden, weight = trainable(rows, 2), trainable(vocabulary, 2)

    def both_passes():
        logprobs, entropy = kernels.token_logprobs(hidden, weight, np.arange(rows), 1.0, entropy="gradient")
        (logprobs + entropy).sum().backward()

    assert 4 * kept < peak_of(both_passes) < 4 * kept + rows * vocabulary * 4 / 3


def test_kept_logits_give_the_same_gradients_as_recomputed_ones(monkeypatch):
    monkeypatch.setattr(head, "CPU_CHUNK_LOGITS", 1 << 14)

    def gradients(kept):
        monkeypatch.setattr(head, "CPU_KEPT_LOGITS", kept)
        hidden, weight = trainable(16, 8), trainable(5000, 8)
        kernels.token_logprobs(hidden, weight, np.arange(16) * 300, 0.7)[0].sum().backward()
        return np.concatenate([hidden.grad.numpy(), weight.grad.numpy()])

    for kept in 40_000, 1 << 20:  # some of the chunks, and all
        np.testing.assert_array_equal(gradients(kept), gradients(0))


def test_attention_takes_memory_linear_in_length():
    short, long = (peak_of(lambda length=length: attend(length).sum().backward()) for length in (512, 2048))
    assert 0 < long < 5 * short


@pytest.mark.parametrize("backward", [False, True])
def test_a_pass_leaves_nothing_behind(backward):
    def one_pass():
        hidden = kernels.swiglu(kernels.rms_norm(attend(64), trainable(16), 1e-6))
        logprobs, _ = kernels.token_logprobs(hidden, trainable(64, 8), np.arange(64), 1.0)
        if backward:
            logprobs.sum().backward()

    one_pass()
    before = allocated()
    one_pass()
    assert allocated() <= before


def test_making_a_tensor_leaves_nothing_behind():
    values = np.arange(6).reshape(2, 3).T
    np.testing.assert_array_equal(to_tensor(values).numpy(), values)
    before = len(gc.get_objects())
    for _ in range(1000):
        to_tensor(values)
    assert len(gc.get_objects()) - before < 100
