"""Requests as other toolkits really send them, and ones that are costly to read."""

import json
import unicodedata
from random import Random

import psutil
import pytest

from paddle_rl.rewards.json_size import ValueCounter
from tests.rewards.test_server import serving

QUESTION = unicodedata.normalize("NFD", "At the café Zoë buys 2 buns , then 9 more. How many has she ?")
PROMPT = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
REPLY = " She has\n11 buns."
ECHO = """
def echo(completions, label):
    return [float(text == wanted) for text, wanted in zip(completions, label)]
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    file = tmp_path_factory.mktemp("served") / "echo.py"
    file.write_text(ECHO)
    with serving(f"--reward={file}:echo") as client:
        yield client


def test_the_response_is_found_in_whatever_openrlhf_decodes(client):
    decoded = [
        PROMPT,
        "<|endoftext|>" * 90 + PROMPT,
        "<s> " + PROMPT.replace("|>", "|> "),
        PROMPT[30:],
        "\ufffd" + PROMPT[50:],
        PROMPT[:45],
        "<pad><pad>" + PROMPT[:45],
        unicodedata.normalize("NFC", PROMPT),
        PROMPT.replace(" ,", ",").replace(" ?", "?"),
        PROMPT.replace("Z", "<unk>"),
    ]
    ends = ["", "<|im_end|>", "<|im_end|>" + "<|endoftext|>" * 300, "</s></s></s>", "<|eot_id|>[PAD] [PAD]"]
    queries = [start + REPLY + end for start in decoded for end in ends]
    request = {"query": queries, "prompts": [PROMPT] * len(queries), "labels": [REPLY] * len(queries)}
    assert client.post("/get_reward", json=request).json()["rewards"] == [1] * len(queries)
    assert client.post("/get_reward", json={"query": [PROMPT + REPLY], "labels": [REPLY]}).json()["rewards"] == [1]
    stranger = {"query": ["Something else entirely. 11"], "prompts": [PROMPT], "labels": ["11"]}
    assert client.post("/get_reward", json=stranger).status_code == 422


def test_a_served_reward_sees_the_think_block_that_the_prompt_opens(client):
    prompt, whole = PROMPT + "<think>\n", ["<think>\nHm.</think>11"]
    assert client.post("/", json={"src": [prompt], "tgt": whole, "response": ["Hm.</think>11"]}).json()["score"] == [1]
    request = {"query": [prompt[20:] + "Hm.</think>11</s>"], "prompts": [prompt], "labels": whole}
    assert client.post("/get_reward", json=request).json()["rewards"] == [1]


def test_values_are_counted_wherever_the_body_is_cut():
    random = Random(0)

    def tree(depth):
        """A value, and the commas, colons and opening brackets that spell it."""
        text = "".join(random.choices('\\",:[{é', k=random.randint(0, 6)))
        if not depth:
            return text, 0
        members, counts = zip(*(tree(depth - 1) for _ in range(random.randint(1, 3))), strict=True)
        if random.random() < 0.5:
            return list(members), sum(counts) + len(members)
        return {f"{text}{place}": one for place, one in enumerate(members)}, sum(counts) + 2 * len(members)

    for _ in range(200):
        value, count = tree(3)
        body, counter, size = json.dumps(value, ensure_ascii=False).encode(), ValueCounter(), random.randint(1, 9)
        for start in range(0, len(body), size):
            counter.add(body[start : start + size])
        assert counter.count == count


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs Linux's limits")
def test_a_body_of_many_small_values_is_refused_under_a_cap_on_memory():
    others = set(psutil.Process().children())
    with serving("--reward=gsm8k") as client:
        (server,) = set(psutil.Process().children()) - others
        cap = server.memory_info().vms + 200 * 2**20
        server.rlimit(psutil.RLIMIT_AS, (cap, cap))
        shapes = [(b'{"response":[', b"{},"), (b'{"x":[', b"[[]],"), (b'{"tgt":[[', b'"ab",'), (b"{", b'"a":1.5,')]
        for start, item in shapes:
            reply = client.post("/", content=start + item * (40 * 2**20 // len(item)))
            assert (reply.status_code, "values" in reply.text) == (413, True)
        nulls = {"response": ["x"] * 8000, "columns": dict.fromkeys(map(str, range(100_000)))}
        assert "values" in client.post("/", json=nulls).text
        assert client.post("/", json={"tgt": ["7"], "response": ['{"[,' * 10**6 + " #### 7"]}).json()["score"] == [1]
