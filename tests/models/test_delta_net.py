"""The delta net over prefix trees, and its states in the engine."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_rl import kernels
from paddle_rl.engine import Engine, Request
from paddle_rl.models.decoder import OutputOptions
from paddle_rl.models.loading import load_decoder
from paddle_rl.packing import pack
from paddle_rl.records import Sampling, TokenPath
from tests.support.tiny_families import write_tiny_hybrid

pytestmark = pytest.mark.usefixtures("each_implementation")

TOKENIZER = SimpleNamespace(stop_token_ids=frozenset(), decode=lambda ids, **_: "")
RANDOM = np.random.default_rng(0)
SYSTEM, QUESTION, OTHER = (RANDOM.integers(4, 250, length) for length in (70, 66, 30))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_decoder(write_tiny_hybrid(tmp_path_factory.mktemp("hybrid"), mixture=False))


def logprobs_of(model, paths):
    [batch] = pack([[path] for path in paths], 10**5, row_multiple=8)
    return model.outputs(model(batch), batch.target_rows, batch.targets, OutputOptions(logprobs=True)).logprobs, batch


def test_the_scan_equals_the_rule_applied_token_by_token():
    random, rows, (heads, key_dim, value_dim) = np.random.default_rng(1), 150, (4, 3, 5)
    channels = 2 * 2 * key_dim + heads * value_dim
    shapes = [(rows, channels), (rows, heads), (rows, heads), (3, channels), (heads,)]
    mixed, strength, step, filters, step_bias = (random.normal(size=shape) for shape in shapes)
    log_rate = np.array([-6.0, -2.0, 1.0, 5.0])  # from a memory that outlasts the chunks to none at all
    inputs = (paddle.to_tensor(one, "float32") for one in (mixed, strength, step, filters, log_rate, step_bias))
    [batch] = pack([[TokenPath.of(np.zeros(rows, np.int64), np.zeros(1, np.int64))]], rows)
    shape = kernels.StateShape((heads, key_dim, value_dim), (2, channels))
    ours = kernels.PackedRecurrence(batch)(0, shape, kernels.DeltaInputs(*inputs)).numpy()

    memory, padded = np.zeros(shape.memory), np.pad(mixed, [(2, 0), (0, 0)])
    for row in range(rows):
        convolved = (padded[row : row + 3] * filters).sum(0)
        queries, keys, values = np.split(convolved / (1 + np.exp(-convolved)), [2 * key_dim, 4 * key_dim])
        for head, value in enumerate(values.reshape(heads, -1)):
            query, key = (one.reshape(2, -1)[head // 2] for one in (queries, keys))
            query, key = (one / np.sqrt(one @ one + 1e-6) for one in (query, key))
            memory[head] *= np.exp(-np.exp(log_rate[head]) * np.log1p(np.exp(step[row, head] + step_bias[head])))
            memory[head] += np.outer(key, value - key @ memory[head]) / (1 + np.exp(-strength[row, head]))
            np.testing.assert_allclose(
                ours[row].reshape(heads, -1)[head], query @ memory[head] / key_dim**0.5, atol=1e-5
            )


def test_the_gradient_over_a_tree_equals_that_of_its_paths_one_by_one(model):
    prompt = np.concatenate([SYSTEM, QUESTION])
    # Branches at several depths, two of them shorter than the convolution; a path within another; a second tree.
    replies = [[5, 6, 7, 8, 9], [5, 6, 9, 9], [5, 7, 7], [5, 6], OTHER.tolist() * 3]
    paths = [TokenPath.of(prompt, np.array(reply)) for reply in replies]
    paths += [TokenPath.of(SYSTEM, OTHER), TokenPath.of(SYSTEM[:1], OTHER), TokenPath.of(OTHER, QUESTION)]

    def gradients(batches):
        model.clear_gradients()
        results = [logprobs_of(model, own) for own in batches]
        logprobs = paddle.concat([one for one, _ in results])
        (logprobs * paddle.to_tensor(np.cos(np.arange(len(logprobs))), "float32")).mean().backward()
        by_key = {key: weight.grad.numpy() for key, weight in model.weights.items()}
        return {"logprobs": logprobs.numpy(), **by_key}, sum(len(batch) for _, batch in results)

    (together, rows), (apart, rows_apart) = gradients([paths]), gradients([[path] for path in paths])
    assert rows < 0.45 * rows_apart
    for key, expected in apart.items():
        np.testing.assert_allclose(together[key], expected, atol=1e-4 * np.abs(expected).max(), err_msg=key)


def test_no_state_leaks_from_one_packed_sequence_into_the_next(model):
    later = TokenPath.of(np.array([200]), OTHER)
    with paddle.no_grad():
        results = [logprobs_of(model, [TokenPath.of(np.array([4]), one), later]) for one in (SYSTEM, SYSTEM[::-1])]
    assert all(batch.token_ids[len(SYSTEM)] == 200 for _, batch in results)
    np.testing.assert_array_equal(*(logprobs.numpy()[len(SYSTEM) :] for logprobs, _ in results))


@pytest.fixture
def rows_per_pass(model, monkeypatch):
    rows, forward = [], model.hidden_states
    monkeypatch.setattr(model, "hidden_states", lambda ids, *rest: rows.append(len(ids)) or forward(ids, *rest))
    return rows


def complete(engine, *requests):
    """Each completion is checked against a training pass, which keeps no state."""
    for request in requests:
        engine.add(request)
    ended = {}
    while not engine.idle:
        ended |= engine.step()
    for request, completion in ended.items():
        with paddle.no_grad():
            expected, _ = logprobs_of(engine.model, [TokenPath.of(request.token_ids, completion.token_ids)])
        np.testing.assert_allclose(completion.logprobs, expected.numpy(), atol=2e-4)
    return [ended[request] for request in requests]


@pytest.mark.parametrize("max_sequences", [2, 8])
def test_the_samples_of_a_prompt_start_from_copies_of_its_state(model, rows_per_pass, max_sequences):
    complete(Engine(model, TOKENIZER, max_sequences), *(Request(SYSTEM, Sampling(9), (key,), True) for key in range(5)))
    assert sum(rows_per_pass) == len(SYSTEM) + 5 * 8


def test_a_shared_beginning_is_computed_twice_and_then_reused(model, rows_per_pass):
    prompts = [np.concatenate([SYSTEM, OTHER + key]) for key in range(5)]
    complete(Engine(model, TOKENIZER, 8), *(Request(prompt, Sampling(1), (0,), True) for prompt in prompts))
    assert sum(rows_per_pass) == 2 * 100 + 3 * (100 - 64)


def test_a_preempted_sequence_gets_its_state_back(model, rows_per_pass):
    requests = [Request(OTHER + key, Sampling(60), (key,), is_last=key % 2 == 0) for key in range(4)]
    complete(Engine(model, TOKENIZER, 4, kv_cache_tokens=224), *requests)
    assert sum(rows_per_pass) > 4 * (30 + 59)


def test_the_next_turn_goes_on_from_the_state_of_the_last(model, rows_per_pass):
    engine, block = Engine(model, TOKENIZER, 2), model.cache_shape.block_size
    histories = [OTHER + episode for episode in range(3)]
    for turn in range(3):
        rows_per_pass.clear()
        requests = [Request(one, Sampling(40), (turn,), episode=(episode,)) for episode, one in enumerate(histories)]
        replies = complete(engine, *requests)
        if turn:
            assert sum(rows_per_pass) - 3 * 39 <= 3 * (block + 3)
        histories = [
            np.concatenate([old, new.token_ids, [7, 8, 9]]) for old, new in zip(histories, replies, strict=True)
        ]


def test_states_stay_right_when_snapshots_are_evicted(model):
    random, engine = np.random.default_rng(2), Engine(model, TOKENIZER, 3, kv_cache_tokens=600)
    contexts = [SYSTEM, OTHER, OTHER[:1]]
    for round_ in range(4):
        starts = [contexts[random.integers(len(contexts))] for _ in range(9)]
        prompts = [np.concatenate([one[: random.integers(1, 90)], random.integers(4, 250, 17)]) for one in starts]
        requests = [
            Request(prompt, Sampling(int(random.integers(1, 20))), (round_, key, copy))
            for key, prompt in enumerate(prompts)
            for copy in range(key % 2 + 1)
        ]
        replies = complete(engine, *requests)
        assert len(replies) == 13
        contexts += [np.concatenate([old.token_ids, new.token_ids]) for old, new in zip(requests, replies, strict=True)]
