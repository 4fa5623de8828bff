import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from pydantic import ValidationError

from paddle_rl.config.data import DataConfig, data_identity
from paddle_rl.data import prompts as loading
from paddle_rl.errors import UserError


def chat(*turns):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"


def message(role, content):
    return {"role": role, "content": content}


def numbered(count, start=0):
    return [{"prompt": f"q{number}", "label": number} for number in range(start, start + count)]


@pytest.mark.parametrize(
    ("row", "text", "label"),
    [
        ({"src": "User: hi\nAssistant:", "tgt": "7"}, "User: hi\nAssistant:", "7"),
        ({"src": [chat(("user", "hi"))], "tgt": ["7"]}, chat(("user", "hi")), "7"),
        ({"prompt": chat(("user", "hi"))}, chat(("user", "hi")), None),
        ({"prompt": [message("user", "hi")], "solution": 7}, chat(("user", "hi")), "7"),
        ({"prompt": json.dumps([message("user", "hi")])}, chat(("user", "hi")), None),
        ({"prompt": [message("user", [{"type": "text", "text": "hi"}])]}, chat(("user", "hi")), None),
        ({"prompt": [message("user", "hi"), message("assistant", "So")]}, chat(("user", "hi")) + "So", None),
        ({"messages": [message("user", "hi"), message("assistant", "7")]}, chat(("user", "hi")), "7"),
        ({"problem": "hi", "solution": "long", "answer": 0}, chat(("user", "hi")), "0"),
        ({"Question": "hi", "Ground Truth": {"n": [1, 2]}}, chat(("user", "hi")), '{"n": [1, 2]}'),
    ],
)
def test_other_toolkits_columns_need_no_settings(read, tokenizer, row, text, label):
    (prompt,) = read([row])
    assert (prompt.text, prompt.label) == (text, label)
    assert tokenizer.decode(prompt.token_ids, keep_special=True) == text


def test_verls_nested_columns(tmp_path, read):
    row = {"prompt": [message("user", "hi")], "reward_model": {"ground_truth": "007"}, "extra_info": {"answer": "x"}}
    parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    (prompt,) = read(tmp_path / "a.parquet")
    assert (prompt.text, prompt.label, prompt.columns) == (chat(("user", "hi")), "007", row)
    assert read(tmp_path / "a.parquet", label_key="Extra_Info.answer")[0].label == "x"


def test_named_columns_win_and_a_source_may_have_its_own(read):
    rows = [{"prompt": "a", "b": "b", "c": "c", "answer": "1", "hard": 2.0}]
    sources = [{"rows": rows}, {"rows": rows, "prompt_key": "c", "label_key": "b"}]
    prompts = read(sources, prompt_key="b", label_key="c", level_key="hard")
    assert [(one.content, one.label, one.level) for one in prompts] == [("b", "c", "2"), ("c", "b", "2")]
    with pytest.raises(UserError, match=r"data.label_key: .* no column 'anser'. Did you mean 'answer'"):
        read(rows, label_key="anser")


def test_the_label_may_be_the_end_of_a_column(read):
    rows = [{"prompt": "a", "answer": "It is: 1. No, it is: It is:\n007 "}]
    sources = [{"rows": rows, "label_after": "It is: "}, {"rows": [{"prompt": "b", "answer": "8"}]}]
    assert [prompt.label for prompt in read(sources)] == ["007", "8"]
    with pytest.raises(UserError, match="row 1: 'answer' has nothing after 'It is:'"):
        read([{"prompt": "b", "answer": "8"}], label_after="It is:")


def test_a_pandas_frame_with_numpy_cells(read):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"prompt": [np.array([message("user", "hi")])] * 2, "label": [np.int64(7), "x"]})
    assert [(one.text, one.label) for one in read(frame)] == [(chat(("user", "hi")), label) for label in "7x"]


def test_missing_labels_are_counted(load, caplog):
    load([{"prompt": "a", "label": "1"}, {"prompt": "b", "label": ""}, {"prompt": "c"}])
    assert "2 of the rows" in caplog.text and "row 2" in caplog.text


@pytest.mark.parametrize(
    ("template", "content"),
    [
        (r"{prompt} Use \boxed{}.", r"{a} Use \boxed{}."),
        (r"{question} Use \boxed{{}}.", r"{a} Use \boxed{}."),
        (r"{prompt} Use \boxed{answer} or \frac{a}{b}.", r"{a} Use \boxed{answer} or \frac{a}{b}."),
        ('{prompt} Reply {"x": {"y": 1}} or {{answer}}.', '{a} Reply {"x": {"y": 1}} or {answer}.'),
        ("{Options}|{numbers}|{meta.year}", "A) 1\nB) 2|[3, 5]|2020"),
    ],
)
def test_templates_fill_columns_and_keep_other_braces(read, template, content):
    row = {"question": "{a}", "answer": "7", "options": ["A) 1", "B) 2"], "numbers": [3, 5], "meta": {"year": 2020}}
    assert read([row], prompt_template=template)[0].content == content


def test_several_templates_expand_each_row_of_a_csv_without_a_prompt_column(tmp_path, read):
    (tmp_path / "a.csv").write_text("Papers\ntitle,topic\nT1,x\nT2,\n")
    prompts = read(tmp_path / "a.csv", prompt_template=["A {title}", "B {title}{topic}"])
    assert [prompt.content for prompt in prompts] == ["A T1", "B T1x", "A T2", "B T2"]


@pytest.mark.parametrize(
    ("rows", "settings", "cause"),
    [
        (numbered(1), {"prompt_template": "{promt}"}, "Did you mean 'prompt'"),
        (numbered(1), {"prompt_template": "Solve {}"}, "all prompts would be the same"),
        ([{"a": None}, {"b": "y"}], {"prompt_template": "{a}"}, "row 1: 'a' is missing"),
        ([{"src": chat(("user", "hi"))}], {"system_prompt": "S"}, "row 1: .* its own chat markers"),
        ([{"prompt": [message("user", "hi")]}], {"chat": False}, "data.chat is false"),
        ([{"prompt": "\ud800"}], {}, "row 1: .* not valid Unicode"),
        (numbered(2), {"max_prompt_tokens": 5}, "every prompt is longer"),
        (numbered(11), {"max_prompt_tokens": 21, "overlong": "error"}, "row 11: the row has 22 tokens"),
        (numbered(2), {"holdout": 0.1}, "leaves one side empty"),
    ],
)
def test_mistakes_are_refused_at_the_start(load, rows, settings, cause):
    with pytest.raises(UserError, match=cause):
        load(rows, **settings)


def test_system_prompt_template_and_prefill(read):
    turns = [message("system", "Own"), message("user", "a"), message("assistant", "b"), message("user", "c")]
    settings = {"system_prompt": "S", "prompt_template": "{prompt}?", "prefill": "<think>"}
    text, conversation = read([{"prompt": "hi"}, {"prompt": turns}], **settings)
    assert (text.text, text.content, text.prefill) == (
        chat(("system", "S"), ("user", "hi?")) + "<think>",
        "hi?",
        "<think>",
    )
    assert conversation.text == chat(("system", "Own"), ("user", "a"), ("assistant", "b"), ("user", "c?")) + "<think>"
    assert read([{"prompt": "hi"}], chat=False, **settings)[0].text == "S\n\nhi?<think>"
    assert read([{"prompt": turns[3:]}], system_prompt="S")[0].content == [message("system", "S"), turns[3]]
    assert read([{"src": "hi"}], chat=True)[0].text == chat(("user", "hi"))


def test_overlong_prompts_are_measured_with_their_markers_dropped_and_counted(load, caplog):
    rows = [{"prompt": "x" * length} for length in range(1, 11)]
    prompts = load(rows, eval=rows, max_prompt_tokens=19 + 7)  # the markers take 19 tokens
    assert len(prompts.train) == len(prompts.eval[""]) == 7
    assert max(len(prompt.token_ids) for prompt in prompts.train.preview(30)) == 26
    assert "data.train: dropped 3 of 10" in caplog.text and "data.eval: dropped 3 of 10" in caplog.text


@pytest.mark.parametrize("row", [{"prompt": "<" + "x" * 500 + ">"}, {"src": chat(("user", "<" + "x" * 500 + ">"))}])
def test_truncation_keeps_the_markers_and_both_ends(load, caplog, row):
    (prompt,) = load([row], max_prompt_tokens=100, overlong="truncate", prefill="So").train.preview(1)
    assert prompt.text == chat(("user", "<" + "x" * 77 + ">")) + "So"
    assert len(prompt.token_ids) == 100
    assert "truncated 1 of 1" in caplog.text


def test_a_large_set_is_filtered_as_it_is_drawn(load, monkeypatch, caplog):
    monkeypatch.setattr(loading, "_MEASURE_ALL_UP_TO", 50)
    monkeypatch.setattr(loading, "_SAMPLE", 50)
    rows = [{"prompt": f"{number:03}" + "x" * 50 * (number % 4 == 0)} for number in range(200)]
    prompts = load(rows, max_prompt_tokens=30)
    drawn = prompts.train.take(150, step=1, total_steps=1)
    assert sorted(prompt.content for prompt in drawn) == [f"{number:03}" for number in range(200) if number % 4]
    assert 120 < len(prompts.train) < 180 and "dropped about" in caplog.text
    assert 45 <= prompts.train.metrics()["data/skipped"] <= 50
    changed = {load([*rows[:n], {"prompt": "new"}, *rows[n + 1 :]]).fingerprint for n in range(4)}
    assert len(changed | {prompts.fingerprint}) == 5


def test_holdout_is_disjoint_even_for_repeated_questions_and_ignores_the_seed(load):
    first, second = (load(numbered(50) * 2, holdout=0.2, seed=seed) for seed in (1, 2))
    held_out = {prompt.content for prompt in first.eval[""]}
    assert len(held_out) == 10 and len(first.train) == 80 and not first.leaked
    assert held_out == {prompt.content for prompt in second.eval[""]}
    assert held_out.isdisjoint(prompt.content for prompt in first.train.preview(80))


def test_named_sets_are_limited_and_leaks_are_found(load, caplog):
    as_chat = [{"prompt": [message("user", f"Q{number} ")]} for number in range(8, 12)]
    prompts = load(numbered(10), eval={"clean": numbered(100, 10), "leaky": as_chat}, holdout=0.1, eval_limit=20)
    assert {name: len(one) for name, one in prompts.eval.items()} == {"clean": 20, "leaky": 4, "holdout": 1}
    assert int(prompts.eval["clean"][-1].label) > 60  # not merely the first rows, which may all be easy
    trained = {prompt.content for prompt in prompts.train.preview(9)}
    assert prompts.leaked == {"leaky": len(trained & {"q8", "q9"})}
    assert "evaluation set 'leaky'" in caplog.text


def test_tasks_give_the_same_held_out_problems_for_every_seed(load):
    train = {"path": "task:countdown", "count": 12, "levels": [2, 3]}
    first, second = (load(train, eval=train, seed=seed, prompt_key="question") for seed in (1, 2))
    assert [prompt.text for prompt in first.eval[""]] == [prompt.text for prompt in second.eval[""]]
    assert len(first.train) == 12 and not first.leaked
    assert {prompt.level for prompt in first.eval[""]} == {"2", "3"}
    with pytest.raises(UserError, match="Did you mean 'countdown'"):
        load("task:count_down")


@pytest.mark.parametrize(
    "settings",
    [
        {"train": "a.jsonl"},
        {"train": numbered(2), "eval": numbered(1)},
        {
            "train": [{"path": "a", "weight": 1}, {"rows": numbered(1), "weight": 2}],
            "eval": {"a": "b", "c": ["d", "e"]},
        },
        {
            "train": ["a", {"path": "b", "level": 1}],
            "eval": {"path": "c", "split": "test[:5%]"},
            "curriculum": "cosine",
        },
    ],
)
def test_the_config_survives_saving(settings):
    config = DataConfig(**settings)
    assert DataConfig(**json.loads(config.model_dump_json())) == config
    assert config.evaluates == ("eval" in settings)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"train": {"path": "a", "weight": 2}}, "mix of several"),
        ({"train": {"path": "a", "count": 2}}, "'count' has no effect"),
        ({"train": {"path": "task:a", "subset": "b"}}, "'subset' has no effect"),
        ({"train": {"path": "a", "split": "train[10]"}}, "not a split"),
        ({"train": {"path": "a", "encoding": "ansii"}}, "not an encoding"),
        ({"eval": {"split": "test"}}, "either 'path' or 'rows'"),
        ({"eval": {"a/b": "c"}}, "needs a name"),
        ({"train": [{"prompt": "a", "check": len}]}, "saved as JSON"),
        ({"eval_limit": 5}, "'eval_limit' has no effect"),
        ({"curriculum": {"name": "cosine", "sigma": 1}}, "'sigma' has no effect"),
    ],
)
def test_options_that_would_do_nothing_are_refused(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        DataConfig(**{"train": "a"} | settings)


def test_a_resume_may_move_the_files_but_not_change_the_prompts():
    identity = data_identity(DataConfig(train="a"))
    assert identity == data_identity(DataConfig(train="b", eval="c", eval_limit=3))
    assert identity != data_identity(DataConfig(train="a", system_prompt="S"))
