"""A model as its config.json describes it: its blocks of parts, and what follows from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from paddle_rl.errors import UserError
from paddle_rl.models.families import FAMILIES, Family, Scales
from paddle_rl.models.parts import (
    Block,
    CachedHeads,
    CachedState,
    DeltaNet,
    MixtureOfExperts,
    Part,
    RMSNorm,
    SelfAttention,
    UnsupportedModel,
    Vocabulary,
)
from paddle_rl.models.rope import Rope, has_window_rope, rope_of
from paddle_rl.models.settings_file import FamilyKeys, NativeModel, SlidingWindow
from paddle_rl.weights.names import EMBEDDING, LM_HEAD
from paddle_rl.weights.settings_file import AnyModel, Settings, check_values, refuse

SomePart = TypeVar("SomePart", bound=Part)

# What the decoder would need for the models that users bring most often.
_MISSING_PARTS = {
    "nemotron-nas": "layers that each have their own widths, and may leave out attention or the MLP ('block_configs')",
    "nemotron_h": "Mamba layers",
    "deepseek_v2": "latent attention",
    "deepseek_v3": "latent attention",
    "kimi_k2": "latent attention",
    "gpt_oss": "attention sinks, and experts with biases and a clamped activation",
    "gemma2": "soft caps on attention scores and logits",
    "olmo2": "a norm across all heads",
    "olmo3": "a norm across all heads",
    "phi3": "a reader for fused projections, and LongRoPE",
    "qwen3_next": "a reader for the delta net's fused projections",
}


def block_prefix(layer: int) -> str:
    """How the standard names of a block's weights begin."""
    return f"model.layers.{layer}."


@dataclass(frozen=True)
class Architecture:
    model_type: str
    vocab_size: int
    hidden_size: int
    blocks: tuple[Block, ...]
    max_positions: int | None
    tied: bool = False
    norm_eps: float = 0.0  # of the final norm
    rope: Rope = Rope()  # noqa: RUF009 - a tuple
    window_rope: Rope | None = None  # in layers with a sliding window, if theirs is another
    scales: Scales = Scales()  # noqa: RUF009

    @classmethod
    def from_settings(cls, given: Settings, where: str) -> "Architecture":
        """`given` is a config.json of transformers 4 or 5, and `where` names it in errors."""
        family = _family(given, where)
        settings = family.complete(given)
        _check_settings(settings, family, where)
        blocks = _blocks(settings, family, where)
        head_dim = _attention_of(blocks, where).head_dim
        return cls(
            model_type=family.model_type,
            vocab_size=settings["vocab_size"],
            hidden_size=settings["hidden_size"],
            blocks=blocks,
            max_positions=settings.get("max_position_embeddings"),
            tied=bool(settings["tie_word_embeddings"]),
            norm_eps=float(settings["rms_norm_eps"]),
            rope=rope_of(settings, family, head_dim, where),
            window_rope=rope_of(settings, family, head_dim, where, in_window=True) if has_window_rope(family) else None,
            scales=family.scales(settings),
        )

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def embedding(self) -> Vocabulary:
        return Vocabulary(EMBEDDING, self.vocab_size, self.hidden_size)

    @property
    def final_norm(self) -> RMSNorm:
        return RMSNorm("model.norm", self.hidden_size, self.norm_eps, self.scales.norm_offset)

    @property
    def lm_head(self) -> Vocabulary:
        return self.embedding if self.tied else Vocabulary(LM_HEAD, self.vocab_size, self.hidden_size)

    @cached_property
    def parts(self) -> list[Part]:
        """Those of all blocks, in order."""
        return [part for block in self.blocks for part in block.parts]

    def find(self, kind: type[SomePart]) -> SomePart | None:
        """The first part of a kind."""
        return next((part for part in self.parts if isinstance(part, kind)), None)

    def layers_with(self, kind: type[Part]) -> list[int]:
        return [layer for layer, one in enumerate(self.blocks) if any(isinstance(part, kind) for part in one.parts)]

    @cached_property
    def mixture(self) -> MixtureOfExperts | None:
        """The first. All of a model's have as many experts, and choose as many."""
        return self.find(MixtureOfExperts)

    @property
    def attention(self) -> SelfAttention:
        """The first. All of a native model's have the same heads."""
        attention = self.find(SelfAttention)
        assert attention is not None
        return attention

    @property
    def windows(self) -> list[int | None]:
        """By layer."""
        return [block.window for block in self.blocks]

    @cached_property
    def smallest_window(self) -> int | None:
        return min((window for window in self.windows if window is not None), default=None)

    @cached_property
    def attention_cost(self) -> float:
        """The cost of one row attending to one key in every layer, if a row through all matrix products costs 1."""
        per_row = sum(part.flops_per_row for part in self.parts) + self.lm_head.flops_per_row
        return sum(part.flops_per_key for part in self.parts) / per_row

    def caches(self, tensor: int) -> list[CachedHeads]:
        """What each of `tensor` ranks caches in generation, for each layer that has a cache."""
        caches = (part.cache(tensor) for part in self.parts)
        return [cache for cache in caches if cache is not None]

    def states(self, tensor: int) -> list[CachedState]:
        """What each of `tensor` ranks keeps of a sequence in generation, for each recurrent layer."""
        states = (part.state(tensor) for part in self.parts)
        return [state for state in states if state is not None]

    def splits_over(self, tensor: int) -> bool:
        return all(part.splits_over(tensor) for part in self._distinct_parts)

    def misfit(self, tensor: int, pipeline: int) -> str | None:
        """Why the model cannot run under these degrees, in words that follow "the actor's". None if it can."""
        if not self.splits_over(tensor):
            sizes = (f"{size} {what}" for part in self._distinct_parts for what, size in part.split_sizes.items())
            *others, last = list(dict.fromkeys(sizes)) or ["layers"]
            listed = f"{', '.join(others)} and {last}" if others else last
            return f"{listed} do not split over tensor {tensor}"
        if self.layers < pipeline:
            return f"{self.layers} layers do not fill pipeline {pipeline}"
        return None

    def is_projection(self, name: str, kind: str) -> bool:
        """Whether `name` is the "weight" or the "bias" of a projection, or of one of the linear layers in it."""
        module, _, own_kind = name.rpartition(".")
        return own_kind == kind and module in self._projection_modules

    @cached_property
    def _distinct_parts(self) -> list[Part]:
        return list(dict.fromkeys(self.parts))

    @cached_property
    def _projection_modules(self) -> set[str]:
        modules: set[str] = set()
        for layer, block in enumerate(self.blocks):
            for part in block.parts:
                for projection in part.projections:
                    modules.update(block_prefix(layer) + module for module in projection.modules)
        return modules


def _family(settings: Settings, where: str) -> Family:
    model_type = settings.get("model_type")
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type]
    classes = f" ({', '.join(settings['architectures'])})" if settings.get("architectures") else ""
    remote = " It needs remote code, which is never run." if settings.get("auto_map") else ""
    missing = _MISSING_PARTS.get(str(model_type))
    reason = f": the decoder lacks {missing}" if missing else ""
    raise UnsupportedModel(
        f"{where}: the architecture '{model_type}'{classes} is not supported{reason}.{remote} "
        f"Choose a model of one of these types: {', '.join(FAMILIES)}."
    )


def _check_settings(settings: Settings, family: Family, where: str) -> None:
    if settings.get("is_causal") is False:
        raise UserError(
            f"{where}: with is_causal off, the model sees the tokens it is to predict. Choose a causal one."
        )
    check_values(settings, AnyModel, where)  # which a multimodal file has once more, under text_config
    check_values(settings, NativeModel, where, family.setting_names)
    check_values({key: settings[key] for key in family.defaults}, FamilyKeys, where, family.setting_names)

    def key(standard: str) -> str:
        return f"'{family.setting_names.get(standard, standard)}'"

    if settings["num_attention_heads"] % (settings.get("num_key_value_heads") or 1):
        refuse(where, f"{key('num_key_value_heads')} must divide {key('num_attention_heads')}")
    if settings.get("use_sliding_window") and settings.get("max_window_layers", 0) is None:
        refuse(where, f"{key('max_window_layers')} must be a whole number")
    layer_types = settings.get("layer_types") or []
    if layer_types and len(layer_types) != settings["num_hidden_layers"]:
        refuse(where, f"{key('layer_types')} must have one entry for each of {key('num_hidden_layers')}")
    others = set(layer_types) - set(family.layer_types)
    if others:
        raise UnsupportedModel(f"{where}: the layer type '{min(others)}' is not supported in a {family.model_type}.")


def _blocks(settings: Settings, family: Family, where: str) -> tuple[Block, ...]:
    try:
        blocks = tuple(family.block(settings, layer) for layer in range(settings["num_hidden_layers"]))
    except UnsupportedModel as error:
        raise UnsupportedModel(f"{where}: {error}") from None
    for block in blocks:
        check_values({"sliding_window": block.window}, SlidingWindow, where, family.setting_names)
        names = [weight.name for part in block.parts for weight in part.weights]
        if not block.mixer or not block.feed_forward:
            raise ValueError(f"A block of the family {family.model_type} has a branch without parts.")
        if len(set(names)) < len(names):
            raise ValueError(f"A block of the family {family.model_type} uses a name twice: {', '.join(names)}.")
        for part in block.parts:
            _check_sizes(part, where)
    return blocks


def _check_sizes(part: Part, where: str) -> None:
    if isinstance(part, DeltaNet) and part.value_heads % part.key_heads:
        refuse(where, "'linear_num_key_heads' must divide 'linear_num_value_heads'")
    if isinstance(part, MixtureOfExperts):
        groups, chosen = part.router.groups, part.router.chosen_groups
        if part.experts % groups or chosen > groups or (groups > 1 and part.experts < 2 * groups):
            refuse(where, "'n_group' must divide the experts into groups of two or more, and be at least 'topk_group'")
        if part.top_k > part.experts // groups * chosen:
            refuse(where, f"a token cannot choose {part.top_k} of {part.experts // groups * chosen} experts")


def _attention_of(blocks: tuple[Block, ...], where: str) -> SelfAttention:
    """The first attention. Refuses blocks that one KV cache cannot serve."""
    by_block = [[part for part in block.parts if isinstance(part, SelfAttention)] for block in blocks]
    attentions = [part for parts in by_block for part in parts]
    if len({(part.heads, part.kv_heads, part.head_dim) for part in attentions}) != 1 or max(map(len, by_block)) > 1:
        raise UnsupportedModel(
            f"{where}: a model needs attention in some layer, at most one in each, and all of one shape."
        )
    return attentions[0]
