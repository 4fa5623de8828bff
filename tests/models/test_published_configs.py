"""The memory plans of published models, from their config.json alone."""

import json
import re

import pytest

from paddle_rl.cli.main import main
from paddle_rl.models.folder import ModelFolder
from tests.support.runs import ROWS, settings, write_config
from tests.support.tiny import write_tiny_tokenizer

# Billions of parameters, as their publishers give them. Qwen3.5's are those of its text model.
PARAMETERS = {
    "Qwen--Qwen3-0.6B": 0.6,
    "Qwen--Qwen3-8B": 8.2,
    "Qwen--Qwen3-30B-A3B": 30.5,
    "Qwen--Qwen3-32B-FP8": 32.8,
    "Qwen--Qwen3-32B-FP8-Static-PerTensor": 32.8,
    "Qwen--Qwen3.5-27B": 27,
    "meta-llama--Meta-Llama-3.1-8B": 8.0,
    "mistralai--Mixtral-8x7B-v0.1": 46.7,
    "nvidia--Llama-3.1-70B-Instruct-FP8": 70.6,
}
NEMOTRON = "nvidia--Llama-3_3-Nemotron-Super-49B-v1"
# transformers' defaults for these two families are the published models' sizes.
ERNIE_21B = {"model_type": "ernie4_5_moe", "vocab_size": 103424, "hidden_size": 2560, "intermediate_size": 12288}
ERNIE_21B |= {"num_hidden_layers": 28, "num_attention_heads": 20}
QWEN3_5_9B = {"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288}
QWEN3_5_9B |= {"num_hidden_layers": 32, "num_attention_heads": 16}


@pytest.fixture
def folder_of(tmp_path, public_data):
    def write(config):
        if isinstance(config, str):
            config = json.loads((public_data / "model_configs" / f"{config}.json").read_text())
        folder = tmp_path / "model"
        folder.mkdir()
        write_tiny_tokenizer(folder)
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return write


def gib(phase, output):
    return float(re.search(rf"{phase} +([\d.]+) GiB", output)[1])


def test_all_of_them_are_listed(public_data):
    assert {file.stem for file in (public_data / "model_configs").glob("*.json")} == {*PARAMETERS, NEMOTRON}


@pytest.mark.parametrize("name", PARAMETERS)
def test_each_gets_a_plan_for_its_published_size(name, folder_of, tmp_path, capsys):
    model = folder_of(name)
    parameters = sum(weight.size for weight in ModelFolder(model).spec().whole_weights().values())
    assert parameters / 1e9 == pytest.approx(PARAMETERS[name], rel=0.01)
    assert main(["check", write_config(settings(tmp_path / "run", model)), "--device-memory", "4000"]) == 0
    # 2 bytes each for actor and reference, 4 for the gradient and 12 for the optimiser.
    # The process, the activations and one gradient in passing come on top.
    least = 20 * parameters / 2**30
    assert least < gib("update", capsys.readouterr().err) < 1.03 * least + 4


def test_nemotron_is_refused_for_what_it_needs(folder_of, tmp_path, capsys):
    assert main(["check", write_config(settings(tmp_path / "run", folder_of(NEMOTRON)))]) == 2
    output = capsys.readouterr().err
    assert "layers that each have their own widths" in output and "PaddleNLP" not in output


def test_expert_ranks_divide_the_experts_and_nothing_else(folder_of, tmp_path, capsys):
    config = write_config(settings(tmp_path / "run", folder_of("Qwen--Qwen3-30B-A3B")))
    peaks = []
    for expert in 1, 8:
        main(["check", config, f"parallel.expert={expert}", "--ranks", "8", "--device-memory", "4000"])
        peaks.append(gib("update", capsys.readouterr().err))
    of_experts = 48 * 128 * 3 * 2048 * 768
    assert peaks[0] - peaks[1] == pytest.approx(20 * of_experts * 7 / 8 / 2**30, rel=0.01)


@pytest.mark.parametrize(
    ("recipe", "config", "arguments"),
    [
        ("qwen3_30b_a3b", "Qwen--Qwen3-30B-A3B", ["--ranks", "16", "--device-memory", "74.5"]),
        ("ernie_21b_a3b_lora", ERNIE_21B, ["--device-memory", "74.5"]),
        ("ernie_21b_a3b_lora", ERNIE_21B, ["actor.quantization=nf4", "--device-memory", "37.2"]),
        ("qwen3_5_9b", QWEN3_5_9B, ["--ranks", "8", "--device-memory", "74.5"]),
    ],
    ids=["Qwen3-30B-A3B", "ERNIE", "ERNIE in 4 bits", "Qwen3.5"],
)
def test_a_recipe_fits_the_devices_that_it_names(recipe, config, arguments, folder_of, tmp_path, capsys):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps(row | {"prompt": f"{row['prompt']:x<80}"}) + "\n" for row in ROWS * 20))
    local = [f"actor.path={folder_of(config)}", f"data.train={rows}", "data.eval=null", "train.eval_every=null"]
    assert main(["check", recipe, *local, *arguments]) == 0, capsys.readouterr().err
