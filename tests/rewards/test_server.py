import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil
import pytest

from paddle_rl.cli.main import main
from tests.rewards.support import sample, scores

AUTHORISED = {"Authorization": "Bearer open-sesame"}
WITHOUT_PADDLE = "import sys; sys.modules['paddle'] = None; from paddle_rl.cli.main import main; sys.exit(main())"


@contextmanager
def serving(*options, program=("-c", WITHOUT_PADDLE)):
    command = [sys.executable, *program, "serve-reward", "--port=0", *options]
    environment = {**os.environ, "REWARD_TOKEN": "open-sesame"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            with httpx.Client(base_url=process.stdout.readline().split()[2], trust_env=False, timeout=600) as client:
                client.get("/health").raise_for_status()
                yield client
        finally:
            children = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
    assert not [
        child for child in psutil.wait_procs(children, timeout=600)[1] if child.status() != psutil.STATUS_ZOMBIE
    ]


@pytest.fixture(scope="module")
def client():
    rewards = "--reward=knights_knaves", "--reward={type: think_answer, weight: 0}"
    with serving(*rewards, "--token-env=REWARD_TOKEN", "--max-batch=4", "--max-body-mb=0.1") as client:
        yield client


PROMPT, LABEL = "<|im_start|>assistant\n<think>", "(1) Ann is a knight"
RESPONSES = [f"hm</think><answer>Ann is a {role}</answer><|im_end|>" for role in ("knight", "knave", "cat")] + ["hm"]
REQUEST = {"src": [PROMPT] * 4, "tgt": [LABEL] * 4, "response": RESPONSES}


def test_paddlenlp_protocol(client):
    reply = client.post("/", json=REQUEST, headers=AUTHORISED).json()
    assert (reply["error_code"], reply["error_msg"], reply["score"]) == (0, "Success", [3, -0.5, -1, -3])
    assert client.post("/", json={"src": [], "tgt": [], "response": []}, headers=AUTHORISED).json()["score"] == []


def test_openrlhf_protocol(client):
    request = {"query": [PROMPT + text for text in RESPONSES], "prompts": [PROMPT] * 4, "labels": [LABEL] * 4}
    reply = client.post("/get_reward", json=request, headers=AUTHORISED).json()
    assert reply["rewards"] == reply["scores"] == [3, -0.5, -1, -3]
    assert reply["extra_logs"]["think_answer"] == [1, 1, 1, 0]


def test_a_failure_gives_other_clients_no_scores(client):
    reply = client.post("/", json={**REQUEST, "tgt": [LABEL] * 3 + [""]}, headers=AUTHORISED)
    assert (reply.status_code, reply.json()["error_code"], "score" in reply.json()) == (500, 500, False)


@pytest.mark.parametrize(("protocol", "path"), [("paddlenlp", "/"), ("openrlhf", "/get_reward")])
def test_our_client_gets_each_verdict(client, monkeypatch, protocol, path):
    monkeypatch.setenv("TOKEN", "open-sesame")
    url = str(client.base_url.join(path))
    samples = [sample(RESPONSES[0].removesuffix("<|im_end|>"), label, prompt=PROMPT) for label in (LABEL, None)]
    right, failed = scores({"type": "server", "url": url, "protocol": protocol, "token_env": "TOKEN"}, samples)
    assert (right.value, right.correct, right.well_formed, right.metrics["server/think_answer"]) == (3, True, True, 1)
    assert failed.value is None
    assert url in failed.error
    assert "no label" in failed.error


@pytest.mark.parametrize(
    ("status", "path", "request_"),
    [
        (401, "/", {"json": REQUEST, "headers": {}}),
        (401, "/get_reward", {"json": REQUEST, "headers": {"Authorization": "Bearer é".encode()}}),
        (400, "/", {"content": b"\xff{"}),
        (400, "/", {"content": b"[" * 50_000}),
        (422, "/", {"json": {**REQUEST, "tgt": [LABEL]}}),
        (422, "/", {"json": {"response": [1]}}),
        (422, "/", {"json": {**REQUEST, "columns": {"a": 1}}}),
        (422, "/get_reward", {"json": REQUEST}),
        (422, "/get_reward", {"json": {"query": ["ab"], "prompts": ["b"]}}),
        (413, "/", {"json": {"response": ["x"] * 5}}),
        (413, "/", {"content": iter([b" " * 60_000] * 2)}),
    ],
)
def test_bad_requests_are_refused(client, status, path, request_):
    reply = client.post(path, **{"headers": AUTHORISED, **request_})
    assert reply.status_code == reply.json()["error_code"] == status


def test_a_large_body_is_refused_before_it_is_sent(client):
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=600) as connection:
        head = "POST / HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer open-sesame\r\nContent-Length: 9999999999\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_health_states_the_limits_and_the_default_is_loopback(client):
    health = client.get("/health").json()
    assert health == {"status": "ok", "rewards": ["knights_knaves", "think_answer"], "max_body_mb": 0.1, "max_batch": 4}
    assert client.base_url.host == "127.0.0.1"


def test_workers_serve_a_function_with_its_columns(tmp_path):
    source = "import os\ndef f(completions, worth): return [{'score': w, 'pid': os.getppid()} for w in worth]"
    (tmp_path / "mine.py").write_text(source)
    with serving(f"--reward={tmp_path}/mine.py:f", "--workers=2", program=("-m", "paddle_rl")) as client:
        reward = {"type": "server", "url": str(client.base_url), "columns": ["worth"]}
        (scored,) = scores(reward, [sample("x", columns={"worth": 5})])
        assert scored.value == 5
        assert "serve-reward" in psutil.Process(int(scored.metrics["server/f/pid"])).parent().cmdline()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--reward=maths", "Did you mean 'math'"),
        ("--reward=length", "target"),
        ("--reward={type:", "--reward"),
        ("--reward=absent.py:f --port=0", "no file"),
        ("--reward=math --workers=0", "--workers"),
        ("--reward=math --port=0 --token-env=UNSET_VARIABLE", "--token-env"),
        ("--reward=math --port=TAKEN", "Cannot listen"),
    ],
)
def test_mistakes_are_one_message(capsys, client, options, message):
    assert main(["serve-reward", *options.replace("TAKEN", str(client.base_url.port)).split()]) == 2
    assert message in capsys.readouterr().err
