"""Options without effect."""

import re

import pytest

from paddle_rl import load_config
from paddle_rl.cli.main import main
from paddle_rl.config.algorithm import PRESETS
from paddle_rl.config.notices import idle_options
from tests.support.runs import assert_identical_runs, settings, train, write_config

BASE = {"output_dir": "out", "actor": {"path": "m"}, "data": {"train": "a.csv"}, "rewards": [{"type": "math"}]}
EVAL, SFT = "method=eval data.eval=b.csv", "method=sft rewards=[]"
SERVER = "rewards.0.type=server rewards.0.url=http://127.0.0.1:1"
# The idle option, the config in which it is, and what gives it an effect.
CASES = [
    ("algorithm.clip_high=5", "", "train.epochs_per_rollout=2"),
    ("algorithm.clip_low=0.5", "train.mini_batch_prompts=64", "train.mini_batch_prompts=32"),
    ("algorithm.dual_clip=2", "", "algorithm.loss=own.py:loss"),
    ("algorithm.value_clip=0.01", "algorithm=ppo", "train.epochs_per_rollout=2"),
    ("algorithm.resample_below=4", "rollout.min_new_tokens=4", "rollout.min_new_tokens=1"),
    ("scoring.normalize=true", "", "algorithm=rloo"),
    ("rollout.temperature=0.7", EVAL, "evaluation.samples=2"),
    ("rollout.max_new_tokens=9", f"{EVAL} evaluation.max_new_tokens=5", "evaluation.max_new_tokens=null"),
    ("rollout.samples_per_prompt=4", EVAL, "method=rl"),
    ("rollout.top_p=0.5", "rollout.top_k=1", "rollout.top_k=2"),
    ("tokenizer.stop_tokens=[a]", f"{SFT} method=reward_model", "method=sft"),
    ("logging.samples_per_step=3", SFT, "method=rl rewards=[{type: math}]"),
    ("actor.lora={}", EVAL, "resume_from=step-1"),
    ("actor.frozen_layers=1", "method=rejection_sampling", "method=rl"),
    ("train.micro_batch_tokens=9", EVAL, "rewards.0.type=model rewards.0.path=rm"),
    ("rewards.0.backoff=5", f"{SERVER} rewards.0.retries=0", "rewards.0.retries=1"),
    ("rewards.0.split=false", "rewards.0.type=model rewards.0.path=rm", "parallel.pipeline=2"),
    ("rewards.0.gate=true", "rewards.0.type=soft_format", None),
    ("optimizer.schedule=cosine", "optimizer.min_lr_ratio=1", "optimizer.min_lr_ratio=0.1"),
    ("train.eval_every=9", "data.eval=b.csv train.steps=5", "train.steps=20"),
    ("train.best.patience=3", "data.eval=b.csv train.steps=5 train.eval_every=2", "train.steps=20"),
    ("parallel.bucket_mb=1", "parallel.tensor=2", "parallel.rollout_tensor=1"),
    ("parallel.sharding=2", EVAL, "parallel.sharding_stage=3"),
    ("parallel.offload=[frozen]", "algorithm.kl_coef=0", "actor.lora={}"),
    ("parallel.offload=[optimizer]", EVAL, "method=rl"),
]


@pytest.mark.parametrize(("option", "beside", "remedy"), CASES, ids=[case[0] for case in CASES])
def test_a_notice_comes_only_while_the_option_is_idle(option, beside, remedy):
    overrides = [*beside.split(), option]
    (notice,) = idle_options(load_config(BASE, overrides))
    assert notice.startswith(option.partition("=")[0]) and "no effect" in notice
    if remedy:
        assert idle_options(load_config(BASE, [*overrides, *re.split(r" (?=[\w.]+=)", remedy)])) == []


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_is_nobodys_mistake(preset):
    assert idle_options(load_config(load_config(BASE, [f"algorithm={preset}"]).model_dump(mode="json"))) == []


def test_train_and_check_tell_once_of_options_that_truly_change_nothing(tmp_path, tiny_model, capsys):
    idle = {"clip_high": 5, "dual_clip": 1.1, "value_clip": 0.001}
    common = {"algorithm": {"name": "ppo", "kl_coef": 0}, "optimizer": {"lr": 0.01}, "train": {"steps": 2}}
    plain = train(settings(tmp_path / "plain", tiny_model, **common))
    assert "no effect" not in (plain / "train.log").read_text()
    common["algorithm"] |= idle
    config = settings(tmp_path / "run", tiny_model, **common, parallel={"bucket_mb": 1, "offload": ["frozen"]})
    assert_identical_runs(train(config), plain)
    capsys.readouterr()
    assert main(["check", write_config(config)]) == 0
    for shown in (tmp_path / "run/train.log").read_text(), capsys.readouterr().err:
        assert [shown.count(key) for key in (*idle, "bucket_mb", "parallel.offload: 'frozen'")] == [1] * 5
