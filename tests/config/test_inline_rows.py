import pickle

import pytest
import yaml

from paddle_rl import Trainer, load_config
from paddle_rl.config.files import dump_config
from tests.support.runs import read_rows, settings, train, write_config

LABELS = ["007", "1.50", "089", "1e3", "+5", "1_000", ".5", "-0", "3.14159265358979323846", "12", "0.25", "1e-05"]
ROWS = "[" + ", ".join(f"{{prompt: q{place}, label: {label}}}" for place, label in enumerate(LABELS)) + "]"
ALL_AT_ONCE = {"rollout": {"prompts_per_step": len(LABELS), "samples_per_prompt": 2}, "train": {"steps": 1}}


def labels_of(run, step):
    return {row["label"] for row in read_rows(run, "samples.jsonl") if row["step"] == step}


def test_labels_are_as_spelled_before_and_after_a_resume(tmp_path, tiny_model):
    run = train(write_config(settings(tmp_path / "run", tiny_model, **ALL_AT_ONCE)), f"data.train={ROWS}")
    train(run / "config.yaml", "train.steps=2")
    assert labels_of(run, 1) == labels_of(run, 2) == set(LABELS)


@pytest.mark.parametrize(
    "data",
    [
        f"data: {{train: {ROWS}}}",
        f"data: {{train: {{rows: {ROWS}, level: 01}}}}",
        f"data: {{train: a.csv, eval: {{own: [{{rows: {ROWS}}}]}}}}",
        f"stages: [{{data: {{train: {ROWS}}}}}]",
    ],
    ids=["list", "source", "named set", "stage"],
)
def test_rows_keep_their_spelling_wherever_they_stand(data, tmp_path):
    (tmp_path / "a.yaml").write_text(f"output_dir: o\nactor: {{path: m}}\nrewards: [{{type: math}}]\n{data}")
    config = load_config(tmp_path / "a.yaml")
    dump_config(config.stages[0].config if "stages" in data else config, tmp_path / "saved.yaml")
    saved = load_config(tmp_path / "saved.yaml").data
    rows = pickle.loads(pickle.dumps((saved.eval.get("own") or saved.train)[0].rows))
    assert [str(row["label"]) for row in rows] == LABELS
    assert [row["label"] for row in rows] == [float(label) for label in LABELS]


def test_other_numbers_are_plain(tiny_model):
    config = load_config(settings("out", tiny_model), ["rewards.0.arguments={a: 1.50}", "data.train.0.label=007"])
    assert str(config.rewards[0].arguments["a"]) == "1.5" and str(config.data.train[0].rows[0]["label"]) == "007"


def test_a_config_that_pyyaml_saved_continues_its_run(tmp_path, tiny_model):
    """As the first release saved it: with 1e-05 written as 1.0e-05."""
    rows = [{"prompt": f"q{place}", "label": label} for place, label in enumerate([7, 1.5, 1e-05, 1e22])]
    config = load_config(settings(tmp_path / "run", tiny_model, data={"train": rows}, train={"steps": 1}))
    Trainer(config).train()
    (tmp_path / "run/config.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))
    assert labels_of(train(tmp_path / "run/config.yaml", "train.steps=2"), 2) == {"7", "1.5", "1e-05", "1e+22"}
