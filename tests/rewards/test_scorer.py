import json
import subprocess
import sys
import threading
from dataclasses import asdict

import numpy as np
import pytest
from pydantic import ValidationError

from paddle_rl.config.rewards import ScoringConfig, reward_identity, reward_names
from paddle_rl.errors import RunStopped, UserError
from paddle_rl.records import Verdict
from paddle_rl.rewards import summarise
from tests.rewards.support import ROOT, parse, run, sample, score, scorer, scores, values


def as_number(solution_str):
    return float(solution_str)


NUMBER = {"type": "python", "function": as_number}


def samples_of(*texts):
    return [sample(str(text)) for text in texts]


def test_the_sum_is_weighted_and_format_is_reported_apart_from_accuracy():
    rewards = [{"type": "gsm8k", "weight": 2}, {"type": "length", "target": 0, "weight": 0.1, "name": "short"}]
    scored = scores(rewards, [sample("#### 7", "7"), sample("7", "7"), sample("8", "7"), sample("7")])
    assert values(scored) == pytest.approx([1.4, 1.9, -0.1, None])
    assert summarise(scored, "eval") == pytest.approx(
        {
            "eval/mean": np.mean([1.4, 1.9, -0.1]),
            "eval/std": np.std([1.4, 1.9, -0.1]),
            "eval/unscored": 1,
            "eval/accuracy": 2 / 3,
            "eval/format_rate": 1 / 3,
            "eval/parts/gsm8k": 2 / 3,
            "eval/parts/short": -8 / 3,
        }
    )
    assert summarise(scored[3:], "reward") == {"reward/unscored": 1}


def test_a_threshold_gives_a_number_an_accuracy():
    assert [one.correct for one in scores({**NUMBER, "correct_at": 3, "weight": 9}, samples_of(3, 2.9))] == [
        True,
        False,
    ]
    assert "reward/accuracy" not in summarise(scores(NUMBER, samples_of(3)), "reward")


def test_a_reward_applies_only_to_its_rows():
    rewards = [
        {"type": "gsm8k", "only": {"info.source": ["a", "b"]}},
        {"type": "length", "target": 0, "only": {"level": 3}},
    ]
    rows = [({"info": {"source": "b"}}, None), ({"Info": {"source": "a"}}, "3"), ({}, "3"), ({"info": 1}, "2")]
    scored = scores(rewards, [sample("777", "777", columns=columns, level=level) for columns, level in rows])
    assert values(scored) == [1, -2, -3, None]
    assert "no reward applies" in scored[3].error
    with scorer(*rewards) as opened, pytest.raises(UserError, match="'only'"):
        opened.probe([sample("x").prompt])


def test_a_failed_gate_withholds_gains_but_not_losses_or_accuracy():
    rewards = [{"type": "gsm8k", "weight": 0.9}, {"type": "think_answer", "weight": 0.1, "gate": True}]
    texts = ["<think>x</think><answer>$1,200 total</answer>", "<think>x</think><answer>3</answer>", "1200"]
    scored = scores(rewards, [sample(text, "1200") for text in texts])
    assert [(one.value, one.correct) for one in scored] == [(1.0, True), (0.1, False), (0.0, True)]
    assert score([*rewards, {"type": "length", "target": 0}], "1200", "1200").value == -4
    assert score([rewards[0], {**rewards[1], "gate": False}], "1200", "1200").value == 0.9


def test_one_broken_reward_leaves_the_sample_unscored():
    scored = scores([{"type": "length", "target": 0}, NUMBER], samples_of(5, "five", "nan", "inf"))
    assert values(scored) == [4, None, None, None]
    assert scored[1].training_value is None
    assert "reward 'as_number': ValueError" in scored[1].error
    assert "test_scorer.py, line" in scored[1].error


def test_causes_are_shown_and_the_run_stops_only_past_the_bound(caplog):
    with scorer(NUMBER, max_unscored=0.25) as opened:
        opened.check_unscored(run(opened, samples_of(1, 2)))
        assert not caplog.text
        opened.check_unscored(run(opened, samples_of(1, 2, 3, "x")))
        assert "1 of 4" in caplog.text
        assert "ValueError" in caplog.text
        with pytest.raises(RunStopped, match=r"(?s)1 of 3.*as_number"):
            opened.check_unscored(run(opened, samples_of(1, 2, "x")))


def test_the_bound_on_unscored_samples_is_for_all_draws_of_a_step():
    with scorer(NUMBER, max_unscored=0.25) as opened:
        first, redrawn = run(opened, samples_of(1, 2, 3, 4)), run(opened, samples_of("x"))
        for draw in first, redrawn:
            opened.check_unscored(draw, training=True)
        with pytest.raises(RunStopped, match="2 of 6"):
            opened.check_unscored(redrawn, training=True)
        opened.begin_step()
        with pytest.raises(RunStopped, match="1 of 1"):
            opened.check_unscored(redrawn, training=True)


def test_penalties_and_clipping_apply_in_training_only():
    samples = [sample("1", tokens=6), sample("1", tokens=7), sample("1", tokens=10, finish="length"), sample("9")]
    with scorer(NUMBER, overlong_buffer=4, overlong_penalty=2, missing_eos_penalty=5, clip=3) as opened:
        trained, evaluated = run(opened, samples), run(opened, samples, training=False)
    assert values(trained) == [1, 0.5, -6, 9]
    assert [one.training_value for one in trained] == [1, 0.5, -3, 3]
    assert trained[2].parts == {"as_number": 1, "overlong_penalty": -2, "missing_eos_penalty": -5}
    assert values(evaluated) == [1, 1, 1, 9]
    with pytest.raises(UserError, match="overlong_buffer"):
        scorer(NUMBER, overlong_buffer=11)


def test_normalisation_runs_over_all_steps_and_resumes():
    first, second = [1.0, 2.0, 6.0], [10.0, -4.0]
    with scorer(NUMBER, normalize=True) as opened, scorer(NUMBER, normalize=True) as resumed:
        run(opened, samples_of(*first))
        run(opened, samples_of(100), training=False)
        run(opened, samples_of(100, "a step that will be abandoned"))
        resumed.restore(json.loads(json.dumps(opened.state())))
        scored = run(resumed, samples_of(*second))
        again = samples_of(10)
        later_draw = resumed.normalise(resumed.combine(again, resumed.submit(again).result(), {}, training=True))
    expected = (np.array(second) - np.mean(first + second)) / np.std(first + second)
    assert [one.training_value for one in scored] == pytest.approx(expected)
    assert values(scored) == second
    assert later_draw[0].training_value == scored[0].training_value


def test_model_scores_join_verdicts_that_have_crossed_ranks():
    samples = [sample("1", "1", level="a"), sample("1", "1", level="b"), sample("1", "1", level="a")]
    model = {"type": "model", "path": "x", "weight": 2, "only": {"level": "a"}}
    with scorer({"type": "gsm8k"}, model) as opened:
        sent = json.dumps([{name: asdict(one) for name, one in row.items()} for row in opened.submit(samples).result()])
        verdicts = [{name: Verdict(**fields) for name, fields in row.items()} for row in json.loads(sent)]
        model_scores = opened.model_scores(samples, lambda reward, own: [3.0, float("nan")])
        scored = opened.combine(samples, verdicts, model_scores, training=True)
    assert values(scored) == [7, 1, None]


def test_submitting_does_not_wait_for_the_reward():
    release = threading.Event()
    with scorer({"type": "python", "function": lambda completions: [release.wait(600)]}) as opened:
        future = opened.submit(samples_of(1))
        assert not future.done()
        release.set()
        assert future.result(600)[0]["python"].value == 1


def test_names_are_unique():
    def names(*rewards):
        return reward_names([parse(reward) for reward in rewards])

    math = {"type": "math"}
    assert names(math, math, {"type": "python", "function": "a/b.py:judge"}) == ["math", "math_2", "judge"]
    assert names(math, {"type": "gsm8k", "name": "math"}) == ["math_2", "math"]
    with pytest.raises(ValueError, match="'a' is taken"):
        names({**math, "name": "a"}, {**math, "name": "a"})


def test_identity_holds_only_what_decides_scores():
    def identity(**changes):
        return reward_identity(parse({"type": "server", "url": "http://127.0.0.1:1", **changes}))

    assert identity() == identity(url=["http://127.0.0.1:2"], timeout=1, retries=0, batch_size=1, name="x")
    assert identity() != identity(weight=2)
    assert identity() != identity(special_tokens=False)
    assert reward_identity(parse(NUMBER))["function"] == f"{__name__}:as_number"


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"type": "server", "url": "127.0.0.1:8731"}, "not an HTTP address"),
        ({"type": "server", "url": []}, "not an HTTP address"),
        ({"type": "server", "url": "http://127.0.0.1:port"}, "Port"),
        ({"type": "server", "url": "http://me:secret@127.0.0.1"}, "token_env"),
        ({"type": "regex", "pattern": "("}, "not a regular expression"),
        ({"type": "synthesis", "min_words": 300}, "min_words"),
        ({"type": "judge", "url": "http://127.0.0.1", "model": "m", "rubric": "synthesis", "bonus": 1}, "no effect"),
    ],
)
def test_impossible_settings_are_refused(reward, message):
    with pytest.raises(ValidationError, match=message):
        parse(reward)


def test_a_penalty_without_its_buffer_is_refused():
    with pytest.raises(ValidationError, match="no effect"):
        ScoringConfig(overlong_penalty=2)


def test_a_function_that_hangs_does_not_keep_the_program_alive():
    program = """
import time
from tests.rewards.support import score
print(score({"type": "python", "function": lambda completions: time.sleep(600), "timeout": 0.1}, "x").error)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert (result.stdout, result.stderr) == ("reward 'python': no result within 0.1 s\n", "")


def test_scores_too_large_to_train_on_are_unscored_and_huge_metrics_have_a_mean():
    def with_metric(solution_str):
        return {"score": float(solution_str), "size": 1.5e308}

    scored = scores({"type": "python", "function": with_metric}, samples_of(1.7e308, -1e40, 1e9, 3e9))
    assert values(scored) == [None, None, 1e9, 3e9]
    assert summarise(scored, "r")["r/metrics/with_metric/size"] == 1.5e308


@pytest.mark.parametrize("place", [0, 1])
def test_an_outlier_does_not_outlast_its_step(caplog, place):
    steps = [[0.0, 1.0, 3.0], [2.0, 0.5, 1.0], [1.0, 4.0, 0.0]]
    with scorer(NUMBER, normalize=True) as opened:
        scored = [run(opened, samples_of(*step, *[-5e10] * (number == place))) for number, step in enumerate(steps)]
    assert [one.training_value for one in scored[2]] == pytest.approx((steps[2] - np.mean(steps)) / np.std(steps))
    assert max(abs(one.training_value) for one in scored[place]) < 3
    assert "-5e+10" in caplog.text


def test_a_limit_may_be_as_good_as_none(tmp_path):
    (tmp_path / "mine.py").write_text("def f(solution_str): return 1")
    rewards = [{"type": "python", "function": f"{tmp_path}/mine.py:f", "timeout": 1e300, "workers": n} for n in (0, 1)]
    assert score([*rewards, {"type": "regex", "pattern": "x", "time_limit": 1e300}], "x").value == 3
