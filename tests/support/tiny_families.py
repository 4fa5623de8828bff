"""Tiny random mixtures and models with delta nets, written without transformers or any code under test."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.tiny import write_tiny_model

EXPERTS, TOP_K, EXPERT_COLUMNS, HIDDEN = 8, 2, 12, 32
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}


def mlp_shapes(module, columns):
    return {
        f"{module}.gate_proj.weight": (columns, HIDDEN),
        f"{module}.up_proj.weight": (columns, HIDDEN),
        f"{module}.down_proj.weight": (HIDDEN, columns),
    }


def mixture_shapes(shared):
    shapes = {"mlp.gate.weight": (EXPERTS, HIDDEN), **mlp_shapes(f"mlp.{shared}", EXPERT_COLUMNS)}
    for expert in range(EXPERTS):
        shapes |= mlp_shapes(f"mlp.experts.{expert}", EXPERT_COLUMNS)
    return shapes


def rewrite(folder, by_layer, config, seed, scale=0.2):
    """`by_layer` has, for each layer, the modules to drop and the shapes of the weights to add."""
    weights, random = load_file(folder / "model.safetensors"), np.random.default_rng(seed + 1)
    for layer, (dropped, shapes) in enumerate(by_layer):
        prefix = f"model.layers.{layer}."
        gone = tuple(prefix + module for module in dropped)
        weights = {name: one for name, one in weights.items() if not name.startswith(gone)}
        for name, shape in shapes.items():
            weights[prefix + name] = random.normal(name == "linear_attn.norm.weight", scale, shape).astype(np.float32)
    settings = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(settings))
    return weights


def write_tiny_mixture(folder, *, seed=0, unwanted=(), **changes):
    """An ERNIE 4.5 MoE with one dense layer and two mixtures. No token chooses the `unwanted` experts."""
    write_tiny_model(folder, seed=seed, model_type="llama", num_hidden_layers=3, **changes)
    config = {
        "model_type": "ernie4_5_moe",
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "moe_num_experts": EXPERTS,
        "moe_k": TOP_K,
        "moe_intermediate_size": EXPERT_COLUMNS,
        "moe_num_shared_experts": 1,
    }
    mixture = ["mlp."], mixture_shapes("shared_experts") | {"mlp.moe_statics.e_score_correction_bias": (1, EXPERTS)}
    weights = rewrite(folder, [([], {}), mixture, mixture], config, seed)
    for name, bias in weights.items():
        if name.endswith("correction_bias"):
            bias *= 0.1
            bias[0, list(unwanted)] = -9
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def fuse(weights):
    """The weights of `write_tiny_mixture` with each layer's experts in two tensors."""
    for layer in 1, 2:
        module = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            np.stack([weights.pop(f"{module}.{expert}.{kind}_proj.weight") for expert in range(EXPERTS)])
            for kind in ("gate", "up", "down")
        )
        weights |= {f"{module}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{module}.down_proj": down}
    return weights


def write_tiny_hybrid(folder, *, seed=0, scale=0.2, mixture=True, **changes):
    """A Qwen3.5 with two delta nets around one attention, and unless told otherwise a mixture in each layer."""
    write_tiny_model(folder, seed=seed, scale=scale, model_type="qwen3", num_hidden_layers=3, **changes)
    config = {
        "model_type": "qwen3_5_moe_text" if mixture else "qwen3_5_text",
        "architectures": ["Qwen3_5MoeForCausalLM" if mixture else "Qwen3_5ForCausalLM"],
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "partial_rotary_factor": 0.5,
        **DELTA_NET,
    }
    channels, values = 2 * 2 * 6 + 4 * 10, 4 * 10
    delta_net = {
        "linear_attn.in_proj_qkv.weight": (channels, HIDDEN),
        "linear_attn.in_proj_z.weight": (values, HIDDEN),
        "linear_attn.in_proj_b.weight": (4, HIDDEN),
        "linear_attn.in_proj_a.weight": (4, HIDDEN),
        "linear_attn.conv1d.weight": (channels, 1, 4),
        "linear_attn.A_log": (4,),
        "linear_attn.dt_bias": (4,),
        "linear_attn.norm.weight": (10,),
        "linear_attn.out_proj.weight": (HIDDEN, values),
    }
    dropped, experts = [], {}
    if mixture:
        dropped, experts = ["mlp."], mixture_shapes("shared_expert") | {"mlp.shared_expert_gate.weight": (1, HIDDEN)}
        sizes = dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], EXPERT_COLUMNS)
        config |= {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, **sizes}
    linear = [*dropped, "self_attn."], delta_net | experts
    gated = dropped, {"self_attn.q_proj.weight": (2 * HIDDEN, HIDDEN)} | experts
    weights = rewrite(folder, [linear, gated, linear], config, seed, scale)
    for name, weight in weights.items():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            weight -= 1  # these scale by 1 + w
        elif name.endswith("A_log"):
            weight -= np.array([5, 4, 2, 0], np.float32)  # some heads remember for hundreds of tokens
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
