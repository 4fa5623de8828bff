"""Every call of an operator that only accelerators have, through Paddle's own shape inference at the recipes' widths.

SIM_SHAPES_ONLY leaves out all float arithmetic, so the tensors can have their real sizes.
"""

import os

import numpy as np
import paddle
import pytest

from paddle_rl import kernels, load_config
from paddle_rl.kernels import accelerator
from paddle_rl.kernels.accelerator import attention, layers, training
from paddle_rl.kernels.portable.layers import AdamWStep
from paddle_rl.packing import pack
from paddle_rl.records import TokenPath
from paddle_rl.tensors import to_tensor
from tests.accelerator.controls import counting

pytestmark = pytest.mark.skipif(os.environ.get("SIM_SHAPES_ONLY") != "1", reason="needs SIM_SHAPES_ONLY=1")

HEAD_DIM, DTYPE = 128, "bfloat16"
# Hidden size, query heads and key heads of Qwen2.5-1.5B, 7B and 32B, and tensor degrees that divide them.
MODELS = {
    "grpo_gsm8k": (1536, 12, 2, (1, 2, 4)),
    "grpo_7b": (3584, 28, 4, (1, 2, 4)),
    "grpo_32b": (5120, 40, 8, (1, 2, 4, 8)),
}
SLICES = [(recipe, tensor) for recipe, (*_, degrees) in MODELS.items() for tensor in degrees]


@pytest.fixture(params=SLICES, ids=lambda one: f"{one[0]}, tensor {one[1]}")
def sizes(request):
    recipe, tensor = request.param
    hidden, heads, kv_heads, _ = MODELS[recipe]
    return load_config(recipe), hidden, heads // tensor, max(1, kv_heads // tensor)


def empty(*shape):
    tensor = paddle.empty(shape, DTYPE)
    tensor.stop_gradient = not paddle.is_grad_enabled()
    return tensor


def assert_both_ways(outputs, shapes, inputs):
    assert [(output.shape, output.dtype) for output in outputs] == [(shape, paddle.bfloat16) for shape in shapes]
    paddle.autograd.backward(outputs, [paddle.empty(output.shape, DTYPE) for output in outputs])
    assert [(one.grad.shape, one.grad.dtype) for one in inputs] == [(one.shape, one.dtype) for one in inputs]


def test_the_operators_here_are_all_that_the_fused_kernels_use():
    tested = {"rms_norm", "split_and_rotate", "packed_attention", "prefill_attention", "decode_attention"}
    tested |= {"decode_projected", "bind_projection", "softmax_statistics", "softmax_gradient"}
    tested |= {"add_outer_product", "adamw_update"}
    assert accelerator.fused_kernels(DTYPE).keys() == tested


def test_the_norm(sizes):
    config, hidden, heads, _ = sizes
    rows = config.train.micro_batch_tokens
    for shape in [rows, hidden], [rows, heads, HEAD_DIM]:  # the second is Qwen3's, on each head
        x, weight = empty(*shape), empty(shape[-1])
        with counting() as counted:
            assert_both_ways([layers.rms_norm(x, weight, 1e-6)], [shape], [x, weight])
        assert counted["operator/fused_rms_norm_ext"] == counted["operator/fused_rms_norm_ext_grad"] == 1


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotation(sizes, interleaved):
    config, _, heads, kv_heads = sizes
    rows = config.train.micro_batch_tokens
    qkv = empty(rows, (heads + 2 * kv_heads) * HEAD_DIM)
    rotary = kernels.Rotary(np.arange(rows), np.ones(HEAD_DIM // 2, np.float32), interleaved)
    with counting() as counted:
        outputs = list(layers.split_and_rotate(qkv, rotary, heads, kv_heads))
        assert_both_ways(outputs, [[rows, count, HEAD_DIM] for count in (heads, kv_heads, kv_heads)], [qkv])
    assert counted["operator/fused_rotary_position_embedding_grad"] == 1


def test_attention_in_training(sizes):
    config, _, heads, kv_heads = sizes
    prompt, response = config.data.max_prompt_tokens, config.rollout.max_new_tokens
    items = [[TokenPath.of(np.full(prompt, number // 8), np.full(response, number))] for number in range(64)]
    batch = pack(items, config.train.micro_batch_tokens)[0]
    inputs = [empty(len(batch), count, HEAD_DIM) for count in (heads, kv_heads, kv_heads)]
    with counting() as counted:
        output = attention.packed_attention(batch, kv_heads, None)(*inputs)
        assert_both_ways([output], [[len(batch), heads * HEAD_DIM]], inputs)
    assert counted["operator/flashmask_attention"] == counted["operator/flashmask_attention_grad"] == 1


@pytest.mark.parametrize(
    ("kernel", "operator"), [("prefill_attention", "flashmask_attention"), ("decode_attention", "flash_attn_unpadded")]
)
@paddle.no_grad()
def test_attention_in_rollout(sizes, kernel, operator):
    config, _, heads, kv_heads = sizes
    prompt = config.data.max_prompt_tokens
    if kernel == "prefill_attention":
        lengths = new_rows = np.full(4, prompt)
    else:
        lengths = np.full(config.rollout.usual_sequences, prompt + config.rollout.max_new_tokens)
        new_rows = np.ones_like(lengths)
    tables = np.arange(lengths.sum() // 64).reshape(len(lengths), -1)
    cache = [empty(tables.size, kv_heads, 64, HEAD_DIM) for _ in range(2)]
    inputs = [empty(new_rows.sum(), count, HEAD_DIM) for count in (heads, kv_heads, kv_heads)]
    attend = getattr(attention, kernel)(kernels.PagedBatch(tables, lengths, new_rows, 64), kv_heads, None)
    with counting() as counted:
        output = attend(*inputs, *cache)
    assert (output.shape, output.dtype) == ([new_rows.sum(), heads * HEAD_DIM], paddle.bfloat16)
    assert counted[f"operator/{operator}"] == -(-int(cache[0].size) // attention.GATHERED_ELEMENTS)


@pytest.mark.parametrize("normed", [False, True])
@paddle.no_grad()
def test_a_decoding_steps_attention(sizes, normed):
    _, _, heads, kv_heads = sizes
    lengths = np.full(512, 640)
    tables = np.arange(lengths.sum() // 64).reshape(len(lengths), -1)
    cache = [empty(tables.size + 1, kv_heads, 64, HEAD_DIM) for _ in range(2)]
    layout = kernels.DecodingLayout((heads, kv_heads, HEAD_DIM), 64, tables.size, [None])
    shape, integers = layout.write(lengths, kernels.PagedBatch(tables, lengths, np.ones_like(lengths), 64))
    table = kernels.RotaryTable.of(kernels.Rotary(np.arange(4096), np.ones(HEAD_DIM // 2), False), paddle.bfloat16)
    norms = [lambda x: layers.rms_norm(x, empty(HEAD_DIM), 1e-6)] * 2 * normed
    attend = kernels.DecodingAttention(layout, shape, to_tensor(integers), [table])
    with counting() as counted:
        qkv = empty(512, (heads + 2 * kv_heads) * HEAD_DIM)
        output = attend(qkv, kernels.CachedVectors(*cache), None, 0.1, norms)
    assert layout.fits(shape) and (output.shape, output.dtype) == ([512, heads * HEAD_DIM], paddle.bfloat16)
    assert counted["operator/flash_attn_unpadded"] == counted["operator/fused_rotary_position_embedding"] == 1


@paddle.no_grad()
def test_projections_and_their_gradients(sizes):
    config, hidden, heads, _ = sizes
    rows, width = config.train.micro_batch_tokens, heads * HEAD_DIM
    x, weight = empty(rows, hidden), empty(hidden, width)
    with counting() as counted:
        with_bias = layers.bind_projection(kernels.Dense(weight, empty(width)))(x, None)
        with_residual = layers.bind_projection(kernels.Dense(weight))(x, with_bias)
        training.add_outer_product(paddle.empty([hidden, width], "float32"), x, with_residual)
    assert (with_residual.shape, with_residual.dtype) == ([rows, width], paddle.bfloat16)
    assert all(counted[f"operator/{name}"] == 1 for name in ("linear_v2", "addmm", "fused_linear_param_grad_add"))


@paddle.no_grad()
def test_the_head_and_the_optimiser(sizes):
    config, hidden, _, _ = sizes
    rows = config.train.micro_batch_tokens
    logits, columns = paddle.empty([rows, 4096], "float32"), paddle.zeros([rows], "int64")
    with counting() as counted:
        assert training.softmax_statistics(logits, 1.0, columns, True).shape == [4, rows]
        gradient = training.softmax_gradient(logits, 1.0, columns, paddle.empty([4, rows], "float32"), False)
        tensors = (paddle.empty([hidden, hidden], "float32") for _ in range(4))
        training.adamw_update(*tensors, AdamWStep(0.5, 0.9, 0.1, 0.9, 0.1, 1.2, 1e-8, 0.99, 1e-3))
    assert (gradient.shape, gradient.dtype) == (logits.shape, paddle.bfloat16)
    assert counted["operator/cross_entropy_with_softmax_bwd_w_downcast"] == counted["operator/adamw"] == 1


def test_shape_inference_refuses_a_wrong_call():
    with pytest.raises(Exception, match="InvalidArgument"):
        layers.rms_norm(empty(8, 1536), empty(1024), 1e-6)
    with pytest.raises(Exception, match="InvalidArgument"):
        layers.incubate.fused_rotary_position_embedding(empty(8, 12, 128), empty(8, 2, 128))
