"""The tiny Qwen2 of `tiny.py` in plain NumPy, as a witness that shares no code with the package."""

import json

import numpy as np
from safetensors.numpy import load_file


class NumpyModel:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = {name: one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}

    def logits(self, token_ids):
        """[tokens, vocabulary]"""
        embedding = self.weights["model.embed_tokens.weight"]
        hidden = embedding[np.asarray(token_ids)].astype(np.float64)
        for layer in range(self.config["num_hidden_layers"]):
            name = f"model.layers.{layer}."
            hidden = hidden + self._attention(self._norm(hidden, name + "input_layernorm"), name + "self_attn.")
            normed = self._norm(hidden, name + "post_attention_layernorm")
            gate, up = (self._linear(normed, f"{name}mlp.{part}_proj") for part in ("gate", "up"))
            hidden = hidden + self._linear(gate / (1 + np.exp(-gate)) * up, name + "mlp.down_proj")
        return self._norm(hidden, "model.norm") @ self.weights.get("lm_head.weight", embedding).T

    def logprobs(self, token_ids, temperature=1.0):
        """Of each token but the first."""
        return log_softmax(self.logits(token_ids[:-1]) / temperature)[np.arange(len(token_ids) - 1), token_ids[1:]]

    def _linear(self, hidden, name):
        return hidden @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def _norm(self, hidden, name):
        return hidden / np.sqrt((hidden**2).mean(-1, keepdims=True) + 1e-6) * self.weights[f"{name}.weight"]

    def _attention(self, hidden, name):
        length, size = len(hidden), self.config["head_dim"]
        q, k, v = (
            self._linear(hidden, f"{name}{part}_proj").reshape(length, -1, size).swapaxes(0, 1) for part in "qkv"
        )
        angles = np.tile(np.arange(length)[:, None] / self.config["rope_theta"] ** (np.arange(0, size, 2) / size), 2)

        def rotated(heads):
            first, second = np.split(heads, 2, -1)
            return heads * np.cos(angles) + np.concatenate([-second, first], -1) * np.sin(angles)

        k, v = (np.repeat(heads, len(q) // len(k), 0) for heads in (rotated(k), v))
        scores = np.where(np.tri(length, dtype=bool), rotated(q) @ k.swapaxes(1, 2) / size**0.5, -np.inf)
        return self._linear((np.exp(log_softmax(scores)) @ v).swapaxes(0, 1).reshape(length, -1), name + "o_proj")


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
