"""On-policy distillation."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from paddle_rl import RunStopped, UserError, load_config
from paddle_rl.cli.main import main
from tests.support.agents import add_tokens, write_calling_model
from tests.support.answering import DEMONSTRATIONS, QUESTIONS, distilling, write_answering_model
from tests.support.layouts import EVERYTHING, rare, sharded, slow
from tests.support.numpy_model import NumpyModel, log_softmax
from tests.support.players import AGENTS
from tests.support.runs import (
    REVEALING_OPTIMIZER,
    SENSITIVE_OPTIMIZER,
    assert_equivalent_runs,
    assert_identical_runs,
    first_gradients,
    read_metrics,
    read_rows,
    settings,
    train,
    train_on_ranks,
    write_config,
)
from tests.support.tiny import write_tiny_model
from tests.support.vllm_stand_in import serving

FORMS = ["full", "top_k", "sampled"]
LETTERS = "abcdefgQ0123456789?usert in\n"
REWARDS = settings("", "")["rewards"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A student, and a wider teacher of another depth. Each token is a letter, so a response's text gives its ids."""
    folder, alphabet = tmp_path_factory.mktemp("pair"), "".join(dict.fromkeys(LETTERS))
    wider = {"hidden_size": 48, "num_hidden_layers": 3, "tie_word_embeddings": False}
    return (
        write_tiny_model(folder / "student", alphabet=alphabet),
        write_tiny_model(folder / "teacher", alphabet=alphabet, seed=1, **wider),
    )


DRAWN = []


def note_ids(prompts, completion_ids, **_):
    DRAWN.extend(zip(prompts, completion_ids, strict=True))
    return [0.0] * len(prompts)


def first_step(folder, student, teacher, **changes):
    """Its metrics and folder, and the ids of each prompt and response. The rewards are all 0."""
    DRAWN.clear()
    noting = {"rewards": [{"type": "python", "function": note_ids}], "data": {"chat": False}, "train": {"steps": 1}}
    config = distilling(folder, student, teacher, **{**noting, "optimizer": REVEALING_OPTIMIZER, **changes})
    run = train(config, "rollout.samples_per_prompt=2")
    encode = Tokenizer.from_file(str(student / "tokenizer.json")).encode
    return read_metrics(run)[0], run, [(encode(prompt).ids, ids) for prompt, ids in DRAWN]


def distributions(model, drawn, temperature=1.0):
    """[tokens, vocabulary] of log-probabilities, before each token of the responses."""
    logits = [model.logits([*prompt, *ids])[len(prompt) - 1 : -1] for prompt, ids in drawn]
    return log_softmax(np.concatenate(logits) / temperature)


@pytest.mark.parametrize("form", FORMS)
def test_the_loss_and_its_gradient_follow_the_formula(form, tmp_path, pair):
    distill = {"form": form, "coef": 0.5} | ({"top_k": 3} if form == "top_k" else {})
    row, run, drawn = first_step(tmp_path, *pair, distill=distill, rollout={"temperature": 0.7})
    student, teacher = NumpyModel(pair[0]), distributions(NumpyModel(pair[1]), drawn, 0.7)
    tokens = np.arange(len(teacher)), np.concatenate([ids for _, ids in drawn])
    log_ratios = (distributions(student, drawn, 0.7) - teacher)[tokens]

    def objective():
        own = distributions(student, drawn, 0.7)
        if form == "sampled":  # the policy gradient, with minus the log-ratio as the advantage
            return (log_ratios * own[tokens]).mean()
        q, p = np.exp(own), np.exp(teacher)
        if form == "top_k":
            q, p = (np.take_along_axis(one, np.argsort(-teacher)[:, :3], 1) for one in (q, p))
            q, p = (np.column_stack([one, 1 - one.sum(1)]) for one in (q, p))
        return (q * np.log(q / p)).sum(1).mean()

    assert row["distill/kl"] == pytest.approx(log_ratios.mean() if form == "sampled" else objective(), abs=1e-5)
    assert row["distill/teacher_logprob"] == pytest.approx(teacher[tokens].mean(), abs=1e-5)
    gradients, before = first_gradients(run, pair[0]), objective()
    student.weights = {name: one + 1e-7 * gradients[name].astype(float) for name, one in student.weights.items()}
    squares = sum(np.square(one).sum() for one in gradients.values())
    assert 0.5 * (objective() - before) / 1e-7 == pytest.approx(squares, rel=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_a_student_learns_a_teachers_answer_without_rewards(form, tmp_path, answering_model):
    student = write_answering_model(tmp_path / "student", answer="8")
    weights, teacher = (load_file(one / "model.safetensors") for one in (student, answering_model))
    seven = teacher["lm_head.weight"][:, 0].argmax()  # it is to try that now and then, and to stop after it
    weights["lm_head.weight"][seven, 0] = 1
    weights["model.embed_tokens.weight"][seven] = teacher["model.embed_tokens.weight"][seven]
    save_file(weights, student / "model.safetensors", metadata={"format": "pt"})
    held_out = {"data": {"eval": QUESTIONS[:2]}, "eval_rewards": [{"type": "gsm8k"}], "distill": {"form": form}}
    config = distilling(tmp_path / "run", student, answering_model, optimizer={"lr": 0.002}, **held_out)
    before, *rows = read_metrics(
        train(config, "train.steps=30", "rollout.prompts_per_step=12", "rollout.max_new_tokens=2")
    )
    assert rows[-1]["eval/teacher_logprob"] > before["eval/teacher_logprob"] + 1
    assert (before["eval/accuracy"], rows[-1]["eval/accuracy"]) == (0, 1)
    assert not {"reward/mean", "reward/signal_groups", "policy/kl"} & rows[-1].keys()


def padded(folder, model, rows):
    """The same model, with further rows that no token uses."""
    shutil.copytree(model, folder)
    weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        weights[name] = np.concatenate([weights[name], weights[name][5 : 5 + rows]])
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": config["vocab_size"] + rows}))
    return folder


def test_padding_is_no_part_of_the_divergence(tmp_path, tiny_model):
    wide = padded(tmp_path / "wide", tiny_model, 60)
    one_token = "rollout.max_new_tokens=1"  # after a drawn row of padding, the two would read different things
    for name, (student, teacher) in {"teacher": (tiny_model, wide), "student": (wide, tiny_model)}.items():
        (row,) = read_metrics(train(distilling(tmp_path / name, student, teacher, train={"steps": 1}), one_token))
        assert row["distill/kl"] == pytest.approx(0, abs=1e-6), name


def test_a_teacher_may_know_further_tokens_but_no_other_ids(tmp_path, tiny_model, pair):
    knowing = padded(tmp_path / "knowing", tiny_model, 2)
    add_tokens(knowing, ["<think>", "</think>"])
    (row,) = read_metrics(train(distilling(tmp_path / "run", tiny_model, knowing, train={"steps": 1})))
    assert row["distill/kl"] == pytest.approx(0, abs=1e-6)
    with pytest.raises(UserError, match="misread 2 of the student's token ids: '<think>' is 260 for the student"):
        train(distilling(tmp_path / "refused", knowing, tiny_model))
    with pytest.raises(UserError, match="has the id"):
        train(distilling(tmp_path / "refused", pair[0], tiny_model))


def stopping_otherwise(folder, model):
    """The same model, but for ending its replies with <|endoftext|> in place of <|im_end|>."""
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][[0, 2]] = weights["lm_head.weight"][[2, 0]]
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    for name, change in ("config.json", {"eos_token_id": 0}), ("tokenizer_config.json", {"eos_token": "<|endoftext|>"}):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_to_stop_is_one_outcome_whichever_token_each_model_uses(form, tmp_path, answering_model):
    teacher = stopping_otherwise(tmp_path / "teacher", answering_model)
    run = train(distilling(tmp_path / "run", answering_model, teacher, distill={"form": form}, train={"steps": 1}))
    assert "stop_token" in {row["finish"] for row in read_rows(run, "samples.jsonl")}
    assert read_metrics(run)[0]["distill/kl"] == pytest.approx(0, abs=0.01)
    assert json.loads((run / "final/generation_config.json").read_text())["eos_token_id"] == [0, 2]


def sensitive(form, folder, pair, teacher=None, **changes):
    own = {"distill": {"form": form}, "data": {"eval": QUESTIONS[:1]}, "optimizer": SENSITIVE_OPTIMIZER}
    if form == "top_k":  # the one with rewards, a reference and a mixed divergence
        own |= {"rewards": REWARDS, "algorithm": {"kl_coef": 0.1}, "distill": {"form": form, "top_k": 5, "beta": 0.5}}
        own["rollout"] = {"samples_per_prompt": 2}
    return distilling(folder, pair[0], teacher or pair[1], **own, **changes)


@pytest.fixture(scope="module")
def expected(tmp_path_factory, pair):
    return {form: train(sensitive(form, tmp_path_factory.mktemp(form), pair)) for form in FORMS}


@pytest.mark.parametrize(
    "parallel",
    [
        {"tensor": 2, "sequence": True},
        slow(sharded(3, offload=EVERYTHING)),
        rare({"pipeline": 2}),
        rare(sharded(2)),
        rare({"rollout_ranks": 1}),
    ],
    ids=str,
)
def test_two_ranks_make_the_same_update(parallel, tmp_path, pair, expected):
    changes = {"parallel": parallel, "train": {"micro_batch_tokens": 40}}
    runs = train_on_ranks(2, *(sensitive(form, tmp_path / form, pair, **changes) for form in FORMS))
    for form, run in zip(FORMS, runs, strict=True):
        assert_equivalent_runs(run, expected[form], pair[0])


@pytest.mark.parametrize(
    "changes", [{"actor": {"lora": {}}}, {"rollout": {"staleness": 1, "partial_tokens": 3}}], ids=str
)
def test_it_resumes_bit_for_bit(changes, tmp_path, pair):
    teacher = {"path": str(pair[1]), "quantization": "int8"}
    whole, stopped = (sensitive("full", tmp_path / name, pair, teacher, **changes) for name in ("whole", "stopped"))
    train(stopped, callbacks=[lambda step, _: step == 2])
    with pytest.raises(UserError, match=r"teacher\.path"):
        train(stopped, f"teacher.path={pair[0]}")
    assert_identical_runs(train(stopped), train(whole))


@pytest.mark.parametrize("form", ["top_k", "sampled"])
def test_a_server_teaches_as_the_loaded_model_does_and_its_outage_loses_nothing(form, tmp_path, pair, expected):
    with serving(pair[1]) as server:
        config = sensitive(form, tmp_path, pair, {"url": server.url + "/v1", "retries": 0})
        with pytest.raises(RunStopped, match="HTTP 503"):
            train(config, callbacks=[lambda step, _: server.faults.add("overloaded") if step == 2 else None])
        server.faults.clear()
        assert_equivalent_runs(train(config), expected[form], pair[0])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda choice: choice.pop("prompt_logprobs"),
        lambda choice: choice["prompt_logprobs"].pop(),
        lambda choice: choice["prompt_logprobs"][-1].clear(),
        lambda choice: [one.update(logprob=2.0) for one in choice["prompt_logprobs"][-1].values()],
    ],
)
def test_a_server_without_sound_log_probabilities_is_refused_at_the_start(spoil, tmp_path, tiny_model):
    with serving(tiny_model) as server, pytest.raises(UserError, match=r"teacher\.url"):
        server.spoil = spoil
        train(distilling(tmp_path, tiny_model, {"url": server.url}))


def test_a_servers_tokens_are_compared_with_the_students(tmp_path, tiny_model, pair, answering_model, capsys):
    with serving(tiny_model) as server, pytest.raises(UserError, match="other token ids"):
        train(distilling(tmp_path / "other", pair[0], {"url": server.url}))
    with serving(stopping_otherwise(tmp_path / "teacher", answering_model)) as server:
        config = distilling(tmp_path / "unaware", answering_model, {"url": server.url}, train={"steps": 1})
        assert read_metrics(train(config))[0]["distill/kl"] > 1
        assert "the teacher would write <|endoftext|>" in capsys.readouterr().err
        told = train(config, f"output_dir={tmp_path / 'told'}", "teacher.stop_tokens=['<|endoftext|>']")
        assert read_metrics(told)[0]["distill/kl"] == pytest.approx(0, abs=0.01)


def test_an_agents_episodes_are_distilled(tmp_path):
    student, teacher = (write_calling_model(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    playing = {"agent": AGENTS["tool"], "rollout": {"samples_per_prompt": 3, "stop": ["</tool_call>"]}}
    (same,) = read_metrics(train(distilling(tmp_path / "same", student, student, train={"steps": 1}, **playing)))
    assert same["agent/turns"] > 1 and same["distill/kl"] == pytest.approx(0, abs=1e-6)
    rows = read_metrics(train(distilling(tmp_path / "other", student, teacher, train={"steps": 8}, **playing)))
    assert rows[-1]["distill/kl"] < rows[0]["distill/kl"] / 1.5


def rewarded_now_and_then(completion_ids, **_):
    return [None if place else 5.0 for place in range(len(completion_ids))]


def test_an_episode_without_a_reward_is_only_distilled(tmp_path, pair):
    def gradient_norm(name, *overrides, **changes):
        config = distilling(tmp_path / name, *pair, rollout={"samples_per_prompt": 3}, train={"steps": 1}, **changes)
        return read_metrics(train(config, *overrides))[0]["grad_norm"]

    # A group's only reward is compared with nothing, not with zeros.
    rewards = [{"type": "python", "function": rewarded_now_and_then}]
    assert gradient_norm("some", rewards=rewards) == pytest.approx(gradient_norm("none"), rel=1e-5)
    sources = [{"rows": QUESTIONS, "rewards": REWARDS}, {"rows": QUESTIONS}]
    for preset in "dapo", "raft", "reinforce_plus_plus_baseline":
        with pytest.raises(UserError, match=r"there are none for data\.train\.1"):
            gradient_norm(preset, f"algorithm={preset}", data={"train": sources})


@pytest.mark.parametrize("data", [{"eval": QUESTIONS[:2]}, {"holdout": 0.25}], ids=["eval", "holdout"])
def test_eval_needs_only_the_rewards_of_evaluation(data, tmp_path, answering_model):
    config = distilling(tmp_path / "run", answering_model, answering_model, data=data, eval_rewards=[{"type": "gsm8k"}])
    assert main(["eval", write_config(config), "--output", str(tmp_path / "eval")]) == 0
    assert read_metrics(tmp_path / "eval")[0]["eval/accuracy"] > 0


def test_both_methods_are_stages(tmp_path, tiny_model):
    shared = {
        key: value
        for key, value in distilling(tmp_path / "run", tiny_model, "").items()
        if key not in ("method", "teacher")
    }
    pairs = [{"prompt": "Q", "chosen": "7", "rejected": "8"}]
    stages = [
        {"name": "sft", "method": "sft", "data": {"train": DEMONSTRATIONS}, "train": {"batch_size": 2}},
        {"name": "dpo", "method": "dpo", "data": {"train": pairs}, "train": {"batch_size": 1}},
        {"method": "distill", "actor": {"path": str(tiny_model)}, "teacher": {"path": "stage:dpo"}},
    ]
    assert main(["check", write_config(shared | {"stages": stages}), "--steps", "1"]) == 0
    run = train(shared | {"stages": stages})
    assert read_metrics(run / "dpo")[0]["loss"] == pytest.approx(np.log(2))
    assert read_metrics(run / "distill")[0]["distill/kl"] > 1e-3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["teacher=null"], "'teacher' is missing"),
        (["teacher={url: 'http://127.0.0.1:1'}", "distill.form=full"], "top_k or sampled"),
        (["teacher={url: 'http://127.0.0.1:1'}", "rollout.temperature=0.5"], "temperature 1"),
        (["algorithm=dapo"], "there are none"),
        (["algorithm=ppo"], "there are none"),
        (["distill.top_k=3"], "no effect"),
        (["method=sft"], "no effect"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(distilling("out", "student", "teacher"), overrides)
