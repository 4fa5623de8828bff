"""What training asks of an accelerator."""

import numpy as np
import paddle
import pytest

from paddle_rl import kernels
from paddle_rl.parallel import sharding
from paddle_rl.tensors import to_tensor
from paddle_rl.training.optimizers.optimizer import Optimizer
from tests.accelerator.controls import counting
from tests.support.runs import settings, train


def exact(tensor):
    return tensor.astype("float32").numpy().astype(np.float64)


def test_gradients_go_straight_into_float32_and_weights_stay_where_they_are(tmp_path, tiny_model, monkeypatch):
    addresses, rounded, step, receive = [], set(), Optimizer.step, sharding.Unsharded._receive

    def stepping(optimizer, *arguments):
        step(optimizer, *arguments)
        addresses.append([weight.data_ptr() for weight in optimizer.role.decoder.weights.values()])

    def receiving(shards, key, gradient):
        if gradient is not None:
            rounded.add(len(gradient.shape))
        receive(shards, key, gradient)

    monkeypatch.setattr(Optimizer, "step", stepping)
    monkeypatch.setattr(sharding.Unsharded, "_receive", receiving)
    kernels.prepare("bfloat16")
    with counting() as counted:
        train(settings(tmp_path / "run", tiny_model))
    assert rounded == {1}  # only norms and biases come through autograd
    assert len(addresses) == 3 and addresses[0] == addresses[1] == addresses[2]
    assert counted["operator/adamw"] == 3 * len(addresses[0])
    assert counted["operator/fused_linear_param_grad_add"] >= 3 * (2 * 4 + 1)
    assert counted["operator/cross_entropy_with_softmax_bwd_w_downcast"] >= 3


@pytest.mark.parametrize("entropy", ["none", "value", "gradient"])
def test_the_fused_head_follows_the_formula_over_several_chunks(entropy, monkeypatch):
    kernels.prepare("bfloat16")
    monkeypatch.setattr(kernels.head, "ACCELERATOR_CHUNK_LOGITS", 1)
    random, targets = np.random.default_rng(0), np.array([0, 924, 1023, 1024, 2499])  # 924 - 1024 is the ignored label
    hidden, weight = (to_tensor(random.normal(0, 0.5, (rows, 16)), "float32").astype("bfloat16") for rows in (5, 2500))
    hidden.stop_gradient = weight.stop_gradient = False
    with counting() as counted:
        logprobs, entropies = kernels.token_logprobs(hidden, weight, targets, 0.8, entropy=entropy)
        logprobs.sum().backward()
    scores = exact(to_tensor(exact(hidden) @ exact(weight).T, "float32").astype("bfloat16")) / 0.8
    expected = scores - np.log(np.exp(scores).sum(1, keepdims=True))
    np.testing.assert_allclose(logprobs.numpy(), expected[np.arange(5), targets], atol=1e-4)
    if entropy != "none":
        np.testing.assert_allclose(entropies.numpy(), -(np.exp(expected) * expected).sum(1), atol=1e-4)
    by_score = (np.eye(2500)[targets] - np.exp(expected)) / 0.8
    np.testing.assert_allclose(exact(weight.grad), by_score.T @ exact(hidden), rtol=0.02, atol=2e-4)
    np.testing.assert_allclose(exact(hidden.grad), by_score @ exact(weight), rtol=0.02, atol=0.01)
    assert counted["operator/cross_entropy_with_softmax_bwd_w_downcast"] == 3 * (entropy != "gradient")


def test_the_entropy_costs_nothing_unless_it_is_wanted():
    kernels.prepare("bfloat16")

    def operators(entropy):
        with counting() as counted:
            kernels.token_logprobs(*(paddle.ones([n, 8], "bfloat16") for n in (3, 9)), np.arange(3), 1, entropy=entropy)
        return counted["operators"]

    assert operators("none") < operators("value")


@pytest.mark.parametrize(("lr", "weight_decay"), [(0.01, 0.1), (0.01, 0), (0, 0.1)])
def test_the_fused_adamw_follows_the_formula(lr, weight_decay):
    kernels.prepare("bfloat16")
    random = np.random.default_rng(0)
    weight, first, second = random.standard_normal(50), np.zeros(50), np.zeros(50)
    tensors = [to_tensor(values, "float32") for values in (weight, first, second)]
    with counting() as counted:
        for step in range(1, 30):
            grad = random.standard_normal(50) * 10.0 ** random.integers(-9, 1, 50)
            numbers = {"lr": lr, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": weight_decay}
            kernels.adamw_update(
                tensors[0], to_tensor(2 * grad, "float32"), *tensors[1:], **numbers, step=step, grad_scale=0.5
            )
            first, second = 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad**2
            change = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
            weight = weight * (1 - lr * weight_decay) - lr * change
    np.testing.assert_allclose(tensors[0].numpy(), weight, atol=1e-5)
    assert counted["operator/adamw"] == 29
