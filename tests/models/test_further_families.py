"""Mixtures, Qwen3.5, Gemma 3, Granite and YaRN against transformers and PEFT, on checkpoints that those wrote."""

from types import SimpleNamespace

import numpy as np
import pytest

from paddle_rl.config.rollout import RolloutConfig
from paddle_rl.models.decoder import OutputOptions
from paddle_rl.models.folder import ModelFolder
from paddle_rl.models.loading import load_decoder
from paddle_rl.packing import pack
from paddle_rl.records import Prompt, TokenPath
from paddle_rl.rollout.generator import GroupRequest
from tests.models.support import export, logits_of, read_config, run_peer, values_of
from tests.support.answering import supervised
from tests.support.generation import replies
from tests.support.runs import read_rows, read_weights, settings, train
from tests.support.tiny import write_tiny_tokenizer

pytestmark = pytest.mark.peer

IDS = np.random.default_rng(0).integers(4, 250, 150)  # over two chunks of a delta net
NEW_TOKENS = 12
SIZES = {
    "vocab_size": 261,
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 3,
    "eos_token_id": 2,
}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 11}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.7, "residual_multiplier": 0.6, "logits_scaling": 1.5}
QWEN3_5 = {
    **SIZES,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 7,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [1, 1, 0]},
}
QWEN3_5_MOE = {**QWEN3_5, **QWEN_EXPERTS, "shared_expert_intermediate_size": 13}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 36}
GEMMA = {
    **SIZES,
    "head_dim": 10,
    "sliding_window": 9,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 7,
    "rope_theta": 900.0,
    "rope_local_base_freq": 40.0,
    "rope_scaling": {"rope_type": "linear", "factor": 3.0},
}
SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
CASES = {
    "yarn": {**SIZES, "model_type": "qwen3", "head_dim": 16, "rope_theta": 200.0, "rope_scaling": YARN},
    "granite": {**SIZES, "model_type": "granite", **GRANITE, "attention_bias": True, "mlp_bias": True},
    "gemma3_text": {**GEMMA, "model_type": "gemma3_text"},
    "gemma3": {"model_type": "gemma3", "text_config": GEMMA, "vision_config": SIGLIP, "mm_tokens_per_image": 4},
    "qwen3_5_text": {**QWEN3_5, "model_type": "qwen3_5_text", "attention_bias": True, "tie_word_embeddings": True},
    "qwen3_5": {"model_type": "qwen3_5", "text_config": QWEN3_5, "vision_config": QWEN_VISION},
    "qwen3_5_moe_text": {**QWEN3_5_MOE, "model_type": "qwen3_5_moe_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe", "text_config": QWEN3_5_MOE, "vision_config": QWEN_VISION},
    "mixtral": {
        **SIZES,
        "model_type": "mixtral",
        "moe_intermediate_size": "unread",
        "num_local_experts": 5,
        "sliding_window": 20,
    },
    "qwen2_moe": {
        **SIZES,
        **QWEN_EXPERTS,
        "model_type": "qwen2_moe",
        "shared_expert_intermediate_size": 13,
        "mlp_only_layers": [1],
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 2,
    },
    "qwen3_moe": {
        **SIZES,
        **QWEN_EXPERTS,
        "model_type": "qwen3_moe",
        "head_dim": 10,
        "norm_topk_prob": True,
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
    },
    "ernie4_5_moe": {
        **SIZES,
        "model_type": "ernie4_5_moe",
        "moe_num_experts": 7,
        "moe_k": 3,
        "moe_intermediate_size": 11,
    },
    "glm4_moe": {
        **SIZES,
        "model_type": "glm4_moe",
        "head_dim": 12,
        "n_routed_experts": 9,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 11,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 8, "truncate": False},
    },
    "granitemoe": {**SIZES, "model_type": "granitemoe", **GRANITE, "num_local_experts": 5, "num_experts_per_tok": 3},
}
# The same as transformers 5 holds them, with fused experts, which is also how Qwen3.5 is published.
AS_LOADED = ["gemma3", "qwen3_5_moe", "mixtral", "qwen3_moe", "ernie4_5_moe", "granitemoe"]
FOLDERS = [*CASES, *(f"{case}-loaded" for case in AS_LOADED)]
FURTHER_TOKENS = {"qwen3_5": ["mtp.fc.weight"], "ernie4_5_moe": ["model.mtp_linear_proj.0.weight"]}
WITH_LORA = [case for case in CASES if "moe" in case or case in ("mixtral", "gemma3", "qwen3_5")]
WITH_CRITIC = ["qwen3_moe", "qwen3_5"]
AS_REWARD_MODEL = ["gemma3_text", "gemma3", "qwen3_5_text", "qwen3_5", "mixtral"]
FUSED = ["experts.gate_up_proj", "experts.down_proj"]
THEIR_ADAPTERS = {
    "qwen3_5_moe": {"target_modules": ["in_proj_qkv", "o_proj"], "target_parameters": FUSED},
    "granitemoe": {"target_modules": ["v_proj"], "target_parameters": FUSED[:1]},
    "mixtral": {"target_modules": [], "target_parameters": FUSED[1:]},
}


def run_settings(root, name, case, **changes):
    return settings(root / name, root / case, **{"train": {"steps": 2}, "optimizer": {"lr": 3e-3}, **changes})


@pytest.fixture(scope="module")
def peer(peer_python, tmp_path_factory):
    root, ids, jobs = tmp_path_factory.mktemp("families"), IDS.tolist(), {}
    for name in FOLDERS:
        case = name.removesuffix("-loaded")
        written = {"settings": CASES[case], "original_format": case == name, "extra": FURTHER_TOKENS.get(name, [])}
        jobs[f"write {name}"] = ["write", {"folder": root / name, **written}]
    for case in CASES:
        jobs[case] = ["differentiate", {"folder": root / case, "ids": ids, "gradients_folder": root / f"{case}-grad"}]
    for case, own in THEIR_ADAPTERS.items():
        adapter = {"adapter": root / f"{case}-adapter", "settings": {"r": 3, "lora_alpha": 5, **own}}
        jobs[f"{case}-adapter"] = ["make_adapter", {"folder": root / case, "ids": ids, **adapter}]
    results, jobs = run_peer(peer_python, "family_models.py", root, jobs), {}

    for name in FOLDERS:
        write_tiny_tokenizer(root / name)
        algorithm = {"name": "ppo" if name in WITH_CRITIC else "grpo"}
        final = train(run_settings(root, f"{name}-run", name, algorithm=algorithm)) / "final"
        jobs[f"{name}-run"] = ["reply", {"folder": final, "ids": ids, "new_tokens": NEW_TOKENS}]
        if name in WITH_CRITIC:
            jobs[f"{name}-critic"] = [
                "classify",
                {"folder": final / "critic", "ids": ids, "task": "TokenClassification"},
            ]
    for case in WITH_LORA:
        run = train(run_settings(root, f"{case}-lora", case, actor={"lora": {"rank": 3}}, optimizer={"lr": 0.02}))
        jobs[f"{case}-lora"] = ["adapted_logits", {"folder": root / case, "adapter": run / "final/adapter", "ids": ids}]
    scorers = [
        train(supervised("reward_model", root / f"{case}-rm", root / case)) / "final" for case in AS_REWARD_MODEL
    ]
    jobs["reward models"] = ["classes", {"folders": scorers}]
    return SimpleNamespace(root=root, results=results | run_peer(peer_python, "family_models.py", root, jobs))


def assert_close(ours, theirs, **options):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4, **options)


@pytest.mark.parametrize("name", FOLDERS)
def test_logits(peer, name):
    expected = peer.results[name.removesuffix("-loaded")]
    assert expected["problems"] == []
    assert np.std(expected["logits"]) > 0.3
    assert_close(logits_of(peer.root / name, IDS), expected["logits"])
    assert ModelFolder(peer.root / name).unused_weights() == []


@pytest.mark.parametrize("case", CASES)
def test_gradients(peer, case):
    decoder, theirs = load_decoder(peer.root / case), ModelFolder(peer.root / f"{case}-grad").weights
    [batch] = pack([[TokenPath.of(IDS[:1], IDS[1:])]], len(IDS))
    outputs = decoder.outputs(decoder(batch), batch.target_rows, batch.targets, OutputOptions(logprobs=True))
    outputs.logprobs.mean().backward()
    frozen = [key for key, layout in decoder.layouts.items() if not layout.trainable]
    assert all(key.endswith("e_score_correction_bias") for key in frozen)
    for key in decoder.layouts.keys() - frozen:
        expected = decoder.layouts[key].assemble(theirs, np.float32)
        scale = min(1, np.abs(expected).max())  # an absolute bound would pass any gradient that is small
        assert scale > 0, key
        assert_close(decoder.weights[key].grad.numpy() / scale, expected / scale, err_msg=key)


@pytest.mark.parametrize("name", FOLDERS)
def test_it_loads_the_trained_model_and_gives_our_greedy_reply(peer, name):
    run, theirs = peer.root / f"{name}-run", peer.results[f"{name}-run"]
    assert max(row["policy/logprob_gap"] for row in read_rows(run) if row["step"]) < 1e-3
    assert theirs["problems"] == []
    assert np.abs(np.subtract(theirs["logits"], peer.results[name.removesuffix("-loaded")]["logits"])).max() > 1e-2
    assert_close(logits_of(run / "final", IDS), theirs["logits"])
    tokenizer = SimpleNamespace(stop_token_ids=frozenset(), decode=lambda ids, **_: "")
    request, config = GroupRequest(Prompt(IDS), 0, range(1), (0,)), RolloutConfig(max_new_tokens=NEW_TOKENS)
    [sample] = replies(load_decoder(run / "final"), tokenizer, [request], config, greedy=True)
    assert sample.token_ids.tolist() == theirs["tokens"]


@pytest.mark.parametrize("name", FOLDERS)
def test_the_export_has_the_layout_of_its_source(peer, name):
    final = peer.root / f"{name}-run" / "final"
    source, written = read_weights(peer.root / name), read_weights(final)
    assert {key: one.shape for key, one in written.items()} == {key: one.shape for key, one in source.items()}
    assert read_config(final)["architectures"] == read_config(peer.root / name)["architectures"]
    carried = [key for key in source if any(word in key for word in ("vis", "multi_modal", "mtp"))]
    assert bool(carried) == ("text_config" in read_config(final) or name in FURTHER_TOKENS)
    assert (final / "preprocessor_config.json").exists() == ("text_config" in read_config(final))
    for key in carried:
        assert written[key].dtype == source[key].dtype
        np.testing.assert_array_equal(written[key], source[key], err_msg=key)


@pytest.mark.parametrize("case", WITH_CRITIC)
def test_it_loads_the_critic(peer, case):
    theirs = peer.results[f"{case}-critic"]
    assert theirs["problems"] == []
    assert np.std(theirs["logits"]) > 1e-3
    assert_close(values_of(peer.root / f"{case}-run" / "final" / "critic", IDS), np.array(theirs["logits"])[:, 0])


def test_a_reward_model_declares_the_class_that_loads_it(peer):
    assert len(peer.results["reward models"]) == len(AS_REWARD_MODEL)
    for declared, loaded, problems in peer.results["reward models"]:
        assert (declared, problems) == (loaded, [])


@pytest.mark.parametrize("case", WITH_LORA)
def test_peft_loads_our_adapter(peer, case):
    theirs = peer.results[f"{case}-lora"]
    assert np.abs(np.subtract(theirs, peer.results[case]["logits"])).max() > 0.1
    assert_close(logits_of(peer.root / f"{case}-lora" / "final", IDS), theirs)


@pytest.mark.parametrize("case", THEIR_ADAPTERS)
def test_a_run_starts_from_an_adapter_of_peft(peer, case, tmp_path):
    changes = {"actor": {"lora": {"path": str(peer.root / f"{case}-adapter")}}, "optimizer": {"lr": 1e-12}}
    run = train(run_settings(peer.root, f"{case}-continued", case, **changes))
    theirs = peer.results[f"{case}-adapter"]
    assert np.abs(np.subtract(theirs, peer.results[case]["logits"])).max() > 0.1
    np.testing.assert_allclose(logits_of(export(run, tmp_path / "merged"), IDS), theirs, atol=1e-3)
