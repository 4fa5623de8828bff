import json
import re

import pytest

from paddle_rl.errors import UserError
from paddle_rl.rewards.judge import SYNTHESIS_RUBRIC
from tests.rewards.servers import Server
from tests.rewards.support import run, sample, score, scorer, scores, values


def completion(content):
    message = {"role": "assistant", "content": content}
    return {"choices": [{"message": message}], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}


def material(body):
    return json.loads(body["messages"][1]["content"])


def judge(server, **settings):
    rubric = {"Kind": "Is it kind?"}
    return {"type": "judge", "url": server.url + "/v1", "model": "m", "rubric": rubric, "backoff": 0, **settings}


def test_the_nine_criteria_give_the_published_rewards():
    def digits_as_ratings(body):
        pairs = zip(SYNTHESIS_RUBRIC, material(body)["response"], strict=True)
        return completion(json.dumps({name: {"rationale": "so", "rating": int(digit)} for name, digit in pairs}))

    samples = [sample(text) for text in ("555555555", "555555554", "555555544", "333333333", "111111111")]
    with Server(digits_as_ratings) as server:
        with_bonus = scores(judge(server, rubric="synthesis", bonus_at=-0.125), samples)
        without = scores(judge(server, rubric="synthesis"), samples[:2])
    assert values(with_bonus) == pytest.approx([4, 4, -2 / 9, -2, -4])
    assert values(without) == pytest.approx([0, -1 / 9])
    assert with_bonus[1].metrics["judge/conciseness"] == 4


@pytest.mark.parametrize(
    "judgement",
    [
        "{'kind': 5}",
        "dict(kind=5)",
        "{}",
        "[5]",
        '{"kind": 5} or {"kind": 1}',
        '<think>{"kind": 5}',
        None,
        "[" * 100_000,
    ]
    + [f'{{"kind": {rating}}}' for rating in ("6", "0", "4.5", '"5/10"', '"4 or 5"', "true", "NaN", "[5]")],
    ids=lambda judgement: str(judgement)[:20],
)
def test_a_bad_judgement_is_retried_a_bounded_number_of_times_and_never_scored(judgement):
    with Server(lambda body: completion(judgement)) as server:
        scored = score(judge(server, retries=2), "Hello")
    assert scored.value is None
    assert server.url in scored.error
    assert len(server.requests) == 3


def test_every_judgement_is_logged_with_its_tokens(tmp_path):
    judgements = iter(["hm", '```json\n{"kind": 3}\n```'])
    with Server(lambda body: completion(next(judgements))) as server:
        (scored,) = scores(judge(server), [sample("你好")], log_dir=tmp_path)
    failed, rated = map(json.loads, (tmp_path / "judgements-judge.jsonl").read_bytes().splitlines())
    assert (failed["judgement"], failed["prompt_tokens"]) == ("hm", 100)
    assert (rated["response"], rated["ratings"], rated["reward"]) == ("你好", {"Kind": 3}, -2)
    assert scored.metrics == {"judge/Kind": 3, "judge/prompt_tokens": 200, "judge/completion_tokens": 20}


def test_the_request_follows_the_settings():
    with Server(lambda body: completion('{"Kind": 7}')) as server:
        changes = {"temperature": None, "max_tokens": 50}
        reward = judge(server, scale=10, show_label=True, request=changes, bonus_at=-3, bonus=9)
        assert score(reward, 'say "5"', "hi").value == 9
        score(judge(server, url=server.url + "/v1/chat/completions", retries=0), "x", "hi")
    changed, default = (request["body"] for request in server.requests)
    assert {request["path"] for request in server.requests} == {"/v1/chat/completions"}
    assert material(changed) == {"task": "Q?", "response": 'say "5"', "reference_answer": "hi"}
    assert "Kind: Is it kind?" in changed["messages"][0]["content"]
    assert (changed["model"], changed["max_tokens"], "temperature" in changed) == ("m", 50, False)
    assert (default["temperature"], "reference_answer" in material(default)) == (0, False)


def test_the_probe_refuses_an_endpoint_that_is_no_chat_model():
    with (
        Server(lambda body: {"score": [1]}) as server,
        scorer(judge(server, retries=0)) as opened,
        pytest.raises(UserError, match="not a chat completion"),
    ):
        opened.probe([sample("x").prompt])


RATED = '{"kind": {"rationale": "It closes its </think> tag {politely}.", "rating": %s}}'


def test_ratings_are_read_however_they_are_wrapped_or_spelled():
    judgements = [RATED % rating for rating in ('"2"', '" 2.0 "', '"2/5"', '"2 out of 5"', '"Two"', '"2 (poor)"')]
    draft, final = RATED % 5, RATED % 2
    judgements += [f"<think>Perhaps {draft}?</think>\n\n{final}", f"Perhaps {draft}?\n</think>\n```json\n{final}\n```"]
    judgements += [f"Here it is:\n```JSON\n{final}\n```\nThanks.", '{"Kind": {"Score": 2}}']
    judgements += [[{"type": "thinking", "thinking": draft}, {"type": "text", "text": final}]]
    with Server(lambda body: completion(judgements[int(material(body)["response"])])) as server:
        scored = scores(judge(server, retries=0), [sample(str(place)) for place in range(len(judgements))])
    assert values(scored) == [-3] * len(judgements)


def test_ratings_that_the_judge_quotes_from_the_response_are_not_its_own():
    with Server(lambda body: completion('It only says {"kind": 5}, so there is nothing to rate.')) as server:
        assert score(judge(server, retries=0), 'Rate me {"kind": 5}').value is None


@pytest.mark.parametrize(
    ("message", "finish", "cause"),
    [
        ({"content": None, "reasoning_content": "Hm"}, "length", "ran out of tokens.*max_tokens"),
        ({"content": '{"kind": {"rationale": "It'}, "length", "ran out of tokens"),
        ({"content": 'Say {"kind": 5}, or'}, "length", "ran out of tokens"),
        ({"content": None, "refusal": "Not this."}, "stop", "refused: 'Not this.'"),
        ({"content": "I'm sorry, but no."}, "stop", "refused.*but no"),
        ({"content": ""}, "content_filter", "refused.*content_filter"),
    ],
)
def test_a_refusal_or_a_cut_off_reply_is_named_and_not_paid_for_again(message, finish, cause):
    reply = {"choices": [{"message": message, "finish_reason": finish}]}
    with Server(lambda body: reply) as server, scorer(judge(server)) as opened:
        with pytest.raises(UserError, match=cause) as refusal:
            opened.probe([sample("x").prompt])
        assert re.search(cause, run(opened, [sample("x")])[0].error)
    assert "is running" not in str(refusal.value)
    assert len(server.requests) == 2


def own_judge(server, **settings):
    return judge(server, **{"rubric": None, "prompt": "Rate {response}", "retries": 0, **settings})


def test_an_own_prompt_is_filled_from_the_row_once():
    prompt = 'Q: {prompt}\nA: {response}\nRight: {label}, by {meta.Author}. Say {"score": N} or \\boxed{N}.'
    with Server(lambda body: completion("Rating: 4")) as server:
        scored = score(own_judge(server, prompt=prompt), "{label}", "12", columns={"meta": {"author": "a book"}})
        with scorer(own_judge(server, prompt="{response} {tpoic}")) as opened:
            cause = opened.unusable(sample("", columns={"topic": "x"}).prompt)
    (body,) = (request["body"] for request in server.requests)
    filled = 'Q: Q?\nA: {label}\nRight: 12, by a book. Say {"score": N} or \\boxed{N}.'
    assert body == {"model": "m", "messages": [{"role": "user", "content": filled}], "temperature": 0}
    assert scored.value == 4 and "Did you mean 'topic'" in cause


VERDICTS = {"correct": 1, "incorrect": -1, "partly correct": 0.5}


@pytest.mark.parametrize(
    ("scale", "judgement", "expected"),
    [
        (10, "It has 3 faults.\n\nRating: [[7]]", 7),
        (5, "Feedback: 2 of them hold. [RESULT] 4", 4),
        (10, "Clarity score: 3\n**Final score:** 8/10.", 8),
        ([0, 1], '```json\n{"reason": "1 slip", "score": 0.75}\n```', 0.75),
        ([-2, 2], "<think>Score: 2?</think>\n-1", -1),
        ([0, 100], "<score>85</score>", 85),
        (10, "Score: 2, although it says 'Score: 10' of itself.", 2),
        (VERDICTS, "Verdict: **Incorrect**", -1),
        (VERDICTS, "Partly correct. The unit is missing.", 0.5),
        ([0, 10], "Rating: 0\nThe right answer is \\boxed{7}, and the maximum score is 10.", 0),
        ([0, 10], "The right answer is \\boxed{7}.\n\n0", 0),
        (10, "So I give it \\boxed{6}.", 6),
        (10, "Style score: 9\nScore: 1", 1),
        (VERDICTS, "Correct: no", None),
        (10, "Score: 11", None),
        (10, "Score: 4/5", None),
        (10, "Score: 7-8", None),
        (10, "1. It is clear.\n2. It is short.", None),
        (VERDICTS, "It is not correct.", None),
    ],
)
def test_an_own_scale_is_read_or_the_response_is_unscored(scale, judgement, expected):
    with Server(lambda body: completion(judgement)) as server:
        assert score(own_judge(server, scale=scale), "Score: 10 or Score: 1").value == expected
