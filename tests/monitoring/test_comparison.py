"""Is it better?"""

import json

import numpy as np
import pytest

from paddle_rl.cli.main import main
from paddle_rl.monitoring.comparison import compare, paired_interval
from paddle_rl.monitoring.comparison_page import write_comparisons
from tests.support.answering import QUESTIONS, generating, write_answering_model
from tests.support.runs import train, write_config


def claims_a_difference(gains):
    low, high = paired_interval(gains.tolist())
    return low > 0 or high < 0


@pytest.mark.parametrize(("prompts", "samples"), [(100, 1), (500, 1), (60, 8)])
def test_between_equal_models_a_difference_is_claimed_in_one_case_of_twenty(prompts, samples):
    random = np.random.default_rng(0)
    first, second = random.binomial(samples, random.beta(0.7, 0.7, (4000, prompts)), (2, 4000, prompts)) / samples
    assert 0.035 < np.mean([claims_a_difference(gains) for gains in second - first]) < 0.06


def test_rewards_with_a_heavy_tail_are_calibrated_too_and_a_real_gain_is_found():
    random = np.random.default_rng(1)
    first, second = random.lognormal(size=(2, 4000, 100))
    assert 0.035 < np.mean([claims_a_difference(gains) for gains in second - first]) < 0.06
    assert np.mean([claims_a_difference(gains) for gains in second - first + 1.5]) > 0.95


def rows(verdicts, response="r"):
    return [
        {
            "group": group,
            "question": question,
            "label": "1",
            "response": response,
            "reward": reward,
            "correct": reward and reward > 0.5,
        }
        for group, (question, reward) in enumerate(verdicts.items())
    ]


def test_prompts_are_paired_by_what_was_asked_and_the_others_are_counted():
    first = rows({"a": 0.1, "too long for the second": 1, "b": 1, "c": 0.1, "d": 1})
    second = rows({"a": 1, "b": 0.1, "c": 1, "d": None})
    comparison = compare("", ("A", first), ("B", second))
    assert [[pair.first[0]["question"] for pair in pairs] for pairs in (comparison.won, comparison.lost)] == [
        ["a", "c"],
        ["b"],
    ]
    figures = comparison.figures()
    assert (figures["difference"], figures["left_out"], figures["beyond_noise"]) == (pytest.approx(1 / 3), 2, False)
    assert "within noise" in comparison.sentences()[1]


def test_the_page_shows_text_as_text(tmp_path):
    markup = "<script>alert(1)</script>"
    comparison = compare(markup, (markup, rows({markup: 0.1}, markup)), ("B", rows({markup: 1}, markup)))
    page = write_comparisons([comparison], tmp_path).read_text()
    assert "<script" not in page and page.count("&lt;script&gt;alert(1)") >= 4


def test_eval_compares_each_model_with_the_first(tmp_path, answering_model, capsys):
    eights, nines = (write_answering_model(tmp_path / answer, answer) for answer in "89")
    config = write_config(generating(tmp_path / "run", answering_model, data={"eval": QUESTIONS}))
    models = [answering_model, eights, nines, answering_model]
    assert main(["eval", config, *(word for model in models for word in ("--model", str(model)))]) == 0
    folder, shown = tmp_path / "run/evaluations", capsys.readouterr().err
    found = json.loads((folder / "comparison.json").read_text())["comparisons"]
    assert [(one["won"], one["lost"], one["beyond_noise"]) for one in found] == [
        (4, 8, False),
        (0, 8, True),
        (0, 0, False),
    ]
    assert "Accuracy 0.0% against 66.7%: -66.7 points (95% interval -100.0 to -17.7)." in shown
    assert f"{nines} is worse, beyond noise." in shown and "Lost: Q0" in shown
    assert "is worse, beyond noise" in (folder / "comparison.html").read_text()
    assert len(list(folder.glob("*/summary.json"))) == 4


def test_no_model_is_evaluated_if_another_does_not_exist(tmp_path, answering_model, capsys):
    config = write_config(generating(tmp_path / "run", answering_model, data={"eval": QUESTIONS}))
    assert main(["eval", config, "--model", str(answering_model), "--model", str(tmp_path / "missing")]) == 2
    assert "missing" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_run_compares_its_end_with_its_start(tmp_path, answering_model):
    run = train(generating(tmp_path, answering_model, data={"eval": QUESTIONS}, train={"steps": 1}))
    (found,) = json.loads((run / "comparison.json").read_text())["comparisons"]
    assert (found["first"], found["second"], found["prompts"]) == ("Step 0", "Step 1", 12)
    assert "They score the same on every prompt" in (run / "train.log").read_text()
