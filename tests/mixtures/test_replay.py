"""The trainer uses the experts that the sampler chose."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_rl import UserError, load_config
from paddle_rl.engine import Engine, Request
from paddle_rl.models.decoder import OutputOptions
from paddle_rl.models.expert_layers import RouterLayer
from paddle_rl.models.loading import load_decoder
from paddle_rl.models.routing import Routing
from paddle_rl.packing import pack
from paddle_rl.records import NO_ROUTE, Sampling, TokenPath
from paddle_rl.rollout.admissions import Admissions
from paddle_rl.run.plan import plan_models
from paddle_rl.training.plan import load_tokenizer
from tests.support import ahead
from tests.support.layouts import slow
from tests.support.mixtures import rewind
from tests.support.players import ours
from tests.support.runs import assert_identical_runs, merged, read_metrics, settings, train

TOKENIZER = SimpleNamespace(stop_token_ids=frozenset(), decode=lambda ids, **_: "")
PROMPT = np.arange(20, 57)


@pytest.fixture
def model(mixtures):
    return load_decoder(mixtures.models["hybrid"])


def complete(engine, *requests):
    for request in requests:
        engine.add(request)
    ended = {}
    while not engine.idle:
        ended |= engine.step()
    return [ended[request] for request in requests]


def path_of(request, completion):
    return TokenPath.of(request.token_ids, completion.token_ids, routes=completion.routes)


def run(model, paths, *, replay=True, recomputed=False):
    [batch] = pack([[path] for path in paths], 10**4, replay=replay)
    routing = Routing(batch.routes)
    hidden = model(batch, routing=routing, recomputed=recomputed)
    return (
        model.outputs(hidden, batch.target_rows, batch.targets, OutputOptions(logprobs=True)).logprobs,
        routing,
        batch,
    )


def perturb_routers(model):
    random = np.random.default_rng(0)
    for key, weight in model.weights.items():
        if key.endswith("mlp.gate.weight"):
            weight.set_value(weight.numpy() + random.normal(0, 0.1, weight.shape).astype(np.float32))


def choose_otherwise_when(monkeypatch, applies):
    """Routers then take the worst experts, and weigh them as before: a flip without any change of weights."""
    choose = RouterLayer._choose
    monkeypatch.setattr(
        RouterLayer, "_choose", lambda self, logits: choose(self, -logits if applies(logits) else logits)
    )


def test_a_perturbed_router_keeps_the_sampled_experts_and_weighs_them_afresh(model):
    requests = [Request(PROMPT, Sampling(20), (key,)) for key in range(3)]
    completions = complete(Engine(model, TOKENIZER, 4), *requests)
    paths = list(map(path_of, requests, completions))
    sampled = np.concatenate([one.logprobs for one in completions])
    np.testing.assert_allclose(run(model, paths)[0].numpy(), sampled, atol=1e-4)

    perturb_routers(model)
    logprobs, routing, batch = run(model, paths)
    assert len(batch) <= len(PROMPT) + 3 * 19
    for completion, rows in zip(completions, np.split(batch.target_rows, 3), strict=True):
        np.testing.assert_array_equal(routing.routes()[: len(PROMPT)], completion.routes[: len(PROMPT)])
        np.testing.assert_array_equal(routing.routes()[rows], completion.routes[len(PROMPT) - 1 :])
    assert np.abs(logprobs.numpy() - sampled).max() > 1e-2
    # The first mixture has the same input with and without replay, so a free pass shows what it would have chosen.
    _, free_routing, free_batch = run(model, paths, replay=False)
    free = free_routing.chosen[0][free_batch.target_rows]
    flipped = sum(len({*own} - {*other}) for own, other in zip(routing.chosen[0][batch.target_rows], free, strict=True))
    load = routing.load(0, batch.target_rows, 8)
    assert (load.differing, load.replayed) == (flipped, 2 * 60) and flipped > 10


def test_recomputation_replays_too(model):
    request = Request(PROMPT, Sampling(10), (0,))
    path = path_of(request, *complete(Engine(model, TOKENIZER, 1), request))
    perturb_routers(model)
    gradients = []
    for options in {}, {"recomputed": True}, {"replay": False}:
        model.clear_gradients()
        run(model, [path], **options)[0].sum().backward()
        gradients.append(model.weights["model.layers.0.mlp.gate.weight"].grad.numpy())
    np.testing.assert_allclose(gradients[1], gradients[0], atol=1e-5)
    assert np.abs(gradients[2] - gradients[0]).max() > 1e-2


def test_rows_are_shared_only_while_their_experts_agree():
    routes = np.tile(np.array([0, 1], np.uint8), (9, 1, 1))
    other = routes.copy()
    other[4] = [0, 2]
    paths = [TokenPath.of(np.arange(8), np.arange(2), routes=one) for one in (routes, routes, other, None)]
    [batch] = pack([[path] for path in paths], 100, replay=True)
    assert len(batch) == 9 + 5 + 9 and (batch.routes[:, 0, 0] == NO_ROUTE).sum() == 9
    assert len(pack([[path] for path in paths], 100)[0]) == 9


def test_a_preempted_sequence_goes_back_to_its_experts(model, monkeypatch):
    requests = [Request(PROMPT[:5] + key, Sampling(60), (key,)) for key in range(3)]
    recomputed = []

    def is_recomputation(logits):
        recomputed.append(logits.shape[0] > 15)
        return recomputed[-1]

    with monkeypatch.context() as patch:
        choose_otherwise_when(patch, is_recomputation)
        completions = complete(Engine(model, TOKENIZER, 3, kv_cache_tokens=112), *requests)
    assert any(recomputed)
    for request, completion in zip(requests, completions, strict=True):
        with paddle.no_grad():
            np.testing.assert_allclose(run(model, [path_of(request, completion)])[0], completion.logprobs, atol=1e-4)


def test_newer_weights_continue_a_response_on_its_routes_and_no_other_request_gets_those(model):
    begun = Request(PROMPT, Sampling(30), (0,), pause_at=12)
    (paused,) = complete(Engine(model, TOKENIZER, 2), begun)
    perturb_routers(model)
    resumed = replace(begun, response=paused.token_ids, routes=paused.routes, pause_at=None, episode=(0,))
    (told,) = Admissions.from_bytes(Admissions([resumed]).to_bytes()).requests
    newcomer = Request(PROMPT, Sampling(5), (1,))
    ended, beside = complete(Engine(model, TOKENIZER, 2), told, newcomer)
    np.testing.assert_array_equal(ended.routes[: len(paused.routes)], paused.routes)
    np.testing.assert_allclose(run(model, [path_of(resumed, ended)])[0][12:], ended.logprobs[12:], atol=1e-4)
    (alone,) = complete(Engine(model, TOKENIZER, 2), newcomer)
    np.testing.assert_array_equal(beside.routes, alone.routes)
    assert (alone.routes[: len(PROMPT)] != paused.routes[: len(PROMPT)]).any()


AGENT = {"agent": {"environment": ours("Spell")}}
AHEAD = {"rollout": {"staleness": 1, "partial_tokens": 4}, "train": {"steps": 6}}


@pytest.mark.parametrize("changes", [{}, AGENT, merged(AGENT, AHEAD)], ids=["reply", "agent", "agent ahead"])
def test_a_run_trains_what_it_sampled_although_the_trainer_would_choose_otherwise(
    changes, tmp_path, mixtures, monkeypatch
):
    expected = train(mixtures.job("lora", tmp_path / "expected", **changes))
    # `_choose` runs without gradients, so the logits tell the update from generation and the reference.
    choose_otherwise_when(monkeypatch, lambda logits: not logits.stop_gradient)
    run = train(mixtures.job("lora", tmp_path / "run", **changes))
    pairs = [pair for pair in zip(read_metrics(run), read_metrics(expected), strict=True) if pair[0]["grad_norm"]]
    assert len(pairs) >= 2
    for row, wanted in pairs:
        # No expert is among both the best and the worst, though one that older weights chose may be among the worst.
        changed, changed_by_training = (one.pop("experts/replay_changed") for one in (row, wanted))
        assert changed + changed_by_training >= 1 - 1e-9 and changed > changed_by_training
        assert row == wanted and row["policy/logprob_gap"] < 1e-3


def test_without_replay_the_trainer_chooses(tmp_path, mixtures, monkeypatch):
    choose_otherwise_when(monkeypatch, lambda logits: not logits.stop_gradient)
    changes = {"rollout": {"routing_replay": False}, "train": {"max_logprob_gap": 100}}
    for row in read_metrics(train(mixtures.job("lora", tmp_path, **changes))):
        assert "experts/replay_changed" not in row and row["policy/logprob_gap"] > 0.1


@pytest.mark.parametrize("agent", [{}, slow(AGENT)], ids=["reply", "agent"])
def test_stale_routes_are_saved_with_the_buffer_and_keep_an_episode_on_one_path(agent, tmp_path, mixtures):
    watched = {"algorithm": {"estimator": "tests.support.ahead:watching_estimator"}, "optimizer": {"lr": 0.2}}
    config = mixtures.job("idle", tmp_path / "whole", **merged(merged(agent, AHEAD), watched))
    ahead.seen.clear()
    expected = train(config)
    samples = [sample for step in ahead.seen for sample in step]
    assert any(len(set(sample.versions)) > 1 for sample in samples)
    assert all(len(sample.paths) == 1 and sample.paths[0].routes is not None for sample in samples)
    assert max(row.get("experts/replay_changed", 0) for row in read_metrics(expected)) > 0
    config["output_dir"] = str(tmp_path / "run")
    rewind(train(config), 4)
    assert_identical_runs(train(config), expected)


def test_a_server_says_that_it_reports_no_routes(tmp_path, mixtures, caplog):
    config = load_config(mixtures.job("idle", tmp_path, rollout={"server": {"url": "http://127.0.0.1:1"}}))
    plan_models(config, load_tokenizer(config), weights=False)
    assert "there is no routing replay" in caplog.text


def test_the_switch_is_refused_for_a_dense_model(tmp_path, tiny_model):
    with pytest.raises(UserError, match="routing_replay has no effect"):
        train(settings(tmp_path / "run", tiny_model, rollout={"routing_replay": False}))
