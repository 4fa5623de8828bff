"""A tiny model of each family with all its features on, in the config.json of transformers 4."""

from dataclasses import fields, replace

import numpy as np

from paddle_rl.models.parts import Block
from paddle_rl.models.rope import Rope
from tests.models.support import edit_weights
from tests.support.tiny import write_tiny_model

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # so that some frequencies are kept, some blended and some stretched
}
ALTERNATING = ["sliding_attention", "full_attention"]
UNTIED = {"tie_word_embeddings": False}
UPPER_WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
CASES = {
    "llama": {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2.0}, "rms_norm_eps": 1e-2},
    "llama3": {"model_type": "llama", "rope_scaling": LLAMA3, "rope_theta": 500.0, **UNTIED},
    "llama_biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "mistral": {"model_type": "mistral", "sliding_window": 6, "head_dim": 16, **UNTIED},
    "ministral": {"model_type": "mistral", "sliding_window": 6, "head_dim": 8, "layer_types": ALTERNATING},
    "qwen2": {"model_type": "qwen2", "sliding_window": 7, "use_sliding_window": False, "max_window_layers": 1},
    "qwen2_window": {"model_type": "qwen2", **UPPER_WINDOW, **UNTIED},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "attention_bias": True, "num_key_value_heads": 1, **UPPER_WINDOW},
    "ernie": {"model_type": "ernie4_5", "head_dim": 16, "use_bias": True, "rope_theta": 5e5},
}
PLAIN_ROPE = tuple(1e4 ** -(np.arange(4) / 4))
# What a decoder that lacked the feature would compute.
WITHOUT = {
    "linear RoPE": ("llama", {"rope": Rope(PLAIN_ROPE)}),
    "norm epsilon": ("llama", {"norm_eps": 1e-6, "eps": 1e-6}),
    "Llama 3 RoPE": ("llama3", {"rope": Rope(tuple(500 ** -(np.arange(4) / 4)))}),
    "own head": ("llama3", {"tied": True}),
    "output bias": ("llama_biases", {"output_bias": False}),
    "MLP bias": ("llama_biases", {"bias": False}),
    "sliding window": ("mistral", {"windows": (None, None)}),
    "exact window": ("mistral", {"windows": (7, 7)}),
    "layer types": ("ministral", {"windows": (6, 6)}),
    "QKV bias": ("qwen2", {"qkv_bias": False}),
    "window switch": ("qwen2", {"windows": (None, 7)}),
    "upper windows": ("qwen2_window", {"windows": (None, None)}),
    "full lower layers": ("qwen2_window", {"windows": (7, 7)}),
    "QK norm": ("qwen3", {"qk_norm": False}),
    "interleaved RoPE": ("ernie", {"rope": Rope(tuple(5e5 ** -(np.arange(8) / 8)))}),
}


def write_case(folder, case, **changes):
    settings = CASES[case] | changes
    attention, mlp = (settings.get(key) or settings.get("use_bias") for key in ("attention_bias", "mlp_bias"))
    random = np.random.default_rng(1)

    def with_biases(weights):
        biased = [name for name in weights if "_proj.weight" in name and (attention if "attn" in name else mlp)]
        return weights | {
            name.replace(".weight", ".bias"): random.normal(0, 0.2, len(weights[name])).astype(np.float32)
            for name in biased
        }

    return edit_weights(write_tiny_model(folder, **settings), with_biases)


def without(architecture, feature):
    """Each change goes to the architecture and to every part that has such a field. `windows` are by layer."""
    _, changes = WITHOUT[feature]

    def changed(described, changes):
        own = {field.name for field in fields(described)}
        return replace(described, **{key: value for key, value in changes.items() if key in own})

    blocks = []
    for block, window in zip(architecture.blocks, changes.get("windows", architecture.windows), strict=True):
        own = changes | {"window": window}
        blocks.append(Block(*(tuple(changed(part, own) for part in one) for one in (block.mixer, block.feed_forward))))
    return changed(architecture, changes | {"blocks": tuple(blocks)})
