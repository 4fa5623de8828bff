"""Pipelines: what stages inherit and hand on, the check before the first, and resuming."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from paddle_rl import RunStopped, Trainer, UserError, load_config
from paddle_rl.cli.main import main
from paddle_rl.training.inputs import Inputs
from tests.models.numpy_model import numpy_values
from tests.support.answering import DEMONSTRATIONS, PAIRS, QUESTIONS, chat_ids, generating
from tests.support.runs import (
    ROOT,
    SENSITIVE_OPTIMIZER,
    assert_equivalent_runs,
    assert_identical_runs,
    final_weights,
    free_port,
    read_rows,
    train,
    train_on_ranks,
    write_config,
)

SFT = {"name": "sft", "method": "sft", "data": {"train": DEMONSTRATIONS}, "train": {"batch_size": 4}}
REWARD = {"name": "reward", "method": "reward_model", "data": {"train": PAIRS}, "train": {"batch_size": 4}}
BEST = {"name": "best", "method": "rejection_sampling"}
DISTIL = {**SFT, "name": "distil", "data": {"train": "stage:best"}}
PPO = {
    "name": "ppo",
    "algorithm": {"name": "ppo", "kl_coef": 0.1},
    "critic": {"path": "stage:reward"},
    "reference": {"path": "stage:sft"},
    "rewards": [{"type": "model", "path": "stage:reward"}],
}
EVERY_METHOD = [SFT, REWARD, BEST, DISTIL, PPO, {"name": "score", "method": "eval"}]
KILLED = """
import os, sys
from paddle_rl import Trainer, load_config

def kill_in_rl(step, metrics):
    if step == 2 and "reward/mean" in metrics:
        os.kill(os.getpid(), 9)

Trainer(load_config(sys.argv[1]), callbacks=[kill_in_rl]).train()
"""


def pipeline(folder, model, *stages, **changes):
    shared = {"data": {"eval": QUESTIONS[:3]}, "optimizer": SENSITIVE_OPTIMIZER, "train": {"steps": 2, "save_every": 1}}
    return generating(folder, model, **{**shared, **changes}, stages=list(stages))


def configs(*arguments, overrides=(), **changes):
    return {stage.name: stage.config for stage in load_config(pipeline(*arguments, **changes), overrides).stages}


@pytest.fixture(scope="module")
def whole(tmp_path_factory, answering_model):
    return train(pipeline(tmp_path_factory.mktemp("whole"), answering_model, *EVERY_METHOD))


def test_each_stage_starts_from_the_last_language_model(whole):
    starts = {
        stage["name"]: load_config(whole / stage["name"] / "config.yaml").actor.path for stage in EVERY_METHOD[1:]
    }
    origins = {"reward": "sft", "best": "sft", "distil": "sft", "ppo": "distil", "score": "ppo"}
    assert starts == {name: str(whole / origin / "final") for name, origin in origins.items()}
    assert (whole / "final").resolve() == (whole / "ppo" / "final").resolve()


def test_ppo_takes_its_reward_critic_and_reference_from_earlier_stages(whole):
    model = whole / "reward" / "final"
    for row in (row for row in read_rows(whole / "ppo", "samples.jsonl")[:8] if row["response"].isascii()):
        score = numpy_values(model, chat_ids(model, row["question"], row["response"]))[-1]
        assert row["reward"] == pytest.approx(score, rel=1e-3, abs=1e-7)
    config = load_config(whole / "ppo" / "config.yaml")
    assert (config.critic.path, config.reference.path) == (str(model), str(whole / "sft" / "final"))


def test_a_pipeline_runs_alike_on_two_ranks(whole, tmp_path, answering_model):
    (run,) = train_on_ranks(2, pipeline(tmp_path / "run", answering_model, *EVERY_METHOD))
    assert read_rows(run / "best", "selected.jsonl") == read_rows(whole / "best", "selected.jsonl")
    assert_equivalent_runs(run / "distil", whole / "distil", answering_model)
    assert read_rows(run / "score", "eval/step-0.jsonl") == read_rows(whole / "score", "eval/step-0.jsonl")


def test_a_pipeline_killed_in_its_second_stage_resumes_there(tmp_path, answering_model):
    stages = SFT, {"name": "grpo", "train": {"steps": 3}}, {**SFT, "name": "again"}
    unbroken = train(pipeline(tmp_path / "unbroken", answering_model, *stages))
    config = pipeline(tmp_path / "killed", answering_model, *stages)
    killed = subprocess.run([sys.executable, "-c", KILLED, write_config(config)], cwd=ROOT, check=False)
    assert killed.returncode == -signal.SIGKILL
    steps = []
    run = train(config, callbacks=[lambda step, metrics: steps.append((step, "reward/mean" in metrics))])
    assert steps == [(2, True), (3, True), (1, False), (2, False)]
    for stage in stages:
        assert_identical_runs(run / stage["name"], unbroken / stage["name"])


@pytest.mark.parametrize("ends_early", [False, True])
def test_a_signal_in_a_stages_last_step_stops_the_pipeline(ends_early, tmp_path, answering_model):
    def terminate(step, metrics):
        if step == 2 - ends_early:
            os.kill(os.getpid(), signal.SIGTERM)
            return ends_early

    config = pipeline(tmp_path, answering_model, SFT, {"name": "again"})
    with pytest.raises(RunStopped, match="SIGTERM") as stop:
        train(config, callbacks=[terminate])
    assert stop.value.exit_status == 143
    assert (tmp_path / "sft/final").exists()
    assert not (tmp_path / "again").exists()


def test_an_evaluation_is_repeated_only_when_its_settings_or_its_model_changed(tmp_path, answering_model):
    config = pipeline(tmp_path, answering_model, SFT, {"name": "score", "method": "eval"}, {**SFT, "name": "again"})

    def evaluates(*overrides):
        seen = []
        train(config, *overrides, callbacks=[lambda _, metrics: seen.append("eval/accuracy" in metrics)])
        return any(seen)

    assert evaluates()
    assert not evaluates()
    assert evaluates("rollout.max_new_tokens=3")
    assert evaluates("rollout.max_new_tokens=3", "stages.0.train.steps=3", "stages.2.overwrite=true")


def test_a_stage_refuses_to_continue_from_a_model_that_has_changed(tmp_path, answering_model):
    config = pipeline(tmp_path, answering_model, SFT, {"name": "grpo"})
    before = final_weights(train(config))
    with pytest.raises(UserError, match=r"changed actor\.path"):
        train(config, "stages.0.train.steps=3")
    after = final_weights(train(config, "stages.0.train.steps=3", "stages.1.overwrite=true"))
    assert not np.array_equal(before["lm_head.weight"], after["lm_head.weight"])


def test_a_stage_refuses_to_continue_with_a_reward_model_that_has_changed(tmp_path, answering_model):
    config = pipeline(tmp_path, answering_model, REWARD, {"name": "grpo", "rewards": PPO["rewards"]})
    train(config)
    with pytest.raises(UserError, match=r"changed rewards\.0\.model"):
        train(config, "stages.0.train.steps=3")


def test_a_stopped_pipeline_keeps_the_stage_that_a_callback_ended(tmp_path, answering_model):
    def end_sft_and_crash_in_rl(step, metrics):
        if step == 2 and "reward/mean" in metrics:
            raise KeyError
        return step == 1 and "reward/mean" not in metrics

    config = pipeline(tmp_path, answering_model, SFT, {"name": "grpo"}, overwrite=True)
    with pytest.raises(KeyError):
        Trainer(load_config(config), callbacks=[end_sft_and_crash_in_rl]).train()
    with pytest.raises(UserError, match="overwrite=false"):
        train(config)
    run = train(config, "overwrite=false")
    assert [read_rows(run / name, "metrics.jsonl")[-1]["step"] for name in ("sft", "grpo")] == [1, 2]


def test_levels_can_be_measured_by_an_earlier_stage(tmp_path, answering_model):
    measure = {"name": "measure", "method": "eval", "data": {"eval": QUESTIONS}, "evaluation": {"samples": 8}}
    curriculum = {"name": "classic", "measured": "stage:measure", "measured_levels": 3}
    grpo = {"name": "grpo", "data": {"curriculum": curriculum}, "train": {"steps": 3}}
    drawn = read_rows(train(pipeline(tmp_path, answering_model, measure, grpo)) / "grpo", "samples.jsonl")
    assert {(row["step"], row["label"]) for row in drawn} == {(1, "7"), (2, "7"), (3, "8")}


def test_shared_settings_reach_only_the_stages_that_use_them(tmp_path):
    data = {"system_prompt": "Hi", "eval": {"path": "task:countdown", "count": 5}}
    own = {"name": "own", "data": {"eval": {"path": "other.jsonl"}}, "rollout": {"temperature": 0.5}}
    loaded = configs(tmp_path, "model", SFT, BEST, own, data=data, overrides=["stages.2.optimizer.lr=0.5"])
    assert (loaded["sft"].rewards, loaded["sft"].data.system_prompt) == ([], None)
    assert (loaded["best"].data.eval, loaded["best"].data.system_prompt) == ({}, "Hi")
    assert (loaded["own"].rollout.temperature, loaded["own"].rollout.max_new_tokens) == (0.5, 4)
    assert loaded["own"].data.eval[""][0].count is None
    assert [loaded[name].optimizer.lr for name in ("sft", "own")] == [SENSITIVE_OPTIMIZER["lr"], 0.5]


def test_a_second_round_draws_its_prompts_in_a_new_order(tmp_path):
    loaded = configs(tmp_path, "model", SFT, {"name": "one"}, BEST, {"name": "two"}, {"name": "own", "seed": 1})
    assert [config.seed for config in loaded.values()] == [42, 42, 43, 44, 1]


def test_rows_that_rl_holds_out_are_held_out_of_sft(tmp_path, answering_model):
    rows = [{"prompt": f"Q{number}", "label": "7", "worked": "It is 7"} for number in range(40)]
    sft = {**SFT, "data": {"response_key": "worked"}}
    held_out = []
    rl = {"actor": {"path": str(answering_model)}}
    for config in configs(tmp_path, answering_model, sft, rl, data={"train": rows, "holdout": 0.25}).values():
        with Inputs(config) as inputs:
            (prompts,) = inputs.prompts.eval.values()
            held_out.append({prompt.content for prompt in prompts})
    assert held_out[0] == held_out[1] != set()


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"name": "sft"}, "a 'name' of its own"),
        ({"name": "../up"}, "a 'name' of its own"),
        ({"output_dir": "elsewhere"}, "Remove its 'output_dir'"),
        ({"rolout": {}}, "Stage rl: .*rollout"),
        ({"actor": {"path": "stage:sfft"}}, "no earlier stage is named 'sfft'.*sft"),
        ({"actor": {"path": "stage:reward"}}, "actor takes the result of a stage with method rl, distill, sft or dpo,"),
        ({"rewards": [{"type": "model", "path": "stage:sft"}]}, "method reward_model"),
        ({"data": {"train": "stage:best"}}, "for a stage with method sft"),
        ({"data": {"curriculum": {"name": "cosine", "measured": "stage:best"}}}, "method eval"),
        ({"parallel": {"tensor": 2}}, "one layout"),
        ({"data": {"train": "absent.jsonl"}}, "Stage rl: .*absent.jsonl"),
        ({**DISTIL, "data": {"train": ["stage:best", "absent.jsonl"]}}, "Stage distil: .*absent.jsonl"),
        ({"data": {"train": [{"prompt": "No label"}]}}, "Stage rl: .*label"),
        ({"actor": {"frozen_layers": 2}}, "Stage rl: actor.frozen_layers"),
        ({"rewards": [{"type": "python", "function": "absent.py:score"}]}, "Stage rl: .*absent.py"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_in_the_last_stage_is_found_before_the_first_starts(last, message, tmp_path, answering_model):
    with pytest.raises(UserError, match=message):
        train(pipeline(tmp_path, answering_model, SFT, REWARD, BEST, last))
    assert [name for name in os.listdir(tmp_path) if not name.startswith(".")] == []


def test_a_later_stages_server_must_answer_before_the_first_starts(tmp_path, answering_model):
    server = {"type": "server", "url": f"http://127.0.0.1:{free_port()}", "retries": 0}
    with pytest.raises(UserError, match=r"Stage rl: .*127\.0\.0\.1"):
        train(pipeline(tmp_path, answering_model, SFT, {"rewards": [server]}))
    assert not (tmp_path / "sft").exists()


def test_a_shared_setting_that_no_stage_uses_is_refused(tmp_path):
    with pytest.raises(UserError, match="no stage has a use for 'selection'"):
        configs(tmp_path, "model", SFT, {}, selection={"keep": 2})


def test_check_covers_the_stages_whose_models_and_data_are_yet_to_be_made(tmp_path, answering_model, capsys):
    config = write_config(pipeline(tmp_path / "run", answering_model, *EVERY_METHOD))
    assert main(["check", config]) == 0
    assert main(["check", config, "stages.4.critic.frozen_layers=2"]) == 2
    assert "critic.frozen_layers" in capsys.readouterr().err
