"""How answers are written: what stands around them, their notation, and the reasoning before them."""

from decimal import Decimal
from itertools import product
from random import Random

import pytest

from tests.rewards.support import run, sample, scorer, scores, values

MARKERS = ["The answer is ", "Answer: ", "**Final Answer:** ", "**Answer**:\n\n", "### Final Answer\n", "#### Answer: "]
MARKERS += ["The final answer to the question is ", "So the answer would be ", "Answer:\n- ", "The answer is:\n> "]
LEADS = ["", "therefore ", "simply: "]
WRAPPERS = ["{}", "**{}**", "*{}*", "`{}`", "${}$", "\\( {} \\)", "__{}__"]
ENDINGS = ["", ".", ", which took 2 steps.", ".\n\nThis answer is consistent with line 4.", " — a fine result"]
ENDINGS += [
    ".\nThe answer is a multiple of 1.",
    ".\n\nTo check the answer: 6 + 2 = 8.",
    ". I hope the answer is clear.",
]


@pytest.fixture(scope="module")
def math():
    with scorer({"type": "math", "workers": 1, "time_limit": 600}) as opened:
        yield opened


def misjudged(opened, cases):
    scored = run(opened, [sample(text, label) for text, label, _ in cases])
    return [case for case, one in zip(cases, scored, strict=True) if one.value != case[2]]


@pytest.mark.parametrize(
    ("kind", "right", "wrong"), [("math", "23", "8"), ("gsm8k", "23", "8"), ("multiple_choice", "D", "A")]
)
def test_prose_and_markdown_around_a_stated_answer_change_nothing(math, kind, right, wrong):
    texts = [
        f"First 5, then 9.\n{marker}{lead}{wrapper.format(right)}{ending}"
        for marker, lead, wrapper, ending in product(MARKERS, LEADS, WRAPPERS, ENDINGS)
    ]
    cases = [(text, label, label == right) for text in texts for label in (right, wrong)]
    with scorer({"type": kind}) as opened:
        assert misjudged(math if kind == "math" else opened, cases)[:9] == []


SENTENCES = [
    ("Answer: Tom keeps 23 marbles.\nThat took 2 steps.", 1),
    ("Answer: The price of 4 pens is $23. It took 2 steps.", 1),
    ("Final answer: after 3 days he has **23** coins in 2 bags.", 1),
    ("The answer is that 23 remain. See line 2.", 1),
    ("The answer is 20 + 3 = 23, from line 2.", 1),
    ("The answer is 23 and I checked it 2 times.", 1),
    ("The answer is 23! It took 2 steps.", 1),
    ("The answer is 23!", 1),
    ("Answer: 23\n\nHere is how we got the answer:\n20 coins and 3 more.", 1),
    ("#### exactly 23\nThat took 2 steps.", 1),
    ("The answer is <b>23</b>:\n20 and 3.", 1),
    ("| Answer | 23 |\n| Steps | 2 |", 1),
    ("The answer is x^2 + y = 23", 0),
    ("#### 23x + y = 5", 0),
    ("<answer>He has 23 coins.</answer>", 1),
    ("#### 1. Add them\n20 + 3\n#### 2. Conclude\nThe answer is 23.", 1),
    ("The answer is 23. No, the answer is actually 24.", 0),
    ("The answer is 23. No. Final answer: he has 24 coins.", 0),
    ("The answer is not 23 but 24.", 0),
    ("The answer is less than 23, say 20.", 0),
    ("\\boxed{x + 2y = 23}", 0),
    ("\\boxed{x^2 = 23}", 0),
    ("\\boxed{n = 23}", 1),
    ("\\boxed{2.3e1}", 1),
    ("#### 2.3 \\times 10^{1}", 1),
    ("\\boxed{23e1}", 0),
    ("The area is \\boxed{23 \\text{ cm}^2}", 1),
]


def test_sentences_are_read_alike_by_both_checkers(math):
    cases = [
        (text, label, value)
        for text, value in SENTENCES
        for label in ("23", "23 (coins)", "2.3e1")[: 1 + 2 * ("!" not in text)]
    ]
    with scorer({"type": "gsm8k"}) as gsm8k:
        assert (misjudged(math, cases), misjudged(gsm8k, cases)) == ([], [])


def test_hedges_and_words(math):
    cases = [
        ("The answer is **5** or **6**.", "5", 0),
        ("The answer is 5, maybe 6.", "5", 0),
        ("The answer is 5. No, the answer is undefined.", "5", 0),
        ("The answer is 5!", "120", 1),
        ("The answer is 5 m.", "5", 1),
        ("\\boxed{5!}", "5", 0),
        ("Answer: north\nThe answer is consistent with 2 clues.", "\\text{north}", 1),
        ("The answer is 4. No, the answer is even, because 2 divides it.", "even", 1),
        ("Answer: Route 66", "Route 66", 1),
        ("The answer is therefore x^2 + 1 for all x.", "1+x^2", 1),
        ("<answer>(1, 2)</answer>", "(1,2)", 1),
    ]
    assert misjudged(math, cases) == []


def test_powers_of_ten_in_any_notation(math):
    random, cases = Random(0), []
    for _ in range(25):
        digits, power = f"{random.randint(1, 9)}.{random.randint(1, 99)}", random.randint(-30, 30)
        forms = ["{}e{}", "{}E{:+03d}", "{} \\times 10^{{{}}}", "{}\\cdot10^{{{}}}", "{} x 10^{}"]
        label = random.choice([*forms[:3], format(Decimal(f"{digits}e{power}"), "f")]).format(digits, power)
        for shift in 0, 1:
            cases.append((f"\\boxed{{{random.choice(forms).format(digits, power + shift)}}}", label, shift == 0))
    assert misjudged(math, cases) == []


PAIRS = {  # an answer and a label
    1: [
        ("\\frac{1}{2500}", "4e-04"),
        ("4 × 10⁻⁴", "4e-4"),
        ("(1e3, 2)", "(1000, 2)"),
        ("-1 + 3e", "3e-1"),
        ("0.3", "3e-1"),
        ("7e3 \\text{ J}", "7000"),
        ("9", "9 (toy cars)"),
        ("9", "9 (m)"),
        ("9 apples", "9"),
        ("9cm", "9 centimeters"),
        ("9", "9 m/s^2"),
        ("1200", "1,200 dollars"),
        ("\\text{9 square feet}", "9"),
        ("9\\,\\mathrm{m\\,s^{-1}}", "9"),
        ("\\frac{3}{4}", "3/4 (cup)"),
        ("9", "9元"),
        ("€9", "9"),
        ("9°C", "9"),
        ("3, 4", "3 (cats); 4 (dogs)"),
        ("2.5 \\text{ million}", "2500000"),
        ("2\\pi", "2\\pi cm"),
        ("f(2) = 9", "9"),
        ("a_{n+1} = 9", "9"),
        ("AB = 9", "9"),
        ("\\text{Total cost} = 9", "9"),
        ("x = 4 + 5 = 9", "9"),
        ("y = 3x - 1", "3x-1"),
        ("x = 1, x = 2", "1, 2"),
        ("(x, y) = (1, 2)", "(1,2)"),
        ("y^2 + x^2 = 9", "x^2+y^2=9"),
    ],
    0: [
        ("8e", "4e2"),
        ("e - 3", "1e-3"),
        ("9 km", "9 cm"),
        ("9 \\text{ hours}", "9 \\text{ minutes}"),
        ("9 May", "9 June"),
        ("9", "9 xy"),
        ("9", "9 abc"),
        ("9 squared", "9"),
        ("9 dozen", "9"),
        ("9", "9 (x+1)"),
        ("8", "9 (cars)"),
        ("x^2 + y^2 = 9", "9"),
        ("9", "x^2 + y^2 = 9"),
        ("x^2 + y^2 = 9", "x = 9"),
        ("x = 9", "x^2 + y^2 = 9"),
        ("3x = 9", "9"),
        ("xy = 9", "9"),
        ("0 = x - y", "x - y"),
        ("x + y = 1, x - y = 2", "1, 2"),
        ("x + y \\le 9", "9"),
    ],
}


def test_notation_units_and_equations(math):
    cases = [(f"\\boxed{{{answer}}}", label, value) for value, pairs in PAIRS.items() for answer, label in pairs]
    assert misjudged(math, cases) == []


@pytest.mark.parametrize(
    ("reward", "label", "answer"),
    [
        ({"type": "math"}, "12", "\\boxed{12}"),
        ({"type": "gsm8k"}, "12", "#### 12"),
        ({"type": "multiple_choice"}, "B", "The answer is B."),
        ({"type": "exact_match"}, "12", "<answer>12</answer>"),
        ({"type": "countdown"}, '{"nums": [3, 4], "target": 12}', "<answer>3 * 4</answer>"),
        ({"type": "regex", "pattern": r"= (?P<answer>\d+)"}, "12", "x = 12"),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_only_what_follows_the_reasoning_is_an_answer(reward, label, answer):
    rests = {
        f"Perhaps {answer}\nBut wait": 0,
        f"Perhaps {answer}\n</think>I give up.": 0,
        f"Hm.</think>\n{answer}": 1,
        f"Hm. <answer>{answer.removeprefix('<answer>').removesuffix('</answer>')}</answer>": 1,
    }
    samples = []
    for rest in rests:
        samples += [sample("<think>" + rest, label), sample(rest, label, prompt="Q<think>", prefill="<think>")]
        samples += [sample(rest, label, prompt="Q<|assistant|><think>\n")]
        samples += [sample("<reasoning>" + rest.replace("think", "reasoning"), label)]
    assert values(scores(reward, samples)) == [value for value in rests.values() for _ in range(4)]


def test_a_conclusion_may_confirm_the_box_in_the_reasoning(math):
    cases = [(f"<think>\\boxed{{12}}</think>So there are {count} eggs.", "12", count == 12) for count in (12, 112, 13)]
    assert misjudged(math, cases) == []
