"""A run's folder, its length, its checkpoints and what it may continue with."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import paddle
import pytest

from paddle_rl import RunStopped, Trainer, UserError, kernels, load_config
from paddle_rl.cli.main import main
from paddle_rl.config.reference import render
from paddle_rl.config.train import BestConfig
from paddle_rl.parallel.ranks import SingleRank
from paddle_rl.parallel.storage import host_view
from paddle_rl.rollout.generator import LocalGenerator
from paddle_rl.run.progress import BestTracker
from paddle_rl.training.agreement import check_agreement
from paddle_rl.weights.checkpoint import Checkpoint, write_state
from tests.support.episodes import episode
from tests.support.runs import (
    ROOT,
    ROWS,
    assert_identical_runs,
    final_weights,
    read_metrics,
    read_rows,
    read_weights,
    settings,
    train,
    varied_reward,
    write_config,
)
from tests.support.tiny import write_tiny_model


@pytest.fixture
def job(tmp_path, tiny_model):
    def make(name="run", **changes):
        changes.setdefault("rewards", [{"type": "python", "function": varied_reward}])
        return settings(tmp_path / name, tiny_model, **changes)

    return make


def saved(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def same_weights(ours, theirs):
    return all(np.array_equal(ours[name], theirs[name]) for name in theirs)


def test_a_run_writes_the_promised_files(job):
    rewards = [{"type": "python", "function": varied_reward, "correct_at": 0.5}]
    run = train(job(rewards=rewards, data={"train": ROWS[:10], "eval": ROWS[10:]}, logging={"loggers": ["visualdl"]}))
    rows = read_rows(run)
    assert [row["step"] for row in rows] == [0, 1, 2, 3]
    assert ["eval/accuracy" in row for row in rows] == [True, False, False, True]
    promised = {"reward/mean", "reward/unscored", "grad_norm", "policy/logprob_gap", "tokens/generated", "time/step"}
    phases = {f"{kind}/{phase}" for kind in ("time", "memory") for phase in ("rollout", "reference", "update")}
    assert promised | phases <= rows[1].keys()
    samples = [row for row in read_rows(run, "samples.jsonl") if row["step"] == 1]
    assert rows[1]["reward/mean"] == pytest.approx(np.mean([row["reward"] for row in samples]))
    assert {"prompt", "response"} <= samples[0].keys()
    assert "Device cpu, dtype float32" in (run / "train.log").read_text()
    assert list(run.glob("visualdl/*"))
    assert json.loads((run / "checkpoints/step-3/state.json").read_text())["format_version"] == 2
    assert {"config.json", "tokenizer.json", "model.safetensors"} <= {path.name for path in (run / "final").iterdir()}


def test_the_seed_decides_the_run(job):
    first = train(job("first"))
    assert_identical_runs(train(job("again")), first)
    responses = [[row["response"] for row in read_rows(run, "samples.jsonl")] for run in (first, train(job(seed=7)))]
    assert len(set(responses[0]) & set(responses[1])) < 4
    assert len(set(responses[0])) > 30  # of 36: no step, group or sample repeats another's stream


@pytest.mark.parametrize(
    ("length", "steps"), [({"steps": None}, 4), ({"steps": None, "epochs": 1.5}, 6), ({"steps": 9, "epochs": 0.5}, 2)]
)
def test_epochs_bound_a_run(job, length, steps):
    assert len(read_metrics(train(job(train=length)))) == steps  # 14 prompts, 4 in a step


def test_more_steps_continue_exactly_and_a_finished_run_is_left_alone(job):
    run = train(job(train={"steps": 2}))
    assert_identical_runs(train(job(train={"steps": 5})), train(job("unbroken", train={"steps": 5})))
    written = (run / "final/model.safetensors").stat().st_mtime_ns
    train(job(train={"steps": 5}))
    assert (run / "final/model.safetensors").stat().st_mtime_ns == written
    with pytest.raises(UserError, match=r"Raise train\.steps"):
        train(job(train={"steps": 4}))


def test_the_saved_config_continues_the_run(tmp_path, tiny_model):
    run = train(settings(tmp_path / "run", tiny_model, overwrite=True))
    assert main(["train", str(run / "config.yaml"), "train.steps=4"]) == 0
    assert "Continuing from" in (run / "train.log").read_text()


def test_harmless_changes_take_effect_with_a_notice(job, tmp_path, tiny_model):
    train(job())
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    run = train(job(), "train.steps=4", "optimizer.lr=5e-4", "train.micro_batch_tokens=50", f"actor.path={moved}")
    assert [row["lr"] for row in read_metrics(run)] == [1e-3, 1e-3, 1e-3, 5e-4]
    assert "changed optimizer.lr: 0.001 → 0.0005" in (run / "train.log").read_text()


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("seed=1", "seed"),
        ("algorithm.name=dr_grpo", "algorithm.name"),
        ("rollout.temperature=0.5", "rollout.temperature"),
        ("data.train=[{prompt: other}]", "data.train"),
        ("data.system_prompt=Hello", "data."),
        ("rewards.0.weight=2", "rewards.0.weight"),
        ("rewards.0.only={label: ['0', '1', '2', '3', '4', '5', '6', '7']}", "rewards.0.only"),
        ("actor.path=OTHER", "actor.path"),
        ("actor.lora={}", "lora"),
    ],
)
def test_a_change_that_would_invalidate_the_run_is_refused(job, override, named, tmp_path):
    run = train(job(train={"steps": 1}))
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != "train.log"}
    with pytest.raises(UserError, match=named):
        train(job(), override.replace("OTHER", str(write_tiny_model(tmp_path / "other", seed=9))))
    assert {path: path.read_bytes() for path in before} == before


def test_overwrite_starts_afresh_but_not_before_the_new_run_is_sound(job):
    run = train(job())
    (run / "notes.txt").write_text("mine")
    with pytest.raises(UserError):
        train(job(overwrite=True), "actor.path=./missing")
    with pytest.raises(UserError, match="inside output_dir"):
        train(job(overwrite=True), f"actor.path={run / 'final'}")
    assert saved(run) == [3]
    assert_identical_runs(
        train(job(overwrite=True, seed=1), "train.steps=2"), train(job("new", seed=1), "train.steps=2")
    )
    assert (saved(run), (run / "notes.txt").read_text()) == ([2], "mine")


def test_other_peoples_files_and_finished_models_are_not_replaced(job, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.yaml").write_text("mine")
    with pytest.raises(UserError, match="no run wrote"):
        train(job("project"))
    shutil.rmtree(train(job()) / "checkpoints")
    with pytest.raises(UserError, match="finished model"):
        train(job())


def test_resume_from_branches_off_or_goes_back(job):
    every = {"save_every": 1, "keep_checkpoints": 9}
    run = train(job(train=every))
    expected, first = final_weights(run), str(run / "checkpoints/step-1")
    branch = train(job("branch", resume_from=first))
    assert same_weights(final_weights(branch), expected)
    assert read_metrics(branch) == read_metrics(run)[1:]
    assert not same_weights(final_weights(train(job("reseeded", resume_from=first, seed=1))), expected)
    with pytest.raises(UserError, match="another run"):
        train(job("branch", resume_from=str(run / "checkpoints/step-2")))

    train(job(train=every, resume_from=first), "optimizer.lr=1e-4")
    assert [row["lr"] for row in read_metrics(run)] == [1e-3, 1e-4, 1e-4]
    assert not same_weights(final_weights(run), expected)
    assert sorted(path.name for path in run.glob("checkpoints/superseded-*/*")) == ["step-2", "step-3"]
    with pytest.raises(UserError, match="a later attempt"):
        train(job(train=every, resume_from=str(next(run.glob("checkpoints/superseded-*/step-3")))))
    train(job(train=every, resume_from=first), "optimizer.lr=1e-4", "train.steps=4")  # does not go back again
    assert f"Continuing from {run / 'checkpoints/step-3'}" in (run / "train.log").read_text()


def test_rotation_goes_by_what_is_on_disk(job):
    assert saved(train(job(train={"steps": 5, "save_every": 2, "keep_checkpoints": 9}))) == [2, 4, 5]
    assert saved(train(job(train={"steps": 6}))) == [5, 6]


def test_weights_only_checkpoints_are_smaller_and_resume_with_a_notice(job):
    light, full = train(job(train={"save_optimizer": False})), train(job("full"))
    sizes = [(run / "checkpoints/step-3/actor/rank-0.safetensors").stat().st_size for run in (light, full)]
    assert sizes[0] < 0.4 * sizes[1]
    assert "no adamw state" in (train(job(), "train.steps=4") / "train.log").read_text()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / "actor/rank-0.json").unlink(), "rank-0.json is missing"),
        (lambda path: (path / "actor/rank-0.safetensors").write_bytes(b"torn"), "rank-0.safetensors has 4 bytes"),
        (lambda path: (path / "state.json").write_text('{"format_version": 3}'), "Upgrade"),
    ],
)
def test_a_damaged_checkpoint_is_named(job, damage, message):
    damage(train(job()) / "checkpoints/step-3")
    with pytest.raises(UserError, match=message):
        train(job(), "train.steps=4")


def test_the_best_checkpoint_survives_and_becomes_final(job, tmp_path):
    scores = iter([0.9, 0.1, 0.5, 0.4, 0.52, 0.3])  # the untrained model's does not count
    best = {"metric": "eval/mean", "patience": 3, "threshold": 0.1, "as_final": True}
    config = job(
        data={"train": ROWS[1:], "eval": ROWS[:1]},
        eval_rewards=[{"type": "python", "function": lambda **_: [next(scores)], "name": "scripted"}],
        train={"steps": 50, "eval_every": 1, "save_every": 1, "keep_checkpoints": 1, "best": best},
    )
    run = train(config)
    assert (read_metrics(run)[-1]["step"], saved(run)) == (5, [4, 5])
    assert main(["export", str(run / "checkpoints/step-4"), str(tmp_path / "best")]) == 0
    assert same_weights(final_weights(run), read_weights(tmp_path / "best"))
    assert saved(train(config)) == [4, 5]  # still out of patience


def test_best_can_be_the_lowest_and_its_metric_must_exist():
    best, config = BestTracker(), BestConfig(metric="eval/loss", mode="min")
    for step, loss in enumerate([3, 1, 2], 1):
        best.observe(step, {"eval/loss": loss}, config)
    assert best.step == 2
    with pytest.raises(UserError, match="eval/mean"):
        best.observe(0, {"eval/mean": 0}, config)


@pytest.mark.parametrize("changes", [{}, {"train": {"mini_batch_prompts": 2}}, {"algorithm": {"kl_coef": 0}}])
def test_a_sampler_with_other_weights_stops_the_run(job, changes, monkeypatch):
    generate, calls = LocalGenerator.play_round, []

    def perturbed(generator, *arguments, **options):
        calls.append(None)
        weight = host_view(generator.engine.model.weights["model.layers.0.mlp.down_proj.weight"])
        original = weight.copy()
        weight *= 1.05 if len(calls) == 2 else 1
        try:
            return generate(generator, *arguments, **options)
        finally:
            weight[...] = original

    with monkeypatch.context() as patch, pytest.raises(RunStopped, match="Sampler and trainer disagree"):
        patch.setattr(LocalGenerator, "play_round", perturbed)
        train(job(**changes))
    assert_identical_runs(train(job(**changes)), train(job("unbroken", **changes)))


@pytest.mark.parametrize(("key", "statistic"), [("max_logprob_gap", "largest"), ("max_mean_logprob_gap", "mean")])
def test_the_gap_bound_can_be_set(job, key, statistic):
    with pytest.raises(RunStopped, match=rf"the {statistic} gap.*bound of 1e-12.*raise train\.{key} above"):
        train(job(train={key: 1e-12}))


@pytest.mark.parametrize(("dtype", "key"), [("bfloat16", "max_mean_logprob_gap"), ("float32", "max_logprob_gap")])
def test_following_the_advice_loosens_the_check_that_failed(job, dtype, key):
    one = episode(1.0)
    gaps = np.array([0.1, 0.1, 0.1, 0.9], np.float32)
    one.sample = replace(one.sample, logprobs=np.zeros(4, np.float32), train_mask=np.ones(4, bool))
    with pytest.raises(RunStopped, match=rf"raise train\.{key} above") as stop:
        check_agreement({one: -gaps}, load_config(job()), dtype, SingleRank())
    advised = float(str(stop.value).rpartition(" ")[2].rstrip("."))
    assert advised == (0.3 if dtype == "bfloat16" else 0.9)
    assert check_agreement(
        {one: -gaps}, load_config(job(train={key: advised * 1.01})), dtype, SingleRank()
    ) == pytest.approx(0.9)


def test_running_out_of_memory_names_the_phase_and_a_setting(job, monkeypatch):
    monkeypatch.setattr(paddle.Tensor, "backward", lambda self: paddle.zeros([2**46]))
    with pytest.raises(RunStopped, match=r"Out of memory in the update phase\. Lower train\.micro_batch_tokens"):
        train(job())


def test_no_reference_is_loaded_without_a_kl_term(job):
    assert "time/reference" not in read_rows(train(job(algorithm={"kl_coef": 0})))[0]


def test_a_reference_of_its_own_is_measured_against(job, tmp_path):
    other = {"path": str(write_tiny_model(tmp_path / "other", seed=9))}
    assert (
        read_metrics(train(job()))[0]["policy/kl"]
        < 1e-6
        < 0.1
        < read_metrics(train(job("b", reference=other)))[0]["policy/kl"]
    )


@pytest.mark.parametrize(
    ("kind", "command", "listing", "package"),
    [
        ("gpu", "nvidia-smi", "GPU 0: Example", "paddlepaddle-gpu"),
        ("dcu", "hy-smi", "DCU  Temp  AvgPwr", "paddlepaddle-dcu"),
        ("xpu", "xpu-smi", "XPU 0: Example", "paddlepaddle-xpu"),
        ("npu", "npu-smi", "NPU ID : 0", "paddle-custom-npu"),
    ],
)
def test_an_accelerator_that_paddle_cannot_use_gets_a_warning(
    job, tmp_path, monkeypatch, kind, command, listing, package
):
    if paddle.get_device() != "cpu":
        pytest.skip("this Paddle would use one")
    (tmp_path / command).write_text(f"#!/bin/sh\necho '{listing}'\n")
    (tmp_path / command).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert f"has an accelerator ({kind}). Install {package}" in (train(job()) / "train.log").read_text()
    with pytest.raises(UserError, match=f"device is {kind}.*device=cpu"):
        train(job(device=kind))


def test_mistakes_are_one_message_and_need_no_paddle(tmp_path, tiny_model):
    config = write_config(settings(tmp_path / "run", tiny_model))
    script = "import sys; sys.modules['paddle'] = None; from paddle_rl.cli.main import main; sys.exit(main())"
    for overrides, message in (["optimizer.lrr=1"], "Did you mean 'lr'"), ([], "PaddlePaddle is not installed"):
        done = subprocess.run(
            [sys.executable, "-c", script, "train", config, *overrides], capture_output=True, text=True
        )
        assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
        assert message in done.stderr


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text(encoding="utf-8") == render(), "run `make docs`"


def test_the_models_own_generation_settings_change_no_sample(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    own = {"do_sample": False, "temperature": 0.3, "top_k": 2, "top_p": 0.5, "repetition_penalty": 5.0}
    (model / "generation_config.json").write_text(json.dumps(own))
    run = train(settings(tmp_path / "run", model))
    assert_identical_runs(run, train(settings(tmp_path / "plain", tiny_model)))


def test_only_response_tokens_reach_the_head_and_all_through_its_chunked_kernel(tmp_path, tiny_model, monkeypatch):
    rows, project = [], kernels.token_logprobs

    def counted(hidden, *arguments, **options):
        rows.append(hidden.shape[0])
        return project(hidden, *arguments, **options)

    monkeypatch.setattr(kernels, "token_logprobs", counted)
    (row,) = read_metrics(train(settings(tmp_path / "run", tiny_model, train={"steps": 1})))
    assert sum(rows) == 2 * row["tokens/generated"]  # the reference's pass and the actor's


def test_the_same_prompts_get_new_responses_with_each_seed_and_step(tmp_path, tiny_model):
    """Prompts and weights stay as they are, so only the random streams can set the responses apart."""
    changes = {
        "data": {"train": ROWS[:4], "shuffle": False},
        "rollout": {"min_new_tokens": 16, "max_new_tokens": 16},
        "optimizer": {"lr": 1e-12},
        "train": {"steps": 2},
    }
    runs = [train(settings(tmp_path / f"seed-{seed}", tiny_model, seed=seed, **changes)) for seed in (1, 2)]
    rows = [row for run in runs for row in read_rows(run, "samples.jsonl")]
    assert len({(row["group"], row["prompt"]) for row in rows}) == 4
    assert len({row["response"] for row in rows}) == len(rows) == 48


def test_repeating_a_stopped_command_that_overwrites_deletes_nothing(job, tmp_path):
    def crash(step, metrics):
        if step == 2:
            raise KeyError

    config = job(overwrite=True, train={"save_every": 1})
    with pytest.raises(KeyError):
        Trainer(load_config(config), callbacks=[crash]).train()
    with pytest.raises(UserError, match=r"stopped at step 2.*overwrite=false"):
        train(config)
    checkpoint = Checkpoint(tmp_path / "run/checkpoints/step-2")
    del checkpoint.state["config"]["parallel"]["stall_seconds"]  # as a release wrote it that lacked the key
    write_state(checkpoint.path, checkpoint.state)
    with pytest.raises(UserError, match="stopped at step 2"):
        train(config)
    assert "Continuing from" in (train(config, "overwrite=false") / "train.log").read_text()
    assert_identical_runs(train(config), train(job("unbroken")))  # a finished run is replaced


@pytest.mark.parametrize("override", ["data.eval_limit=1", "evaluation.samples=2", "eval_rewards=[{type: length}]"])
def test_the_best_score_is_never_compared_with_another_evaluations(job, override):
    schedule = {"steps": 1, "eval_every": 1, "best": {"metric": "eval/mean"}}
    config = job(data={"train": ROWS[2:], "eval": ROWS[:2]}, train=schedule)
    train(config)
    with pytest.raises(UserError, match=r"evaluation for train\.best"):
        train(config, "train.steps=2", override.replace("length", "length, target: 5"))
