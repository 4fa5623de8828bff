"""`paddle-rl chat`, and the engine's part in serving."""

import io

import numpy as np
import pytest

from paddle_rl.cli.main import main
from paddle_rl.engine import Engine, Request
from paddle_rl.models.loading import load_decoder
from paddle_rl.records import Sampling
from paddle_rl.text.tokenizer import Tokenizer
from tests.support.answering import write_answering_model
from tests.support.runs import ROWS, read_rows, settings, train
from tests.support.tiny import write_tiny_model


@pytest.fixture
def chat(monkeypatch, capsys):
    def chat(typed, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        capsys.readouterr()
        assert main(["chat", *map(str, arguments), "--greedy"]) == 0
        return capsys.readouterr().out.splitlines()

    return chat


def test_a_run_its_checkpoint_and_its_adapter_answer_as_in_evaluation(tmp_path, chat):
    model = write_tiny_model(
        tmp_path / "model", alphabet="0123456789Saybrifetsun", scale=0.5, tie_word_embeddings=False
    )
    data = {"eval": ROWS[1:3], "system_prompt": "be brief"}
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}{{ '77' if thinks is false else '1' }}"
    tokenizer = {"chat_template": template, "template_arguments": {"thinks": False}}
    run = train(
        settings(tmp_path / "run", model, actor={"lora": {}}, optimizer={"lr": 0.05}, data=data, tokenizer=tokenizer)
    )
    before, after = ([row["response"] for row in read_rows(run, f"eval/step-{step}.jsonl")] for step in (0, 3))
    first, second = (row["prompt"] for row in ROWS[1:3])
    typed, length = f"{first}\n\n/reset\n{second}\n/exit\nunread", "rollout.max_new_tokens=6"
    assert chat(typed, run, length) == after != before
    for path in "checkpoints/step-3", "final/adapter":
        assert chat(typed, run / path, length) == after
    assert chat(typed, run, length, "--system", "Say") != after
    remembering = chat(f"{first}\n{second}", run, length)
    assert remembering[0] == after[0] and remembering[1] != after[1]


def test_a_reply_cannot_command_the_terminal(tmp_path, chat):
    assert chat("Hi", write_answering_model(tmp_path, "\x1b[2J"), "actor.quantization=int8") == ["\\x1b[2J"]


def test_a_key_of_training_is_refused(answering_model, capsys):
    assert main(["chat", str(answering_model), "optimizer.lr=1"]) == 2
    assert "'optimizer.lr' has no effect here" in capsys.readouterr().err


def test_cancelling_any_request_leaves_the_others_as_they_were(tiny_model):
    decoder, tokenizer = load_decoder(tiny_model), Tokenizer.load(tiny_model)
    prompts = [np.arange(10, 90)] * 3 + [np.arange(100, 150)]  # the third waits with its prompt kept open
    requests = [Request(ids, Sampling(6, 6), (place,)) for place, ids in enumerate(prompts)]

    def completions(cancelled):
        engine, done = Engine(decoder, tokenizer, max_sequences=2), {}
        for request in requests:
            engine.add(request)
        engine.step()
        if cancelled:
            engine.cancel(cancelled)
        while not engine.idle:
            done |= {request: one.token_ids.tolist() for request, one in engine.step().items()}
        return done

    whole = completions(None)
    for cancelled in requests:
        assert completions(cancelled) == {request: ids for request, ids in whole.items() if request is not cancelled}
