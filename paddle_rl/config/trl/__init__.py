"""The YAML files and flags of TRL's GRPO, SFT and DPO scripts."""

from paddle_rl.config.trl.keys import DIALECT
from paddle_rl.config.trl.translate import is_trl, translate

__all__ = ["DIALECT", "is_trl", "translate"]
