"""Checkpoints in FP8, scaled in each of the ways that their writers use."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest

from paddle_rl import UserError
from tests.models.support import edit_config, edit_weights, logits_of, read_config
from tests.support.runs import final_weights, read_weights, settings, train
from tests.support.tiny_families import fuse, write_tiny_mixture

FLOAT8 = {"weights": {"type": "float", "num_bits": 8}}
BY_BLOCK = {"quant_method": "fp8", "weight_block_size": [5, 7]}  # which divides none of the sizes
# The section of config.json, the scale's suffix, and how many rows and columns share one.
SCHEMES = {
    "block": (BY_BLOCK, "_scale_inv", (5, 7)),
    "tensor": ({"quant_algo": "FP8", "config_groups": {"group_0": FLOAT8}}, "_scale", (99, 99)),
    "tensor, undeclared": (None, "_scale", (99, 99)),
    "row": ({"quant_method": "compressed-tensors", "config_groups": {"group_0": FLOAT8}}, "_scale", (1, 99)),
}


def save(tensors, folder):
    """The library's NumPy writer has no FP8."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        kind = "F8_E4M3" if tensor.itemsize == 1 else "F32"
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    content = b"".join(tensor.tobytes() for tensor in tensors.values())
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + content)


def write_pair(folder, scheme, *, fused=False):
    """A model in FP8, and one in float32 with the values that it stands for."""
    (section, suffix, (height, width)), random = SCHEMES[scheme], np.random.default_rng(0)
    narrow, wide = (write_tiny_mixture(folder / name) for name in ("narrow", "wide"))
    weights = fuse(read_weights(narrow)) if fused else read_weights(narrow)
    stored = dict(weights)
    for name in [name for name in weights if "_proj" in name]:
        *experts, rows, columns = weights[name].shape
        scales = random.uniform(0.005, 0.02, (*experts, -(-rows // height), -(-columns // width))).astype(np.float32)
        spread = scales.repeat(height, -2).repeat(width, -1)[..., :rows, :columns]
        stored[name] = (weights[name] / spread).astype(ml_dtypes.float8_e4m3fn)
        stored[name + suffix] = scales.reshape(()) if scales.size == 1 else scales
        stored[name.removesuffix(".weight") + ".input_scale"] = np.ones((), np.float32)
        weights[name] = stored[name].astype(np.float32) * spread
    save(stored, narrow)
    return edit_config(narrow, quantization_config=section), edit_weights(wide, lambda _: weights), stored


@pytest.mark.parametrize(("scheme", "fused"), [*((scheme, False) for scheme in SCHEMES), ("block", True)])
def test_it_computes_with_the_widened_weights(scheme, fused, tmp_path):
    narrow, wide, _ = write_pair(tmp_path, scheme, fused=fused)
    np.testing.assert_array_equal(logits_of(narrow), logits_of(wide))


def test_its_export_is_an_ordinary_model(tmp_path):
    narrow, wide, _ = write_pair(tmp_path, "block")
    runs = [train(settings(tmp_path / f"{one.name}-run", one, actor={"lora": {}})) for one in (narrow, wide)]
    assert "quantization_config" not in read_config(runs[0] / "final")
    assert "leaves no place" not in (runs[0] / "train.log").read_text()
    np.testing.assert_equal(*map(final_weights, runs))


def test_a_weight_without_a_fitting_scale_is_refused(tmp_path):
    narrow, _, stored = write_pair(tmp_path, "block")
    save({name: one for name, one in stored.items() if "0.self_attn.o_proj.weight_scale" not in name}, narrow)
    with pytest.raises(UserError, match=r"o_proj\.weight is stored as F8_E4M3"):
        logits_of(narrow)
    save(stored, edit_config(narrow, quantization_config=BY_BLOCK | {"weight_block_size": [128, 128]}))
    with pytest.raises(UserError, match=r"weight_scale_inv.*cannot scale a weight of the shape"):
        logits_of(narrow)
