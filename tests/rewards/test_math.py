import json
import time
from fractions import Fraction
from random import Random

import psutil
import pytest

from paddle_rl.errors import UserError
from paddle_rl.rewards.math_extraction import final_answer
from tests.rewards.support import run, sample, scorer
from tests.rewards.test_rules import HOSTILE_PIECES

TOWER = "\\boxed{9^{9^{9^{9}}}}"


@pytest.fixture(scope="module")
def check():
    with scorer({"type": "math", "workers": 1, "time_limit": 20}) as opened:
        yield lambda pairs: [one.correct for one in run(opened, [sample(text, label) for text, label in pairs])]


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("So the answer is __**12 apples** in all.", "12"),
        ("Answer: 3 million", "3 million"),
        ("The answer is 5 or 6.", "5 or 6"),
        ("The answer is $5$ or $6$.", "5, 6"),
        ("The final answer is:\n\\[ x^2 + 1. \\]\nDone 4", "x^2 + 1"),
        ("The answer is $5 and she had $9.", "$5"),
        ("$\\boxed{1}$ and $\\boxed{2}$", "1, 2"),
        ("\\boxed{1} is wrong, so \\boxed{2}", "2"),
        ("\\boxed{14}. No: the answer is 13.", "13"),
        ("\\boxed{14}. This answer is consistent with 2.", "14"),
        ("\\boxed{14}\n#### 2. Check the result", "14"),
        ("\\boxed{3} <answer> 1/2 </answer>", "1/2"),
        ("$\\boxed 9$", "9"),
        ("所以答案是 42。", "42"),
        ("It takes 12 steps and \\boxed{1", None),
    ],
)
def test_the_final_answer_is_found(text, expected):
    assert final_answer(text) == expected


EQUAL = [
    ("0.333333", r"\frac13"),
    ("-2 1/2", "-2.5"),
    ("2½", r"\dfrac{5}{2}"),
    ("2*sqrt(3)", r"\sqrt{12}"),
    ("√12", r"2\sqrt3"),
    ("x² − 1", "(x-1)(x+1)"),
    ("x**2", "x^2"),
    ("yx", "xy"),
    (r"\sin^2 x + \cos^2 x - 1", "0"),
    (r"(1+\sqrt{2})^2 - 3 - 2\sqrt{2}", "0"),
    (r"1 + \sqrt{2}, 1 - \sqrt{2}", r"1 \pm \sqrt{2}"),
    (r"\frac{\cos x}{\sin x}", r"\cot x"),
    (r"\frac{2}{1-i}", "1+i"),
    ("[-2, 7]", r"x \in [-2,7]"),
    (r"(9,36) \cup (0,9)", r"(0,9) \cup (9,36)"),
    ("-5, 5", r"\pm 5"),
    (r"1 \text{ or } -2", "-2,1"),
    ("x = 5", "5"),
    ("5", "x=5"),
    ("2x - y + 3 = 0", "y = 2x + 3"),
    ("x > 2", r"(2,\infty)"),
    ("10,080", r"10,\!080"),
    ("1,000.0", "1000"),
    ("45", r"45^\circ"),
    (r"25\%", "0.25"),
    ("25", r"25\%"),
    (r"7 \text{ m/s}^2", "7"),
    (r"2\mathrm{i}", "2i"),
    ("04:30 PM", r"4:30\text{ p.m.}"),
    ("2:4", "1:2"),
    ("52", "52_8"),
    ("East", r"\text{east}"),
    (r"\textbf{(B)}", "B"),
    (r"6.72 \times 10^{-5}", ".0000672"),
    (r"\begin{pmatrix} 0.2 \\ -3 \end{pmatrix}", r"\begin{pmatrix} 1/5 \\ -3 \end{pmatrix}"),
    ("0.5", "So it is $\\boxed{\\frac12}$."),
    ("18.0", "9 * 2 = 18\n#### 18"),
]
UNEQUAL = [
    ("0.33", r"\frac13"),
    (".0000671", ".0000672"),
    (r"\frac{x}{2^{90}}", r"\frac{x}{2^{91}}"),
    (r"(1, 2^{-90})", r"(1, 2^{-91})"),
    ("0", "10^{-30}"),
    ("0.0", "10^{-30}"),
    ("1000001", "1000000.5"),
    ("(2,1)", "(1,2)"),
    ("(1,2]", "(1,2)"),
    ("5, 6", "5"),
    ("3", r"3 \pm 2"),
    (r"5\sqrt(2)", "5"),
    (r"5 \unknown{2}", "5"),
    ("5 +", "5"),
    ("5 m", "5"),
    (r"5 \text{ million}", "5"),
    ("2:15", "4:30"),
    ("4:30 am", "4:30 pm"),
    ("52_9", "52_8"),
    ("seat", r"\text{east}"),
    ("x + y = 0", "x - y = 0"),
    ("y = 5", "x = 5"),
    (r"\frac{1}{0}", "1"),
]


def test_equal_and_unequal_answers(check):
    verdicts = check((f"\\boxed{{{answer}}}", label) for answer, label in EQUAL + UNEQUAL)
    assert [pair for pair, verdict in zip(EQUAL + UNEQUAL, verdicts, strict=True) if verdict != (pair in EQUAL)] == []


def test_fractions_of_any_size_compare_exactly(check):
    random = Random(0)
    pairs, expected = [], []
    for _ in range(40):
        scale, factor = 10 ** random.randint(0, 40), random.randint(2, 9)
        top, bottom = random.randint(1, 99), random.randint(1, 99) * scale
        other = bottom + random.choice([0, 1, scale])
        pairs.append((f"The answer is {top * factor}/{other * factor}.", rf"\frac{{{top}}}{{{bottom}}}"))
        expected.append(Fraction(top, bottom) == Fraction(top, other))
    assert check(pairs) == expected


def test_the_reported_kinds_of_mistake(check, public_data):
    cases = read_lines(public_data / "answer_cases.jsonl")
    assert check((case["response"], case["gold"]) for case in cases) == [case["correct"] for case in cases]


def test_math500_solutions_fit_their_own_answers_and_no_others(check, public_data):
    rows = read_lines(public_data / "math500/test.jsonl")
    assert check((row["solution"], row["answer"]) for row in rows) == [True] * 500
    pairs = [(row, rows[index - 1]) for index, row in enumerate(rows)]
    pairs = [(row, other) for row, other in pairs if row["answer"].removeprefix("x=") != other["answer"]]
    assert check((row["solution"], other["answer"]) for row, other in pairs) == [False] * len(pairs)


def test_any_text_is_judged_and_none_is_run(check, tmp_path):
    random = Random(0)
    texts = ["\\boxed{" + "{" * 2**19 + "}" * 2**19 + "}"]
    texts += ["answer is " + piece * (20_000 // len(piece)) for piece in HOSTILE_PIECES]
    texts += ["\\boxed{" + "".join(random.choices(HOSTILE_PIECES, k=5)) + "}" for _ in range(100)]
    code = f"open('{tmp_path}/ran','w')"
    texts += [
        f"\\boxed{{{form % code}}}" for form in ("%s", "\\text{%s}", "\\{\\text{%s}, 1\\}", "\\operatorname{%s}(1)")
    ]
    assert check((text, "\\frac{7}{9}") for text in texts) == [False] * len(texts)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("limit", "text"),
    [({"time_limit": 2}, TOWER), ({"memory_limit_mb": 16, "time_limit": 600}, "\\boxed{2^{2^{40}}}")],
    ids=["time", "memory"],
)
def test_a_costly_answer_is_wrong_and_those_behind_it_are_not(limit, text):
    with scorer({"type": "math", "workers": 1, **limit}) as opened:
        costly, queued = run(opened, [sample(text, "0.5"), sample("\\boxed{1/2}", "0.5")])
    assert (costly.value, costly.metrics["math/too_costly"]) == (0, 1)
    assert (queued.value, queued.metrics["math/too_costly"]) == (1, 0)


def test_a_worker_that_is_killed_leaves_its_sample_unscored():
    others = set(psutil.Process().children())
    with scorer({"type": "math", "workers": 1, "time_limit": 60}) as opened:
        opened.probe([sample("", "0.5").prompt])
        (worker,) = set(psutil.Process().children()) - others
        idle = worker.cpu_times().user
        future = opened.submit([sample(TOWER, "0.5")])
        while worker.cpu_times().user < idle + 0.1:
            time.sleep(0.02)
        worker.kill()
        verdict = future.result(600)[0]["math"]
    assert verdict.value is None
    assert "died" in verdict.error


def test_a_broken_installation_is_not_mistaken_for_wrong_answers(tmp_path, monkeypatch):
    (tmp_path / "math_verify").mkdir()
    (tmp_path / "math_verify/__init__.py").write_text("def verify(*a, **k): return False")
    (tmp_path / "math_verify/grader.py").write_text("should_treat_as_complex = bool")
    monkeypatch.syspath_prepend(tmp_path)
    with scorer({"type": "math"}) as opened, pytest.raises(UserError, match="known answers"):
        opened.probe([sample("", "0.5").prompt])
