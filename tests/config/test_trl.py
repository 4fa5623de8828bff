"""TRL's YAML and flags."""

import json
import shlex
import subprocess

import pytest
import yaml

from paddle_rl import UserError, load_config
from paddle_rl.cli.main import main
from paddle_rl.config.files import convert_config
from paddle_rl.config.trl import DIALECT
from tests.support.answering import DEMONSTRATIONS, PAIRS
from tests.support.runs import ROOT, read_metrics, read_rows, settings, train

BASE = {"model_name_or_path": "model", "dataset_name": "rows.jsonl"}
GRPO = {**BASE, "reward_funcs": ["accuracy_reward"]}


def converted(given, flags="", ranks=None):
    return load_config(yaml.safe_load(convert_config(given, shlex.split(flags), ranks)))


def test_trls_defaults_are_kept():
    grpo, sft, dpo = converted(GRPO), converted(BASE, "method=sft"), converted(BASE, "--beta 0.2")
    assert (grpo.algorithm.kl_coef, grpo.rollout.prompts_per_step, grpo.rollout.samples_per_prompt) == (0, 1, 8)
    assert [(one.method, one.optimizer.lr) for one in (grpo, sft, dpo)] == [("rl", 1e-6), ("sft", 2e-5), ("dpo", 1e-6)]
    assert (sft.optimizer.schedule, sft.train.epochs, sft.train.batch_size) == ("linear", 3, 8)
    assert (dpo.data.max_example_tokens, dpo.data.overlong, dpo.preference.beta) == (1024, "truncate", 0.2)
    lora = converted(BASE, "--use_peft method=sft").actor.lora
    assert (lora.target_modules, lora.dropout) == (["q_proj", "v_proj"], 0.05)
    assert converted(BASE, "--use_peft method=dpo").actor.lora.dropout == 0


def test_batches_count_responses_over_all_devices_and_steps_count_updates():
    flags = (
        "--per_device_train_batch_size 4 --gradient_accumulation_steps 2 --steps_per_generation 6 --num_iterations 2"
    )
    config = converted(GRPO, f"{flags} --max_steps 60 --warmup_steps 12", ranks=4)
    assert (config.rollout.prompts_per_step, config.train.mini_batch_prompts, config.train.epochs_per_rollout) == (
        12,
        4,
        2,
    )
    assert (config.train.steps, config.optimizer.warmup_steps) == (10, 2)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--loss_type dr_grpo --scale_rewards false", {"aggregation": "fixed_length", "estimator": "group_mean"}),
        ("--scale_rewards batch", {"estimator": "group_mean", "whiten_rewards": True}),
        ("--multi_objective_aggregation normalize_then_sum", {"estimator": "gdpo"}),
        ("--loss_type cispo --epsilon_high 5", {"loss": "cispo", "clip_low": 1, "clip_high": 4}),
        ("--importance_sampling_level sequence --epsilon 0.1", {"loss": "gspo", "clip_low": 0.1, "clip_high": 0.1}),
        ("--beta 0.04 --delta 4", {"kl_coef": 0.04, "kl_ratio_weighted": True, "dual_clip": 4}),
    ],
)
def test_the_objective_is_mapped(flags, expected):
    assert converted(GRPO, flags).algorithm.model_dump(include=set(expected)) == expected


def test_a_chat_template_may_stand_in_the_config(tmp_path, tiny_model):
    template = "{% for m in messages %}{{ m.content }}|{% endfor %}" + " " * 300
    config = converted({**BASE, "chat_template": template}, "method=sft")
    run = train(settings(tmp_path, tiny_model, tokenizer=config.tokenizer.model_dump(), train={"steps": 1}))
    assert all(row["prompt"].startswith("Say") and "|" in row["prompt"] for row in read_rows(run, "samples.jsonl"))


def test_a_mixture_becomes_sources():
    datasets = [{"id": "a/b", "config": "c", "weight": 0.25}, {"id": "a/d", "split": "x", "columns": ["messages"]}]
    mixture = {"dataset_mixture": {"datasets": datasets, "test_split_size": 0.1}, "eval_strategy": "epoch"}
    data = converted({"model_name_or_path": "model", **mixture}, "method=sft").data
    assert [(one.path, one.subset, one.split) for one in data.train] == [
        ("a/b", "c", "train[:25%]"),
        ("a/d", None, "x"),
    ]
    assert data.holdout == 0.1


@pytest.mark.parametrize(
    ("given", "flags", "message"),
    [
        (BASE, "", "Add method=sft, method=dpo"),
        (GRPO, "--num_generatoins 4", "Did you mean 'num_generations'"),
        (GRPO, "--num_generations 3", "does not divide"),
        (GRPO, "--loss_type sapo", "loss_type cannot be 'sapo'"),
        (GRPO, "--sync_ref_model", "sync_ref_model is not supported"),
        (GRPO, "--reward_funcs mine", "has 'mine'"),
        (GRPO, "--packing", "packing has no equivalent"),
        (BASE, "--beta 0.1 --loss_type hinge", "sigmoid or ipo"),
        (BASE, "method=sft --optim lion_8bit", "Choose AdamW"),
        ({**BASE, "datasets": [{"path": "a", "data_dir": "b"}]}, "method=sft", "cannot have 'data_dir'"),
    ],
)
def test_what_has_no_equivalent_is_refused(given, flags, message):
    with pytest.raises(UserError, match=message):
        converted(given, flags)


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (
            DEMONSTRATIONS,
            "--packing --eos_token '<|im_end|>' --lr_scheduler_type cosine_with_min_lr "
            "--lr_scheduler_kwargs '{\"min_lr_rate\": 0.1}'",
        ),
        (PAIRS, "--loss_type sigmoid sft --loss_weights 1 0.5 --use_peft --lora_target_modules q_proj o_proj"),
        (PAIRS, "--reward_funcs think_format_reward tests.support.runs.varied_reward --max_completion_length 4"),
    ],
    ids=["sft", "dpo", "grpo"],
)
def test_flags_convert_and_train(rows, flags, tmp_path, tiny_model, capsys):
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags += (
        f" --model_name_or_path {tiny_model} --dataset_name {tmp_path / 'train.jsonl'} --output_dir {tmp_path / 'run'}"
    )
    assert main(["convert", *shlex.split(flags), "--max_steps=2", "--use_vllm", "--no_remove_unused_columns"]) == 0
    native, notes = capsys.readouterr()
    assert "TRL settings that have no effect here" in notes and "use_vllm: generation runs on our own engine" in notes
    (tmp_path / "native.yaml").write_text(native)
    assert main(["train", str(tmp_path / "native.yaml")]) == 0
    assert [row["grad_norm"] > 0 for row in read_metrics(tmp_path / "run")] == [True, True]


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("beta=0.04", "TRL's, and here it is algorithm.kl_coef"),
        ("num_generations=8", "TRL's, and here it is rollout.samples_per_prompt"),
        ("data.max_response_length=9", "verl's, and here it is rollout.max_new_tokens"),
        (
            "actor_rollout_ref.rollout.n=8",
            "'actor_rollout_ref.rollout.n'. It is verl's, and here it is rollout.samples_per",
        ),
    ],
)
def test_one_of_their_keys_in_a_native_config_gets_its_equivalent(override, hint):
    with pytest.raises(UserError, match=hint):
        load_config(settings("out", "model"), [override])


@pytest.mark.peer
def test_every_key_of_trl_is_accounted_for_and_has_its_default(peer_python):
    listed = subprocess.run([peer_python, ROOT / "tests/peers/trl_keys.py"], check=True, capture_output=True, text=True)
    defaults = json.loads(listed.stdout)
    assert [key for key in defaults if not DIALECT.knows(key)] == []
    same_in_all = {
        key: own[0] for key, own in defaults.items() if key in DIALECT.typed and own.count(own[0]) == len(own)
    }
    differing = {
        key for key, theirs in same_in_all.items() if theirs is not None and DIALECT.typed[key].default != theirs
    }
    assert differing == {"optim", "report_to"}  # which are only spelled otherwise
