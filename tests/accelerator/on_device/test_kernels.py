"""The fused kernels on the simulated operators, and the guard that stands before them."""

import sys
from contextlib import contextmanager

import numpy as np
import paddle
import pytest

from paddle_rl import kernels
from paddle_rl.kernels import ModelShape, accelerator, guard, selection
from paddle_rl.kernels.portable import attention
from paddle_rl.tensors import to_tensor
from tests.accelerator.controls import counting
from tests.models.support import edit_weights
from tests.support.runs import read_metrics, settings, train
from tests.support.tiny import write_tiny_model

HEADS, KV_HEADS, HEAD_DIM, BLOCK = 6, 2, 32, 64


def bfloat16(values):
    return to_tensor(np.asarray(values, np.float32)).astype("bfloat16")


def exact(tensor):
    return tensor.astype("float32").numpy().astype(np.float64)


class Decoding:
    """One step for sequences of these lengths, in scattered blocks, with channels as large as Qwen2.5's."""

    def __init__(self, lengths):
        random, self.lengths = np.random.default_rng(0), np.array(lengths)
        counts = -(-self.lengths // BLOCK)
        self.tables, blocks = np.zeros((len(lengths), counts.max()), np.int64), random.permutation(counts.sum())
        self.tables[np.arange(counts.max()) < counts[:, None]] = blocks
        shapes = [(len(lengths), heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]
        q, k, v, keys, values = map(random.standard_normal, shapes + [(len(blocks), KV_HEADS, BLOCK, HEAD_DIM)] * 2)
        q[..., 0] += 66
        k[..., 0] += 170
        keys[..., 0] = 170 + 0.3 * keys[..., 0]
        self.tensors = [bfloat16(one) for one in (q, k, v, keys, values)]

    def run(self, window=None):
        batch = kernels.PagedBatch(self.tables, self.lengths, np.ones_like(self.lengths), BLOCK)
        return accelerator.attention.decode_attention(batch, KV_HEADS, window)(*self.tensors)

    def naive(self, window):
        """In float64, from the cache as it was before the step."""
        q, k, v, keys, values = map(exact, self.tensors)
        result = np.zeros_like(q)
        for row, (table, length) in enumerate(zip(self.tables, self.lengths, strict=True)):
            for head in range(HEADS):
                own = head // (HEADS // KV_HEADS)
                seen_keys, seen_values = (
                    np.vstack([stored[table, own].reshape(-1, HEAD_DIM)[: length - 1], new[row, own]])[
                        -(window or length) :
                    ]
                    for stored, new in ((keys, k), (values, v))
                )
                scores = seen_keys @ q[row, head] / np.sqrt(HEAD_DIM)
                shares = np.exp(scores - scores.max())
                result[row, head] = shares / shares.sum() @ seen_values
        return result.reshape(len(q), -1)


@pytest.mark.parametrize("window", [None, 1, 64, 100])
def test_decoding_has_float32_scores_at_any_length_and_under_a_window(window):
    step = Decoding([1, 63, 64, 65, 129, 300, 20_000])
    expected = step.naive(window)
    np.testing.assert_allclose(exact(step.run(window)), expected, atol=0.01, rtol=0.01)


def test_decoding_costs_the_host_the_same_for_any_number_of_sequences():
    def cost(sequences):
        step, calls = Decoding(np.arange(sequences) * 3 + 60), []
        with counting() as counted, profiling(calls):
            step.run(window=90)
        return counted["operator/flash_attn_unpadded"], counted["operators"], counted["uploads"], len(calls)

    cost(2)
    assert cost(200) == cost(2) and cost(2)[0] == 1


@contextmanager
def profiling(calls):
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(("limit", "size"), [("GATHERED_ELEMENTS", 3 * BLOCK * 64), ("MOST_FLASH_SEQUENCES", 13)])
def test_a_batch_beyond_the_operators_limits_is_split_with_the_same_result(monkeypatch, limit, size):
    lengths = [5, 70, 400, 3, 3, 130, 64]
    whole = exact(Decoding(lengths).run())
    monkeypatch.setattr(accelerator.attention, limit, size)
    with counting() as counted:
        np.testing.assert_array_equal(exact(Decoding(lengths).run()), whole)
    assert counted["operator/flash_attn_unpadded"] > 2


def rounding_decode_attention(batch, kv_heads, window):
    """Right in all but that its scores are rounded to bfloat16, as those of Paddle's block attention are."""

    def attend(q, k, v, keys, values):
        store = attention.storing(batch, kv_heads)
        store(k, keys)
        store(v, values)
        result, group = exact(q), q.shape[1] // kv_heads
        for row, (table, length) in enumerate(zip(batch.tables, batch.lengths, strict=True)):
            seen_keys, seen_values = (
                exact(stored)[table].swapaxes(0, 1).reshape(kv_heads, -1, q.shape[2]).repeat(group, 0)[:, :length]
                for stored in (keys, values)
            )
            scores = np.einsum("hd,hkd->hk", result[row], seen_keys)[:, -(window or length) :] / np.sqrt(q.shape[2])
            scores = exact(bfloat16(scores))
            shares = np.exp(scores - scores.max(1, keepdims=True))
            shares /= shares.sum(1, keepdims=True)
            result[row] = np.einsum("hk,hkd->hd", shares, seen_values[:, -(window or length) :])
        return bfloat16(result.reshape(len(result), -1))

    return attend


@pytest.mark.parametrize("shape", [(4, 2, 8), (9, 3, 64), (12, 2, 128)])
def test_the_guard_rejects_a_kernel_that_rounds_its_scores(shape):
    fault = guard.find_fault(
        "decode_attention", rounding_decode_attention, attention.decode_attention, "bfloat16", shape
    )
    assert fault.startswith("differs") and fault.endswith("when queries and keys have large channels")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("shape", [ModelShape(32, 4, 1, 8), ModelShape(576, 9, 3, 64), ModelShape(1536, 12, 2, 128)])
def test_the_guard_passes_every_sound_kernel(dtype, shape):
    verdicts = selection.verdicts(dtype, shape)
    assert verdicts and not any(verdicts.values()), verdicts


def test_one_models_failure_costs_another_nothing(tmp_path, caplog):
    """FlashAttention takes no head size of 12."""
    actor = write_tiny_model(tmp_path / "actor")
    reward = write_tiny_model(tmp_path / "reward", classifier=True, head_dim=12)
    with counting() as counted:
        train(settings(tmp_path / "run", actor, rewards=[{"type": "model", "path": str(reward)}]))
    assert "takes its place for the shape 4 × 2 × 12" in (tmp_path / "run/train.log").read_text()
    like = paddle.ones([1], "bfloat16")
    for name in guard.ATTENTION_KERNELS:
        assert selection.kernel(name, like, (4, 2, 8)) is getattr(accelerator.attention, name)
        assert selection.kernel(name, like, (4, 2, 12)) is selection.PORTABLE[name]
    assert counted["operator/flash_attn_unpadded"] >= 3 * 5 * 2  # steps, decoded tokens, layers


def test_a_kernel_that_fails_only_on_the_real_weights_is_replaced_before_it_samples(tmp_path, monkeypatch):
    def clipping_values(batch, kv_heads, window):
        attend = accelerator.attention.decode_attention(batch, kv_heads, window)
        return lambda *tensors: attend(*tensors).clip(-20, 20)

    def with_large_values(weights):
        weights["model.layers.1.self_attn.v_proj.bias"][3] = 50
        return weights

    guarded = selection.GuardedKernels({"decode_attention": clipping_values}, "bfloat16", by_shape=True)
    monkeypatch.setattr(selection, "_in_use", {})
    monkeypatch.setattr(selection, "_accelerator_kernels", lambda dtype: guarded)
    model = write_tiny_model(tmp_path / "model")
    assert "own activations" not in (train(settings(tmp_path / "tame", model)) / "train.log").read_text()
    run = train(settings(tmp_path / "run", edit_weights(model, with_large_values)))
    assert "on the model's own activations in layer 1" in (run / "train.log").read_text()
    assert all(row["policy/logprob_gap"] < 0.05 for row in read_metrics(run))


def test_a_frozen_norm_weight_stays_frozen():
    x, weight = paddle.to_tensor(np.eye(4, dtype="f"), stop_gradient=False), paddle.ones([4])
    accelerator.layers.rms_norm(x, weight, 1e-6).sum().backward()
    assert weight.stop_gradient and weight.grad is None and x.grad.abs().max() > 1


def test_a_frequent_tokens_gradient_is_added_up_in_float32():
    ids, upstream = np.array([1] * 2000 + [2]), bfloat16(np.random.default_rng(0).random((2001, 8)))

    def relative_error(lookup):
        table = paddle.zeros([4, 8], "bfloat16")
        table.stop_gradient = False
        lookup(table).backward(upstream)
        return np.abs(exact(table.grad)[1] / exact(upstream)[:2000].sum(0) - 1).max()

    assert relative_error(lambda table: kernels.gather_rows(table, ids)) < 2**-8
    assert relative_error(lambda table: paddle.nn.functional.embedding(to_tensor(ids), table)) > 0.05
