"""Spell an export's small files so that transformers 4 and 5 read the same from them."""

import json
from pathlib import Path
from typing import Any

from paddle_rl.models.architecture import FAMILIES, Architecture, Settings, rope_settings
from paddle_rl.models.settings_file import read_json


def portable_settings(original: Settings, model: Architecture) -> dict[str, Any]:
    """Version 4 passes over `rope_parameters` in silence, while 5 reads both spellings."""
    rope = {key: value for key, value in rope_settings(original).items() if key != "type"}
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    settings = {key: value for key, value in original.items() if key != "rope_scaling"}
    settings["rope_theta"] = rope["rope_theta"]
    if rope["rope_type"] != "default":
        settings["rope_scaling"] = scaling
    if "rope_parameters" in original:
        settings["rope_parameters"] = rope
    # What a file leaves out, each release fills in by its own rules.
    settings.update(head_dim=model.head_dim, num_key_value_heads=model.kv_heads, rms_norm_eps=model.norm_eps)
    if "sliding_window" in FAMILIES[model.model_type].defaults:
        if model.smallest_window:
            settings["sliding_window"] = model.smallest_window
        if original.get("layer_types"):
            settings["layer_types"] = ["sliding_attention" if one else "full_attention" for one in model.windows]
    return settings


def make_tokenizer_portable(folder: Path) -> None:
    file = folder / "tokenizer_config.json"
    settings = read_json(file)
    # Version 5 writes a list under this key, on which 4 fails. Both read a list under the older one.
    if isinstance(extra := settings.get("extra_special_tokens"), list):
        older = settings.get("additional_special_tokens") or []
        settings["additional_special_tokens"] = older + [token for token in extra if token not in older]
        del settings["extra_special_tokens"]
    # Version 4 overwrites this switch of tokenizer.json with the setting, or with false.
    splitter = read_json(folder / "tokenizer.json").get("pre_tokenizer") or {}
    if "add_prefix_space" in splitter:
        settings["add_prefix_space"] = splitter["add_prefix_space"]
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
