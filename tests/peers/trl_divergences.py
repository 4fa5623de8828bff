"""`trl_divergences FOLDER`: TRL's distillation losses and gradients for the states and heads in FOLDER/given.npz."""

import sys
from pathlib import Path

import numpy as np
import torch
from trl.experimental.async_distillation.async_distillation_trainer import _add_tail_bucket, _jsd_divergence
from trl.trainer.distillation_trainer import _chunked_divergence_loss

folder = Path(sys.argv[1])
given = {name: torch.from_numpy(array) for name, array in np.load(folder / "given.npz").items()}
temperature, results = float(given["temperature"]), {}


def full(hidden, weight, beta):
    teacher = given["teacher_hidden"][None], weight, given["teacher_weight"]
    return _chunked_divergence_loss(hidden[None], *teacher, torch.ones(1, len(hidden)), beta, temperature=temperature)[
        0
    ]


def top_k(hidden, weight, beta):
    listed, ids = (given["teacher_hidden"] @ given["teacher_weight"].T / temperature).log_softmax(-1).topk(given["k"])
    student = (hidden @ weight.T / temperature).log_softmax(-1).gather(1, ids)
    (student, support), (teacher, _) = (_add_tail_bucket(one, ids >= 0) for one in (student, listed))
    return _jsd_divergence(student, teacher, beta, support).sum(-1).mean()


for form in full, top_k:
    for beta in given["betas"].tolist():
        hidden, weight = (given[name].clone().requires_grad_() for name in ("hidden", "weight"))
        loss = form(hidden, weight, beta)
        loss.backward()
        for name, value in ("loss", loss.detach()), ("hidden", hidden.grad), ("weight", weight.grad):
            results[f"{form.__name__} {beta} {name}"] = value.numpy()
np.savez(folder / "results.npz", **results)
