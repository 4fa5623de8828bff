"""A server as the generator, and the ways in which servers fail."""

import pytest

from paddle_rl import RunStopped, UserError
from tests.support.ahead import job, last_checkpoint, saved_buffer, steps
from tests.support.layouts import rare, sharded, slow
from tests.support.numpy_model import NumpyModel
from tests.support.players import agent_job
from tests.support.runs import (
    assert_equivalent_runs,
    assert_identical_runs,
    free_port,
    merged,
    read_rows,
    train,
    train_on_ranks,
)
from tests.support.tiny import write_tiny_model
from tests.support.vllm_stand_in import serving


@pytest.fixture
def server(model):
    with serving(model) as server:
        yield server


@pytest.fixture
def served(tmp_path, model, server):
    def served(name="run", staleness=1, partial=None, **changes):
        own = {"rollout": {"server": {"type": "vllm", "url": server.url}}, "train": {"steps": 4, "eval_every": None}}
        return job(tmp_path / name, model, staleness, partial, **merged(own, changes))

    return served


def is_of_a_round(server):
    """Whether the latest request is neither a probe's nor an evaluation's."""
    body = server.requests[-1][1]
    return body["temperature"] > 0 and len(body["prompt"]) < 100


def at_step(wanted, action):
    return [lambda step, _: action() if step == wanted else None]


@pytest.mark.parametrize(("staleness", "partial"), [(0, None), (2, 3)])
def test_a_server_drives_a_run(staleness, partial, served, server):
    run = train(served("run", staleness, partial, rollout={"stop": ["ab"], "temperature": 1.0}))
    assert all(0 < row["policy/logprob_gap"] < 1e-4 for row in steps(run))
    assert steps(run)[-1]["grad_norm"] > 0 and "eval/mean" in steps(run)[-1]
    assert ("time/generator_idle" in steps(run)[-1]) == bool(staleness)
    samples = read_rows(run, "samples.jsonl")
    assert {"stop_string", "stop_token"} <= {row["finish"] for row in samples}
    assert not any("ab" in row["response"][:-1] for row in samples), "a stop string counts across a pause too"
    assert not list(run.glob(".draft*"))

    routes = [route for route, _ in server.requests]
    reloads = [place for place, route in enumerate(routes) if route == "/collective_rpc"]
    assert len(reloads) == 5 and {routes[place + 1] for place in reloads} == {"/reset_prefix_cache"}
    asked = [body for route, body in server.requests if route == "/v1/completions"]
    assert asked[0]["temperature"] == 0.7
    stated = {"seed", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens", "stop_token_ids"}
    assert all(stated <= body.keys() and body["n"] == 1 and type(body["prompt"][0]) is int for body in asked)


@pytest.mark.parametrize("kind", ["lora", slow("quantized"), slow("shared critic"), slow("agent")])
def test_the_server_gets_the_model_that_is_trained(kind, served, server, model, tmp_path):
    config = {
        "lora": served(actor={"lora": {"rank": 2}}, optimizer={"max_grad_norm": 1}),
        "quantized": served(actor={"lora": {"rank": 2}, "quantization": "int8"}),
        "shared critic": served(algorithm={"name": "ppo"}, critic={"shared": True}),
        "agent": agent_job(tmp_path / "run", model, rollout=served(partial=5)["rollout"]),
    }[kind]
    rows = steps(train(config))
    assert max(row["policy/logprob_gap"] for row in rows) < 1e-4
    assert rows[-1]["importance/log_ratio"] > 1e-4, "the weights have moved"


@pytest.mark.parametrize("parallel", [slow({"tensor": 2}), rare({"pipeline": 2}), rare(sharded(3))], ids=str)
def test_several_trainers_equal_one(parallel, served, model, tmp_path):
    rewards = [{"type": "model", "path": str(write_tiny_model(tmp_path / "reward", seed=2, classifier=True))}]

    def configs(name, **changes):
        return [served(f"{name}-beside", 1, 3, **changes), served(f"{name}-in-turns", 1, 3, rewards=rewards, **changes)]

    for run, config in zip(train_on_ranks(2, *configs("ranks", parallel=parallel)), configs("alone"), strict=True):
        assert_equivalent_runs(run, train(config), model)


def test_aborted_requests_go_on_and_are_never_scored_as_finished(served, server):
    server.faults.add("aborts")  # after every token
    samples = read_rows(train(served(staleness=0, train={"steps": 2})), "samples.jsonl")
    assert max(row["tokens"] for row in samples) > 3
    assert all(row["finish"] == "stop_token" or row["tokens"] == 10 for row in samples)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hangs", r"did not answer /collective_rpc in 2 s \(rollout.server.timeout\)"),
        ("out of memory", "status 500: .*CUDA out of memory while loading"),
        ("keeps its head", "disagree.*reload of the weights may be incomplete"),
        ("keeps its cache", "disagree.*prefix cache"),
        ("dead", "cannot be reached"),
    ],
)
def test_a_failed_reload_stops_the_run_with_a_checkpoint_and_the_cause(fault, message, served, server, tmp_path):
    config = served(rollout={"server": {"timeout": 2 if fault == "hangs" else 60}}) | {"optimizer": {"lr": 0.02}}
    with pytest.raises(RunStopped, match=message):
        train(config, callbacks=at_step(2, lambda: server.faults.add(fault)))
    assert last_checkpoint(tmp_path / "run").name == "step-2"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raw log-probabilities", "disagree.*--logprobs-mode processed_logprobs"),
        ("no development routes", "status 404.*VLLM_SERVER_DEV_MODE=1"),
    ],
)
def test_a_server_that_was_started_wrongly_is_found_before_the_first_step(fault, message, served, server, tmp_path):
    server.faults.add(fault)
    with pytest.raises(RunStopped, match=message):
        train(served(rollout={"temperature": 1.0}))
    assert read_rows(tmp_path / "run") == []


@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        ({"logprobs": {"token_logprobs": [float("nan")]}}, "sent nan as a log-probability"),
        ({"logprobs": {"token_logprobs": [None]}}, "sent None as a log-probability"),
        ({"logprobs": {"token_logprobs": [-9999.0]}}, "sent -9999.0 as a log-probability"),
        ({"logprobs": {"token_logprobs": [0.5]}}, "sent 0.5 as a log-probability"),
        ({"logprobs": {"token_logprobs": []}}, "1 tokens with 0 log-probabilities"),
        ({"logprobs": None}, "without token ids or log-probabilities"),
        ({"token_ids": None}, "without token ids"),
        ({"token_ids": [10**6]}, "token id outside"),
        ({"finish_reason": "length"}, "cut a completion off at 1 tokens"),
        ({"finish_reason": "error"}, "the reason 'error'"),
        ({"prompt_token_ids": [1]}, "changed the prompt"),
    ],
)
def test_every_reply_is_validated(spoiled, message, served, server):
    sound = {"token_ids": [2], "logprobs": {"token_logprobs": [-1.0]}, "finish_reason": "stop"}
    server.spoil = lambda choice: choice.update(sound | spoiled)
    with pytest.raises(RunStopped, match=message):
        train(served())


def test_a_server_that_dies_during_an_update_costs_nothing(served, server, tmp_path):
    expected = train(served("unbroken", partial=3))
    server.requests.clear()

    def die_after_the_third_probe(_):
        reloads = sum(route == "/collective_rpc" for route, _ in server.requests)
        if reloads == 3 and is_of_a_round(server):
            server.faults.add("dead")

    server.spoil = die_after_the_third_probe
    with pytest.raises(RunStopped, match="cannot be reached"):
        train(served(partial=3))
    assert saved_buffer(tmp_path / "run")["older_weights"] == {"version": 2, "last_round": 4}
    server.spoil, server.faults = lambda choice: None, set()
    assert_identical_runs(train(served(partial=3)), expected)


def test_a_server_whose_weights_change_in_the_middle_of_a_round_is_caught(served, server, model, tmp_path):
    def restart_with_the_base_model(_):
        if sum(route == "/collective_rpc" for route, _ in server.requests) == 3 and is_of_a_round(server):
            server.cached_model = NumpyModel(model)

    server.spoil = restart_with_the_base_model
    with pytest.raises(RunStopped, match="weights changed while it generated"):
        train(served() | {"optimizer": {"lr": 0.02}})
    assert saved_buffer(tmp_path / "run")["rounds"] == [], "nothing of that round is kept"


def test_an_evaluation_after_a_failed_round_is_not_blocked_by_its_episodes(served, server, model, tmp_path):
    def spoil_one_reply(choice):
        if sum(route == "/collective_rpc" for route, _ in server.requests) == 2 and is_of_a_round(server):
            choice["token_ids"], server.spoil = None, lambda choice: None

    server.spoil = spoil_one_reply
    changes = {"agent": {"concurrency": 2}, "data": {"eval": [{"prompt": "Hm"}]}, "train": {"eval_every": 2}}
    with pytest.raises(RunStopped, match="without token ids"):
        train(agent_job(tmp_path / "run", model, "environment", rollout=served(partial=3)["rollout"], **changes))
    assert last_checkpoint(tmp_path / "run").name == "step-2" and "eval/mean" in steps(tmp_path / "run")[-1]


def test_an_absent_server_is_reported_before_any_model_is_loaded(served, tmp_path):
    with pytest.raises(UserError, match=r"rollout\.server: .* cannot be reached"):
        train(served(rollout={"server": {"url": f"http://127.0.0.1:{free_port()}"}}))
    assert "Device" not in (tmp_path / "run/train.log").read_text()


def test_the_key_is_sent_and_written_nowhere(served, server, monkeypatch, tmp_path):
    config, server.key = served(rollout={"server": {"token_env": "KEY"}}, train={"steps": 1}), "right-secret"
    monkeypatch.setenv("KEY", "wrong-secret")
    with pytest.raises(UserError, match="status 401"):
        train(config)
    monkeypatch.setenv("KEY", "right-secret")
    assert not any(b"-secret" in path.read_bytes() for path in train(config).rglob("*") if path.is_file())
