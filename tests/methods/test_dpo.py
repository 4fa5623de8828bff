"""Learning from pairs."""

import json
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_rl import UserError, load_config
from tests.support.answering import PAIRS, chat_ids, supervised
from tests.support.numpy_model import NumpyModel
from tests.support.runs import (
    REVEALING_OPTIMIZER,
    ROOT,
    SENSITIVE_OPTIMIZER,
    assert_equivalent_runs,
    assert_identical_runs,
    first_gradients,
    read_metrics,
    train,
    train_on_ranks,
)
from tests.support.tiny import write_tiny_model

SIDES = "chosen", "rejected"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("reference"), seed=5)


def one_step(folder, model, reference, preference, rows=PAIRS, chat=None, **changes):
    if preference.get("loss", "dpo") in ("dpo", "ipo"):
        changes["reference"] = {"path": str(reference)}
    length = {"steps": 1, "batch_size": len(rows), "micro_batch_tokens": 90}
    return train(
        supervised(
            "dpo", folder, model, preference=preference, data={"train": rows, "chat": chat}, train=length, **changes
        )
    )


def response_logprobs(model, side):
    """With <|im_end|> and its newline."""
    return [
        NumpyModel(model).logprobs(chat_ids(model, pair["prompt"], pair[side]))[-len(pair[side]) - 2 :]
        for pair in PAIRS
    ]


@pytest.mark.parametrize("loss", ["dpo", "ipo", "simpo", "orpo"])
def test_each_loss_follows_its_formula(loss, tmp_path, tiny_model, reference):
    (won, lost), of_reference = ([response_logprobs(one, side) for side in SIDES] for one in (tiny_model, reference))
    (w, r), (ref_w, ref_r) = (
        [np.array([one.sum() for one in side]) for side in both] for both in ((won, lost), of_reference)
    )
    n_w, n_r = (np.array([len(one) for one in side]) for side in (won, lost))
    odds_w, odds_r = (mean - np.log1p(-np.exp(mean)) for mean in (w / n_w, r / n_r))
    margins = {
        "dpo": 0.3 * ((w - ref_w) - (r - ref_r)),
        "ipo": (w - ref_w) / n_w - (r - ref_r) / n_r,
        "simpo": 0.3 * (w / n_w - r / n_r),
        "orpo": odds_w - odds_r,
    }[loss]
    losses = {
        "dpo": np.log1p(np.exp(-margins)),
        "ipo": (margins - 1 / 0.6) ** 2,
        "simpo": np.log1p(np.exp(0.5 - margins)),
        "orpo": 0.3 * np.log1p(np.exp(-margins)),
    }[loss]
    preference = {"loss": loss, "beta": 0.3, "likelihood_coef": 0.2, "likelihood_of_prompt": False}
    (row,) = read_metrics(one_step(tmp_path, tiny_model, reference, preference))
    assert row["loss"] == pytest.approx(losses.mean() - 0.2 * w.sum() / n_w.sum(), abs=1e-5)
    assert (row["margin"], row["accuracy"]) == pytest.approx((margins.mean(), (margins > 0).mean()), abs=1e-5)
    assert (row["chosen_logprob"], row["rejected_logprob"]) == pytest.approx(((w / n_w).mean(), (r / n_r).mean()))


@pytest.mark.peer
def test_losses_and_gradients_match_trl(tmp_path, tiny_model, reference, peer_python):
    cases = {
        "dpo": ({}, "dpo", {}),
        "ipo": ({"loss": "ipo", "beta": 0.5}, "dpo", {"loss_type": "ipo", "beta": 0.5}),
        "likelihood": ({"likelihood_coef": 0.3}, "dpo", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
        "simpo": ({"loss": "simpo", "beta": 2}, "cpo", {"loss_type": "simpo", "beta": 2, "cpo_alpha": 0}),
        "orpo": ({"loss": "orpo"}, "orpo", {}),
    }
    rows = [{"prompt": f"{pair['prompt']}: ", **{side: pair[side] for side in SIDES}} for pair in PAIRS]
    given = {"policy": tiny_model, "reference": reference, "rows": rows}
    given["cases"] = {name: theirs for name, (_, *theirs) in cases.items()}
    (tmp_path / "cases.json").write_text(json.dumps(given, default=str))
    subprocess.run([peer_python, ROOT / "tests/peers/trl_preference_losses.py", tmp_path], check=True)
    losses = json.loads((tmp_path / "losses.json").read_text())
    for name, (preference, *_) in cases.items():
        plain = {"chat": False, "optimizer": REVEALING_OPTIMIZER}
        run = one_step(tmp_path / name, tiny_model, reference, preference, rows, **plain)
        assert read_metrics(run)[0]["loss"] == pytest.approx(losses[name], abs=1e-4), name
        theirs = load_file(tmp_path / f"{name}.safetensors")
        for weight, gradient in first_gradients(run, tiny_model).items():
            np.testing.assert_allclose(gradient, theirs[weight], atol=1e-4, err_msg=f"{name}: {weight}")


@pytest.mark.parametrize("actor", [{}, {"lora": {}}], ids=str)
def test_it_starts_at_ln_2_and_learns(actor, tmp_path, tiny_model):
    data = {"train": PAIRS[:7], "eval": PAIRS[7:]}
    config = supervised("dpo", tmp_path, tiny_model, data=data, actor=actor, optimizer={"lr": 0.01})
    before, first, _, last = read_metrics(train(config))
    assert (before["eval/loss"], first["loss"], first["accuracy"]) == pytest.approx((np.log(2), np.log(2), 0.5))
    assert last["eval/accuracy"] == 1 and last["eval/loss"] < 0.6


def test_a_response_that_truncation_empties_is_reported_and_never_a_nan(tmp_path, tiny_model, capsys):
    rows = [*PAIRS[:4], {"prompt": "x" * 60, "chosen": "yes", "rejected": "no"}, {**PAIRS[4], "chosen": "y" * 60}]
    data = {"train": rows, "max_example_tokens": 40, "overlong": "truncate"}
    run = train(supervised("dpo", tmp_path, tiny_model, data=data, preference={"loss": "simpo"}))
    said = capsys.readouterr().err
    assert "truncation leaves nothing of an answer" in said and "truncated 1 of 6" in said
    assert all(np.isfinite(row["loss"]) and row["grad_norm"] > 0 for row in read_metrics(run))


def test_conversations_and_implicit_prompts_read_as_plain_pairs_do(tmp_path, tiny_model, reference):
    def said(role, text):
        return [{"role": role, "content": text}]

    implicit = [{side: said("user", one["prompt"]) + said("assistant", one[side]) for side in SIDES} for one in PAIRS]
    runs = [
        one_step(tmp_path / str(place), tiny_model, reference, {"loss": "ipo"}, rows)
        for place, rows in enumerate([PAIRS, implicit])
    ]
    assert_identical_runs(*runs)


def test_a_chosen_likelihood_that_keeps_falling_is_diagnosed(tmp_path, tiny_model, capsys):
    # Two answers that part only at their first token: to lower the rest of the longer one lowers both.
    rows = [{"prompt": f"Q{number}", "chosen": "a" + "z" * 6, "rejected": "b" + "z" * 12} for number in range(4)]
    config = supervised(
        "dpo", tmp_path / "falls", tiny_model, data={"train": rows}, train={"steps": 10}, optimizer={"lr": 2e-4}
    )
    train(config)
    assert "The chosen answers keep getting less likely" in capsys.readouterr().err
    train(config, f"output_dir={tmp_path / 'held'}", "preference.likelihood_coef=1")
    assert "less likely" not in capsys.readouterr().err


JOBS = {
    "dpo": {"preference": {"likelihood_coef": 0.5}},
    "orpo": {"preference": {"loss": "orpo"}},
}


def sensitive(name, folder, model, **changes):
    data = {"train": PAIRS[:9], "eval": PAIRS[9:]}
    return supervised("dpo", folder, model, data=data, optimizer=SENSITIVE_OPTIMIZER, **JOBS[name], **changes)


@pytest.fixture(scope="module")
def expected(tmp_path_factory, tiny_model):
    return {name: train(sensitive(name, tmp_path_factory.mktemp(name), tiny_model)) for name in JOBS}


@pytest.mark.parametrize(
    "parallel",
    [
        pytest.param({"sharding": 2, "sharding_stage": 3}, marks=pytest.mark.slow),
        *(pytest.param(one, marks=pytest.mark.exhaustive) for one in ({}, {"tensor": 2}, {"pipeline": 2})),
    ],
    ids=str,
)
def test_two_ranks_make_the_same_update(parallel, tmp_path, tiny_model, expected):
    changes = {"parallel": parallel, "train": {"micro_batch_tokens": 70}}
    runs = train_on_ranks(2, *(sensitive(name, tmp_path / name, tiny_model, **changes) for name in JOBS))
    for name, run in zip(JOBS, runs, strict=True):
        assert_equivalent_runs(run, expected[name], tiny_model)


def test_it_resumes_bit_for_bit(tmp_path, tiny_model, expected):
    config = sensitive("dpo", tmp_path, tiny_model)
    train(config, callbacks=[lambda step, _: step == 2])
    with pytest.raises(UserError, match=r"preference\.beta"):
        train(config, "preference.beta=0.2")
    assert_identical_runs(train(config), expected["dpo"])


@pytest.mark.parametrize(
    "overrides", [["preference.gamma=1"], ["preference.loss=simpo", "reference.path=x"], ["rollout.temperature=2"]]
)
def test_a_setting_without_effect_is_refused(overrides, tmp_path):
    with pytest.raises(UserError, match="no effect"):
        load_config(supervised("dpo", tmp_path, "model"), overrides)
