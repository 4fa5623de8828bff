"""`score`, and what `check` and a run tell about a reward that fails."""

import json
import shutil

import pytest

from paddle_rl.cli.main import main
from paddle_rl.errors import RunStopped
from paddle_rl.rewards import failures
from tests.rewards.failing import assert_failure_recorded_once, failing_on_the_second_rank
from tests.rewards.support import run, sample, scorer
from tests.support.runs import read_rows, settings, train, train_on_ranks, write_config
from tests.support.tiny import write_tiny_model

ROWS = [{"prompt": f"What is {n} + {n}?", "label": str(2 * n), "worth": n} for n in (1, 2, 3)]
GSM8K = {"type": "gsm8k", "weight": 2}


@pytest.fixture
def config(tmp_path, tiny_model):
    """A config whose model has no weights, with a function as one of its rewards."""
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))

    def write(body="return worth", rewards=(GSM8K,), **changes):
        (tmp_path / "mine.py").write_text(f"def inner(): return {{}}['gone']\ndef f(completions, worth):\n    {body}\n")
        rewards = [*rewards, {"type": "python", "function": f"{tmp_path}/mine.py:f", "workers": 0}]
        return write_config(
            settings(tmp_path / "run", model, **{"data": {"train": ROWS}, "rewards": rewards, **changes})
        )

    return write


def scored(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main(["score", *map(str, arguments), "--json"]) == status
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_labels_are_scored_part_by_part_without_weights(config, capsys, tmp_path):
    assert [one["parts"] for one in scored(capsys, config())] == [{"gsm8k": 1, "f": worth} for worth in (1, 2, 3)]
    assert main(["score", config(), "--rows=2", "rewards.0.weight=10"]) == 0
    assert "row 2: reward 12 (gsm8k 1, f 2), correct" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("prefill", ["", "<think>"])
@pytest.mark.parametrize(
    ("task", "rewards"),
    [
        ("word_problems", [{"type": "math"}]),
        ("word_problems", [{"type": "gsm8k", "strict": True}, {"type": "strict_format", "gate": True}]),
        *((task, [{"type": task}]) for task in ("countdown", "blocksworld", "knights_knaves")),
    ],
)
def test_a_label_is_written_as_the_reply_that_the_rewards_want(config, capsys, task, rewards, prefill):
    data = {"train": {"path": f"task:{task}", "count": 4}, "prefill": prefill, "max_prompt_tokens": 4000}
    rows = scored(capsys, config(data=data), f"rewards={json.dumps(rewards)}")
    assert [(one["correct"], one["reward"] >= 1) for one in rows] == [(True, True)] * 4


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"prompt": "What is 3 + 3?", "response": "6"}\n\n{"prompt": "What is 1 + 1?", "response": "6"}'),
        ("a.csv", "\ufeffQuestion,Completion\r\nWhat is 3 + 3?,6\r\nWhat is 1 + 1?,6\r\n"),
        ("a.json", '[{"label": 6, "worth": 3, "output": "6"}, {"label": 2, "worth": 1, "responses": ["6"]}]'),
        (
            "a.jsonl",
            "\n".join(
                json.dumps({"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": "6"}]})
                for asked in ("What is 3 + 3?", "What is 1 + 1?")
            ),
        ),
    ],
)
def test_responses_find_their_rows(config, capsys, tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert [one["reward"] for one in scored(capsys, config(), "--responses", tmp_path / name)] == [5, 1]


def test_bare_responses_go_in_order_and_continue_the_prefill(config, capsys, tmp_path):
    texts = ["Hm.</think>2", "<think>Hm.</think>4", "Perhaps 6"]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"response": text}) for text in texts))
    path = config("return [text.count('<think>') for text in completions]", data={"train": ROWS, "prefill": "<think>"})
    assert [one["reward"] for one in scored(capsys, path, "--responses", tmp_path / "a.jsonl")] == [3, 3, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no file"),
        ('{"prompt": "a", "text": "b"}', "line 1: there is no response"),
        ('{"response": "2"}\n{"response": "4"}', "line 1: the response has no prompt that is in the data"),
        ('{"response": {"a": 1}}', "must be text"),
    ],
)
def test_a_file_that_cannot_be_scored_is_explained(config, capsys, tmp_path, content, message):
    if content:
        (tmp_path / "a.jsonl").write_text(content)
    assert main(["score", config(), "--responses", str(tmp_path / "a.jsonl")]) == 2
    assert message in capsys.readouterr().err


def test_the_files_of_a_run_score_as_they_did_in_it(config, capsys, tmp_path, tiny_model):
    judge = write_tiny_model(tmp_path / "judge", seed=5, classifier=True)
    data = {"train": ROWS, "eval": [{"prompt": "Why?"}], "prefill": "So"}
    changes = {"data": data, "train": {"steps": 1}, "eval_rewards": [{"type": "length", "target": 0}]}
    path = config(rewards=[{"type": "model", "path": str(judge)}, {"type": "length", "target": 3}], **changes)
    folder = train(path, f"actor.path={tiny_model}")
    for name in "samples.jsonl", "eval/step-1.jsonl":
        again = scored(capsys, path, "--responses", folder / name)
        assert [one["parts"] for one in again] == [
            pytest.approx(row["parts"], abs=1e-4) for row in read_rows(folder, name)
        ]


def test_a_pipeline_is_scored_without_the_reward_model_that_it_has_yet_to_train(config, capsys):
    pairs = {
        "name": "judge",
        "method": "reward_model",
        "data": {"train": [{"prompt": "a", "chosen": "b", "rejected": "c"}]},
    }
    stages = [pairs, {"name": "tune", "rewards": [GSM8K, {"type": "model", "path": "stage:judge"}]}]
    assert main(["score", config(stages=stages)]) == 0
    output = capsys.readouterr()
    assert "Stage tune" in output.out
    assert "row 3: reward 2 (gsm8k 1)" in output.out
    assert "stage judge has yet to train" in output.err


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("return inner()", 2, "in inner"),
        ("return [1.0]", 2, "1 rewards for 3 completions"),
        ("return [1e300] * len(worth)", 2, "must be within"),
        ("return [int(text) for text in completions]", 0, "failed on 6 of 12"),
        ("return [None] * len(worth)", 0, "returned None"),
    ],
)
def test_check_calls_the_function(config, capsys, body, status, message):
    assert main(["check", config(body)]) == status
    assert message in capsys.readouterr().err


def test_a_failure_leaves_its_traceback_and_samples_that_can_be_scored_again(config, capsys, tmp_path, tiny_model):
    path = config("return inner() if worth[0] == 2 else worth", rollout={"prompts_per_step": 3})
    with pytest.raises(RunStopped, match=r"unscored\.jsonl"):
        train(path, f"actor.path={tiny_model}", "rewards.1.workers=1")
    rows = read_rows(tmp_path / "run", "unscored.jsonl")
    assert [(row["step"], row["label"], row["columns"]["worth"]) for row in rows] == [(1, "4", 2)] * 3
    assert (tmp_path / "run/train.log").read_text(encoding="utf-8").count("line 1, in inner") == 1
    file = tmp_path / "run/unscored.jsonl"
    assert all("KeyError" in one["error"] for one in scored(capsys, path, "--responses", file, status=1))
    assert [one["parts"]["f"] for one in scored(capsys, config(), "--responses", file)] == [2] * 3


def test_the_file_of_unscored_samples_keeps_the_newest_and_every_cause(tmp_path):
    samples = [sample("x")] * 100 + [sample("y", columns={"ragged": [float("nan")]})]
    with scorer({"type": "python", "function": lambda solution_str: int(solution_str)}, log_dir=tmp_path) as opened:
        verdicts, scores = opened.submit(samples).result(), run(opened, samples)
        for step in range(9):
            opened.keep_unscored(samples, verdicts, scores, step)
    rows = read_rows(tmp_path, "unscored.jsonl")
    assert len(rows) == failures.MAX_ROWS
    assert {row["response"] for row in rows if row["step"] == 8} == {"x", "y"}


@pytest.mark.slow
def test_on_ranks_each_failure_is_recorded_once(tmp_path, tiny_model):
    (folder,) = train_on_ranks(2, failing_on_the_second_rank(tmp_path, tiny_model))
    assert_failure_recorded_once(folder)
