"""What a family states: the parts of its blocks, and the names in its files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paddle_rl.models.parts import Block
from paddle_rl.weights.names import STANDARD_NAMES, WeightNames
from paddle_rl.weights.settings_file import Settings

LLAMA_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "tie_word_embeddings": False, "hidden_act": "silu"}


class Scales(NamedTuple):
    """Around the blocks."""

    embedding: float = 1.0  # multiplies the embeddings
    logits: float = 1.0  # multiplies the logits
    norm_offset: float = 0.0  # is added to the weight of the final norm


@dataclass(frozen=True)
class Family:
    """Standard keys and standard names of weights are those of transformers' Llama."""

    model_type: str
    class_prefix: str  # of its classes in transformers, before "ForCausalLM"
    block: Callable[[Settings, int], Block]  # from the complete settings and a layer's number
    defaults: Settings = field(default_factory=dict)  # by standard key, for what a file leaves out
    setting_names: Mapping[str, str] = field(default_factory=dict)  # standard key → the key in config.json
    weight_names: WeightNames = STANDARD_NAMES
    interleaved_rope: bool = False  # RoPE turns neighbouring channels, not those half a head apart
    setting_aliases: Mapping[str, str] = field(default_factory=dict)  # a key that is read too → its standard key
    module_names: WeightNames | None = None  # in a model that transformers 5 has loaded, if not `weight_names`
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention", "attention")
    scales: Callable[[Settings], Scales] = lambda settings: Scales()
    text_classifier: str = ""  # what a classifier without vision has after `class_prefix`
    is_multimodal: bool = False  # the text model's settings are under `text_config`
    carried: Callable[[Settings], tuple[str, ...]] = lambda settings: ()  # how the names of unused weights begin

    def complete(self, given: Settings) -> dict[str, Any]:
        """A config.json under standard keys, with defaults for what it leaves out."""
        return {**LLAMA_DEFAULTS, **self.defaults, **self.with_standard_keys(self.text_settings(given))}

    def text_settings(self, given: Settings) -> dict[str, Any]:
        if not self.is_multimodal:
            return dict(given)
        text = dict(given.get("text_config") or {})
        if given.get("tie_word_embeddings"):  # either level may say so. A head of its own in the files overrules both
            text["tie_word_embeddings"] = True
        return text

    @property
    def loaded_names(self) -> WeightNames:
        """Those that PEFT's adapters use."""
        return self.module_names or self.weight_names

    def standard_name(self, name: str) -> str:
        """Of a weight in either spelling."""
        standard = self.weight_names.standard(name)
        return self.loaded_names.standard(name) if standard == name else standard

    def with_standard_keys(self, settings: Settings) -> dict[str, Any]:
        return _renamed(
            settings, {**self.setting_aliases, **{theirs: ours for ours, theirs in self.setting_names.items()}}
        )

    def with_file_keys(self, settings: Settings) -> dict[str, Any]:
        return _renamed(settings, self.setting_names)


def _renamed(settings: Settings, names: Mapping[str, str]) -> dict[str, Any]:
    """A renamed key replaces one that already has its new name."""
    kept = {key: value for key, value in settings.items() if key not in names}
    return kept | {names[key]: value for key, value in settings.items() if key in names}
