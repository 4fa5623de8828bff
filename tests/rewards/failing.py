"""A run on two ranks in which only the second one's reward raises."""

from tests.support.runs import read_rows, settings


def refuses_row_one(completion_ids, label):
    return [sum(ids) % 7 / (int(label[0]) - 1) for ids in completion_ids]


def failing_on_the_second_rank(folder, model):
    return settings(
        folder / "run",
        model,
        data={"shuffle": False},
        rewards=[{"type": "python", "function": f"{__file__}:refuses_row_one", "workers": 0}],
        scoring={"max_unscored": 0.5},
        train={"steps": 1},
    )


def assert_failure_recorded_once(run):
    assert [row["label"] for row in read_rows(run, "unscored.jsonl")] == ["1"] * 3
    assert (run / "train.log").read_text(encoding="utf-8").count("in refuses_row_one") == 1
