"""verl's overrides."""

import json
import shlex

import pytest
import yaml

from paddle_rl import UserError, load_config
from paddle_rl.cli.main import main
from paddle_rl.config import trl, verl
from paddle_rl.config.files import convert_config
from paddle_rl.config.schema import Config
from paddle_rl.config.validation import sections_in
from tests.support.runs import read_metrics

ACTOR = "actor_rollout_ref.actor"
BASE = "actor_rollout_ref.model.path=model data.train_files=train.parquet critic.model.path=critic"
GRPO = f"{BASE} algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=4"


def converted(arguments, ranks=None):
    return load_config(yaml.safe_load(convert_config({}, shlex.split(arguments), ranks)))


def test_verls_defaults_are_kept():
    config = converted(BASE)
    algorithm = config.algorithm
    assert (
        algorithm.estimator,
        algorithm.gae_lambda,
        algorithm.kl_coef,
        algorithm.dual_clip,
        algorithm.value_clip,
    ) == ("gae", 1, 0, 3, 0.5)
    assert (config.rollout.prompts_per_step, config.rollout.samples_per_prompt, config.train.mini_batch_prompts) == (
        1024,
        1,
        256,
    )
    assert (config.optimizer.weight_decay, config.critic_optimizer.lr, config.data.overlong) == (0.01, 1e-5, "error")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (f"{ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_coef=1e-2", {"kl_coef": 0.01, "kl_in": "loss", "kl_max": 10}),
        ("algorithm.use_kl_in_reward=True", {"kl_coef": 0.001, "kl_in": "reward", "kl_estimator": "k1"}),
        ("algorithm.norm_adv_by_std_in_grpo=False", {"estimator": "group_mean"}),
        (f"{ACTOR}.policy_loss.loss_mode=gspo", {"loss": "gspo", "aggregation": "sequence_mean", "dual_clip": None}),
        ("algorithm.adv_estimator=reinforce_plus_plus algorithm.gamma=0.9", {"whiten_advantages": True, "gamma": 0.9}),
        ("algorithm.mask_truncated=true", {"mask_truncated": True}),  # a native one
    ],
)
def test_the_objective_is_mapped(arguments, expected):
    assert converted(f"{GRPO} {arguments}").algorithm.model_dump(include=set(expected)) == expected


def test_lists_added_keys_and_the_layout_are_read():
    added = "+data.apply_chat_template_kwargs.enable_thinking=False +custom_reward_function.reward_kwargs.scale=2"
    files = (
        "\"data.val_files=['a.parquet', 'b.parquet']\" custom_reward_function.path=mine.py --config-name=ppo_trainer"
    )
    config = converted(f"{GRPO} {added} {files} actor_rollout_ref.ref.fsdp_config.param_offload=True", ranks=8)
    assert config.tokenizer.template_arguments == {"enable_thinking": False}
    assert (config.rewards[0].function, config.rewards[0].arguments) == ("mine.py:compute_score", {"scale": 2})
    assert [source.path for source in config.data.eval[""]] == ["a.parquet", "b.parquet"]
    assert (config.parallel.sharding, config.parallel.rollout_tensor, config.parallel.offload) == (8, 2, ["frozen"])


def test_the_same_keys_are_read_as_nested_yaml():
    nested = {"actor_rollout_ref": {"model": {"path": "model"}}, "data": {"train_files": "train.parquet"}}
    assert load_config(nested, ["critic.model.path=critic"]) == converted(BASE, ranks=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data.max_respons_length=9", "Did you mean 'data.max_response_length'"),
        ("algorithm.adv_estimator=gpg", "not 'gpg'"),
        ("actor_rollout_ref.rollout.multi_turn.enable=True", "under 'agent'"),
        (f"{ACTOR}.use_kl_loss=True algorithm.use_kl_in_reward=True", "Choose one"),
        ("data.max_response_length=0", r"The command line \(data.max_response_length\)"),
    ],
)
def test_what_has_no_equivalent_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        converted(f"{GRPO} {arguments}")


@pytest.mark.parametrize("estimator", ["gae", "grpo"])
def test_overrides_convert_and_train(estimator, tmp_path, answering_model, capsys):
    def row(number):
        asked = [{"role": "user", "content": f"Q{number}"}]
        return {"data_source": "openai/gsm8k", "prompt": asked, "reward_model": {"style": "rule", "ground_truth": "7"}}

    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row(number)) + "\n" for number in range(4)))
    arguments = f"""algorithm.adv_estimator={estimator} data.train_files={tmp_path}/rows.jsonl data.train_batch_size=4
        actor_rollout_ref.model.path={answering_model} critic.model.path={answering_model} data.max_response_length=3
        {ACTOR}.ppo_mini_batch_size=2 actor_rollout_ref.rollout.n=2 actor_rollout_ref.rollout.name=vllm
        trainer.logger='["console"]' trainer.total_epochs=2 trainer.default_local_dir={tmp_path}/run"""
    assert main(["convert", *shlex.split(arguments)]) == 0
    native, notes = capsys.readouterr()
    assert "actor_rollout_ref.rollout.name: generation runs on our own engine" in notes
    (tmp_path / "native.yaml").write_text(native)
    assert main(["train", str(tmp_path / "native.yaml")]) == 0
    assert [(row["step"], row["reward/unscored"]) for row in read_metrics(tmp_path / "run")] == [(1, 0), (2, 0)]


def test_every_hint_names_a_key_of_ours():
    hints = {key.ours for dialect in (trl.DIALECT, verl.DIALECT) for key in dialect.read.values()}
    for path in (word for hint in hints for word in hint.split() if word not in ("or", "or,", "for", "DPO,")):
        sections = [Config]
        for name in path.replace(".N.", ".").split("."):
            fields = [section.model_fields[name] for section in sections if name in section.model_fields]
            assert fields, path
            sections = [inner for field in fields for inner in sections_in(field.annotation)]
