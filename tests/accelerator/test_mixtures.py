"""Mixtures and delta nets on simulated devices against one CPU process."""

import numpy as np
import pytest

from paddle_rl.selftest.runs import compare_gradients
from tests.accelerator.support import train_on_devices
from tests.models.support import edit_config
from tests.support.answering import supervised
from tests.support.layouts import EVERYTHING, layout_id, rare, sharded, slow
from tests.support.mixtures import FOR_STAGE_3, JOBS, rewind
from tests.support.runs import final_weights, read_metrics, read_weights, settings, train
from tests.support.tiny import write_tiny_model
from tests.support.tiny_families import EXPERTS, write_tiny_hybrid

TWO = {"expert": 2}


@pytest.mark.parametrize(
    ("ranks", "parallel", "names"),
    [
        slow(2, TWO, ["idle", "lora"]),
        rare(2, TWO, ["ppo", "nf4", "adafactor"]),
        rare(1, {"offload": EVERYTHING}, ["idle"]),
        rare(2, sharded(3, offload=EVERYTHING), FOR_STAGE_3),
        rare(2, TWO | sharded(2, offload=EVERYTHING), [*JOBS]),
        rare(4, TWO | {"tensor": 2, "sequence": True}, [*JOBS]),
        rare(4, TWO | {"pipeline": 2}, [*JOBS]),
        rare(4, TWO | {"sharding": 4, "sharding_stage": 2}, [*JOBS]),
        rare(4, TWO | {"sharding": 4, "sharding_stage": 3}, FOR_STAGE_3),
    ],
    ids=layout_id,
)
def test_layout_trains_as_one_cpu_process_does(ranks, parallel, names, tmp_path, mixtures):
    mixtures.assert_as_one_process(train_on_devices(ranks, *mixtures.under(parallel, tmp_path, names)))


@pytest.mark.exhaustive
def test_a_checkpoint_continues_under_another_layout(tmp_path, mixtures):
    (run,) = train_on_devices(2, *mixtures.under(TWO, tmp_path, ["ppo"]))
    rewind(run, 1)
    train_on_devices(4, *mixtures.under(TWO | {"tensor": 2}, tmp_path, ["ppo"]))
    assert "Continuing from" in (run / "train.log").read_text()
    mixtures.assert_as_one_process([run])


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [slow(2, TWO | sharded(2)), rare(2, sharded(3)), rare(2, {"tensor": 2, "sequence": True, "rollout_tensor": 1})],
    ids=layout_id,
)
def test_bfloat16_follows_float32_and_leaves_the_selection_bias_whole(ranks, parallel, tmp_path, mixtures):
    common = {"optimizer": {"max_grad_norm": None}, "train": {"steps": 1, "batch_size": 8, "micro_batch_tokens": 70}}
    hybrid, mixture = mixtures.models["hybrid"], mixtures.models["mixture"]
    # Where every token takes all experts, rounding cannot change its choice, and the gradients can be compared.
    smooth = edit_config(write_tiny_hybrid(tmp_path / "smooth", scale=0.1), num_experts_per_tok=EXPERTS)
    in_training = {key: value for key, value in parallel.items() if key != "rollout_tensor"}
    exact = train(supervised("sft", tmp_path / "exact", smooth, device="cpu", **common))
    tuned, *sampled = train_on_devices(
        ranks,
        supervised("sft", tmp_path / "sft", smooth, parallel=in_training, **common),
        settings(tmp_path / "hybrid", hybrid, parallel=parallel),
        settings(tmp_path / "mixture", mixture, parallel=parallel),
    )
    assert "dtype bfloat16" in (tuned / "train.log").read_text()
    assert "cosine of at least" in compare_gradients(tuned, exact)
    for row in (row for run in sampled for row in read_metrics(run)):
        assert row["grad_norm"] > 0 and row["policy/logprob_gap"] < 0.15
    before, after = read_weights(mixture), final_weights(sampled[1])
    assert after["model.norm.weight"].itemsize == 2
    for layer in 1, 2:
        name = f"model.layers.{layer}.mlp.moe_statics.e_score_correction_bias"
        np.testing.assert_array_equal(after[name], before[name], strict=True)


@pytest.mark.exhaustive
def test_multipliers_run_in_bfloat16(tmp_path):
    scales = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2}
    (run,) = train_on_devices(
        1, settings(tmp_path / "run", write_tiny_model(tmp_path / "m", model_type="granite", **scales))
    )
    assert all(row["grad_norm"] > 0 and row["policy/logprob_gap"] < 0.1 for row in read_metrics(run))
