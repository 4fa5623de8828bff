import json
import shutil

import ml_dtypes
import numpy as np
import pytest

from paddle_rl import load_config
from paddle_rl.errors import UserError
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.starting_weights import StartingWeights
from paddle_rl.models.writing import model_settings, write_model
from paddle_rl.run.plan import plan_models
from paddle_rl.training.plan import load_tokenizer
from tests.models.families import LLAMA3, write_case
from tests.models.numpy_model import numpy_logits
from tests.models.support import IDS, edit_config, edit_weights, logits_of
from tests.support.runs import settings
from tests.support.tiny import write_tiny_model

EMBEDDING = "model.embed_tokens.weight"


def plan(folder, **options):
    config = load_config(settings(folder / "run", folder))
    return plan_models(config, load_tokenizer(config), **options)


def write_sharded(source, destination):
    folder = ModelFolder(source)
    spec = folder.spec()
    write_model(
        destination,
        spec,
        StartingWeights(folder, spec),
        model_settings(folder.settings, spec, "float32"),
        folder.file_layout,
        {},
        20_000,
    )
    for file in source.glob("tokenizer*"):
        shutil.copy(file, destination)
    return destination


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma9", "architectures": ["Gemma9ForCausalLM"]}, r"'gemma9' \(Gemma9ForCausalLM\).*qwen2"),
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "needs remote code"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "RoPE type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type 'longrope'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "RoPE type 'by layer type'"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "needs 'low_freq_factor'"),
        ({"model_type": "llama", "alibi": True}, "'alibi'"),
        ({"model_type": "llama", "rope_scaling_type": "ntk"}, "RoPE type 'ntk'"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantised"),
        ({"quantization_config": {"weight_quantize_algo": "nf4"}}, "already quantised"),
        ({"hidden_size": "32"}, "'hidden_size' must be"),
        ({"rope_theta": None}, "'rope_theta' must be"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"layer_types": ["full_attention"]}, "'layer_types'"),
        ({"num_hidden_layers": 3}, r"lacks the weight model\.layers\.2"),
        ({"intermediate_size": 64}, r"gate_proj.weight has the shape \[48, 32\].*\[64, 32\]"),
        ({"tie_word_embeddings": False}, "lacks the weight lm_head.weight"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(UserError, match=named):
        plan(edit_config(write_tiny_model(tmp_path), **changes))


@pytest.mark.parametrize(
    ("left", "named"), [("pytorch_model.bin", "save_pretrained"), ("model_state.tp00.pdparams", "for each rank")]
)
def test_weights_of_another_kind_get_a_remedy(tmp_path, left, named):
    (write_tiny_model(tmp_path) / "model.safetensors").rename(tmp_path / left)
    with pytest.raises(UserError, match=named):
        plan(tmp_path)


def test_a_cut_file_is_named(tmp_path):
    file = write_tiny_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors cannot be read"):
        plan(tmp_path)


def test_integer_weights_are_refused(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    edit_weights(write_tiny_model(tmp_path), lambda weights: weights | {name: weights[name].astype(np.int8)})
    with pytest.raises(UserError, match=r"up_proj\.weight is stored as I8"):
        plan(tmp_path)


def test_weights_that_the_config_leaves_out_are_reported(tmp_path, caplog):
    plan(write_case(tmp_path, "llama_biases"))
    assert "no place" not in caplog.text
    plan(edit_config(tmp_path, mlp_bias=False))
    assert "6 weights for which its config.json leaves no place" in caplog.text


def test_both_generations_of_config_mean_the_same(tmp_path):
    old = ModelFolder(write_case(tmp_path, "llama3")).architecture
    edit_config(tmp_path, remove=["rope_theta", "rope_scaling"], rope_parameters={**LLAMA3, "rope_theta": 500.0})
    assert ModelFolder(tmp_path).architecture == old


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_files_are_read_exactly(tmp_path, dtype):
    edit_weights(write_tiny_model(tmp_path), lambda weights: {name: one.astype(dtype) for name, one in weights.items()})
    np.testing.assert_allclose(logits_of(tmp_path), numpy_logits(tmp_path, IDS), rtol=0, atol=1e-4)


def test_shards_hold_the_same_model(tmp_path, tiny_model):
    write_sharded(tiny_model, tmp_path)
    files = set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(files) > 2
    np.testing.assert_allclose(logits_of(tmp_path), numpy_logits(tiny_model, IDS), rtol=0, atol=1e-4)
    assert ModelFolder(tmp_path).weights.fingerprint == ModelFolder(tiny_model).weights.fingerprint


def test_a_run_is_planned_from_an_index_whose_shards_have_yet_to_arrive(tmp_path, tiny_model):
    for shard in write_sharded(tiny_model, tmp_path).glob("*.safetensors"):
        shard.unlink()
    assert plan(tmp_path, weights=False).actor.spec.architecture.tied
    with pytest.raises(UserError, match=r"model-00001-of-\d+\.safetensors cannot be read"):
        plan(tmp_path)


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_tied_pair_may_be_stored_under_either_name_or_both(tmp_path, tiny_model, keeps_embedding):
    def change(weights):
        return weights | {"lm_head.weight": weights[EMBEDDING] if keeps_embedding else weights.pop(EMBEDDING)}

    edit_weights(write_tiny_model(tmp_path), change)
    assert ModelFolder(tmp_path).architecture.tied
    np.testing.assert_array_equal(logits_of(tmp_path), logits_of(tiny_model))


def test_a_head_that_came_untied_in_its_last_row_alone_is_used(tmp_path):
    def change(weights):
        head = weights[EMBEDDING].copy()
        head[-1] += 1
        return weights | {"lm_head.weight": head}

    edit_weights(write_tiny_model(tmp_path, vocab_size=1500), change)
    np.testing.assert_allclose(logits_of(tmp_path), numpy_logits(tmp_path, IDS), rtol=0, atol=1e-4)
