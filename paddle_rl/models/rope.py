"""The frequencies of rotary position embeddings, from settings that a family has completed."""

import math
from typing import Any, NamedTuple

import numpy as np

from paddle_rl.models.families import Family
from paddle_rl.models.parts import UnsupportedModel
from paddle_rl.models.settings_file import RopeKeys
from paddle_rl.weights.settings_file import Settings, check_values, refuse

_ORIGINAL = "original_max_position_embeddings"
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": ("factor", _ORIGINAL, "attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"),
}


class Rope(NamedTuple):
    frequencies: tuple[float, ...] = ()  # one for each pair of channels that turns. Any others are a head's last
    scale: float = 1.0  # multiplies the channels that turn
    interleaved: bool = False


def has_window_rope(family: Family) -> bool:
    """Whether layers with a sliding window turn by angles of their own."""
    return "rope_local_base_freq" in family.defaults


def rope_settings(settings: Settings, family: Family, *, in_window: bool = False) -> dict[str, Any]:
    """`rope_type`, `rope_theta` and the type's own keys, wherever the file has them."""
    # transformers 5 writes rope_parameters; 4 writes rope_theta and rope_scaling, and the latter wins in both.
    scaling, parameters = settings.get("rope_scaling") or {}, settings.get("rope_parameters") or {}
    given, theta = scaling or parameters, settings["rope_theta"]
    if has_window_rope(family):
        of_layers = parameters.get("sliding_attention" if in_window else "full_attention")
        given = (of_layers if isinstance(of_layers, dict) else {}) | ({} if in_window else scaling)
        theta = settings["rope_local_base_freq"] if in_window else theta
    rope = {"rope_theta": theta, "rope_type": given.get("type", "default"), **given}
    part = rope.get("partial_rotary_factor", settings.get("partial_rotary_factor"))
    if "partial_rotary_factor" in family.defaults:
        rope["partial_rotary_factor"] = part
    elif part not in (None, 1):
        rope["rope_type"] = "partial rotary"
    if any(isinstance(value, dict) for value in given.values()):
        rope["rope_type"] = "by layer type"
    if rope["rope_type"] in ("llama3", "yarn"):
        original = settings.get(_ORIGINAL) or rope.get(_ORIGINAL) or settings.get("max_position_embeddings")
        if original:
            rope[_ORIGINAL] = original
    return rope


def rope_of(settings: Settings, family: Family, head_dim: int, where: str, *, in_window: bool = False) -> Rope:
    given = rope_settings(settings, family, in_window=in_window)
    kind = given["rope_type"]
    if not isinstance(kind, str) or kind not in ROPE_KEYS:
        raise UnsupportedModel(f"{where}: the RoPE type '{kind}' is not supported, only {', '.join(ROPE_KEYS)}.")
    rope = {key: given[key] for key in (*ROPE_KEYS[kind], "partial_rotary_factor") if given.get(key) is not None}
    rope["rope_theta"] = given["rope_theta"]
    check_values(rope, RopeKeys, where)
    turning = int(head_dim * rope.get("partial_rotary_factor", 1))
    if turning < head_dim and (turning % 2 or not turning):
        refuse(where, f"'partial_rotary_factor' must leave an even number of channels, not {turning}")
    exponents = np.arange(0, turning, 2, dtype=np.float32) / np.float32(turning)
    frequencies = np.float32(1) / (float(rope["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "yarn" and rope["rope_theta"] <= 1:
        refuse(where, "the RoPE type 'yarn' needs a 'rope_theta' above 1")
    try:
        scaled = _scaled(frequencies, kind, rope)
    except KeyError as error:
        refuse(where, f"the RoPE type '{kind}' needs {error}")
    scale = _yarn_scale(rope) if kind == "yarn" else 1.0
    return Rope(tuple(scaled.tolist()), scale, family.interleaved_rope)


def _scaled(frequencies: np.ndarray, kind: str, rope: Settings) -> np.ndarray:
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / np.float32(rope["factor"])
    # Slow rotations are stretched by `factor`, fast ones are kept, and those between are blended.
    kept = _kept_by_yarn(len(frequencies), rope) if kind == "yarn" else _kept_by_llama3(frequencies, rope)
    return (frequencies * (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _kept_by_llama3(frequencies: np.ndarray, rope: Settings) -> np.ndarray:
    turns = rope[_ORIGINAL] * frequencies.astype(np.float64) / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > low


def _kept_by_yarn(pairs: int, rope: Settings) -> np.ndarray:
    """Peng et al., 2023. The blend is linear in the number of the pair."""

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(rope[_ORIGINAL] / (2 * math.pi * times)) / math.log(rope["rope_theta"])

    first, last = pair_that_turns(rope.get("beta_fast", 32)), pair_that_turns(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return 1 - np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)


def _yarn_scale(rope: Settings) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))

    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return growth(rope["mscale"]) / growth(rope["mscale_all_dim"])
    return growth(1)
