"""What the rewards say about rows before any response exists."""

import os

import pytest

from paddle_rl.errors import UserError
from tests.rewards.support import sample, scorer


def row(label=None, **columns):
    return sample("", label, columns=columns).prompt


def never(completions, label, weight):
    raise AssertionError("a row is judged without calling the function")


@pytest.mark.parametrize(
    ("reward", "good", "bad", "cause"),
    [
        ({"type": "gsm8k"}, row("4"), row("four"), "not one number"),
        ({"type": "math"}, row("x"), row(), "no label"),
        ({"type": "regex", "pattern": "(?P<answer>.)"}, row("x"), row(), "no label"),
        ({"type": "countdown"}, row(nums=[1], target=1), row(nums=[1]), "no 'target'"),
        ({"type": "server", "url": "http://127.0.0.1", "columns": ["id"]}, row(id=1), row(), "no column 'id'"),
        ({"type": "python", "function": never}, row("4", weight=1), row(weight=1), "no label"),
        ({"type": "python", "function": never}, row("4", weight=1), row("4"), "needs 'weight'"),
        ({"type": "length", "target": 1, "unit": "tokens", "only": {"a": 1}}, row(a=1), row(a=2), "no reward applies"),
    ],
)
def test_a_row_that_no_response_could_satisfy_is_known(reward, good, bad, cause):
    with scorer(reward) as opened:
        assert opened.unusable(good) is None
        assert cause in opened.unusable(bad)


def test_conditions_that_match_nothing_and_doubtful_labels_are_reported_once(caplog):
    conditions = {
        "typo": {"kind": "sums"},
        "half": {"kind": ["sum", "prof"]},
        "column": {"knd": 1},
        "fine": {"kind": "Sum"},
    }
    rewards = [{"type": "length", "target": 1, "name": name, "only": only} for name, only in conditions.items()]
    with scorer({"type": "math"}, *rewards) as opened:
        for label in "2,75", "0,125", "1,000", "2, 75", "(2,75)":
            assert opened.unusable(row(label, kind="sum")) is opened.unusable(row("1", kind="proof")) is None
        opened.report_rows()
        opened.report_rows()
    comma, typo, half, column = caplog.messages
    assert "2 of the labels, such as '2,75'" in comma
    assert "never 'sums'; its values are 'proof', 'sum'" in typo
    assert "never 'prof'" in half
    assert "Did you mean 'kind'" in column


def test_a_reward_for_later_rows_is_probed_too(monkeypatch, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nassert os.getpid() == int(os.environ['TRAINER'])\nf = lambda prompts: 0"
    )
    monkeypatch.setenv("TRAINER", str(os.getpid()))
    late = {"type": "python", "function": f"{tmp_path}/mine.py:f", "only": {"kind": "b"}}
    with scorer({"type": "length", "target": 1}, late) as opened:
        opened.unusable(row(kind="b"))
        with pytest.raises(UserError, match="could not start"):
            opened.probe([row(kind="a")])
