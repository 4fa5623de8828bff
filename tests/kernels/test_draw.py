import numpy as np
import paddle
import pytest

from paddle_rl import kernels
from paddle_rl.engine.noise import race_noise

pytestmark = pytest.mark.usefixtures("each_implementation")


def draw(logits, temperature=1.0, top_k=None, top_p=1.0, noise=None):
    rows, vocabulary = logits.shape
    if noise is None:  # consecutive seeds and positions: the hardest case for a hash
        noise = race_noise(
            np.arange(rows, dtype=np.uint64) // 50, np.arange(rows) % 50, kernels.noise_width(vocabulary)
        )
    tensor = paddle.to_tensor(np.ascontiguousarray(logits), "float32")
    tokens, logprobs = kernels.draw(tensor, tensor, paddle.to_tensor(noise), temperature, top_k, top_p).numpy().T
    return tokens.astype(np.int64), logprobs


def truncated(logits, temperature, top_k, top_p):
    weights = np.exp((logits - logits.max()) / temperature)
    order = np.argsort(-weights)
    weights[order[top_k or len(order) :]] = 0
    mass_before = np.cumsum(weights[order]) - weights[order]
    weights[order[mass_before >= top_p * weights.sum()]] = 0
    return weights / weights.sum()


@pytest.mark.parametrize("settings", [(1.0, None, 1.0), (0.6, None, 1.0), (1.0, 5, 1.0), (1.5, 12, 0.8)], ids=str)
def test_frequencies_follow_the_distribution(settings):
    rows, logits = 8000, np.full(530, -30.0)
    live = [0, 1, 2, 100, 255, 256, 257, 258, 356, 511, 512, 513, 514, 529]  # several share a place in their blocks
    logits[live] = np.random.default_rng(0).normal(size=len(live))
    counts = np.bincount(draw(np.tile(logits, (rows, 1)), *settings)[0], minlength=530)
    expected = truncated(logits, *settings) * rows
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(1, 1.0), (None, 1e-6), (None, 0.5), (None, 0.9), (400, 0.9), (10**12, 0.7)]
)
def test_the_cut_off_is_exact(top_k, top_p):
    logits = np.random.default_rng(1).normal(size=1000).astype(np.float32)
    kept = np.count_nonzero(truncated(logits.astype(np.float64), 1.0, top_k, top_p))
    last_in, first_out = np.argsort(-logits)[kept - 1 : kept + 1]
    noise = np.ones((2, kernels.noise_width(1000)), np.float32)
    for row, token in enumerate([last_in, first_out]):  # luck that makes the token win if it takes part
        noise[row, [token % 256, 256 + token // 256]] = 1e9
    tokens, _ = draw(np.tile(logits, (2, 1)), 1.0, top_k, top_p, noise)
    assert tokens[0] == last_in and tokens[1] != first_out


def test_rounding_hardly_ever_changes_a_token():
    random = np.random.default_rng(2)
    logits = random.standard_normal((500, 8192), np.float32)
    changed = draw(logits)[0] != draw(logits + random.standard_normal(logits.shape, np.float32) * 1e-4)[0]
    assert changed.sum() <= 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("top_p", [1.0, 0.5])
def test_a_logit_that_is_not_finite_spoils_its_row_alone(bad, top_p):
    logits = np.zeros((2, 300))
    logits[0, 299] = bad
    tokens, logprobs = draw(logits, top_p=top_p)
    assert np.isnan(logprobs[0]) and 0 <= tokens[0] < 300
    assert logprobs[1] == pytest.approx(-np.log(300))
