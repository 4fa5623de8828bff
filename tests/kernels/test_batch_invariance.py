"""An agent's turns share batches as the clock decides, so a row's bits must not depend on its batch."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_rl import kernels
from paddle_rl.engine import Engine, Request
from paddle_rl.models.loading import load_decoder
from paddle_rl.records import Sampling
from tests.support.tiny import write_tiny_model
from tests.support.tiny_families import write_tiny_hybrid, write_tiny_mixture


@pytest.mark.parametrize(("inner", "outer"), [(48, 32), (32, 261), (32, 1), (576, 960), (1100, 70)])
def test_products_give_a_row_the_same_bits_in_any_batch(inner, outer):
    if kernels.prepare("float32") != "fused CPU kernels":
        pytest.skip("needs the fused CPU kernels")
    random = np.random.default_rng(0)
    x, weight = (
        paddle.to_tensor(random.standard_normal(shape, np.float32)) for shape in [(200, inner), (inner, outer)]
    )
    head = weight.T.contiguous()
    with paddle.no_grad(), kernels.batch_invariant():
        for product in (
            (lambda rows: kernels.linear(rows, weight, None)),
            (lambda rows: kernels.head_logits(rows, head)),
        ):
            whole = product(x).numpy()
            np.testing.assert_allclose(whole, x.numpy() @ weight.numpy(), atol=2e-4)
            for count in *range(1, 35), 96, 97:
                np.testing.assert_array_equal(product(x[3 : 3 + count]).numpy(), whole[3 : 3 + count])


def write_tiny_gelu(folder):
    return write_tiny_model(folder, intermediate_size=45, hidden_act="gelu_pytorch_tanh")


@pytest.mark.parametrize("write", [write_tiny_mixture, write_tiny_hybrid, write_tiny_gelu])
def test_a_request_gets_the_same_bits_alone_and_among_others(write, tmp_path):
    model = load_decoder(write(tmp_path))
    if kernels.prepare("float32") != "fused CPU kernels":
        pytest.skip("needs the fused CPU kernels")
    requests = [Request(np.arange(10 + key, 30 + 9 * key), Sampling(5 + 3 * key), (key,)) for key in range(11)]

    def logprobs(max_sequences):
        engine = Engine(model, SimpleNamespace(stop_token_ids=frozenset(), decode=lambda *_, **__: ""), max_sequences)
        for request in requests:
            engine.add(request)
        ended = {}
        with kernels.batch_invariant():
            while not engine.idle:
                ended |= engine.step()
        return np.concatenate([ended[request].logprobs for request in requests])

    np.testing.assert_array_equal(logprobs(11), logprobs(1))
