"""Generation's fused blocks against the layers that training runs, and their products against NumPy's."""

import numpy as np
import paddle
import pytest

from paddle_rl import kernels
from paddle_rl.config.models import LoraConfig
from paddle_rl.kernels.cpu import operators
from paddle_rl.models.decoder import Decoder
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.spec import ModelSpec
from paddle_rl.packing import pack
from paddle_rl.parallel.layout import Place
from paddle_rl.parallel.storage import adopt, from_numpy
from paddle_rl.records import TokenPath
from paddle_rl.tensors import to_tensor
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.skipif(paddle.get_device() != "cpu", reason="about the CPU operators")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The names of the C++ operators that are called."""
    monkeypatch.delenv("PADDLE_RL_KERNELS", raising=False)
    if kernels.prepare("float32") != "fused CPU kernels":
        pytest.skip("needs a compiler")
    names, run = [], operators._run
    monkeypatch.setattr(operators, "_run", lambda name, *inputs: names.append(name) or run(name, *inputs))
    return names


def randomise(model, random):
    for weight in model.weights.values():
        shape, dtype = list(weight.shape), str(weight.dtype).removeprefix("paddle.")
        values = random.standard_normal(shape, np.float32) / 3 if dtype == "float32" else random.integers(0, 4, shape)
        adopt(weight, from_numpy(values.astype(dtype)))


@pytest.mark.parametrize(
    ("targets", "quantization"),
    [(None, None), ("all-linear", None), (["v_proj", "down_proj"], None), (["q_proj"], "nf4"), ("all-linear", "int8")],
)
@pytest.mark.parametrize(
    "family",
    [
        {"model_type": "qwen2"},
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
        {"model_type": "mistral", "sliding_window": 5},
        {"model_type": "qwen3"},
        {"model_type": "granite", "residual_multiplier": 0.5, "attention_multiplier": 0.2},
        {"model_type": "llama", "hidden_size": 64, "intermediate_size": 1100, "mlp_bias": True},  # threads share it
    ],
)
@paddle.no_grad()
def test_they_give_the_same_bits_and_follow_the_weights(tmp_path, calls, family, targets, quantization):
    write_tiny_model(tmp_path, **family)
    lora = targets and LoraConfig(rank=3, target_modules=targets)
    spec = ModelSpec(ModelFolder(tmp_path).architecture, lora=lora, quantization=quantization)
    model, random = Decoder(spec, Place(), "float32"), np.random.default_rng(0)
    [batch] = pack([[TokenPath.of(random.integers(20, 99, 9), random.integers(20, 99, 11))]], 100)
    cache, rows = kernels.KVCache(model.cache_shape), np.array([len(batch)])
    cache.grow(2)
    for _ in range(2):  # as after a reshard, which gives every weight new memory
        randomise(model, random)
        expected = model(batch).numpy()
        calls.clear()
        by_branch = model.hidden_states(batch.token_ids, batch.positions, kernels.PackedAttention(batch))
        np.testing.assert_array_equal(by_branch.numpy(), expected)
        assert calls.count("rl_before_attention") == calls.count("rl_feed_forward") == 2
        calls.clear()
        paged = kernels.PagedAttention(cache, kernels.PagedBatch(np.array([[1, 0]]), rows, rows, 16))
        at_once = model.hidden_states(batch.token_ids, batch.positions, paged).numpy()
        np.testing.assert_allclose(at_once, expected, atol=1e-4)  # attention adds up block by block
        assert (calls == ["rl_blocks", "rl_rms_norm"]) == (family["model_type"] != "granite")


@pytest.mark.parametrize("rows", [1, 8, 13, 96, 130])
@pytest.mark.parametrize(("height", "width"), [(70, 3), (1100, 101), (130, 6300)])
@pytest.mark.parametrize("bits", [32, 8, 4])
def test_a_projection_equals_numpys(rows, height, width, bits):
    random, skipped = np.random.default_rng(0), 17
    x, bias, residual = (random.standard_normal(shape, np.float32) for shape in [(rows, height), width, (rows, width)])
    scales, levels = random.random((height // 64 + 2, width), np.float32), random.standard_normal(16, np.float32)
    codes = random.integers(0, 16, (height, width + width % 2), np.uint8)
    matrix = (levels[codes] if bits == 4 else codes - 8.0)[:, :width] * scales[(np.arange(height) + skipped) // 64]
    weight = to_tensor(matrix, "float32")
    if bits == 8:
        weight = kernels.Quantized(to_tensor(codes[:, :width].astype(np.int8) - 8), to_tensor(scales), None, skipped)
    elif bits == 4:
        packed = to_tensor(codes[:, 0::2] << 4 | codes[:, 1::2])
        weight = kernels.Quantized(packed, to_tensor(scales), to_tensor(levels), skipped)
    result = kernels.project(to_tensor(x), kernels.Dense(weight, to_tensor(bias)), to_tensor(residual)).numpy()
    expected = x.astype(np.float64) @ matrix + bias + residual
    np.testing.assert_allclose(result, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("window", [None, 1, 20])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 64), (2, 2, 10), (12, 1, 8)])
def test_decoding_attention_merges_shared_and_own_blocks(window, heads, kv_heads, head_dim):
    random = np.random.default_rng(0)
    tables, lengths = np.array([[0, 1, 2], [0, 1, 3], [0, 4, 0], [5, 0, 0]]), np.array([48, 33, 23, 1])
    cache = kernels.KVCache(kernels.CacheShape(1, kv_heads, head_dim, "float32", 16))
    cache.layers = [tuple(to_tensor(random.standard_normal((6, kv_heads, 16, head_dim), np.float32)) for _ in "kv")]
    q, k, v = (random.standard_normal((4, count, head_dim), np.float32) * 2 for count in (heads, kv_heads, kv_heads))
    batch = kernels.PagedBatch(tables, lengths, np.ones(4, np.int64), 16, is_decoding=True)
    result = kernels.PagedAttention(cache, batch)(0, *map(to_tensor, (q, k, v)), window).numpy().reshape(q.shape)
    for row, head in np.ndindex(4, heads):
        own = tables[row], head // (heads // kv_heads)
        keys, values = (
            one.numpy()[own].reshape(-1, head_dim)[: lengths[row]][-(window or 99) :] for one in cache.layers[0]
        )
        shares = np.exp(keys.astype(np.float64) @ q[row, head] / np.sqrt(head_dim))
        np.testing.assert_allclose(result[row, head], shares / shares.sum() @ values, atol=1e-5)
