"""PaddleNLP's flat RL configs and its `--key value` options."""

from paddle_rl.config.paddlenlp.translate import is_paddlenlp, translate

__all__ = ["is_paddlenlp", "translate"]
