"""A decoding step that does not wait, and its graphs."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_rl import kernels
from paddle_rl.config.models import LoraConfig
from paddle_rl.device import Gpu
from paddle_rl.engine import Engine, Request, graphs, runner
from paddle_rl.errors import RunStopped, UserError
from paddle_rl.models.decoder import Decoder
from paddle_rl.models.decoding_step import DecodingStep
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.loading import load_decoder
from paddle_rl.models.spec import ModelSpec
from paddle_rl.packing import pack
from paddle_rl.parallel.layout import Place
from paddle_rl.parallel.storage import adopt
from paddle_rl.records import Sampling, TokenPath
from paddle_rl.selftest.check import CheckFailed, CheckSkipped
from paddle_rl.selftest.graphs import check_graphs
from paddle_rl.tensors import to_tensor
from tests.accelerator.controls import counting, operator_calls
from tests.accelerator.graphs import RecordedGraph, give_graphs
from tests.support.runs import assert_identical_runs, settings, train
from tests.support.tiny import write_tiny_model
from tests.support.tiny_families import write_tiny_hybrid, write_tiny_mixture

TOKENIZER = SimpleNamespace(stop_token_ids=frozenset(), decode=lambda *_, **__: "")
GEMMA = {"model_type": "gemma3_text", "sliding_window": 20, "sliding_window_pattern": 2, "query_pre_attn_scalar": 5}
KINDS = {
    "qwen2": ({}, {}),
    "qwen3": ({"model_type": "qwen3"}, {}),
    "biases": ({"model_type": "llama", "attention_bias": True, "mlp_bias": True}, {}),
    "window": ({"model_type": "mistral", "sliding_window": 66}, {}),
    "granite": ({"model_type": "granite", "residual_multiplier": 0.5, "attention_multiplier": 0.2}, {}),
    "gemma": (GEMMA, {}),
    "lora": ({}, {"lora": LoraConfig(rank=3)}),
    "4 bits": ({}, {"lora": LoraConfig(rank=3), "quantization": "nf4"}),
}


def random_model(folder, changes, options, dtype="bfloat16"):
    write_tiny_model(folder, **changes)
    model = Decoder(ModelSpec(ModelFolder(folder).architecture, **options), Place(), dtype)
    random = np.random.default_rng(0)
    for key, weight in model.weights.items():
        values = to_tensor(random.normal("norm" in key and changes is not GEMMA, 0.1, weight.shape), "float32")
        if weight.dtype == paddle.uint8:
            values = to_tensor(random.integers(0, 256, weight.shape), "uint8")
        adopt(weight, values if weight.dtype == paddle.uint8 else values.astype("bfloat16").astype(weight.dtype))
    return model


def requests(count=20):
    """They cross the end of a block, and end one after another."""
    return [Request(np.arange(20, 78 + key % 5) + key // 2, Sampling(3 + key // 2), (key,)) for key in range(count)]


def complete(engine, wanted=None):
    wanted, ended = wanted or requests(), {}
    for request in wanted:
        engine.add(request)
    while not engine.idle:
        ended |= engine.step()
    return [(request, ended[request]) for request in wanted]


def assert_same(ours, theirs):
    for (_, one), (_, other) in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(one.token_ids, other.token_ids)
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-6)


@paddle.no_grad()
def training_logprobs(model, completed):
    logprobs = []
    for request, completion in completed:
        [batch] = pack([[TokenPath.of(request.token_ids, completion.token_ids)]], 1000)
        logits = model.logits(model(batch)).numpy()[batch.target_rows].astype(np.float64)
        logprobs += list(logits[np.arange(len(logits)), batch.targets] - np.log(np.exp(logits).sum(1)))
    return np.array(logprobs)


def gaps_to_training(model, completed):
    return np.abs(np.concatenate([one.logprobs for _, one in completed]) - training_logprobs(model, completed))


@pytest.fixture
def model(tiny_model):
    return load_decoder(tiny_model, "bfloat16")


@pytest.mark.parametrize("kind", KINDS)
def test_plain_steps_agree_with_training_and_graphs_with_plain_steps(kind, tmp_path, device, monkeypatch):
    model = random_model(tmp_path, *KINDS[kind])
    with counting() as counted:
        plain = complete(Engine(model, TOKENIZER, 20))
    assert counted["operator/gather_nd"] == 2 * 11  # layers and steps: none has run the layers
    exact = training_logprobs(random_model(tmp_path, *KINDS[kind], "float32"), plain)
    errors = np.abs(np.concatenate([completion.logprobs for _, completion in plain]) - exact)
    of_training = np.abs(training_logprobs(model, plain) - exact)
    assert errors.mean() < 1.3 * of_training.mean() < 0.05 and errors.max() < 3 * of_training.max()
    captured, engine = give_graphs(device, monkeypatch), Engine(model, TOKENIZER, 20)
    assert_same(complete(engine), plain)
    assert engine.graphs.fault is None and engine.graphs.replays == 11 and 2 <= len(captured) <= 6


@pytest.mark.parametrize(("write", "is_fast"), [(write_tiny_mixture, True), (write_tiny_hybrid, False)])
def test_mixtures_and_delta_nets_are_not_captured(write, is_fast, tmp_path, device, monkeypatch):
    captured, model = give_graphs(device, monkeypatch), load_decoder(write(tmp_path), "bfloat16")
    with counting() as counted:
        completed = complete(Engine(model, TOKENIZER, 20), requests(4))
    assert not captured and bool(counted["operator/gather_nd"]) == is_fast
    assert np.median(gaps_to_training(model, completed)) < 0.03


def test_a_step_of_28_layers_makes_500_calls_at_most_and_waits_twice(tmp_path):
    shape = {"num_hidden_layers": 28, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    engine = Engine(load_decoder(write_tiny_model(tmp_path, **shape), "bfloat16"), TOKENIZER, 256)
    for key in range(256):
        engine.add(Request(np.arange(5) + key // 8, Sampling(9, temperature=0.7), (key,)))
    engine.step()
    engine.step()
    with counting() as counted, operator_calls() as calls:
        engine.step()
    assert 28 * 16 < calls.total() <= 500, calls
    assert (counted["uploads"], counted["downloads"]) == (1, 1)


def test_penalties_and_several_ways_of_sampling_wait_no_more(model):
    engine = Engine(model, SimpleNamespace(stop_token_ids=frozenset({2}), decode=TOKENIZER.decode), 8)
    ways = Sampling(9, greedy=True), Sampling(9, repetition_penalty=1.2, min_new_tokens=9, top_k=5), Sampling(9)
    for key, sampling in enumerate(ways):
        engine.add(Request(np.arange(5, 11), sampling, (key,)))
    engine.step()
    engine.step()
    with counting() as counted:
        engine.step()
    assert (counted["uploads"], counted["downloads"]) == (1, 1)


def test_a_step_beyond_the_operators_limits_runs_the_layers(model, monkeypatch):
    monkeypatch.setattr(kernels.accelerator.attention, "GATHERED_ELEMENTS", 30 * 64 * 8)
    with counting() as counted:
        completed = complete(Engine(model, TOKENIZER, 20))
    assert 0 < counted["operator/gather_nd"] < 2 * 11 and gaps_to_training(model, completed).max() < 0.08


def test_sizes_are_padded_by_half_at_most():
    sizes = [graphs.padded(count) for count in range(1, 1025)]
    assert sorted(set(sizes)) == [16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024]
    assert all(count <= size <= max(16, 1.5 * count) for count, size in enumerate(sizes, 1))


def test_graphs_are_dropped_before_what_they_read_moves(model, device, monkeypatch):
    def in_waves(engine):
        short, more, long = requests(2), requests(20), [Request(np.arange(20, 99), Sampling(70), (0,))]
        completed = [one for wave in (short, more, long) for one in complete(engine, wave)]  # the cache and tables grow
        engine.release()
        return completed + complete(engine, short)

    monkeypatch.setattr(runner, "LEAST_POSITIONS", 1)
    plain, steps, build = in_waves(Engine(model, TOKENIZER, 20)), [], DecodingStep.__init__
    captured, engine = give_graphs(device, monkeypatch), Engine(model, TOKENIZER, 20)

    def building(*arguments):
        steps.append(all(graph.is_reset for graph in captured))
        build(*arguments)

    monkeypatch.setattr(DecodingStep, "__init__", building)
    assert_same(in_waves(engine), plain)
    assert steps == [True] * 4 and engine.graphs.fault is None


class Wrong(RecordedGraph):
    def replay(self):
        super().replay()
        self.output.scale_(1.1)


class DoesNothing(RecordedGraph):
    def replay(self):
        pass


class IgnoresItsInput(RecordedGraph):
    def __init__(self, function):
        super().__init__(function)
        self._once = function()

    def replay(self):
        self.output.copy_(self._once, False)


class RaisesInCapture(RecordedGraph):
    def __init__(self, function):
        raise OSError("operation not permitted when stream is capturing")


class RaisesInReplay(RecordedGraph):
    def replay(self):
        raise RuntimeError("invalid device function")

    reset = replay


class RaisesLater(RecordedGraph):
    replays = 0

    def replay(self):
        super().replay()
        self.replays += 1
        if self.replays == 2:
            raise MemoryError("out of memory")


@pytest.mark.parametrize(
    ("kind", "complaint"),
    [
        (Wrong, "differs from the plain step"),
        (DoesNothing, "differs from the plain step by nan"),
        (IgnoresItsInput, "differs from the plain step"),
        (RaisesInCapture, "raised OSError: operation not permitted"),
        (RaisesInReplay, "raised RuntimeError: invalid device function"),
        (RaisesLater, "raised MemoryError"),
    ],
)
def test_a_faulty_graph_is_turned_off_with_one_warning_and_changes_no_sample(
    kind, complaint, model, device, monkeypatch, caplog
):
    plain = complete(Engine(model, TOKENIZER, 20))
    captured, engine = give_graphs(device, monkeypatch, kind), Engine(model, TOKENIZER, 20)
    assert_same(complete(engine), plain)
    engine.release()
    before = len(captured)
    assert_same(complete(engine), plain)
    assert len(captured) == before and caplog.text.count(complaint) == caplog.text.count("without graphs") == 1
    with pytest.raises(CheckFailed, match=complaint):
        check_graphs(model, TOKENIZER)


def test_the_selftest_times_graphs_and_the_environment_turns_them_off(model, device, monkeypatch):
    captured = give_graphs(device, monkeypatch)
    assert "ms in place of" in check_graphs(model, TOKENIZER) and len(captured) > 2
    monkeypatch.setenv("PADDLE_RL_GRAPHS", "off")
    with pytest.raises(CheckSkipped, match="PADDLE_RL_GRAPHS"):
        check_graphs(model, TOKENIZER)
    monkeypatch.setenv("PADDLE_RL_GRAPHS", "of")
    with pytest.raises(UserError, match="PADDLE_RL_GRAPHS"):
        Engine(model, TOKENIZER, 1)


def test_training_with_graphs_follows_the_weights(tmp_path, tiny_model, device, monkeypatch):
    def run(name):
        return train(settings(tmp_path / name, tiny_model, parallel={"offload": ["trained"]}))

    plain, captured = run("plain"), give_graphs(device, monkeypatch)
    assert_identical_runs(run("graphs"), plain)
    assert len(captured) >= 3 and "without graphs" not in (tmp_path / "graphs/train.log").read_text()


def test_a_larger_graph_frees_the_smaller_ones(model, device, monkeypatch):
    captured = give_graphs(device, monkeypatch)
    complete(Engine(model, TOKENIZER, 20), [Request(np.arange(20, 80) + key, Sampling(9), (key,)) for key in range(16)])
    assert [graph.is_reset for graph in captured] == [True, False]  # each sequence came to a second block


@pytest.mark.parametrize(("failing", "stuck"), [("function", False), ("end", False), ("end", True), (None, False)])
def test_cudas_capture_is_always_ended_and_stops_the_run_only_if_paddle_is_stuck(failing, stuck, monkeypatch):
    calls = []

    def call(name):
        calls.append(name)
        if name == failing:
            raise OSError(f"in {name}")

    graph = SimpleNamespace(capture_begin=lambda: call("begin"), capture_end=lambda: call("end"))
    core = SimpleNamespace(CUDAGraph=SimpleNamespace(gen_new_memory_pool_id=int), is_cuda_graph_capturing=lambda: stuck)
    cuda = SimpleNamespace(base=SimpleNamespace(core=core), CUDAPlace=int, device=SimpleNamespace(synchronize=call))
    monkeypatch.setattr("paddle_rl.device.import_paddle", lambda: cuda)
    monkeypatch.setattr("paddle.device.cuda.graphs.CUDAGraph", lambda place, mode, pool_id: graph)
    expected = pytest.raises(RunStopped, match="GRAPHS=off") if stuck else pytest.raises(OSError, match=f"in {failing}")
    with expected if failing else nullcontext():
        assert Gpu("gpu").graph_capture()(lambda: call("function") or "hidden") == (graph, "hidden")
    assert calls == ["gpu:0", "begin", "function", "end"]
