import json
from random import Random

import pytest

from paddle_rl.errors import UserError
from paddle_rl.rewards.build import RULES
from paddle_rl.rewards.extraction import last_box
from tests.rewards.support import sample, score, scorer, scores, values


@pytest.mark.parametrize(
    ("text", "label", "correct", "marked"),
    [
        ("#### $1,200.00", "She has 3 + 4 = <<3+4=7>>7.\n#### 1,200", True, True),
        ("####18.", "18", True, True),
        ("#### 85\n" + "That agrees with 12 estimates. " * 100, "85", True, True),
        ("#### 3\nNo, wait.\n#### **4**", "4", True, True),
        ("#### 1. Count them\nSo \\boxed{\\$1{,}200} in 3 days", "The answer is: 1200", True, True),
        ("<answer>3 + 4 = 7 apples</answer> 9", "7", True, True),
        ("7 <answer>no idea</answer>", "7", False, True),
        ("#### -$5", "-5", True, True),
        ("#### −5", "5", False, True),
        ("#### \\boxed{\\frac{1}{2}}", ".5", True, True),
        ("12 - 5 = 7", "7", True, False),
        ("7 is 12-5", "5", True, False),
        ("7 is 12 - 5", "7", False, False),
        ("It is 1/2", "2", False, False),
        ("3,4,5", "5", True, False),
        ("18.5", "18", False, False),
        ("答案是18个", "18", True, False),
        ("1" + "0" * 5000 + "18", "18", False, False),
        ("1/0", "0", False, False),
        ("", "0", False, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_gsm8k(text, label, correct, marked):
    scored = score({"type": "gsm8k"}, text, label)
    assert (scored.value, scored.correct, scored.well_formed) == (correct, correct, marked)


def test_strict_gsm8k_demands_its_marker():
    samples = [sample(text, "7") for text in ("A: 7 or so, not 8", "#### 7", "\\boxed{7}", "7")]
    assert values(scores({"type": "gsm8k", "strict": True, "marker": "A:"}, samples)) == [1, 0, 0, 0]


def test_gsm8k_reads_any_way_of_writing_a_number():
    random = Random(0)
    samples, expected = [], []
    for _ in range(300):
        cents = random.randint(-(10 ** random.randint(1, 10)), 10 ** random.randint(1, 10))
        written = "-" * (cents < 0) + random.choice(["{:,.2f}", "${:.3f}", "{:.2f}.", "{:,.2f} eggs"]).format(
            abs(cents) / 100
        )
        expected.append(random.random() < 0.5)
        label = f"{(cents + (not expected[-1])) / 100:.2f}"
        samples.append(sample(random.choice(["3 + 4 = ", "#### ", "1,000 so\n####"]) + written, label))
    assert values(scores({"type": "gsm8k"}, samples)) == expected


def test_gsm8k_agrees_with_published_labels(public_data):
    samples, labels = [], []
    for line in (public_data / "gsm8k_model_solutions.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        for solution in (cell for cell in row.values() if isinstance(cell, dict)):
            samples.append(sample(solution["solution"], row["ground_truth"]))
            labels.append(solution["is_correct"])
    assert len(labels) == 5276
    assert [one.correct for one in scores({"type": "gsm8k", "marker": "A:"}, samples)] == labels


@pytest.mark.parametrize(
    ("kind", "label", "message"),
    [
        ("gsm8k", None, "no label"),
        ("gsm8k", "3 and then 4", "not one number"),
        ("math", " ", "no label"),
        ("math", "We add them up and so on. " * 5, "prose"),
        ("exact_match", None, "no label"),
        ("multiple_choice", "3", "letter"),
        ("knights_knaves", "7", "Ada is a knight"),
        ("countdown", "7", "no 'numbers'"),
        ("countdown", '{"nums": "a", "target": 1}', "not a list"),
        ("blocksworld", '{"init": "a mess", "goal": "tidy"}', "not a fact"),
    ],
)
def test_a_bad_label_is_refused_and_never_a_wrong_answer(kind, label, message):
    assert score({"type": kind}, "7", label).value is None
    with scorer({"type": kind}) as opened, pytest.raises(UserError, match=f"'{kind}'.*{message}"):
        opened.probe([sample("", label).prompt])


NEAT = "<reasoning>\nx\n</reasoning>\n<answer>\n42\n</answer>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (NEAT + "\n", [1, 0.5, 0.5, 0.5, 0.5, 1]),
        (NEAT.replace("x", "x\n\ny") + "\n", [1, 0.5, 0.5, 0.5, 0.5, 1]),
        (NEAT, [1, 0.5, 0, 0.5, 0.453, 1]),
        (NEAT + "\nbye", [1, 0.5, 0, 0.5, 0.494, 0]),
        ("<reasoning>x</reasoning> <answer>-3</answer>", [0, 0, 0, 0.5, 0, 1]),
        ("<reasoning> </reasoning><answer>42</answer>", [1, 0.5, 0, 0.5, 0, 0]),
        ("<reasoning>x</reasoning>so<answer>42</answer>", [1, 0.5, 0, 0, 0, 0]),
        ("<answer>²</answer><reasoning>x</reasoning>", [0, 0, 0, 0, 0, 0]),
        ("<reasoning>x</reasoning><answer>1</answer><answer>42</answer>", [1, 0.5, 0, 0.5, 0, 0]),
    ],
)
def test_the_format_family_works_together_wherever_the_reasoning_is_opened(text, expected):
    rewards = [{"type": "exact_match"}, {"type": "integer_answer"}] + [
        {"type": kind, "tag": "reasoning"} for kind in ("strict_format", "soft_format", "tag_count", "think_answer")
    ]
    samples = [sample(text, "42"), sample(text, "42", content=[{"role": "user", "content": "Q"}])]
    if (rest := text.removeprefix("<reasoning>")) != text:
        samples += [sample(rest, "42", prompt="Q<reasoning>", prefill=prefill) for prefill in ("<reasoning>", "")]
    for scored in scores(rewards, samples):
        assert list(scored.parts.values()) == pytest.approx(expected)


@pytest.mark.parametrize(("unit", "expected"), [("characters", -5), ("words", -15), ("tokens", -17)])
def test_length(unit, expected):
    assert score({"type": "length", "target": 20, "unit": unit}, "word " * 5).value == expected


def test_synthesis_counts_words():
    samples = [sample("word " * count) for count in (49, 50, 200, 201, 220, 221)]
    samples += [sample("Title: " + "word " * count) for count in (99, 9)]
    assert values(scores({"type": "synthesis"}, samples)) == [-1.5, 2, 2, -0.5, -0.5, -1, -2, -1.5]
    scored = score({"type": "synthesis", "min_words": 4, "max_words": 4}, "Ions glow (1). Traps help (3, 5).")
    assert (scored.value, scored.metrics["synthesis/words"]) == (2, 4)


def test_synthesis_tells_a_paper_from_prose():
    papers = ["RESULTS: x", "future directions", "Lee (2019)", "https://x", "doi:10", "by Smith, J.", "(1: a; 2: b)"]
    papers += ["see (1) [x]", "see (1) Smith et al., x", "see (1) ions; (2) traps", "x\n(1) ions"]
    prose = ["Ions (1) glow; traps (1-3) help.", "The results show more (3, 5)."]
    scored = scores({"type": "synthesis", "min_words": 0}, [sample(text) for text in papers + prose])
    assert values(scored) == [-2] * len(papers) + [2] * len(prose)


def test_multiple_choice():
    right = ["C", "<answer> (C) </answer>", "C) 36", "A is out. The answer is **C**.", "$\\boxed{\\text{C}}$"]
    right += ["Answer: C\nA) is too small", "<think>B?</think>C.", "The answer is C because 3 < 4"]
    wrong = ["c", "B", "Cats", "C or D", "C) 1\nD) 2", "The answer is (C) or (D)", "\\boxed{C} no, \\boxed{B}", ""]
    scored = scores({"type": "multiple_choice"}, [sample(text, "c") for text in right + wrong])
    assert values(scored) == [1] * len(right) + [0] * len(wrong)


def test_exact_match():
    samples = [sample(text, "Café 007") for text in (" Cafe\u0301\n007 ", "<answer>café 007</answer>", "Café 7")]
    assert values(scores({"type": "exact_match"}, samples)) == [1, 0, 0]
    assert values(scores({"type": "exact_match", "ignore_case": True}, samples)) == [1, 1, 0]


def test_regex():
    samples = [sample(text, "b") for text in ("[a] [b]", "[b] [a]", "b")]
    found = scores({"type": "regex", "pattern": r"\[\w\]"}, samples)
    compared = scores({"type": "regex", "pattern": r"\[(?P<answer>\w)\]"}, samples)
    assert [(one.value, one.correct) for one in found] == [(1, None), (1, None), (0, None)]
    assert [(one.correct, one.well_formed) for one in compared] == [(True, True), (False, True), (False, False)]


def test_a_pattern_that_backtracks_for_ever_is_cut_off():
    reward = {"type": "regex", "pattern": "^(a+)+$", "time_limit": 0.1}
    assert values(scores(reward, [sample("a" * 100 + "b"), sample("aaa")])) == [0, 1]


def test_the_last_box_is_found_whatever_surrounds_it():
    random = Random(0)

    def balanced(depth):
        pieces = ["x", "\\{", "\\}", "\\\\", "\\frac", " 1"] + (["{" + balanced(depth - 1) + "}"] * 3 if depth else [])
        return "".join(random.choices(pieces, k=random.randint(1, 4))) + "y"

    for _ in range(300):
        body = balanced(3)
        before, after = ("".join(random.choices(["{", "}", "a ", *more], k=6)) for more in (["\\boxed{0}"], []))
        assert last_box(f"{before}\\boxed{{{body}}}{after} \\boxed{{ }}").text == body.strip()


HOSTILE_PIECES = ["{", "}", "\\boxed{", "\\boxed ", "<answer>", "</answer>", "<think>", "</think>", "####", "(", ")"]
HOSTILE_PIECES += ["1", "1,", "1.", "1/", " ", "\n", "-", "$", "\\", "answer is ", "(1) ", "(1: ", "Aa", "knight ", "٣"]
HOSTILE_PIECES += ["\u0301\u0316", "\ud800", "\x00", "²", "pick up a\n", "*"]
HOSTILE_PIECES += ["1e999 ", "Answer: she ", "#### 1+", "=1 x 10^", "\\( ", "a("]
LABELS = {
    "knights_knaves": "Ada is a knight",
    "multiple_choice": "Z",
    "countdown": '{"nums": [1, 1], "target": 77}',
    "blocksworld": '{"init": "a is on the table", "goal": "the hand is holding a"}',
}


@pytest.mark.parametrize("size", [20_000, pytest.param(2**20, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("kind", RULES)
def test_every_rule_scores_any_text(kind, size):
    random = Random(0)
    texts = [piece * (size // len(piece)) for piece in HOSTILE_PIECES]
    texts += ["<think>x</think><answer>\\boxed{" + text + "}</answer>" for text in texts]
    texts += ["".join(random.choices(HOSTILE_PIECES, k=random.randint(0, 12))) for _ in range(300)]
    reward = {"type": kind, "target": 1} if kind == "length" else {"type": kind}
    scored = scores(reward, [sample(text, LABELS.get(kind, "77")) for text in texts])
    assert [one.error for one in scored if one.error] == []
