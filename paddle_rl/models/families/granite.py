"""Dense Granite: Llama with multipliers on the embeddings, the scores, the branches and the logits."""

from dataclasses import replace

from paddle_rl.models.families.family import Family, Scales
from paddle_rl.models.parts import Block, GatedMLP, Part, SelfAttention
from paddle_rl.weights.settings_file import Settings

DEFAULTS = {"embedding_multiplier": 1.0, "attention_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0}


def block_around(settings: Settings, mlp: Part) -> Block:
    bias, scale = settings.get("attention_bias"), settings["attention_multiplier"]
    attention = SelfAttention.from_settings(settings, qkv_bias=bias, output_bias=bias, score_scale=scale)
    return replace(Block.pre_norm(settings, attention, mlp), branch_scale=settings["residual_multiplier"])


def block(settings: Settings, layer: int) -> Block:
    return block_around(settings, GatedMLP.from_settings(settings, bias=settings.get("mlp_bias")))


def scales(settings: Settings) -> Scales:
    return Scales(embedding=settings["embedding_multiplier"], logits=1 / settings["logits_scaling"])


FAMILY = Family("granite", "Granite", block, defaults=DEFAULTS, scales=scales)
