"""`paddle-rl check`."""

import json
import re
import shutil

import pytest

from paddle_rl.cli.main import main
from tests.support.runs import settings, write_config

QWEN_7B = {"vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 128, "tie_word_embeddings": False}


def without_weights(folder, model, **shape):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | shape))
    return folder


@pytest.fixture
def check(tmp_path, tiny_model, capsys):
    config = write_config(settings(tmp_path / "run", without_weights(tmp_path / "7b", tiny_model, **QWEN_7B)))

    def run(*arguments):
        return main(["check", config, *arguments]), capsys.readouterr().err

    return run


def update_gib(output):
    return float(re.search(r"update +([\d.]+) GiB", output)[1])


def test_the_estimate_is_the_known_bytes_per_parameter(check):
    # 7.62 billion parameters: 2 bytes each for actor and reference, 4 for the gradient, 12 for the optimiser.
    billion = 7.62e9 / 2**30
    for overrides, expected in [
        ([], 20),
        (["parallel.sharding=4"], 8 + 12 / 4),
        (["parallel.sharding=4", "parallel.sharding_stage=2"], 4 + 16 / 4),
        (["parallel.tensor=4"], 20 / 4),
        (["parallel.offload=[frozen]", "algorithm.name=ppo"], 2 * 14 + 4),
    ]:
        _, output = check("--ranks", "4", "--device-memory", "500", *overrides)
        assert update_gib(output) == pytest.approx(expected * billion + 4, rel=0.08), overrides


def test_both_sides_of_a_split_are_planned_and_longer_responses_get_more_generating_ranks(check):
    def planned(*overrides):
        split = "parallel.rollout_ranks=4", "rollout.staleness=1", "parallel.sharding=4"
        split += "rollout.prompts_per_step=128", "rollout.samples_per_prompt=8"
        status, output = check("--ranks", "8", "--device-memory", "400", *split, *overrides)
        assert status == 0, output
        return output, re.search(r"best split is (parallel.rollout_ranks=(\d).*?), where", output)

    output, short = planned("rollout.max_new_tokens=64", "actor.recompute=true")
    training, generating = output.split("Memory per generating rank")
    billion = 7.62e9 / 2**30
    assert update_gib(training) == pytest.approx((8 + 12 / 4) * billion + 4, rel=0.08) and "rollout  " not in training
    assert float(re.search(r"rollout +([\d.]+) GiB", generating)[1]) == pytest.approx(2 * billion + 3, rel=0.05)
    long = planned("rollout.max_new_tokens=16384", "actor.recompute=true")[1]
    assert int(short[2]) < int(long[2])
    planned("rollout.max_new_tokens=16384", "actor.recompute=true", *long[1].split())


def test_a_suggested_layout_fits(check):
    status, output = check("--ranks", "8", "--device-memory", "40")
    assert status == 1
    assert check("--ranks", "8", "--device-memory", "40", *output.splitlines()[-1].split())[0] == 0
    split = "--ranks", "12", "--device-memory", "40", "parallel.rollout_ranks=4"
    status, output = check(*split)
    assert status == 1 and check(*split, *output.splitlines()[-1].split())[0] == 0
    assert "No layout does" in check("--ranks", "1", "--device-memory", "16")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["--ranks", "8", "parallel.tensor=8"],
            "can be (1, 1), (1, 2), (1, 4), (1, 8), (2, 1), (2, 2), (2, 4), (4, 1), (4, 2)",
        ),
        (["--ranks", "6", "parallel.rollout_tensor=3"], "It can be 1, 2"),
        (["parallel.pipeline=2"], "--nproc_per_node 2"),
        (["data.train=./absent.jsonl"], "absent.jsonl"),
        (["rewards.0.function=absent.py:score"], "absent.py"),
    ],
)
def test_mistakes_are_found_without_weights(check, arguments, message):
    status, output = check(*arguments)
    assert status == 2
    assert message in output


def test_steps_are_measured_on_random_weights_and_nothing_is_saved(check, tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = without_weights(tmp_path / "tiny", tiny_model)
    before = set(tmp_path.rglob("*"))
    status, output = check("--steps", "2", f"actor.path={model}", "algorithm.name=ppo")
    assert status == 0
    assert re.findall(r"(\w+) +[\d.]+ GiB +[\d.]+ GiB +[\d.]+ s", output) == [
        "rollout",
        "reference",
        "values",
        "update",
    ]
    assert set(tmp_path.rglob("*")) == before
