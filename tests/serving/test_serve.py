"""`paddle-rl serve` as a process, with the real openai client."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest

from paddle_rl.cli.main import main
from tests.support.agents import PEEK, SHORT_TEMPLATE, write_calling_model
from tests.support.runs import ROOT, read_rows, settings, train, write_config

TOOLS = [{"type": "function", "function": {"name": "peek", "parameters": {"type": "object", "properties": {}}}}]
ROWS = [{"prompt": f"Say {number}{'!' * number}"} for number in range(32)]
TOKEN = "a-token-for-tests"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's word on completions


@contextmanager
def serve(*arguments, stop=signal.SIGINT):
    command = [sys.executable, "-m", "paddle_rl", "serve", *map(str, arguments), "--port", "0", "--token-env", "KEY"]
    environment = {**os.environ, "KEY": TOKEN}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:") and "tokens of context" in process.stdout.readline()
            yield openai.OpenAI(base_url=url, api_key=TOKEN, max_retries=0)
            process.send_signal(stop)
            assert process.wait(30) == 128 + stop
        finally:
            process.kill()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """An unmerged checkpoint with adapters, of a model that reasons and calls tools at random."""
    folder = tmp_path_factory.mktemp("served")
    template = SHORT_TEMPLATE.replace(
        "{{ m.content }}",
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
    )
    model = write_calling_model(folder / "model", words=(PEEK, " é ", "<think>a</think>"), template=template)
    config = settings(folder / "run", model, actor={"lora": {}}, optimizer={"lr": 0.02}, data={"eval": ROWS})
    return train(config), write_config(config)


@pytest.fixture(scope="module")
def client(run):
    limits = "--max-open-sequences", 40, "--max-body-mb", 0.5, "rollout.max_sequences=8"
    with serve(run[0] / "checkpoints/step-3", *limits) as client:
        yield client


def ask(client, text="Hi", **options):
    return client.chat.completions.create(model="any", messages=[{"role": "user", "content": text}], **options)


def open_sequences(client):
    return httpx.get(str(client.base_url.join("/health"))).json()["open_sequences"]


def test_32_clients_at_once_get_the_greedy_replies_of_eval(client, run, tmp_path):
    assert main(["eval", run[1], "--model", str(run[0]), "--output", str(tmp_path)]) == 0
    evaluated = read_rows(tmp_path, "eval/step-0.jsonl")

    def replies(row):
        chat = ask(client, row["question"], temperature=0, max_tokens=6)
        text = client.completions.create(model="any", prompt=row["prompt"], temperature=0, max_tokens=6)
        message = chat.choices[0].message
        return (
            text.choices[0].text,
            chat.usage.completion_tokens,
            None if "<think>" in row["response"] else message.content,
        )

    with ThreadPoolExecutor(32) as pool:
        served = list(pool.map(replies, evaluated))
    assert served == [
        (row["response"], row["tokens"], None if "<think>" in row["response"] else row["response"]) for row in evaluated
    ]
    assert len({row["response"] for row in evaluated}) > 2


def joined(chunks, count):
    choices = [{"content": "", "reasoning_content": "", "calls": [], "finish": None} for _ in range(count)]
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        own, delta = choices[choice.index], choice.delta.model_dump()
        assert own["finish"] is None
        for field in "content", "reasoning_content":
            own[field] += delta.get(field) or ""
        own["calls"] += [call["function"] for call in delta["tool_calls"] or []]
        own["finish"] = choice.finish_reason
    return choices


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"stop": ["ab", "é b"]}], ids=["plain", "tools", "stop"])
def test_a_stream_adds_up_to_the_whole_reply(options, client):
    options = {"n": 32, "seed": 1, "max_tokens": 12, "temperature": 2, **options}
    whole = ask(client, **options)
    *chunks, last = ask(client, stream=True, stream_options={"include_usage": True}, **options)
    assert last.usage == whole.usage
    for streamed, choice in zip(joined(chunks, 32), whole.choices, strict=True):
        message = choice.message.model_dump()
        assert streamed["calls"] == [call["function"] for call in message["tool_calls"] or []]
        assert streamed["finish"] == choice.finish_reason
        assert streamed["reasoning_content"] == message.get("reasoning_content", "")
        content = (message["content"] or "").strip()
        if "reasoning_content" in message:  # which takes in any text before it, though that has been sent
            assert streamed["content"].strip().endswith(content)
        else:
            assert streamed["content"].strip() == content
    assert ("tool_calls" in {choice.finish_reason for choice in whole.choices}) == ("tools" in options)


def test_a_call_and_its_result_go_back_into_the_conversation(client):
    called = next(
        one
        for one in ask(client, tools=TOOLS, n=32, seed=1, max_tokens=12, temperature=2).choices
        if one.message.tool_calls
    )
    call = called.message.tool_calls[0]
    assert (call.function.name, json.loads(call.function.arguments)) == ("peek", {})
    messages = [{"role": "user", "content": "Hi"}, called.message]

    def prompt_tokens(result):
        answer = {"role": "tool", "tool_call_id": call.id, "content": result}
        return client.chat.completions.create(
            model="", messages=[*messages, answer], tools=TOOLS, max_tokens=1
        ).usage.prompt_tokens

    assert prompt_tokens("xyz") == prompt_tokens("x") + 2


def test_completions_take_batches_and_ids_and_stream(client):
    options = {"model": "any", "prompt": [[70, 71], [72]], "n": 2, "seed": 3, "max_tokens": 9}
    whole, texts = client.completions.create(**options), [""] * 4
    for chunk in client.completions.create(stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices] and whole.usage.prompt_tokens == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 20_000}, "context holds 16384"),
        ({"presence_penalty": 1}, "presence_penalty"),
        ({"extra_body": {"stop_token_ids": [5]}}, "stop_token_ids"),
        ({"logprobs": True}, "logprobs"),
        ({"tools": TOOLS, "tool_choice": "required"}, "cannot be forced"),
        ({"temperature": -1}, "temperature"),
        ({"n": 41}, "more than 40"),
        ({"text": "x" * 600_000}, "over 0.5 MB"),
    ],
)
def test_what_is_not_offered_or_too_large_is_refused(options, message, client):
    with pytest.raises(openai.APIStatusError, match=message) as refusal:
        ask(client, **options)
    assert refusal.value.status_code in (400, 413)


def test_the_token_is_demanded_and_the_model_is_listed(client, run):
    for request in ask, lambda other: other.models.list():
        with pytest.raises(openai.AuthenticationError):
            request(client.with_options(api_key="wrong"))
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == (str(run[0] / "checkpoints/step-3"), 16384)
    with pytest.raises(openai.BadRequestError, match="token ids from 0 to 262"):
        client.completions.create(model="any", prompt=[263])


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_replies_come_as_they_are_written_and_a_client_that_leaves_frees_its_sequences(tmp_path):
    model = write_calling_model(tmp_path, ends_turns=False, max_position_embeddings=200_000)
    endless = {"max_tokens": 100_000, "temperature": 0}
    with serve(model, "--max-context", 200_000, "--max-open-sequences", 3, "rollout.max_sequences=2") as client:
        with ask(client, n=3, stream=True, **endless) as stream:
            assert any(chunk.choices[0].delta.content for chunk in stream)
            assert open_sequences(client) == 3
            with pytest.raises(openai.RateLimitError):
                ask(client)
        wait_until(lambda: open_sequences(client) == 0)
        with pytest.raises(openai.APITimeoutError):
            ask(client, n=3, timeout=0.5, **endless)
        wait_until(lambda: open_sequences(client) == 0)
        assert ask(client, "Other", max_tokens=3).usage.completion_tokens == 3


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_background_server_and_its_clients_are_told(tmp_path, capfd, stop):
    model = write_calling_model(tmp_path, ends_turns=False, max_position_embeddings=200_000)
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)  # inherited, as from a script's `&`
    try:
        with ThreadPoolExecutor() as pool, serve(model, "--max-context", 200_000, stop=stop) as client:
            reply = pool.submit(ask, client, max_tokens=100_000, temperature=0)
            wait_until(lambda: open_sequences(client) == 1)
    finally:
        signal.signal(signal.SIGINT, previous)
    with pytest.raises(openai.InternalServerError, match="The server is stopping"):
        reply.result()
    assert "Traceback" not in capfd.readouterr().err
