"""A mixture's arithmetic against naive formulas, and the faults that other toolkits have had with experts."""

import numpy as np
import paddle
import pytest

from paddle_rl import UserError, kernels
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.loading import load_decoder
from paddle_rl.parallel.storage import to_numpy
from tests.models.support import edit_weights, export, logits_of
from tests.support.runs import assert_equivalent_runs, final_weights, read_metrics, read_weights, settings, train
from tests.support.tiny_families import EXPERTS, fuse, write_tiny_mixture

BIAS = "model.layers.1.mlp.moe_statics.e_score_correction_bias"


@pytest.mark.usefixtures("each_implementation")
@pytest.mark.parametrize("rows", [1, 9, 400])  # with 400, a group is too large for the CPU's own products
def test_grouped_products_and_their_gradients_equal_a_loop_over_choices(rows):
    random = np.random.default_rng(rows)
    choices = np.stack([random.permutation([0, 1, 3, 4])[:2] for _ in range(rows)])  # 2 and 5 get none
    x, matrices, weights, grad = (random.normal(size=shape) for shape in [(rows, 7), (6, 7, 29), (rows, 2), (rows, 29)])
    tensors = [paddle.to_tensor(one, "float32", stop_gradient=False) for one in (x, matrices.reshape(-1, 29), weights)]
    dispatch = kernels.Dispatch(choices, 6, idle=np.array([0, 5]))
    result = dispatch.combine(
        kernels.grouped_linear(dispatch.spread(tensors[0]), tensors[1], dispatch.groups), tensors[2]
    )
    result.backward(paddle.to_tensor(grad, "float32"))

    by_choice = np.einsum("ri,rcio->rco", x, matrices[choices])
    of_matrices = np.zeros_like(matrices)
    np.add.at(of_matrices, choices, np.einsum("rc,ri,ro->rcio", weights, x, grad))
    expected = [
        np.einsum("rc,rco->ro", weights, by_choice),
        np.einsum("rc,rcio,ro->ri", weights, matrices[choices], grad),
        of_matrices.reshape(-1, 29),
        np.einsum("rco,ro->rc", by_choice, grad),
    ]
    for ours, theirs in zip([result, *(tensor.grad for tensor in tensors)], expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-4)


def test_the_cut_of_a_batch_changes_neither_the_update_nor_the_load(tmp_path, mixtures):
    run = train(mixtures.job("ppo", tmp_path, train={"micro_batch_tokens": 20}))
    mixtures.assert_as_one_process([run])
    for row in read_metrics(run):
        loads = [row[f"experts/load/{layer}"] for layer in range(3)]
        assert min(loads) > 1 and row["experts/max_load"] == max(loads)


def test_the_load_is_that_of_the_busiest_expert(tmp_path):
    run = train(settings(tmp_path / "run", write_tiny_mixture(tmp_path / "model", unwanted=range(2, 8))))
    for row in read_metrics(run):  # two of eight take every token
        assert (row["experts/load/1"], row["experts/load/2"], row["experts/unvisited"]) == (4, 4, 0.75)
        assert "experts/load/0" not in row


def test_fused_experts_train_as_separate_ones_and_are_written_fused(tmp_path):
    separate = write_tiny_mixture(tmp_path / "separate")
    fused = edit_weights(write_tiny_mixture(tmp_path / "fused"), fuse)
    assert ModelFolder(fused).weights.fingerprint == ModelFolder(separate).weights.fingerprint
    runs = [train(settings(tmp_path / f"{model.name}-run", model)) for model in (separate, fused)]
    expected, written = fuse(final_weights(runs[0])), final_weights(runs[1])
    assert written.keys() == expected.keys() == read_weights(fused).keys()
    for name, weight in written.items():
        np.testing.assert_array_equal(weight, expected[name], err_msg=name)


def test_the_selection_bias_is_frozen_and_never_rounded(tmp_path):
    close = (7 + np.arange(EXPERTS)[None] * 1e-3).astype(np.float32)  # all one number in bfloat16
    model = edit_weights(write_tiny_mixture(tmp_path / "model"), lambda weights: weights | {BIAS: close})
    loaded = load_decoder(model, "bfloat16").weights["model.layers.1.mlp.gate.e_score_correction_bias"]
    np.testing.assert_array_equal(to_numpy(loaded).T, close, strict=True)
    run = train(settings(tmp_path / "run", model, optimizer={"weight_decay": 0.5}))
    written = read_weights(export(run, tmp_path / "narrow", "--dtype", "bfloat16"))
    np.testing.assert_array_equal(written[BIAS], close, strict=True)
    assert written["model.norm.weight"].itemsize == 2


def test_lora_reaches_every_visited_expert_and_no_router(tmp_path):
    model = write_tiny_mixture(tmp_path / "model", unwanted=[7])
    run = train(settings(tmp_path / "run", model, actor={"lora": {"rank": 2}}))
    before, after = read_weights(model), final_weights(run)
    unchanged = {name for name in before if ".mlp." in name and np.array_equal(before[name], after[name])}
    assert unchanged == {name for name in before if any(word in name for word in (".experts.7.", ".gate.", "statics"))}

    changes = {"actor": {"lora": {"path": str(run / "final" / "adapter")}}, "optimizer": {"lr": 1e-12}}
    continued = train(settings(tmp_path / "continued", model, **changes))
    np.testing.assert_allclose(logits_of(continued / "final"), logits_of(run / "final"), atol=1e-5)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_quantised_experts_compute_what_their_export_does(kind, tmp_path, mixtures):
    hybrid, lora = mixtures.models["hybrid"], {"lora": {"rank": 3}}
    still = {"optimizer": {"lr": 1e-30}, "train": {"steps": 1}}
    rounded = train(settings(tmp_path / "still", hybrid, actor={**lora, "quantization": kind}, **still)) / "final"
    name = "model.layers.0.mlp.experts.5.down_proj.weight"
    assert 0 < np.abs(read_weights(rounded)[name] - read_weights(hybrid)[name]).max() < 0.15
    quantised = train(mixtures.job("lora", tmp_path / "quantised", actor={"quantization": kind}))
    plain = train(mixtures.job("lora", tmp_path / "plain", actor={"path": str(rounded)}))
    assert_equivalent_runs(quantised, plain, rounded)


@pytest.mark.parametrize(
    ("targets", "message"), [(["gate_proj"], "both or neither"), (["q_proj", "in_proj_z"], "names in_proj_z")]
)
def test_targets_that_cannot_be_adapted_are_refused(targets, message, tmp_path, mixtures):
    with pytest.raises(UserError, match=message):
        train(mixtures.job("idle", tmp_path, actor={"lora": {"target_modules": targets}}))


@pytest.mark.parametrize("name", ["ppo", "nf4"])
def test_a_cpu_emulates_bfloat16(name, tmp_path, mixtures):
    run = train(mixtures.job(name, tmp_path, dtype="bfloat16", train={"steps": 1}))
    (row,) = read_metrics(run)
    assert "dtype bfloat16" in (run / "train.log").read_text()
    assert row["grad_norm"] > 0 and row["policy/logprob_gap"] < 0.3
