"""Real OpenEnv servers, and transformers' schemas of tools."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from paddle_rl.agents.tools.functions import Signature
from paddle_rl.errors import RunStopped, UserError
from paddle_rl.text.tokenizer import Tokenizer
from tests.support import tool_servers
from tests.support.agents import Script, hermes, play, play_all, question, results, write_calling_model
from tests.support.players import agent_job
from tests.support.runs import assert_identical_runs, free_port, read_metrics, read_rows, train

pytestmark = pytest.mark.peer


@pytest.fixture
def openenv(peer_python):
    @contextmanager
    def serve(kind, sessions):
        port = free_port()
        with tool_servers.running(peer_python, port, "openenv", kind, port, sessions) as process:
            yield {"openenv": f"http://127.0.0.1:{port}"}, process

    return serve


def test_an_openenv_server_with_one_session_drives_a_run(openenv, tiny_model, tmp_path):
    model, tokenizer = write_calling_model(tmp_path / "model", words=()), Tokenizer.load(tiny_model)
    with openenv("text", 1) as (environment, process):
        run = train(agent_job(tmp_path / "run", model) | {"agent": {"environment": environment}, "rewards": []})
        crashed = play(Script(tokenizer, ["crash"]), environment=environment)

        def kill_it(context):
            process.kill()
            return "a"

        lost = play(Script(tokenizer, [kill_it]), environment=environment)
        with pytest.raises(UserError, match="Start the server"):
            play(Script(tokenizer, ["a"]), environment=environment)
    rows = read_rows(run, "samples.jsonl")
    for row in rows:
        _, first, seen, second, _ = (message["content"] for message in row["messages"])
        assert (seen, row["reward"], row["ending"]) == ("Turn 1.", (first + second).count("a"), "environment")
    assert len({row["messages"][0]["content"].partition("Seed")[2] for row in rows}) == len(rows) / 3
    assert all(row["grad_norm"] > 0 and row["agent/retries"] == 0 for row in read_metrics(run))
    assert "it broke" in crashed.dialogue.error and "cannot be reached" in lost.dialogue.error
    assert crashed.activity.retries == lost.activity.retries == 2


def test_paused_episodes_keep_their_sessions_and_a_server_without_room_for_them_is_named(openenv, tmp_path):
    model = write_calling_model(tmp_path / "model", words=())

    def job(name, environment, **agent):
        config = agent_job(tmp_path / name, model, rollout={"partial_tokens": 3}, train={"steps": 4})
        return config | {"agent": {"environment": environment, **agent}, "rewards": []}

    with openenv("text", 100) as (environment, _):
        train(job("run", environment), callbacks=[lambda step, _: step == 2])
        assert_identical_runs(train(job("run", environment)), train(job("unbroken", environment)))
    with openenv("text", 1) as (environment, _), pytest.raises(RunStopped, match="full of episodes that rollout"):
        train(job("crowded", environment, timeout=2))


def test_an_action_with_fields_is_a_tool(openenv, tiny_model):
    script = Script(Tokenizer.load(tiny_model), [hermes("act", steps="far"), hermes("act", steps=3)])
    with openenv("fields", 4) as (environment, _):
        samples = play_all(script, [(0, index) for index in range(6)], question(seed=5), environment=environment)
    for sample in samples:
        assert sample.dialogue.messages[0]["content"] == "Go.\n\nSeed 5."
        assert results(sample)[1:] == ["Turn 1.", "Turn 2."] and sample.activity.malformed_calls == 1
        assert (sample.activity.ending, sample.dialogue.rewards["environment"]["value"]) == ("environment", 6)


def test_a_servers_own_tools_are_offered(openenv, tiny_model):
    script = Script(Tokenizer.load(tiny_model), [hermes("double", number=4) + hermes("double", number="x"), "Done."])
    with openenv("tools", 1) as (environment, _):
        sample = play(script, environment=environment)
    assert results(sample)[0] == "8" and "error" in json.loads(results(sample)[1])
    assert "Doubles." in script.texts[0] and sample.activity.ending == "answer"


TOOL = '''
from typing import Literal, Optional

def search(query: str, most: int, tags: list[str], order: Literal["a", "b"] = "a", near: Optional[float] = None) -> str:
    """Searches the archive.

    It is slow.

    Args:
        query: What to look for,
            in words.
        most: How many.
        tags: Filters.
        order: Which first.
        near: Where.

    Returns:
        The hits.
    """
'''


def test_a_function_is_described_to_the_letter_as_transformers_describes_it(peer_python):
    program = f"{TOOL}\nimport json, transformers\nprint(json.dumps(transformers.utils.get_json_schema(search)))"
    theirs = subprocess.run([peer_python, "-c", program], capture_output=True, text=True, check=True).stdout
    names = {}
    exec(TOOL, names)
    assert json.dumps(Signature(names["search"], "key").schema) == theirs.strip()
