"""The overrides of verl's `main_ppo`, as in its launch scripts, or the same keys as nested YAML."""

from paddle_rl.config.verl.keys import DIALECT
from paddle_rl.config.verl.translate import is_verl, translate

__all__ = ["DIALECT", "is_verl", "translate"]
