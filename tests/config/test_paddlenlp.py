import contextlib
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import yaml

from paddle_rl import UserError, load_config
from paddle_rl.cli.main import main
from paddle_rl.config.paddlenlp import keys, translate
from tests.support import runs

BASE = {"output_dir": "out", "actor_model_name_or_path": "model", "train_datasets": "a.jsonl", "use_rule_reward": 1}
GRPO = {"rl_algorithm": "grpo", "rollout_n": 4}
EVALUATED = {"eval_datasets": "b.jsonl", "evaluation_strategy": "steps", "eval_steps": 10}
PUBLISHED = [
    "qwen_grpo_argument",
    "qwen_grpo_argument_early",
    "qwen_grpo_32b_argument",
    "qwen_ppo_argument",
    "qwen_reinforce_plus_plus_argument",
    "llama_grpo_argument",
]


def value_at(config, path):
    for name in path.split("."):
        config = config[int(name)] if name.isdigit() else getattr(config, name)
    return config


# fmt: off
MAPPINGS = [
    # PaddleNLP's defaults hold, not ours.
    ({}, {
        "algorithm.name": "ppo", "algorithm.kl_coef": 0.02, "algorithm.gae_lambda": 1, "algorithm.value_clip": 5,
        "algorithm.whiten_advantages": False, "algorithm.aggregation": "sequence_mean", "scoring.clip": 10,
        "optimizer.lr": 5e-5, "optimizer.schedule": "linear", "rollout.prompts_per_step": 8, "dtype": "float32",
        "rollout.samples_per_prompt": 1, "data.chat": False, "data.max_prompt_tokens": 2048 - 512, "train.epochs": 1,
        "rewards.0.strict": True, "data.label_key": "tgt", "data.evaluates": False,
    }),
    ({**GRPO, "kl_coeff": 0.5, "kl_loss_coeff": "4e-2", "clip_range_score": 7, "normalize_reward": True}, {
        "algorithm.kl_coef": 0.04, "algorithm.kl_in": "loss", "algorithm.kl_max": 7, "scoring.clip": None,
        "scoring.normalize": False,
    }),
    ({"rl_algorithm": "reinforce_plus_plus", "kl_coeff": 0.5, "normalize_advantage": 0, "normalize_reward": 1}, {
        "algorithm.kl_coef": 0.5, "algorithm.kl_in": "reward", "algorithm.whiten_advantages": True,
        "scoring.normalize": True,
    }),
    ({"clip_range_ratio": 0.1, "clip_range_ratio_high": 0.3, "per_device_train_batch_size": 2}, {
        "algorithm.clip_low": 0.1, "algorithm.clip_high": 0.3, "algorithm.aggregation": "token_mean",
    }),
    ({"use_rule_reward": False, "use_rm_server": True, "reward_server": "http://127.0.0.1:1/x"}, {
        "rewards.0.url": "http://127.0.0.1:1/x", "rewards.0.correct_at": 3,
    }),
    ({"use_rule_reward": False, "reward_model_name_or_path": "rm", "eval_mode": "single"}, {
        "rewards.0.path": "rm", "rewards.0.split": False, "data.label_key": None,
    }),
    # Four updates make one of our steps.
    ({**EVALUATED, "global_batch_size": 64, "mini_batch_size": 16, "max_steps": 1000, "save_steps": 40,
      "warmup_steps": 20}, {
        "train.mini_batch_prompts": 16, "train.steps": 250, "train.epochs": None, "train.save_every": 10,
        "train.eval_every": 3, "optimizer.warmup_steps": 5,
    }),
    ({"update_iters": 4}, {"train.epochs_per_rollout": 1, "train.mini_batch_prompts": None}),
    ({"update_iters": 2, "global_mini_batch_size": 2}, {"train.epochs_per_rollout": 2, "train.mini_batch_prompts": 4}),
    ({"update_iters": 4, "global_mini_batch_size": 4}, {
        "train.epochs_per_rollout": 2, "train.mini_batch_prompts": None,
    }),
    ({"num_return_sequences": 3, "per_device_prompt_batch_size": 16}, {
        "rollout.samples_per_prompt": 3, "rollout.prompts_per_step": 16,
    }),
    ({"lr_scheduler_type": "constant", "warmup_ratio": 0.1, "max_grad_norm": 0}, {
        "optimizer.warmup_ratio": 0, "optimizer.max_grad_norm": None,
    }),
    ({"learning_rate": 1e-5, "min_learning_rate": 1e-6, "critic_learning_rate": 1e-4, "weight_decay": 0.1}, {
        "optimizer.min_lr_ratio": pytest.approx(0.1), "critic_optimizer.min_lr_ratio": pytest.approx(0.01),
        "critic_optimizer.lr": 1e-4, "critic_optimizer.weight_decay": 0.1, "critic_optimizer.schedule": "linear",
    }),
    ({"warmup_ratio": 0.1, "min_learning_rate": 1e-6, "critic_lr_scheduler_type": "constant", "recompute": True}, {
        "optimizer.warmup_ratio": 0.1, "critic_optimizer.warmup_ratio": 0, "critic_optimizer.min_lr_ratio": 0,
        "critic.recompute": True,
    }),
    ({"decay_steps": 50, "warmup_steps": 5, "critic_lr_scheduler_type": "cosine"}, {
        "critic_optimizer.decay_steps": 50, "critic_optimizer.warmup_steps": 5,
    }),
    ({**GRPO, "dynamic_sampling": True, "max_gen_batches": 4, "global_gen_batch_size": 16,
      "enable_overlong_reward_buffer": 1}, {
        "algorithm.dynamic_sampling_rounds": 7, "scoring.overlong_buffer": 256,
    }),
    ({**EVALUATED, "early_stopping": True, "metric_for_best_model": "accuracy"}, {
        "train.best.metric": "eval/accuracy", "train.best.patience": 4,
    }),
    ({**EVALUATED, "do_eval": False}, {"data.evaluates": False}),
    ({"offload_level": "freeze_model train_model", "offload_optim": True, "sequence_parallel": True, "bf16": True}, {
        "parallel.offload": ["frozen", "trained", "optimizer"], "parallel.sequence": False, "dtype": "bfloat16",
    }),
    ({"report_to": "none", "logging_dir": "logs", "dataloader_shuffle": 0, "ignore_save_lr_and_optim": True}, {
        "logging.loggers": [], "data.shuffle": False, "train.save_optimizer": False,
    }),
]
# fmt: on


@pytest.mark.parametrize(("flat", "expected"), MAPPINGS, ids=lambda case: next(iter(case), "defaults"))
def test_keys_keep_their_meaning(flat, expected):
    config = load_config(BASE | flat)
    assert {path: value_at(config, path) for path in expected} == expected


def test_sharding_takes_the_remaining_ranks_and_only_the_first_rank_reports(monkeypatch, caplog):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "8")
    monkeypatch.setenv("PADDLE_TRAINER_ID", "3")
    parallel = load_config(BASE | {"tensor_parallel_degree": 2, "sharding": "stage2", "balance_batch": 1}).parallel
    assert (parallel.tensor, parallel.sharding, parallel.sharding_stage) == (2, 4, 2)
    assert not caplog.text


def test_options_override_the_file_or_stand_in_for_it():
    arguments = "--max_steps -1 --learning_rate=5e-7 --bf16 seed=3 --report_to visualdl wandb --no_dataloader_shuffle"
    arguments += " --num_return_sequences 2 --run_name a=b max_dec_len=9 --recompute false rollout.top_k=5"
    config = load_config(BASE | {"max_steps": 5, "rollout_n": 8, "recompute": True}, arguments.split())
    assert (config.train.steps, config.optimizer.lr, config.dtype, config.seed) == (None, 5e-7, "bfloat16", 3)
    assert (config.logging.loggers, config.logging.name, config.data.shuffle) == (["visualdl", "wandb"], "a=b", False)
    assert (config.rollout.samples_per_prompt, config.rollout.max_new_tokens, config.rollout.top_k) == (2, 9, 5)
    assert not config.actor.recompute
    assert load_config({}, [word for key, value in BASE.items() for word in (f"--{key}", str(value))]) == load_config(
        BASE
    )


@pytest.mark.parametrize(
    ("flat", "message"),
    [
        (
            {"learning_rat": 1},
            "line 5: 'learning_rat' is not a key of PaddleNLP's RL config. Did you mean 'learning_rate'",
        ),
        ({"learning_rate": "fast"}, "line 5: learning_rate should be a valid number"),
        ({"top_p": 2}, r"line 5 \(top_p\): rollout.top_p should be less than or equal to 1"),
        ({"rl_algorithm": "dpo"}, "should be 'ppo', 'grpo' or"),
        ({"quant_type": "weight_only_int8"}, "line 5: quant_type is not supported"),
        ({"actor_tokenizer_alpha": 0.1}, "not supported"),
        ({"ptx_coeff": 16}, "not supported"),
        ({"autotuner_benchmark": True}, "paddle-rl check"),
        ({"do_train": False}, "paddle-rl eval"),
        ({"use_rule_reward": False}, "Choose a reward"),
        ({"rollout_n": 2, "num_return_sequences": 3}, "earlier name"),
        ({"update_iters": 3, "global_mini_batch_size": 2}, "overlapping"),
        ({"global_mini_batch_size": 16}, "above global_batch_size"),
        ({"max_dec_len": 4096}, "leaves no room"),
        ({"offload_level": "freeze"}, "cannot hold 'freeze'"),
        ({"do_eval": True}, "needs 'eval_datasets'"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, flat, message):
    (tmp_path / "flat.yaml").write_text(yaml.safe_dump(BASE | flat, sort_keys=False))
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "flat.yaml")


def other_value(key, draw):
    kind, default, *_ = keys.READ.get(key, (str, ""))
    if kind == keys.Words:
        return {"sharding": "stage2", "offload_level": "optimizer", "report_to": "wandb"}.get(key, "sin")
    choices = (
        get_args(kind) or {bool: [True, False], int: [2, 4], float: [0.25, 0.5], str: ["http://127.0.0.1:1"]}[kind]
    )
    return 8192 if key == "max_length" else draw.choice([choice for choice in choices if choice != default])


def test_in_any_combination_a_key_changes_the_settings_or_is_reported_and_no_effect_is_true():
    draw, mapped = random.Random(0), set()
    names = sorted(keys.ALL - keys.EARLIER_NAMES.keys() - BASE.keys())
    refused = {"do_train", "autotuner_benchmark", "ptx_coeff", "rollout_quant_type"} | {
        k for k in names if "alpha" in k
    }
    names = [name for name in names if name not in refused]
    for _ in range(60):
        flat = BASE | EVALUATED | {"use_rule_reward": draw.random() < 0.5, "reward_model_name_or_path": "rm"}
        flat |= {key: other_value(key, draw) for key in draw.sample(names, 40)}
        try:
            translation, _ = translate(flat, {}, [], 32)
        except UserError as error:
            assert "no equivalent" not in str(error)
            continue
        inert = [key for group in translation.no_effect.values() for key in group]
        assert len(inert) == len(set(inert))
        without, _ = translate({k: v for k, v in flat.items() if k not in inert}, {}, [], 32)
        assert without.settings == translation.settings
        mapped |= {key for group in translation.differences.values() for key in group} | set(inert)
        for key in flat.keys() - mapped - BASE.keys():
            with contextlib.suppress(UserError):
                if translate({**flat, key: None}, {}, [], 32)[0].settings == translation.settings:
                    continue
            mapped.add(key)
    assert set(names) - mapped == set()


def test_the_guide_lists_every_key():
    guide = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text(encoding="utf-8")
    assert keys.ALL - set(re.findall(r"`(\w+)`", guide)) == set()


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_convert_to_yaml_that_loads_as_the_same(name, public_data, tmp_path, capfd, monkeypatch):
    file = public_data / "paddlenlp_configs" / f"{name}.yaml"
    assert main(["convert", str(file), "--seed", "7", "--ranks", "8"]) == 0
    printed = capfd.readouterr()
    assert printed.err.count("balance_batch") == 1
    (tmp_path / "native.yaml").write_text(printed.out, encoding="utf-8")
    (tmp_path / "flat.json").write_text(json.dumps(yaml.safe_load(file.read_bytes())))
    native = load_config(tmp_path / "native.yaml")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "8")
    assert native == load_config(file, ["--seed", "7"]) == load_config(tmp_path / "flat.json", ["--seed=7"])
    assert native.seed == 7


@pytest.fixture(scope="module")
def reward_server(tmp_path_factory):
    rule = tmp_path_factory.mktemp("reward") / "rule.py"
    rule.write_text("def score(completions, **_):\n    return [sum(text.encode()) % 4 for text in completions]\n")
    command = [sys.executable, "-m", "paddle_rl", "serve-reward", "--reward", f"{rule}:score", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield re.search(r"http://\S+", server.stdout.readline())[0]
        server.terminate()


@pytest.mark.parametrize(
    "name", [PUBLISHED[0], *(pytest.param(name, marks=pytest.mark.exhaustive) for name in PUBLISHED[1:])]
)
def test_published_configs_train_on_two_ranks(name, public_data, tmp_path, tiny_model, reward_server):
    file = public_data / "paddlenlp_configs" / f"{name}.yaml"
    original = yaml.safe_load(file.read_bytes())
    rows = [{"src": [f"<|im_start|>user\n{number}+1?<|im_end|>"], "tgt": [str(number + 1)]} for number in range(6)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    paths = {"output_dir": tmp_path / "run", "actor_model_name_or_path": tiny_model, "reward_server": reward_server}
    paths |= dict.fromkeys(["train_datasets", "eval_datasets"], tmp_path / "rows.jsonl")
    paths |= {"critic_model_name_or_path": tiny_model} if "critic_model_name_or_path" in original else {}
    sizes = {"global_batch_size": 4, "global_mini_batch_size": 2, "max_steps": 4, "max_dec_len": 3}
    sizes["rollout_n"] = min(original["rollout_n"], 4)
    changes = paths | sizes | {"tensor_parallel_degree": 2, "bf16": "false", "report_to": "none"}
    launch = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", "2"]
    options = [word for key, value in changes.items() for word in (f"--{key}", str(value))]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*launch, runs.RUN_RL, file, *options],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    metrics, samples = runs.read_rows(tmp_path / "run"), runs.read_rows(tmp_path / "run", "samples.jsonl")
    assert [row["step"] for row in metrics] == [0, 1, 2]
    assert all(row["grad_norm"] > 0 and row["reward/unscored"] == 0 for row in metrics[1:])
    assert {sample["prompt"] for sample in samples} <= {row["src"][0] for row in rows}
    if original["use_rm_server"]:
        assert {sample["correct"] == (sample["reward"] == 3) for sample in samples} == {True}
    log = (tmp_path / "run" / "train.log").read_text(encoding="utf-8")
    assert log.count("balance_batch") == 1 and "tensor 2" in log
    assert (tmp_path / "run" / "final" / "config.json").is_file()
