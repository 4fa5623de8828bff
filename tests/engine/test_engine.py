import gc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_rl import kernels
from paddle_rl.agents import SingleReply
from paddle_rl.config.rollout import RolloutConfig
from paddle_rl.device import current_device
from paddle_rl.engine import Engine, Request, noise, runner
from paddle_rl.errors import RunStopped
from paddle_rl.models.loading import load_decoder
from paddle_rl.packing import pack
from paddle_rl.records import Prompt, Sampling
from paddle_rl.rollout.generator import GroupRequest, LocalGenerator, sampling_of
from tests.support.generation import replies
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.usefixtures("each_implementation")

STOPS = frozenset(range(2, 14))  # so many that a random model's responses differ in length


def tokenizer(stops=STOPS):
    return SimpleNamespace(stop_token_ids=stops, decode=lambda ids, keep_special=False: "".join(f"<{i}>" for i in ids))


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_decoder(tiny_model)


def requests_for(*lengths, samples=3, prefix=0, key=(1,)):
    random = np.random.default_rng(0)
    common = random.integers(20, 250, prefix)
    prompts = [Prompt(np.concatenate([common, random.integers(20, 250, length)])) for length in lengths]
    return [GroupRequest(prompt, group, range(samples), key) for group, prompt in enumerate(prompts)]


def generate(model, requests, greedy=False, stops=STOPS, **settings):
    config = RolloutConfig(**{"max_new_tokens": 24, **settings})
    return replies(model, tokenizer(stops), requests, config, greedy=greedy)


def ids(samples):
    return [sample.token_ids.tolist() for sample in samples]


def uncached_logits(model, sample):
    [batch] = pack([sample.paths], 10**6)
    with paddle.no_grad():
        hidden = model.hidden_states(batch.token_ids, batch.positions, kernels.PackedAttention(batch))
        return model.logits(hidden).numpy()[batch.target_rows].astype(np.float64)


@pytest.fixture
def rows_per_pass(model, monkeypatch):
    rows, forward = [], model.hidden_states

    def counted(tokens, *rest):
        rows.append(len(tokens))
        return forward(tokens, *rest)

    monkeypatch.setattr(model, "hidden_states", counted)
    return rows


@pytest.mark.parametrize("changes", [{}, {"model_type": "mistral", "sliding_window": 21}, {"model_type": "qwen3"}])
def test_logprobs_are_the_tempered_full_softmax_whatever_shapes_the_draw(tmp_path, changes):
    model = load_decoder(write_tiny_model(tmp_path, **changes))
    settings = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.3, "min_new_tokens": 3}
    for sample in generate(model, requests_for(1, 15, 40, prefix=17), max_sequences=4, **settings):
        logits = uncached_logits(model, sample) / 0.7
        expected = logits[np.arange(len(sample)), sample.token_ids] - np.log(np.exp(logits).sum(-1))
        np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_takes_the_likeliest_token_after_the_penalty(model, penalty):
    for sample in generate(model, requests_for(5, 32, samples=1), True, frozenset(), repetition_penalty=penalty):
        for step, logits in enumerate(uncached_logits(model, sample)):
            for token in {*sample.prompt.token_ids, *sample.token_ids[:step]}:
                logits[token] *= 1 / penalty if logits[token] > 0 else penalty
            assert sample.token_ids[step] == logits.argmax()


@pytest.mark.parametrize(
    "settings",
    [
        {"max_sequences": 1},
        {"max_sequences": 5},
        {"kv_cache_tokens": 1},
        {"kv_cache_tokens": 160},
        {"kv_cache_tokens": 256, "max_sequences": 7},
    ],
    ids=str,
)
def test_scheduling_changes_no_sample(model, settings, monkeypatch):
    requests, lengths = requests_for(3, 12, 13, 12, 28, prefix=20), {"max_new_tokens": 40, "min_new_tokens": 10}
    roomy = generate(model, requests, **lengths)
    monkeypatch.setattr(runner, "PREFILL_ROWS", 20)
    monkeypatch.setattr(runner, "ACCELERATOR_PREFILL_ROWS", 20)
    tight = generate(model, requests, **lengths, **settings)
    assert ids(tight) == ids(roomy)
    for ours, expected in zip(tight, roomy, strict=True):
        np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-4)


def test_a_step_with_many_prompts_reports_progress_between_its_passes(model, monkeypatch):
    monkeypatch.setattr(runner, "PREFILL_ROWS", 10)
    monkeypatch.setattr(runner, "ACCELERATOR_PREFILL_ROWS", 10)
    counts, config = [], RolloutConfig(max_new_tokens=1)
    replies(model, tokenizer(), requests_for(8, 8, 8), config, on_tokens=counts.append)
    assert counts == [0, 0, 9]


def test_a_full_cache_preempts_and_recomputes(model, rows_per_pass):
    requests = requests_for(10, samples=4)
    block = kernels.CacheShape.for_device(1, 1, 8, "float32").block_size
    settings = {"stops": frozenset(), "max_new_tokens": 4 * block + 6}
    roomy = generate(model, requests, **settings)
    rows_without_preemption = sum(rows_per_pass)
    rows_per_pass.clear()
    assert ids(generate(model, requests, **settings, kv_cache_tokens=10 * block)) == ids(roomy)
    assert sum(rows_per_pass) > rows_without_preemption


def test_a_cache_too_small_for_one_sequence_grows_with_a_warning(model, caplog):
    assert len(generate(model, requests_for(40), kv_cache_tokens=16)) == 3
    assert "rollout.kv_cache_tokens" in caplog.text


@pytest.mark.parametrize("max_sequences", [2, 100])
def test_a_prompt_and_a_common_prefix_are_computed_once(model, rows_per_pass, max_sequences):
    samples = generate(model, requests_for(5, 9, 16, prefix=128), max_sequences=max_sequences)
    assert sum(rows_per_pass) == 128 + 5 + 9 + 16 + sum(len(sample) - 1 for sample in samples)


def test_a_waiting_sequence_takes_the_place_of_a_finished_one(model):
    counts = []
    config = RolloutConfig(max_new_tokens=30, max_sequences=4)
    samples = replies(model, tokenizer(), requests_for(4, 5, 6, 7), config, on_tokens=counts.append)
    assert len({len(sample) for sample in samples}) > 3
    assert counts[0] == 4 and counts == sorted(counts, reverse=True)
    assert sum(counts) == sum(map(len, samples))


def test_randomness_follows_the_key_the_group_and_the_index_alone(model):
    first, second = requests_for(6, 9, samples=4)
    together = ids(generate(model, [first, second]))
    assert ids(generate(model, [replace(second, samples=range(2, 4)), first])) == together[6:] + together[:4]
    others = [replace(first, key=(2,)), replace(first, key=(1, 0)), replace(first, group=7), first]
    drawn = ids(generate(model, others, stops=frozenset()))
    assert len(set(map(tuple, drawn))) == len(drawn)


def test_one_token_prompts_and_prompts_that_end_on_a_block(model):
    for sample in generate(model, [*requests_for(1, 1), *requests_for(0, 0, 1, prefix=64)], max_new_tokens=4):
        logits = uncached_logits(model, sample)
        expected = logits[np.arange(len(sample)), sample.token_ids] - np.log(np.exp(logits).sum(-1))
        np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4)


def test_finish_reasons_and_lengths(model):
    samples = generate(model, requests_for(4, 8, samples=16), min_new_tokens=5, max_new_tokens=12)
    assert {sample.finish for sample in samples} == {"length", "stop_token"}
    assert len({sample.token_ids[-1] for sample in samples if sample.finish == "stop_token"}) > 1
    assert min(map(len, samples)) == 6
    for sample in samples:
        stopped = sample.token_ids[-1] in STOPS
        assert sample.finish == ("stop_token" if stopped else "length")
        assert stopped or len(sample) == 12
        assert not STOPS & set(sample.token_ids[:-1])
        assert sample.raw_text == sample.text + (f"<{sample.token_ids[-1]}>" if stopped else "")


def test_groups_are_reported_once_and_whole(model):
    groups = []
    requests = [*requests_for(4, 8, 5), *requests_for(3, samples=0)]
    samples = replies(model, tokenizer(), requests, RolloutConfig(max_new_tokens=20), on_group=groups.append)
    assert [(sample.group, sample.index) for sample in samples] == [(g, i) for g in range(3) for i in range(3)]
    assert sorted(groups, key=lambda group: group[0].group) == [samples[:3], samples[3:6], samples[6:]]
    assert generate(model, []) == []


def test_new_weights_are_used_at_once_and_broken_ones_stop_the_run(tiny_model):
    model, requests, config = load_decoder(tiny_model), requests_for(40), RolloutConfig(max_new_tokens=8)
    used = LocalGenerator(model, tokenizer(), config)
    before = ids(used.play(SingleReply(), requests, sampling_of(config)))
    for parameter in model.parameters():
        parameter.set_value(parameter.numpy() * 1.5)
    assert (
        before
        != ids(used.play(SingleReply(), requests, sampling_of(config)))
        == ids(replies(model, tokenizer(), requests, config))
    )
    parameter.set_value(parameter.numpy() * np.nan)
    for greedy in False, True:
        with pytest.raises(RunStopped, match="not finite"):
            used.play(SingleReply(), requests, sampling_of(config, greedy=greedy))


def test_an_interruption_frees_the_cache(model):
    def interrupt(count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as interruption:
        replies(model, tokenizer(), requests_for(5), RolloutConfig(), on_tokens=interrupt)
    caches = [thing for thing in gc.get_objects() if type(thing) is kernels.KVCache]
    assert interruption.traceback and caches and not any(cache.layers for cache in caches)
    assert paddle.is_grad_enabled()


@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"top_p": 1e-6}], ids=str)
def test_the_narrowest_cut_off_draws_the_greedy_response(model, narrowest):
    requests = requests_for(5, 9, samples=1)
    greedy = ids(generate(model, requests, greedy=True))
    assert ids(generate(model, requests, **narrowest)) == greedy != ids(generate(model, requests))


def finish(engine, *requests):
    for request in requests:
        engine.add(request)
    ended = {}
    while not engine.idle:
        ended |= engine.step()
    return ended


@pytest.mark.parametrize("limits", [(100, None), (3, None), (4, 128)], ids=str)
def test_requests_that_come_and_go_with_settings_of_their_own_are_answered_as_if_alone(model, limits):
    random = np.random.default_rng(0)
    stem = random.integers(20, 250, 40)
    samplings = [Sampling(9, greedy=True), Sampling(30, 20, 0.7, top_k=20), Sampling(14, repetition_penalty=1.5)]
    requests = [
        Request(np.append(stem[: 4 * number], random.integers(20, 250, 1 + number)), samplings[number % 3], (number,))
        for number in range(12)
    ]
    engine, ended = Engine(model, tokenizer(), *limits), {}
    for request in requests:  # each is longer than the last, so the cache and the scheduler's arrays keep growing
        engine.add(request)
        for _ in range(random.integers(4)):
            ended |= engine.step()
    assert 0 < len(ended) < len(requests)
    ended |= finish(engine)
    for request in requests:
        alone = finish(Engine(model, tokenizer(), 1), request)[request]
        assert (ended[request].token_ids.tolist(), ended[request].finish) == (alone.token_ids.tolist(), alone.finish)
        np.testing.assert_allclose(ended[request].logprobs, alone.logprobs, atol=1e-4)


def test_a_later_request_reuses_an_earlier_ones_prompt_and_reply_until_the_cache_is_released(model, rows_per_pass):
    block, engine = model.cache_shape.block_size, Engine(model, tokenizer(frozenset()), 8)
    first = Request(np.arange(20, 20 + block + 3), Sampling(2 * block), (0,))
    history = np.concatenate([first.token_ids, finish(engine, first)[first].token_ids, [7, 8]])
    second = Request(history, Sampling(5), (1,))
    rows_per_pass.clear()
    reusing = finish(engine, second)[second]
    assert rows_per_pass[0] == len(history) - 3 * block
    engine.release()
    rows_per_pass.clear()
    afresh = finish(engine, second)[second]
    assert rows_per_pass[0] == len(history)
    np.testing.assert_allclose(reusing.logprobs, afresh.logprobs, atol=1e-4)


def test_a_waiting_episode_keeps_its_cache_while_others_come_and_go(model, rows_per_pass):
    block, engine = model.cache_shape.block_size, Engine(model, tokenizer(frozenset()), 2)
    first = Request(np.arange(20, 20 + block + 3), Sampling(block), (0,), episode=(0,))
    history = np.concatenate([first.token_ids, finish(engine, first)[first].token_ids, [7, 8]])

    def rows_of_its_next_turn():
        for other in range(1, 9):
            finish(engine, Request(np.full(3 * block, 20 + other), Sampling(2), (other,), episode=(other,)))
            engine.end_episode((other,))
        rows_per_pass.clear()
        finish(engine, Request(history, Sampling(1), (9,), episode=(0,)))
        return rows_per_pass[0]

    assert rows_of_its_next_turn() == len(history) - 2 * block
    engine.end_episode((0,))
    assert rows_of_its_next_turn() == len(history)


def test_of_a_last_request_only_the_prompt_is_kept(model, rows_per_pass):
    block, engine = model.cache_shape.block_size, Engine(model, tokenizer(frozenset()), 8)
    first = Request(np.arange(20, 20 + block + 3), Sampling(2 * block), (0,), is_last=True)
    history = np.concatenate([first.token_ids, finish(engine, first)[first].token_ids])
    rows_per_pass.clear()
    finish(engine, Request(history, Sampling(1), (1,)))
    assert rows_per_pass[0] == len(history) - block


@pytest.mark.skipif(paddle.get_device() != "cpu", reason="an accelerator computes every row")
def test_equal_rows_of_a_pass_are_computed_once_with_the_same_samples(model, rows_per_pass, monkeypatch):
    requests, settings = requests_for(3, 4, 5, prefix=9, samples=6), {"temperature": 0.05, "max_new_tokens": 20}
    samples = generate(model, requests, **settings)
    assert rows_per_pass[0] == 9 + 3 + 4 + 5  # less than a block, so the cache shares nothing
    for step, rows in enumerate(rows_per_pass[1:], 1):
        contexts = [(sample.group, *sample.token_ids[:step]) for sample in samples if len(sample) > step]
        assert rows == (len(set(contexts)) if len(contexts) - len(set(contexts)) > 1 else len(contexts))
    assert rows_per_pass[1] < 10 and len(set(map(tuple, ids(samples)))) > 6  # equal at first, and then parting
    monkeypatch.setattr(runner, "FEWEST_REPEATS", 10**6)
    separate = generate(model, requests, **settings)
    assert ids(separate) == ids(samples)
    for ours, theirs in zip(samples, separate, strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-3)


def test_noise_is_splitmix_whether_or_not_it_was_made_ahead():
    def word(seed, number):
        state = (seed + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    random, ahead = np.random.default_rng(0), noise.NoiseAhead()
    seeds, positions = random.integers(2**64, size=9, dtype=np.uint64), np.arange(9)
    for running in [0, 1, 2, 3], [0, 1, 2, 3], [3, 1], [5, 3, 1, 8], [2], [2, 7]:
        streams = [word(int(seeds[one]), int(positions[one])) for one in running]
        uniform = [[((word(stream, place) >> 12) + 0.5) * 2.0**-52 for place in range(9000)] for stream in streams]
        made = ahead(seeds[running], positions[running], 9000)
        np.testing.assert_array_equal(made, (-1 / np.log(uniform)).astype(np.float32))
        positions[running] += 1
    ahead.close()


@pytest.mark.parametrize(
    ("free", "settings", "expected"),
    [(10**4, {}, 16), (2 * 10**6, {}, 64), (2 * 10**6, {"top_p": 0.9}, 32), (10**9, {}, 1024)],
)
def test_without_a_limit_an_accelerators_free_memory_chooses_the_number_of_sequences(
    model, monkeypatch, free, settings, expected
):
    """A sequence takes 5 kB of logits, or 12 with top_p."""
    monkeypatch.setattr(type(current_device()), "free_bytes", lambda _, at_most: min(free, at_most))
    counts, config = [], RolloutConfig(max_new_tokens=1, max_sequences=None, kv_cache_tokens=10**6, **settings)
    replies(model, tokenizer(), requests_for(2, samples=1100), config, on_tokens=counts.append)
    assert counts[0] == (expected if current_device().is_accelerator else 256)
