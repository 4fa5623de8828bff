"""What models are made of. A part states its weights, their split over ranks, its cache and its cost.

Describing a part needs no Paddle: only its `build` imports the layer that computes it.
"""

from paddle_rl.models.parts.attention import SelfAttention
from paddle_rl.models.parts.base import CachedHeads, CachedState, Part, UnsupportedModel
from paddle_rl.models.parts.block import Block
from paddle_rl.models.parts.delta_net import DeltaNet
from paddle_rl.models.parts.experts import MixtureOfExperts, Router
from paddle_rl.models.parts.heads import ValueHead, Vocabulary
from paddle_rl.models.parts.mlp import GatedMLP
from paddle_rl.models.parts.norm import RMSNorm
from paddle_rl.models.parts.tensors import Layouts, Linear, NormScale, Projection, SmallWeight, Tuning

__all__ = [
    "Block",
    "CachedHeads",
    "CachedState",
    "DeltaNet",
    "GatedMLP",
    "Layouts",
    "Linear",
    "MixtureOfExperts",
    "NormScale",
    "Part",
    "Projection",
    "RMSNorm",
    "Router",
    "SelfAttention",
    "SmallWeight",
    "Tuning",
    "UnsupportedModel",
    "ValueHead",
    "Vocabulary",
]
