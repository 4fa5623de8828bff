"""Run folders as earlier releases wrote them. Never regenerate one: add a folder for each new format version."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from paddle_rl.cli.main import main
from tests.support.runs import assert_equivalent_runs, read_rows, read_weights


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_run_exports_and_continues(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / version, tmp_path / version))
    assert main(["export", "run", "exported", "--base", "model"]) == 0
    for part in "", "adapter", "critic":
        ours, stored = read_weights(Path("exported", part)), read_weights(Path("run/final", part))
        assert ours.keys() == stored.keys() != set()
        for name in stored:
            np.testing.assert_allclose(ours[name], stored[name], atol=1e-7)
    assert main(["train", "run/config.yaml", "train.steps=4"]) == 0
    assert main(["train", "run/config.yaml", "train.steps=4", "output_dir=unbroken"]) == 0
    assert "Continuing from" in Path("run/train.log").read_text()
    assert "damaged" not in Path("run/train.log").read_text()
    assert_equivalent_runs("run", "unbroken", "model", stored_steps=2)


def test_a_stored_buffer_with_a_round_and_open_episodes_continues(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "v2-buffer", tmp_path / "buffer"))
    shutil.copytree(Path(__file__).parent / "v2" / "model", "model")
    assert main(["train", "run/config.yaml", "train.steps=5"]) == 0
    assert main(["train", "run/config.yaml", "train.steps=5", "output_dir=unbroken"]) == 0
    assert not re.search("damaged|start again", Path("run/train.log").read_text())
    assert_equivalent_runs("run", "unbroken", "model", stored_steps=2)


def test_a_stored_pipeline_of_every_method_continues(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "v1-stages", tmp_path / "stages"))
    further = ["stages.2.train.steps=3", "stages.3.train.steps=4"]
    assert main(["train", "stages.yaml", *further]) == 0
    shown = capsys.readouterr().err
    assert shown.count("Continuing from") == 4
    assert not re.search("damaged|exported again|has lost", shown)
    assert [row["step"] for row in read_rows("run/grpo")] == [0, 1, 2, 3, 4]
    assert read_rows("run/select", "selected.jsonl")[0]["response"] == "7407"
    assert main(["train", "stages.yaml", *further, "stages.0.train.steps=3"]) == 2  # SFT goes on, and the next cannot
    assert "changed actor.path" in capsys.readouterr().err
    assert [row["step"] for row in read_rows("run/sft")] == [1, 2, 3]


def test_an_old_selection_that_has_lost_rows_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "v1-stages", tmp_path / "stages"))
    file = Path("run/select/selected.jsonl")
    file.write_text(file.read_text().partition("\n")[2])
    assert main(["train", "run/select/config.yaml"]) == 2
    assert "selected.jsonl has 1 of the 2 responses" in capsys.readouterr().err


def test_a_run_whose_rows_are_now_read_more_fully_continues_with_a_notice(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "v1-columns", tmp_path / "columns"))
    shutil.copytree(Path(__file__).parent / "v1" / "model", "model")
    assert main(["train", "run/config.yaml", "train.steps=2"]) == 0
    assert "read these rows less fully" in capsys.readouterr().err
    assert [row["data/epoch"] for row in read_rows("run")] == [0.5, 1]
    assert main(["train", "run/config.yaml", "train.steps=3", "data.train.rows.0.input=x"]) == 2
    assert "changed data.train" in capsys.readouterr().err


@pytest.fixture
def first_version(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "v1", tmp_path / "v1"))


def test_an_adapter_and_a_checkpoint_without_checksums_load(first_version, capsys):
    for number, model in enumerate(["run/final", "run/final/adapter", "run/checkpoints/step-2"]):
        arguments = ["data.eval=[{prompt: '1'}]", "--model", model, "--output", f"evaluation-{number}"]
        assert main(["eval", "run/config.yaml", *arguments]) == 0
    assert len({Path(f"evaluation-{number}/eval/step-0.jsonl").read_text() for number in range(3)}) == 1
    assert main(["train", "run/config.yaml"]) == 0
    assert not re.search("damaged|checksum|another|changed", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("tokenizer_config.json", '"chat_template": "', '"chat_template": "1', "changed chat template"),
        ("config.json", '"rope_theta": 1', '"rope_theta": 2', "rope_theta"),
    ],
)
def test_a_change_is_noticed_by_the_files_in_an_old_checkpoint(first_version, file, old, new, named, capsys):
    Path("model", file).write_text(Path("model", file).read_text().replace(old, new))
    assert main(["train", "run/config.yaml", "train.steps=3"]) == 2
    assert named in capsys.readouterr().err


def test_changed_rows_are_noticed_in_an_old_run(first_version, capsys):
    assert main(["train", "run/config.yaml", "train.steps=3", "data.train.rows.0.label=9"]) == 2
    assert "changed data.train" in capsys.readouterr().err


def test_what_is_torn_is_noticed_without_checksums(first_version, capsys):
    whole = read_weights("run/final")
    os.truncate("run/final/model.safetensors", 1000)
    assert main(["train", "run/config.yaml"]) == 0
    for name, weight in read_weights("run/final").items():
        np.testing.assert_allclose(weight, whole.pop(name), atol=1e-7)
    assert not whole
    os.truncate("run/checkpoints/step-2/critic/rank-0.safetensors", 1000)
    assert main(["train", "run/config.yaml", "train.steps=3"]) == 2
    assert "no whole checkpoint: run/checkpoints/step-2/critic/rank-0.safetensors" in capsys.readouterr().err
