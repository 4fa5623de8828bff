"""Each kernel against its formula, written naively in float64."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

from paddle_rl import kernels
from paddle_rl.kernels import head
from paddle_rl.packing import pack
from paddle_rl.records import TokenPath

pytestmark = pytest.mark.usefixtures("each_implementation")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def outputs_and_gradients(function, arrays, dtype, frozen):
    inputs = [paddle.to_tensor(array, dtype, stop_gradient=index in frozen) for index, array in enumerate(arrays)]
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    sum(
        (out * paddle.to_tensor(normal(*out.shape, seed=9 + i), dtype)).sum() for i, out in enumerate(outputs)
    ).backward()
    return [tensor.numpy() for tensor in outputs + [tensor.grad for tensor in inputs if not tensor.stop_gradient]]


def assert_same(function, naive, arrays, frozen=()):
    ours = outputs_and_gradients(function, arrays, "float32", frozen)
    for actual, expected in zip(ours, outputs_and_gradients(naive, arrays, "float64", frozen), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * max(1, np.abs(expected).max()))


def naive_norm(x, weight, eps=1e-2):
    return x / ((x * x).mean(-1, keepdim=True) + eps).sqrt() * weight


@pytest.mark.parametrize("frozen", [(), (0,), (1,)])
@pytest.mark.parametrize(("rows", "width"), [(1, 5), (300, 200)])
def test_rms_norm(rows, width, frozen):
    assert_same(lambda x, w: kernels.rms_norm(x, w, 1e-2), naive_norm, [normal(rows, width), normal(width)], frozen)


@pytest.mark.parametrize(("rows", "inner"), [(1, 3), (300, 200)])
def test_swiglu(rows, inner):
    def naive(x):
        return x[:, :inner] / (1 + (-x[:, :inner]).exp()) * x[:, inner:]

    assert_same(kernels.swiglu, naive, [normal(rows, 2 * inner) * 40])


@pytest.mark.parametrize("rows", [1, 7, 8, 29, 64, 300])
@pytest.mark.parametrize(("fan_in", "fan_out"), [(5, 3), (64, 96), (203, 1109)])
def test_linear_and_logits(rows, fan_in, fan_out):
    x, weight, bias = normal(rows, fan_in), normal(fan_in, fan_out), normal(fan_out)
    assert_same(kernels.linear, lambda x, w, b: x @ w + b, [x, weight, bias])
    assert_same(kernels.linear, paddle.matmul, [x, weight], frozen=(1,))
    with paddle.no_grad():
        product = kernels.linear(*map(paddle.to_tensor, (x, weight, bias)))
        logits = kernels.head_logits(paddle.to_tensor(x), paddle.to_tensor(weight.T.copy()))
    np.testing.assert_allclose(product.numpy(), x @ weight + bias, atol=1e-4)
    np.testing.assert_allclose(logits.numpy(), x @ weight, atol=1e-4)


@pytest.mark.parametrize("frozen", [(), (0,), (0, 1), (2,)])
def test_add_adapters(frozen):
    mask = paddle.to_tensor(np.array([[np.arange(203) < 50], [np.arange(203) >= 60]]) * 0.5, "float32")

    def naive(base, x, up):
        adapters = [x[:, :3] @ up[:, :50], base[:, 50:60] * 0, x[:, 3:] @ up[:, 60:]]
        return base + paddle.concat(adapters, axis=1) * 0.5

    arrays = [normal(301, 203), normal(301, 6), normal(3, 203)]
    assert_same(lambda *tensors: kernels.add_adapters(*tensors, mask), naive, arrays, frozen)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("normed", [False, True])
def test_rotation(interleaved, normed):
    positions, frequencies = np.array([0, 1, 2, 7, 3]), np.array([1, 0.5, 0.125], np.float32)
    matrices = np.zeros((5, 6, 6))
    for pair, frequency in enumerate(frequencies):
        i, j = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + 3)
        matrices[:, i, i] = matrices[:, j, j] = np.cos(positions * frequency)
        matrices[:, i, j], matrices[:, j, i] = np.sin(positions * frequency), -np.sin(positions * frequency)

    def naive(qkv, *norms):
        q, k, v = paddle.split(qkv.reshape([5, 8, 6]), [4, 2, 2], axis=1)
        if norms:
            q, k = naive_norm(q, norms[0]), naive_norm(k, norms[1])
        return q @ paddle.to_tensor(matrices), k @ paddle.to_tensor(matrices), v

    def ours(qkv, q_norm=None, k_norm=None):
        rotary = kernels.Rotary(positions, frequencies, interleaved)
        return kernels.split_and_rotate(qkv, rotary, kernels.Heads(4, 2, q_norm, k_norm, 1e-2))

    assert_same(ours, naive, [normal(5, 48), *([normal(6), normal(6, seed=1)] if normed else [])])


def packed(groups, window=None):
    """All prompts begin alike, and so do every second response's first two tokens."""
    items = [
        [TokenPath.of(np.r_[0, np.full(prompt - 1, group)], np.r_[[index % 2] * 2, np.full(length, index)][:length])]
        for group, (prompt, lengths) in enumerate(groups, 1)
        for index, length in enumerate(lengths)
    ]
    [batch] = pack(items, 10_000, window=window, row_multiple=8)
    return batch


def naive_attention(batch, window):
    rows, age = np.arange(len(batch)), batch.positions[:, None] - batch.positions
    visible = (rows[:, None] >= rows) & (rows[:, None] < batch.visible_until) & (age < (window or 10**6))

    def attend(q, k, v):
        k, v = (paddle.repeat_interleave(x, q.shape[1] // x.shape[1], axis=1).transpose([1, 0, 2]) for x in (k, v))
        scores = paddle.matmul(q.transpose([1, 0, 2]), k, transpose_y=True) * q.shape[2] ** -0.5
        weights = scores.exp() * paddle.to_tensor(visible.astype(np.float64))
        return (weights / weights.sum(-1, keepdim=True) @ v).transpose([1, 0, 2]).flatten(1)

    return attend


@pytest.mark.parametrize("window", [None, 1, 40])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(6, 2, 64), (1, 1, 6), (7, 1, 24)])
def test_packed_attention(heads, kv_heads, head_dim, window):
    batch = packed([(70, [200, 1, 5]), (1, [1]), (9, [3, 1, 12, 2, 30])], window)
    arrays = [normal(len(batch), count, head_dim, seed=i) * 2 for i, count in enumerate([heads, kv_heads, kv_heads])]
    attention = kernels.PackedAttention(batch)
    assert_same(lambda q, k, v: attention(0, q, k, v, window), naive_attention(batch, window), arrays)


@pytest.mark.parametrize("frozen", [(), (0, 1)])
def test_a_recomputed_layer_has_the_same_gradients(frozen):
    batch = packed([(5, [4, 6])])
    rotary = kernels.Rotary(batch.positions, np.array([1, 0.1], np.float32), False)

    def layer(x, norm, weight):
        qkv = kernels.linear(kernels.rms_norm(x, norm, 1e-6), weight, None)
        q, k, v = kernels.split_and_rotate(qkv, rotary, kernels.Heads(2, 1))
        return kernels.swiglu(kernels.PackedAttention(batch)(0, q, k, v, None))

    arrays = [normal(len(batch), 8), normal(8), normal(8, 16)]
    plain = outputs_and_gradients(layer, arrays, "float32", frozen)
    again = outputs_and_gradients(lambda *x: recompute(layer, *x, use_reentrant=False), arrays, "float32", frozen)
    for actual, expected in zip(again, plain, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("frozen", [(), (0,), (1,)])
@pytest.mark.parametrize("entropy", ["none", "value", "gradient"])
@pytest.mark.parametrize("padding", [0, 3])
def test_token_logprobs(monkeypatch, entropy, frozen, padding):
    monkeypatch.setattr(head, "CPU_CHUNK_LOGITS", 1)
    size = 2 * head.MIN_CHUNK_COLUMNS + 37
    targets = np.array([0, size - 1, 1023, 1024, 5, 5, 2048])
    vocabulary = kernels.VocabularySlice(0, size, None) if padding else None

    def ours(hidden, weight):
        result = kernels.token_logprobs(hidden, weight, targets, 0.7, vocabulary=vocabulary, entropy=entropy)
        return [tensor for tensor in result if tensor is not None]

    def naive(hidden, weight):
        logits = hidden @ weight[:size].T / 0.7
        logprobs = logits - logits.exp().sum(-1, keepdim=True).log()
        entropies = -(logprobs.exp() * logprobs).sum(-1)
        extra = {"none": [], "value": [entropies.detach()], "gradient": [entropies]}[entropy]
        return [(logprobs * paddle.to_tensor(np.eye(size)[targets])).sum(-1), *extra]

    assert_same(ours, naive, [normal(7, 12), normal(size + padding, 12)], frozen)


@pytest.mark.parametrize("entropy", ["none", "gradient"])
def test_no_targets_give_zero_gradients(entropy):
    rows, weight = (paddle.to_tensor(normal(count, 4), stop_gradient=False) for count in (3, 9))
    nothing = np.zeros(0, np.int64)
    hidden = paddle.gather(rows, paddle.to_tensor(nothing))
    logprobs, _ = kernels.token_logprobs(hidden, weight, nothing, 1.0, entropy=entropy)
    logprobs.sum().backward()
    np.testing.assert_array_equal(rows.grad.numpy(), np.zeros((3, 4)))
    np.testing.assert_array_equal(weight.grad.numpy(), np.zeros((9, 4)))


def test_adamw_updates_views_in_place():
    size = 70_001
    buffers = [
        paddle.to_tensor(array) for array in (normal(size + 9), np.zeros(size + 9, "f"), np.zeros(size + 9, "f"))
    ]
    expected, m, v = normal(size + 9).astype(np.float64), 0, 0
    for step in 1, 2, 3:
        grad = normal(size, seed=step)
        param, moment1, moment2 = (buffer[3 : 3 + size] for buffer in buffers)
        settings = {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "eps": 1e-2, "weight_decay": 0.3, "grad_scale": 0.5}
        kernels.adamw_update(param, paddle.to_tensor(grad), moment1, moment2, step=step, **settings)
        m, v = 0.8 * m + 0.2 * grad / 2, 0.9 * v + 0.1 * (grad / 2) ** 2
        change = m / (1 - 0.8**step) / (np.sqrt(v / (1 - 0.9**step)) + 1e-2)
        expected[3 : 3 + size] -= 0.1 * (change + 0.3 * expected[3 : 3 + size])
    np.testing.assert_allclose(buffers[0].numpy(), expected, atol=1e-5)


def test_sum_of_squares_is_accurate_on_many_elements():
    count = 5_000_003
    total = kernels.sum_of_squares(paddle.full([count], 0.1))
    assert total.shape == []
    assert float(total) == pytest.approx(count * float(np.float32(0.1)) ** 2, rel=2e-7)


def test_attention_and_norm_give_the_same_bits_on_every_run():
    batch = packed([(70, [60, 50, 90])])
    arrays = [normal(len(batch) * 4, 64), normal(64), normal(len(batch), 2, 64), normal(len(batch), 2, 64, seed=1)]

    def layer(x, weight, k, v):
        q = kernels.rms_norm(x, weight, 1e-6).reshape([-1, 4, 64])
        return kernels.PackedAttention(batch)(0, q, k, v, None)

    first, *others = (outputs_and_gradients(layer, arrays, "float32", ()) for _ in range(4))
    assert all(np.array_equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_bfloat16_gives_the_float32_result_up_to_rounding():
    batch = packed([(20, [9, 14])])
    rotary = kernels.Rotary(batch.positions, np.array([1, 0.1, 0.01, 0.001], np.float32), False)

    def run(dtype):
        arrays = normal(len(batch), 32), normal(32), normal(32, 32) / 6, normal(32), normal(8), normal(50, 8)
        inputs = [paddle.to_tensor(array).astype(dtype).detach() for array in arrays]
        for tensor in inputs:
            tensor.stop_gradient = False
        x, norm, weight, bias, q_norm, table = inputs
        qkv = kernels.linear(kernels.rms_norm(x, norm, 1e-6), weight, bias)
        q, k, v = kernels.split_and_rotate(qkv, rotary, kernels.Heads(2, 1, q_norm, q_norm, 1e-6))
        hidden = kernels.swiglu(kernels.PackedAttention(batch)(0, q, k, v, None))
        logprobs, entropy = kernels.token_logprobs(hidden, table, batch.positions, 0.9, entropy="gradient")
        (logprobs + entropy).sum().backward()
        assert logprobs.dtype == paddle.float32 and all(tensor.grad.dtype == tensor.dtype for tensor in inputs)
        return [tensor.astype("float32").numpy() for tensor in (logprobs, *(tensor.grad for tensor in inputs))]

    for rounded, exact in zip(run("bfloat16"), run("float32"), strict=True):
        assert 0 < np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("width", [1, 37, 64])
def test_dequantize(width):
    random = np.random.default_rng(0)
    codes, levels, scales = random.integers(0, 256, (130, width), np.uint8), normal(16), normal(3, width)
    by_row = np.repeat(scales, 64, axis=0)[9:139]
    signed = kernels.dequantize(paddle.to_tensor(codes.view(np.int8)), paddle.to_tensor(scales), None, 9)
    np.testing.assert_array_equal(signed.numpy(), codes.view(np.int8) * by_row)
    codes = codes[:, : -(-width // 2)].copy()
    halves = np.stack([codes >> 4, codes & 15], axis=2).reshape(130, -1)[:, :width]
    paired = kernels.dequantize(*map(paddle.to_tensor, (codes, scales, levels)), 9)
    np.testing.assert_array_equal(paired.numpy(), levels[halves] * by_row)
