"""A model's config.json: what is refused in one, and what an export's says to transformers 4."""

import json
import shutil
from pathlib import Path

import pytest

from paddle_rl.errors import UserError
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.settings_file import NativeModel
from paddle_rl.models.writing import model_settings
from tests.models.families import CASES, LLAMA3, write_case
from tests.models.support import edit_config, export, read_config
from tests.models.test_folders import plan
from tests.support.tiny import write_tiny_model

ODD = [None, "x", -1, 0, 10**12, 10**400, 1.5, float("nan"), True, [], [[1]], {"a": []}]


def in_version_5(folder):
    old = read_config(folder)
    rope = {"rope_type": "default", **old.get("rope_scaling", {}), "rope_theta": old["rope_theta"]}
    rope["rope_type"] = rope.pop("type", rope["rope_type"])
    return edit_config(folder, remove=["rope_theta", "rope_scaling", "torch_dtype"], rope_parameters=rope)


@pytest.mark.parametrize("case", CASES)
def test_an_export_means_the_same_without_the_keys_of_version_5(case, tmp_path):
    expected = ModelFolder(write_case(tmp_path, case, rope_theta=777.0)).architecture
    folder = ModelFolder(in_version_5(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps(model_settings(folder.settings, folder.spec(), "bfloat16")))
    assert ModelFolder(tmp_path).architecture == expected
    assert ModelFolder(edit_config(tmp_path, remove=["rope_parameters", "dtype"])).architecture == expected
    assert read_config(tmp_path)["torch_dtype"] == "bfloat16"


def test_a_checkpoint_of_the_first_release_exports_for_version_4(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "formats" / "v1", tmp_path / "v1")
    actor = stored / "run/checkpoints/step-2/actor"
    in_version_5(edit_config(actor, rope_theta=5e5, rope_scaling={"rope_type": "linear", "factor": 2.0}))
    file = actor / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"extra_special_tokens": ["<|im_start|>"]}))
    out = export(stored / "run", tmp_path / "out", "--base", str(stored / "model"))
    assert (read_config(out)["rope_theta"], read_config(out)["rope_scaling"]["factor"]) == (5e5, 2)
    for folder in out, out / "adapter":
        tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
        assert tokenizer["additional_special_tokens"] == ["<|im_start|>"] and "extra_special_tokens" not in tokenizer


@pytest.mark.parametrize("case", [pytest.param("llama3", marks=pytest.mark.slow), "qwen2_window"])
def test_no_value_gives_a_raw_error(case, tmp_path):
    sound = read_config(write_case(tmp_path, case))
    others = (
        "model_type architectures sliding_window hidden_act rope_theta rope_scaling rope_parameters quantization_config"
    )
    changes = [{key: value} for key in (*NativeModel.model_fields, *others.split()) for value in ODD]
    changes += [{"rope_scaling": LLAMA3 | {key: value}} for key in LLAMA3 for value in ODD]
    refused = 0
    for change in changes:
        (tmp_path / "config.json").write_text(json.dumps(sound | change))
        try:
            folder = ModelFolder(tmp_path)
            model_settings(folder.settings, folder.spec(), "float32")
            assert all(0 < one < 1e9 for one in folder.architecture.rope.frequencies), change
        except UserError as error:
            assert "config.json" in str(error), change
            refused += 1
    assert len(changes) / 2 < refused < len(changes)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", "[" * 100_000, "cannot be read"),
        ("config.json", " " * (2**24 + 1), "larger than 16 MiB"),
        ("model.safetensors.index.json", '{"weight_map": [1]}', "must name a file for each weight"),
    ],
    ids=["deep", "large", "index"],
)
def test_a_file_that_is_no_models_is_refused(name, text, message, tmp_path):
    (write_tiny_model(tmp_path) / "model.safetensors").unlink()
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        plan(tmp_path)
