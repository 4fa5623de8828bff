"""The recipes' own files and layouts, on the real GSM8K rows, with a tiny model in bfloat16."""

import numpy as np
import pytest

from tests.accelerator.support import launcher, simulate
from tests.models.support import IDS, logits_of, run_peer
from tests.support.runs import ROOT, RUN_RL, final_weights, read_metrics, read_weights
from tests.support.tiny import write_tiny_model


@pytest.mark.peer
@pytest.mark.parametrize(
    ("recipe", "ranks", "scaled_down", "layout"),
    [
        ("grpo_gsm8k", 1, [], "one process"),
        ("grpo_7b", 8, [], "sharding 8"),
        ("grpo_32b", 8, ["parallel.sharding=1"], "tensor 4"),
        ("grpo_32b", 8, ["parallel.tensor=2", "parallel.sharding=2"], "sharding 2"),
    ],
    ids=["1.5B", "7B", "32B without sharding", "32B with tensor 2"],
)
def test_a_recipe_trains_evaluates_and_exports(recipe, ranks, scaled_down, layout, tmp_path, public_data, peer_python):
    model, run = write_tiny_model(tmp_path / "model", scale=0.1), tmp_path / "run"
    overrides = {
        "output_dir": run,
        "actor.path": model,
        "data.train": public_data / "gsm8k/train.jsonl",
        "data.eval": public_data / "gsm8k/test.jsonl",
        "data.eval_limit": 8,
        # The tiny model solves none, so a second reward gives it something to learn.
        "rewards": "[{type: gsm8k}, {type: python, function: 'tests.support.runs:varied_reward', workers: 0}]",
        "rollout": "{prompts_per_step: 8, samples_per_prompt: 2, max_new_tokens: 8}",
        "optimizer.lr": 0.01,
        "train": "{steps: 3, mini_batch_prompts: 4, micro_batch_tokens: 600}",
    }
    arguments = [ROOT / "configs" / f"{recipe}.yaml", *(f"{key}={value}" for key, value in overrides.items())]
    status, output = simulate([*launcher(ranks, tmp_path), RUN_RL, *arguments, *scaled_down], PYTHONPATH=ROOT)
    assert status == 0, output[-6000:]
    start_up = next(line for line in output.splitlines() if "Device sim:0, dtype bfloat16, fused SIM kernels, " in line)
    assert layout in start_up
    first, *steps = read_metrics(run)
    assert [row["step"] for row in steps] == [1, 2, 3] and all(row["grad_norm"] > 0 for row in steps)
    assert "eval/mean" in first and "eval/mean" in steps[-1]
    before = read_weights(model)
    assert all(
        np.abs(after - before[name]).max() > 0.005 for name, after in final_weights(run).items() if after.ndim > 1
    )

    job = {"export": ["read", {"folder": run / "final", "ids": IDS.tolist()}]}
    loaded = run_peer(peer_python, "transformers_models.py", tmp_path, job)["export"]
    assert loaded["problems"] == []
    np.testing.assert_allclose(loaded["logits"], logits_of(run / "final"), atol=1e-4)
