"""Sources with settings of their own, and GDPO."""

import json
from statistics import fmean

import numpy as np
import pytest

from paddle_rl import UserError, load_config
from paddle_rl.algorithms.advantages import gdpo
from paddle_rl.cli.main import main
from paddle_rl.records import Score
from tests.support.agents import write_calling_model
from tests.support.players import AGENTS, ours
from tests.support.runs import (
    ROWS,
    SENSITIVE_OPTIMIZER,
    assert_equivalent_runs,
    assert_identical_runs,
    read_metrics,
    read_rows,
    settings,
    train,
    train_on_ranks,
    write_config,
)
from tests.support.tiny import write_tiny_model

BY_TOKENS = {"type": "length", "target": 0, "unit": "tokens"}


def mix(folder, model, **changes):
    brief = {"name": "brief", "system_prompt": "", "max_new_tokens": 2, "max_prompt_tokens": 28, "rewards": [BY_TOKENS]}
    sums = {"system_prompt": "Add.", "prompt_template": "{a} + {b}"}
    sources = [{"rows": ROWS, **brief}, {"rows": [{"a": one, "b": 1} for one in range(6)], **sums}]
    data = {
        "train": sources,
        "system_prompt": "Common.",
        "eval": [{**sources[0], "rows": ROWS[:1]}, {"rows": ROWS[1:2]}],
    }
    return settings(folder, model, data=data, rollout={"prompts_per_step": 6}, **changes)


def test_each_source_has_its_own_prompts_limits_rewards_and_metrics(tmp_path, tiny_model, capsys):
    run = train(mix(tmp_path, tiny_model))
    samples, (before, *steps) = read_rows(run, "samples.jsonl"), read_metrics(run)
    brief, sums = ([row for row in samples if row["source"] == name] for name in ("brief", "1"))
    assert all(row["prompt"].startswith("<|im_start|>user\nSay") and row["reward"] == -row["tokens"] for row in brief)
    assert all(
        row["prompt"].startswith("<|im_start|>system\nAdd.") and " + 1<|im_end|>" in row["prompt"] for row in sums
    )
    assert (max(row["tokens"] for row in brief), max(row["tokens"] for row in sums)) == (2, 6)
    assert {name for row in sums for name in row["parts"]} == {"varied_reward"}
    assert "dropped 3 of 20 prompts" in capsys.readouterr().err
    for name, rows in ("brief", brief), ("1", sums):
        own = [row for row in rows if row["step"] == 1]
        assert steps[0][f"reward/source/{name}/mean"] == pytest.approx(fmean(row["reward"] for row in own))
        assert steps[0][f"response/source/{name}/length"] == pytest.approx(fmean(row["tokens"] for row in own))
    assert (before["eval/source/brief/mean"], before["eval/source/1/length"]) == (-2, 6)
    assert "Common." in read_rows(run, "eval/step-0.jsonl")[1]["prompt"]
    assert load_config(run / "config.yaml") == load_config(mix(tmp_path, tiny_model))


@pytest.mark.parametrize(
    "change",
    [
        "data.train.0.rewards.0.target=3",
        "data.train.1.system_prompt=No",
        "data.train.1.rewards=[{type: length, target: 1}]",
    ],
)
def test_a_run_does_not_go_on_with_other_settings_of_a_source(change, tmp_path, tiny_model):
    config = mix(tmp_path, tiny_model)
    train(config, callbacks=[lambda step, _: step == 1])
    with pytest.raises(UserError, match=r"cannot continue with a changed data\.train\.\d"):
        train(config, change)


def test_only_the_limits_of_what_is_trained_on_shape_the_loss(tmp_path, tiny_model):
    def gradient_norm(limit):
        data = {"train": {"rows": ROWS, "max_new_tokens": 9}, "eval": {"rows": ROWS[:1], "max_new_tokens": limit}}
        own = {"algorithm": "dr_grpo", "scoring": {"overlong_buffer": 8}, "train": {"steps": 1}}
        return read_metrics(train(settings(tmp_path / str(limit), tiny_model, data=data, **own)))[-1]["grad_norm"]

    assert gradient_norm(2) == gradient_norm(30) > 0


def test_the_commands_know_a_sources_rewards(tmp_path, tiny_model, capsys):
    sources = [{"rows": ROWS, "name": name, "rewards": [{"type": name}]} for name in ("gsm8k", "exact_match")]
    file = write_config(settings(tmp_path / "run", tiny_model, data={"train": sources, "eval": sources}, rewards=[]))
    assert main(["check", file, "--steps", "1"]) == main(["score", file]) == 0
    assert main(["eval", file, "--output", str(tmp_path / "eval"), "evaluation.max_new_tokens=1"]) == 0
    by_source = json.loads((tmp_path / "eval/summary.json").read_text())["sets"]["eval"]["source"]
    assert [(name, figures["count"]) for name, figures in by_source.items()] == [("exact_match", 14), ("gsm8k", 14)]
    with pytest.raises(UserError, match=r"'rewards' is missing for data\.train\.1"):
        load_config(file, ["data.train.1.rewards=null"])


@pytest.fixture(scope="module")
def calling_model(tmp_path_factory):
    return write_calling_model(tmp_path_factory.mktemp("calling"))


def agents_job(folder, model, **changes):
    judge = folder.parent / "judge"
    if not judge.exists():
        write_tiny_model(judge, seed=2, classifier=True)
    by_conversation = {"type": "python", "function": ours("by_conversation"), "workers": 0}
    sources = [
        {"name": "tool", "rows": ROWS[:3], "agent": AGENTS["tool"], "rewards": [by_conversation]},
        {"name": "game", "rows": ROWS[3:6], "agent": {"environment": ours("Spell")}},
        {"name": "plain", "rows": ROWS[6:9], "rewards": [{"type": "model", "path": str(judge)}, BY_TOKENS]},
    ]
    rollout = {"prompts_per_step": 9, "max_new_tokens": 4, "stop": ["</tool_call>"], "partial_tokens": 6}
    own = {"data": {"train": sources}, "rewards": [], "algorithm": "gdpo", "optimizer": SENSITIVE_OPTIMIZER}
    return settings(folder, model, rollout=rollout, **own, **changes)


@pytest.fixture(scope="module")
def with_agents(tmp_path_factory, calling_model):
    return train(agents_job(tmp_path_factory.mktemp("agents") / "run", calling_model))


def test_each_source_has_its_own_agent_and_the_mix_resumes(tmp_path, calling_model, with_agents):
    rows = read_rows(with_agents, "samples.jsonl")
    parts = {(row["source"], *row["parts"], "messages" in row) for row in rows}
    assert parts == {
        ("tool", "by_conversation", True),
        ("game", "environment", True),
        ("plain", "model", "length", False),
    }
    assert any(row.get("agent/source/tool/tool_calls") for row in read_metrics(with_agents))
    config = agents_job(tmp_path / "run", calling_model)
    train(config, callbacks=[lambda step, _: step == 1])
    assert_identical_runs(train(config), with_agents)


@pytest.mark.slow
def test_two_ranks_make_the_same_update_of_a_mix(tmp_path, calling_model, with_agents):
    (run,) = train_on_ranks(2, agents_job(tmp_path / "run", calling_model))
    assert_equivalent_runs(run, with_agents, calling_model)


def test_an_evaluation_set_may_still_have_the_name_of_a_sources_key():
    config = load_config(settings("out", "model", data={"eval": {"agent": "a.jsonl", "name": "b.jsonl"}}))
    assert list(config.data.eval) == ["agent", "name"]


def test_gdpo_follows_its_formula():
    random = np.random.default_rng(0)
    rewards = np.stack([random.integers(2, size=(3, 4)), random.normal(0, 1000, (3, 4))])  # [rewards, groups, samples]
    rewards[0, 1] = 1
    normalised = (rewards - rewards.mean(2, keepdims=True)) / (rewards.std(2, ddof=1, keepdims=True) + 1e-6)
    expected = (normalised[0] + 0.5 * normalised[1]).ravel()
    scores = [Score(0, 0, parts={"right": a, "wide": b}, weights={"wide": 0.5}) for a, b in rewards.reshape(2, -1).T]
    np.testing.assert_allclose(gdpo(scores, np.repeat(range(3), 4)), expected / expected.std(ddof=1), atol=1e-9)


def first_letter(completion_ids, scale, **_):
    return [scale * ids[0] for ids in completion_ids]


def test_under_gdpo_a_rewards_range_does_not_change_the_update(tmp_path, tiny_model):
    def grad_norm(algorithm, scale, weight=1):
        wide = {"type": "python", "function": first_letter, "arguments": {"scale": scale}, "weight": weight}
        config = settings(
            tmp_path / f"{algorithm}-{scale}-{weight}", tiny_model, algorithm=algorithm, train={"steps": 1}
        )
        return read_metrics(train(config | {"rewards": [*config["rewards"], wide]}))[0]["grad_norm"]

    plain = grad_norm("gdpo", 0.001)
    assert grad_norm("gdpo", 1000) == pytest.approx(plain, rel=1e-4)
    assert grad_norm("gdpo", 0.001, weight=3) != pytest.approx(plain, rel=1e-3)
    assert grad_norm("grpo", 1000) != pytest.approx(grad_norm("grpo", 0.001), rel=1e-3)
