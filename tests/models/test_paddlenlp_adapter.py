"""Families that only PaddleNLP has, trained in its environment and judged here by their files."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from paddle_rl.cli.main import main
from tests.models.support import export, run_peer
from tests.support.runs import (
    SENSITIVE_OPTIMIZER,
    assert_equivalent_runs,
    assert_identical_runs,
    merged,
    read_metrics,
    read_rows,
    read_weights,
    settings,
)
from tests.support.tiny import write_tiny_model, write_tiny_tokenizer

pytestmark = pytest.mark.peer

EXPERTS = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
FAMILIES = {
    "gemma": {"family": "Gemma", "settings": {"num_key_value_heads": 2, "head_dim": 8}},
    "gpt": {"family": "GPT", "settings": {"hidden_dropout_prob": 0.5}},
    "bloom": {"family": "Bloom", "settings": {"n_layer": 2, "n_head": 4}},
    "opt": {"family": "OPT", "settings": {"word_embed_proj_dim": 32}},
    "ntk": {"family": "Llama", "settings": {"rope_scaling_type": "ntk", "rope_scaling_factor": 2.0}},
}
IDS = list(range(2, 12))
PPO = {"algorithm": {"name": "ppo"}, "optimizer": SENSITIVE_OPTIMIZER}
LETTERS = "abcd"
NEXT_LETTER = {
    "data": {
        "train": [{"prompt": one, "label": after} for one, after in zip(LETTERS * 2, "bcda" * 2, strict=True)],
        "chat": False,
    },
    "rewards": [{"type": "exact_match"}],
    "rollout": {"prompts_per_step": 8, "samples_per_prompt": 8, "max_new_tokens": 1},
    "optimizer": {"lr": 3e-3},
    "train": {"steps": 40},
}
REFUSED = {
    "actor.lora works only for native": {"actor": {"lora": {}}},
    "actor.recompute works only for native": {"actor": {"recompute": True}},
    "reference.quantization works only for native": {"reference": {"quantization": "nf4"}},
    "data parallel only": {"parallel": {"sharding": 2}},
    "only native families can grow": {"tokenizer": {"special_tokens": ["<think>"]}},
    "only 64 positions": {"rollout": {"max_new_tokens": 60}},
    "cannot run in bfloat16": {"dtype": "bfloat16"},
}


@pytest.fixture(scope="module")
def peer(paddlenlp_python, tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("adapter"), {}

    def write(name, alphabet=None, **arguments):
        (root / name).mkdir()
        sizes = {"settings": {"vocab_size": write_tiny_tokenizer(root / name, alphabet)}}
        jobs[name] = ["write", merged(sizes, {"folder": root / name, "ids": IDS[:5], **arguments})]

    def train(name, model, output=None, ranks=1, **changes):
        jobs[name] = ["train", {"config": settings(root / (output or name), root / model, **changes), "ranks": ranks}]

    for name, arguments in FAMILIES.items():
        write(name, **arguments, saving={"safe_serialization": name != "gpt"})
        train(f"{name}-run", name, **PPO, train={"steps": 1}, rollout={"temperature": 0.7, "stop": ["a", "e"]})
        jobs[f"{name}-final"] = ["read", {"folder": root / f"{name}-run" / "final", "ids": IDS[:5]}]
        batch = {"prompt": IDS, "responses": [[7], [3, 9, 3], list(range(20, 40)), list(range(50, 68))]}
        jobs[f"{name}-scored"] = ["log_probabilities", {"folder": root / f"{name}-run" / "final", **batch}]
    train("whole", "gemma", **PPO)
    train("begun", "gemma", "resumed", **PPO, train={"steps": 1})
    train("resumed", "gemma", **PPO)
    train("small-batches", "gemma", **PPO, train={"micro_batch_tokens": 40}, rollout={"max_sequences": 2})
    train("offloaded", "gemma", **PPO, parallel={"offload": ["frozen", "trained", "optimizer"]})
    train("two-ranks", "gemma", ranks=2, **PPO)
    train("shared", "gemma", **PPO, critic={"shared": True}, train={"steps": 1})
    write("letters", LETTERS, **FAMILIES["gemma"], scale=0.1)
    train("learning", "letters", **NEXT_LETTER)
    taught = {"method": "sft", "data": {"train": [{"prompt": "a", "completion": "bcd"}] * 4, "chat": False}}
    jobs["sft"] = [
        "train",
        {
            "config": {
                key: one
                for key, one in settings(root / "sft", root / "letters", **taught).items()
                if key not in ("rewards", "rollout")
            }
        },
    ]
    for number, (message, changes) in enumerate(REFUSED.items()):
        train(message, "gemma", f"refused-{number}", **changes)
    write("experts", family="Qwen2Moe", settings={"num_key_value_heads": 2, **EXPERTS}, ids=None)
    train("native", "experts")
    latent = {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
    routed = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    write("latent", family="DeepseekV2", settings=latent | routed, ids=None)
    train("broken", "latent")
    foreign = {"transformers_version": "4.50.0", "rope_scaling": {"type": "dynamic", "factor": 4.0}}
    train("dynamic", write_tiny_model(root / "dynamic-model", **foreign).name)
    train("unknown", write_tiny_model(root / "unknown-model", model_type="novel").name)
    train("torch", write_tiny_model(root / "torch-model", model_type="gemma").name)
    return SimpleNamespace(root=root, results=run_peer(paddlenlp_python, "paddlenlp_models.py", root, jobs))


def finished(peer, name):
    assert peer.results[name] is None
    return peer.root / name


def test_a_family_that_we_lack_learns_the_next_letter(peer):
    rewards = [row["reward/mean"] for row in read_metrics(finished(peer, "learning"))]
    assert rewards[0] < 0.4
    assert np.mean(rewards[-3:]) > 0.9


@pytest.mark.parametrize("name", FAMILIES)
def test_it_trains_what_it_sampled_and_says_that_it_is_slower(peer, name):
    run = finished(peer, f"{name}-run")
    assert all(row["policy/logprob_gap"] < 1e-3 and row["grad_norm"] > 0 for row in read_metrics(run))
    log = (run / "train.log").read_text()
    assert "slower, in more memory, and data parallel only" in log
    assert "KV cache" not in log
    assert "no place" not in log


@pytest.mark.parametrize("name", FAMILIES)
def test_paddlenlp_loads_final_and_gives_our_log_probabilities(peer, name):
    scored = peer.results[f"{name}-scored"]
    np.testing.assert_allclose(scored["ours"], scored["theirs"], rtol=0, atol=1e-4)
    moved = np.abs(np.subtract(peer.results[f"{name}-final"]["logits"], peer.results[name]["logits"])).max()
    assert 1e-4 < moved < 1


def test_final_has_the_names_and_shapes_of_its_source(peer):
    final, source = read_weights(finished(peer, "whole") / "final"), read_weights(peer.root / "gemma")
    assert {name: one.shape for name, one in final.items()} == {name: one.shape for name, one in source.items()}


def test_a_resumed_run_is_identical(peer):
    finished(peer, "begun")
    assert "Continuing from" in (peer.root / "resumed" / "train.log").read_text()
    assert_identical_runs(finished(peer, "resumed"), finished(peer, "whole"))


def test_offloading_changes_nothing(peer):
    assert_identical_runs(finished(peer, "offloaded"), finished(peer, "whole"))


def test_it_learns_from_demonstrations(peer):
    losses = [
        next(value for key, value in row.items() if key.endswith("loss")) for row in read_rows(finished(peer, "sft"))
    ]
    assert losses[0] > losses[1] > losses[2]


@pytest.mark.parametrize("name", ["small-batches", "two-ranks"])
def test_batching_and_ranks_do_not_change_the_result(peer, name):
    assert_equivalent_runs(finished(peer, name), finished(peer, "whole"), peer.root / "gemma")


def test_a_value_head_can_ride_on_the_actor(peer):
    run = finished(peer, "shared")
    assert read_rows(run)[-1]["critic/grad_norm"] > 0
    assert read_weights(run / "final" / "critic")["score.weight"].any()
    assert "score.weight" not in read_weights(run / "final")


def test_a_checkpoint_exports_where_paddlenlp_is_not_installed(peer, tmp_path):
    run = finished(peer, "whole")
    exported, final = read_weights(export(run, tmp_path / "model")), read_weights(run / "final")
    assert all(np.array_equal(exported[name], final[name]) for name in final)
    assert json.loads((tmp_path / "model" / "config.json").read_text())["model_type"] == "gemma"
    assert main(["export", str(run), str(tmp_path / "other"), "--format", "transformers"]) == 2


@pytest.mark.parametrize("message", REFUSED)
def test_what_the_adapter_cannot_do_is_refused(peer, message):
    assert message in peer.results[message]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dynamic", "RoPE type 'dynamic'"),
        ("unknown", "architecture 'novel'"),
        ("torch", "convert_from_torch=True"),
        ("native", "Use the model's transformers release"),
        ("broken", "DeepseekV2ForCausalLM fails on 5 tokens with Paddle"),
    ],
)
def test_what_paddlenlp_would_misread_or_cannot_run_is_refused(peer, name, message):
    assert message in peer.results[name]
