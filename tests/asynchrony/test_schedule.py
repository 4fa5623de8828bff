"""Which weights draw which token, and which step trains on it."""

import signal
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from paddle_rl import RunStopped, UserError, load_config
from paddle_rl.agents import endpoint
from paddle_rl.engine import engine
from paddle_rl.parallel.ranks import SingleRank
from paddle_rl.parallel.stopping import Signals
from paddle_rl.run.export import export_checkpoint
from paddle_rl.training.agreement import check_agreement
from paddle_rl.weights.checkpoint import Checkpoint
from tests.algorithms.episodes import episode
from tests.support import ahead
from tests.support.agents import write_calling_model
from tests.support.ahead import SCHEDULES, assert_accounted, job, python_reward, saved_buffer, steps
from tests.support.numpy_model import NumpyModel
from tests.support.players import CLIENT, agent_job
from tests.support.runs import assert_equivalent_runs, assert_identical_runs, read_rows, train

STILL = {"lr": 1e-30}  # the weights stay as they are


def train_and_watch(config):
    """The run's folder, and for each step that trained its samples."""
    ahead.seen.clear()
    run = train(config | {"algorithm": {"estimator": "tests.support.ahead:watching_estimator"}})
    trained = [row["step"] for row in steps(run) if row["prompts/trained"]]
    return run, dict(zip(trained, ahead.seen, strict=True))


@pytest.mark.parametrize(("staleness", "partial"), [*SCHEDULES[1:], (1, "environment")])
def test_each_token_has_the_log_probability_that_the_weights_of_its_version_give(staleness, partial, tmp_path, model):
    """A cache that outlived its weights would give other numbers to the tokens of a response that goes on."""
    changes = {"train": {"steps": 6, "save_every": 1, "keep_checkpoints": 6}, "optimizer": {"lr": 0.02}}
    if partial == "environment":
        rollout = {"staleness": 1, "partial_tokens": (partial := 3), "temperature": 0.9}
        config = agent_job(tmp_path / "run", model, "environment", rollout=rollout, **changes)
    else:
        config = job(tmp_path / "run", model, staleness, partial, **changes) | {"optimizer": changes["optimizer"]}
    run, trained = train_and_watch(config)
    models = [NumpyModel(model)]
    for step in range(1, 7):
        export_checkpoint(Checkpoint(run / f"checkpoints/step-{step}"), tmp_path / str(step))
        models.append(NumpyModel(tmp_path / str(step)))

    drift, spans, rows = 0.0, [], {row["step"]: row for row in steps(run)}
    for step, samples in trained.items():
        for sample in samples:
            by_version = np.array(
                [
                    np.concatenate([one.logprobs(path.token_ids, 0.9)[path.train_mask[1:]] for path in sample.paths])
                    for one in models
                ]
            )
            np.testing.assert_allclose(sample.logprobs, by_version[sample.versions, range(len(sample))], atol=1e-4)
            drift = max(drift, np.abs(sample.logprobs - by_version[step - 1]).max())
            spans.append(len(set(sample.versions)))
            later = Counter(version for version in sample.versions if version)  # version 0 may draw several rounds
            assert max(later.values(), default=0) <= (partial or 10)
        versions = np.concatenate([sample.versions for sample in samples])
        assert versions.max() == max(0, step - 1 - staleness)
        assert rows[step]["rollout/staleness"] == pytest.approx(np.mean(step - 1 - versions))
        assert rows[step]["rollout/max_staleness"] == step - 1 - versions.min()
        assert rows[step]["policy/logprob_gap"] < 1e-4
    assert drift > 0.1, "staleness this large would pass for a mismatch, if the check did not know of it"
    assert (max(spans) > 1) == bool(partial)


@pytest.mark.parametrize("kind", ["reply", "tool", "environment"])
def test_pausing_changes_no_response_and_loses_none(kind, tmp_path, model):
    def ended(name, count, **rollout):
        rows = [{"prompt": f"Say {number}"} for number in range(60)]
        changes = {"optimizer": STILL, "train": {"steps": count}, "data": {"train": rows, "shuffle": False}}
        if kind == "reply":
            config = job(tmp_path / name, model, 0, None, rollout={"stop": ["ab"], **rollout}, **changes)
        else:  # with fewer slots than open episodes
            config = agent_job(tmp_path / name, model, kind, rollout=rollout, agent={"concurrency": 5}, **changes)
        rows = read_rows(train(config), "samples.jsonl")
        fields = "response", "messages", "finish", "tokens", "reward"
        assert len(rows) == len({(row["question"], row["sample"]) for row in rows})
        return {(row["question"], row["sample"]): [row.get(name) for name in fields] for row in rows}

    whole, paused = ended("whole", 3), ended("paused", 11, partial_tokens=2, staleness=1)
    assert {key: paused.get(key) for key in whole} == whole


def test_with_a_budget_that_no_response_reaches_the_run_is_the_synchronous_one(tmp_path, model):
    cap = {"algorithm": {"importance_cap": 100}}  # so that both log the same figures
    expected = train(job(tmp_path / "sync", model, 0, None, **cap))
    assert_equivalent_runs(train(job(tmp_path / "partial", model, 0, 10, **cap)), expected, model)


def test_a_step_in_which_no_group_ends_makes_no_update(tmp_path, model):
    run = train(job(tmp_path / "run", model, 0, 3, rollout={"min_new_tokens": 7, "max_new_tokens": 7}))
    rows = steps(run)
    assert [row["prompts/trained"] for row in rows] == [0, 0, 4, 4, 4]
    assert [row["grad_norm"] > 0 for row in rows] == [False, False, True, True, True]
    assert [row["prompts/open"] for row in rows] == [4, 8, 8, 8, 8]
    assert [row["tokens/generated"] for row in rows] == [36, 72, 84, 84, 84]
    assert [row["rollout/decode_steps"] for row in rows] == [3] * 5
    assert "reward/signal_groups" not in rows[0]
    assert read_rows(run, "samples.jsonl")[-1]["tokens_by_version"] == {"2": 3, "3": 3, "4": 1}


@pytest.mark.parametrize("partial", [None, 3])
def test_under_dynamic_sampling_every_prompt_has_one_fate(partial, tmp_path, model):
    changes = {"rewards": python_reward("picky_reward"), "scoring": {"max_unscored": 0.6}, "train": {"steps": 10}}
    run = train(job(tmp_path / "run", model, 2, partial, algorithm={"dynamic_sampling_rounds": 2}, **changes))
    assert_accounted(run)
    rows = steps(run)
    assert all(sum(row[f"prompts/{fate}"] for row in rows) for fate in ("trained", "filtered", "unscored"))
    if partial:
        dropped = [row["prompts/filtered"] + row["prompts/unscored"] for row in rows]
        assert [row["prompts/drawn"] for row in rows] == [4 + min(count, 8) for count in [0, *dropped[:-1]]]
        assert saved_buffer(run)["open_groups"]


def test_one_unscored_group_that_ends_alone_does_not_stop_the_run(tmp_path, model):
    """It would on every resume too, whatever scoring.max_unscored allowed."""
    rows = [{"prompt": f"Say {number}", "label": "3" if number == 2 else "0"} for number in range(40)]
    changes = {"data": {"train": rows, "shuffle": False}, "scoring": {"max_unscored": 0.3}, "train": {"steps": 10}}
    run = train(job(tmp_path / "run", model, 0, 1, rewards=python_reward("picky_reward"), **changes))
    assert [(row["prompts/trained"], row["prompts/unscored"]) for row in steps(run) if row["prompts/unscored"]] == [
        (0, 1)
    ]


def test_partial_rollout_halves_the_decoding_steps_on_a_long_tail(tmp_path):
    model = write_calling_model(tmp_path / "model", words=[f"<{number}>" for number in range(12)])

    def steps_per_trained_token(partial):
        rollout = {"max_new_tokens": 128, "prompts_per_step": 8}
        run = train(job(tmp_path / str(partial), model, 0, partial, rollout=rollout, train={"steps": 12}))
        tokens = sum(row["tokens"] for row in read_rows(run, "samples.jsonl"))
        return sum(row["rollout/decode_steps"] for row in steps(run)) / tokens

    assert steps_per_trained_token(16) <= 0.5 * steps_per_trained_token(None)


@pytest.mark.parametrize(("staleness", "partial"), [(0, 3), (2, None), (1, 3)])
def test_a_real_mismatch_is_still_caught(staleness, partial, tmp_path, model, monkeypatch):
    draw = engine.draw_tokens

    def spoil_from_step_2(step, _):
        if step == 2:
            monkeypatch.setattr(engine, "draw_tokens", lambda logits, *more: draw(1.2 * logits, *more))

    with pytest.raises(RunStopped, match="Sampler and trainer disagree"):
        train(job(tmp_path / "run", model, staleness, partial), callbacks=[spoil_from_step_2])
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-2"]


def test_a_program_whose_calls_overlap_keeps_to_the_budget_and_is_told_what_it_loses(tmp_path, model):
    run = train(agent_job(tmp_path / "run", model, "program", rollout={"partial_tokens": 5}, train={"steps": 5}))
    rows = read_rows(run, "samples.jsonl")
    assert rows and {row["turns"] for row in rows} == {4}
    assert max(max(row["tokens_by_version"].values()) for row in rows) == 5
    assert (run / "train.log").read_text().count("cannot be repeated exactly") == 1


def impatient(base_url, seed):
    client = CLIENT.with_options(base_url=base_url, timeout=2, max_retries=0)
    messages = [{"role": "user", "content": "1"}]
    if seed % 2:
        chunks = client.chat.completions.create(model="any", messages=messages, stream=True)
        return len("".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices))
    return len(client.chat.completions.create(model="any", messages=messages).choices[0].message.content)


@pytest.mark.slow
def test_a_paused_program_outlasts_its_clients_time_out(tmp_path, model, monkeypatch):
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_SECONDS", 0.05)

    def run(name, pause):
        changes = {"agent": {"program": impatient, "retries": 0}, "rollout": {"partial_tokens": 2}, "rewards": []}
        wait = [lambda step, _: time.sleep(pause * (step == 1))]
        return train(agent_job(tmp_path / name, model, "program", **changes), callbacks=wait)

    assert_identical_runs(run("slow", 3), run("quick", 0))


def test_a_run_that_ends_before_any_group_does_says_so(tmp_path, model):
    log = train(job(tmp_path / "run", model, rollout={"min_new_tokens": 10}, train={"steps": 2})) / "train.log"
    assert "12 prompts have been drawn and not trained on" in log.read_text() and "no update" in log.read_text()


def test_a_mean_gap_does_not_rest_on_one_fresh_token(tmp_path):
    config, one = load_config(job(tmp_path, "model")), episode(1.0, length=40)

    def check(versions):
        one.sample = replace(one.sample, versions=np.array(versions))
        return check_agreement({one: one.sample.logprobs - 0.5}, config, "bfloat16", SingleRank(), version=1)

    assert check([0] * 39 + [1]) == 0.5
    with pytest.raises(RunStopped, match="mean gap"):
        check([0] * 20 + [1] * 20)


def test_a_signal_that_was_passed_on_does_not_make_the_next_a_second_ctrl_c():
    with Signals() as signals:
        signals.received = signal.SIGINT
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


SERVER = {"type": "vllm", "url": "http://127.0.0.1:1"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": {"name": "remax"}}, "greedy_baseline draws again"),
        ({"algorithm": {"resample_below": 3}}, "resample_below draws again"),
        ({"algorithm": {"loss": "likelihood", "correction": "none"}}, "nothing would hold the loss"),
        ({"algorithm": {"loss": "dppo", "correction": "decoupled"}}, "'correction' has no effect"),
        ({"algorithm": {"correction": "decoupled", "importance_high": 2}}, "'importance_high' has no effect"),
        ({"algorithm": {"dppo_delta": 0.1}}, "'dppo_delta' has no effect"),
        ({"rollout": {"staleness": -1}}, "rollout.staleness"),
        ({"rollout": {"server": SERVER, "top_p": 0.9}}, "'top_p' changes the log-probabilities"),
        ({"rollout": {"server": {"url": "localhost:8000"}}}, "not an HTTP address"),
        ({"rollout": {"server": SERVER}, "parallel": {"rollout_ranks": 1}}, "'rollout_ranks' has no effect"),
        ({"parallel": {"rollout_ranks": 3, "rollout_tensor": 2}}, "does not divide rollout_ranks"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_config(job(tmp_path, "model", **changes))


def test_one_process_cannot_spare_a_rank(tmp_path, model):
    with pytest.raises(UserError, match=r"--nproc_per_node 2 .*rollout_ranks=0"):
        train(job(tmp_path / "run", model, parallel={"rollout_ranks": 1}))
