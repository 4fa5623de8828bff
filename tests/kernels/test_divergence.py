"""The divergence head against its definition on whole distributions, and against TRL."""

import subprocess

import numpy as np
import pytest

from paddle_rl.kernels import divergence as module
from paddle_rl.kernels.divergence import Divergence, FullDistribution, TopDistribution, token_divergences
from paddle_rl.records import SharedVocabulary
from paddle_rl.tensors import to_tensor
from tests.support.numpy_model import log_softmax
from tests.support.runs import ROOT

ROWS, TOKENS, K, TEMPERATURE = 7, 23, 4, 0.8
BETAS = [0.0, 0.25, 1.0]
RANDOM = np.random.default_rng(0)
SHAPES = {"hidden": (ROWS, 8), "weight": (TOKENS, 8), "teacher_hidden": (ROWS, 16), "teacher_weight": (TOKENS, 16)}
GIVEN = {name: RANDOM.normal(0, 0.6, shape).astype(np.float32) for name, shape in SHAPES.items()}


def teacher_logprobs(size):
    return log_softmax((GIVEN["teacher_hidden"] @ GIVEN["teacher_weight"].T / TEMPERATURE)[:, :size].astype(float))


def ours(form, beta, vocabulary):
    """The mean divergence, and its gradients."""
    if form == "full":
        teacher = FullDistribution(*map(to_tensor, (GIVEN["teacher_hidden"], GIVEN["teacher_weight"])), 1 / TEMPERATURE)
    else:
        logprobs = teacher_logprobs(vocabulary.size)
        ids = np.argsort(-logprobs)[:, :K]
        teacher = TopDistribution(ids, np.take_along_axis(logprobs, ids, 1).astype(np.float32))
    hidden, weight = to_tensor(GIVEN["hidden"]), to_tensor(GIVEN["weight"])
    hidden.stop_gradient = weight.stop_gradient = False
    loss = token_divergences(hidden, weight, Divergence(teacher, vocabulary, beta), TEMPERATURE).mean()
    loss.backward()
    return {"loss": loss.item(), "hidden": hidden.grad.numpy(), "weight": weight.grad.numpy()}


def by_definition(logits, form, beta, vocabulary):
    """Each outcome is a set of tokens."""
    total, stops = 0.0, set(vocabulary.stop_ids)
    students, teachers = np.exp(log_softmax(logits[:, : vocabulary.size])), np.exp(teacher_logprobs(vocabulary.size))
    for student, teacher in zip(students, teachers, strict=True):
        listed = set(np.argsort(-teacher)[: K if form == "top_k" else None].tolist())
        outcomes = [{token} for token in listed - stops] + [stops] * bool(stops & listed)
        q = [student[list(one)].sum() for one in outcomes]
        p = [teacher[list(one & listed)].sum() for one in outcomes]
        q, p = (np.array([*one, 1 - sum(one)] if form == "top_k" else one) for one in (q, p))
        m = beta * p + (1 - beta) * q
        mixed = beta * p @ np.log(p / m) + (1 - beta) * q @ np.log(q / m)
        total += {0.0: p @ np.log(p / q), 1.0: q @ np.log(q / p)}.get(beta, mixed)
    return total / ROWS


@pytest.mark.parametrize("vocabulary", [SharedVocabulary(TOKENS), SharedVocabulary(20, (1, 5, 6))], ids=str)
@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("form", ["full", "top_k"])
def test_value_and_gradient_follow_the_definition(form, beta, vocabulary, monkeypatch):
    monkeypatch.setattr(module, "CPU_CHUNK_LOGITS", 3 * TOKENS)
    logits = (GIVEN["hidden"] @ GIVEN["weight"].T).astype(float) / TEMPERATURE
    value, slopes = by_definition(logits, form, beta, vocabulary), np.zeros_like(logits)
    for place in np.ndindex(logits.shape):
        moved = logits.copy()
        moved[place] += 1e-7
        slopes[place] = (by_definition(moved, form, beta, vocabulary) - value) / 1e-7 / TEMPERATURE
    result = ours(form, beta, vocabulary)
    assert result["loss"] == pytest.approx(value, abs=1e-5)
    np.testing.assert_allclose(result["hidden"], slopes @ GIVEN["weight"], atol=1e-5)
    np.testing.assert_allclose(result["weight"], slopes.T @ GIVEN["hidden"], atol=1e-5)


@pytest.mark.peer
def test_values_and_gradients_match_trl(tmp_path, peer_python):
    np.savez(tmp_path / "given.npz", **GIVEN, temperature=TEMPERATURE, k=K, betas=BETAS)
    subprocess.run([peer_python, ROOT / "tests/peers/trl_divergences.py", tmp_path], check=True)
    theirs = np.load(tmp_path / "results.npz")
    for form in "full", "top_k":
        for beta in BETAS:
            for name, value in ours(form, beta, SharedVocabulary(TOKENS)).items():
                np.testing.assert_allclose(value, theirs[f"{form} {beta} {name}"], atol=1e-5, err_msg=f"{form} {beta}")
