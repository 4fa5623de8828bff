import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.adapters.support import TOKEN_IDS, logits_of_folder, outputs_of, train_and_keep
from tests.support.runs import settings, train
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.peer

SOME = ["q_proj", "v_proj", "down_proj"]
OURS = {
    "plain": ("tied", {"lora": {"rank": 4, "alpha": 6}}),
    "own-biases": ("tied", {"lora": {"target_modules": SOME, "bias": "lora_only"}}),
    "all-biases": ("tied", {"lora": {"target_modules": SOME, "bias": "all"}}),
    "tied-modules": ("tied", {"lora": {"modules_to_save": ["embed_tokens", "norm"]}}),
    "untied-modules": ("untied", {"lora": {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}}),
    "upper-layers": ("untied", {"lora": {"modules_to_save": ["norm"]}, "frozen_layers": 1}),
    "added-tied": ("tied", {"lora": {}}),
    "added-untied": ("untied", {"lora": {}}),
    "added-trained": ("tied", {"lora": {"modules_to_save": ["embed_tokens"]}}),
    "added-head-trained": ("untied", {"lora": {"modules_to_save": ["lm_head"]}}),
}
ADDED = {"special_tokens": ["<think>", "</think>"]}
THEIRS = {
    "all-linear": ("tied", {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}),
    "rank-stabilised": ("tied", {"r": 4, "use_rslora": True, "target_modules": SOME, "bias": "all"}),
    "one-layer": ("tied", {"target_modules": SOME, "layers_to_transform": [1], "bias": "lora_only"}),
    "modules": ("untied", {"target_modules": SOME, "modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "added-by-peft": ("tied", {"target_modules": SOME}),
    "added-by-peft-untied": ("untied", {"target_modules": SOME}),
}


@pytest.fixture(scope="module")
def exchange(tmp_path_factory, peer_python, tiny_model):
    """Both sides' adapters, our outputs with ours, and PEFT's outputs with all."""
    folder = tmp_path_factory.mktemp("peft")
    models = {
        "tied": tiny_model,
        "untied": write_tiny_model(folder / "untied", model_type="qwen3", tie_word_embeddings=False),
    }
    ours, load = {}, {}
    for name, (model, actor) in OURS.items():
        critic = {"algorithm": {"name": "ppo"}, "critic": {"lora": {"rank": 2}}} if name == "plain" else {}
        tokenizer = ADDED if name.startswith("added") else {}
        run, roles = train_and_keep(
            settings(folder / name, models[model], actor=actor, tokenizer=tokenizer, optimizer={"lr": 0.01}, **critic)
        )
        ours[name], load[name] = outputs_of(roles.actor.decoder), str(run / "final" / "adapter")
        if critic:
            ours["critic"], load["critic"] = outputs_of(roles.critic.decoder), str(run / "final" / "critic" / "adapter")
    make = {name: {"base": str(models[model]), "settings": options} for name, (model, options) in THEIRS.items()}
    (folder / "in.json").write_text(json.dumps({"ids": TOKEN_IDS.tolist(), "load": load, "make": make}))
    subprocess.run([peer_python, Path(__file__).parents[1] / "peers" / "peft_adapters.py", folder], check=True)
    return folder, models, ours, np.load(folder / "out.npz")


@pytest.mark.parametrize("name", [*OURS, "critic"])
def test_peft_loads_our_adapter_and_gives_our_outputs(name, exchange):
    folder, _, ours, theirs = exchange
    assert_allclose(ours[name], theirs[name], atol=1e-4)
    if name.startswith("added"):
        assert theirs[name].shape[1] == 262
        assert_allclose(logits_of_folder(folder / name / "final"), theirs[name], atol=1e-4)


@pytest.mark.parametrize("name", THEIRS)
def test_we_load_peft_s_adapter_and_give_its_logits(name, exchange, tmp_path):
    folder, models, _, theirs = exchange
    model, actor = models[THEIRS[name][0]], {"lora": {"path": str(folder / name)}}
    run = train(settings(tmp_path / "run", model, actor=actor, optimizer={"lr": 0}, train={"steps": 1}))
    assert_allclose(logits_of_folder(run / "final"), theirs[name], atol=1e-4)
    assert np.abs(logits_of_folder(model) - theirs[name][:, :260]).max() > 0.1
