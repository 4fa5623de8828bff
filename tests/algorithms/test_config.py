import subprocess
import sys

import pytest
from pydantic import ValidationError

from paddle_rl.algorithms import advantages, losses
from paddle_rl.config.algorithm import ESTIMATORS, LOSSES, PRESETS, AlgorithmConfig
from paddle_rl.config.optimizer import OptimizerConfig


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_resolves_and_its_dump_validates_again(name):
    config = AlgorithmConfig(name=name, entropy_coef=0.01)
    dump = config.model_dump(mode="json")
    assert dump.items() >= {**PRESETS[name], "entropy_coef": 0.01}.items()
    assert AlgorithmConfig.model_validate(dump) == config
    assert AlgorithmConfig(name=name, kl_coef=0).needs_reference is False
    config.check_group_size(config.default_samples_per_prompt)


def test_every_name_in_the_config_has_a_function():
    assert (set(ESTIMATORS), set(LOSSES)) == (
        {*advantages.GROUP_ESTIMATORS, *advantages.TRAJECTORY_ESTIMATORS, advantages.gdpo.__name__},
        set(losses.LOSSES),
    )


def test_a_bare_name_in_any_case_picks_the_preset():
    assert AlgorithmConfig.model_validate("DAPO") == AlgorithmConfig(name="dapo")


def test_a_preset_s_part_can_be_switched_off():
    config = AlgorithmConfig(name="dapo", dual_clip=None, dynamic_sampling_rounds=0)
    assert (config.dual_clip, config.dynamic_sampling_rounds, config.clip_high) == (None, 0, 0.28)


def test_roles_follow_the_parts_and_not_the_name():
    assert AlgorithmConfig(estimator="gae").needs_critic
    assert not AlgorithmConfig(name="ppo", estimator="group_mean").needs_critic
    assert AlgorithmConfig(name="dapo", kl_coef=0.1).needs_reference
    assert [AlgorithmConfig(entropy_coef=c).needs_entropy_gradient for c in (0, 0.1)] == [False, True]


def test_methods_that_compare_within_a_group_need_one():
    alone = {name for name in PRESETS if AlgorithmConfig(name=name).default_samples_per_prompt == 1}
    assert alone == {"ppo", "remax", "reinforce", "reinforce_plus_plus"}
    comparing = [{"name": name} for name in PRESETS.keys() - alone] + [{"name": "ppo", "dynamic_sampling_rounds": 1}]
    for settings in comparing:
        with pytest.raises(ValueError, match="samples_per_prompt"):
            AlgorithmConfig(**settings).check_group_size(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "gpro"}, "not one of grpo"),
        ({"name": "dr-grpo"}, "Did you mean 'dr_grpo'"),
        ({"estimator": "group_normalised"}, "Did you mean 'group_normalized'"),
        ({"loss": "ppo"}, "file.py:name"),
        ({"gamma": 0.9}, "'gamma' has no effect"),
        ({"name": "reinforce", "gae_lambda": 1}, "'gae_lambda' has no effect"),
        ({"estimator_uses_critic": True}, "'estimator_uses_critic' has no effect"),
        ({"value_clip": None}, "without a critic"),
        ({"whiten_rewards": True}, "'whiten_rewards' has no effect"),
        ({"name": "ppo", "drop_zero_advantage": True}, "'drop_zero_advantage' has no effect"),
        ({"name": "rloo", "drop_zero_advantage": True}, "no advantage is zero"),
        ({"name": "raft", "keep": "all"}, "keep: best"),
        ({"name": "raft", "whiten_advantages": True}, "Whitening"),
        ({"name": "raft", "clip_high": 0.3}, "'clip_high' has no effect"),
        ({"name": "cispo", "dual_clip": 3}, "'dual_clip' has no effect"),
        ({"name": "dapo", "kl_target": 6}, "while kl_coef is 0"),
        ({"name": "ppo", "kl_ratio_weighted": True}, "'kl_ratio_weighted' has no effect"),
        ({"kl_horizon": 5}, "without 'kl_target'"),
        ({"resample_rounds": 5}, "without 'resample_below'"),
    ],
)
def test_wrong_and_idle_algorithm_options_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        AlgorithmConfig(**settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"warmup_steps": 2, "warmup_ratio": 0.1}, "Remove one"),
        ({"name": "adafactor", "betas": [0.9, 0.95]}, "with Adafactor"),
        ({"min_lr_ratio": 0.1}, "constant schedule"),
        ({"schedule": "cosine", "warmup_steps": 5, "decay_steps": 5}, "includes the warm-up"),
        ({"betas": [0.9, 1]}, "less than 1"),
    ],
)
def test_wrong_and_idle_optimiser_options_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        OptimizerConfig(**settings)


def test_the_config_needs_no_paddle():
    code = "import sys, paddle_rl.config.algorithm, paddle_rl.config.optimizer; sys.exit('paddle' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
