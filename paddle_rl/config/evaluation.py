"""How held-out prompts are answered, and how rejection sampling chooses."""

from pydantic import Field, PositiveInt, model_validator

from paddle_rl.config.rollout import RolloutConfig
from paddle_rl.config.section import Section


class EvaluationConfig(Section):
    """By default one greedy response to each prompt. What is not set here is as in `rollout`."""

    samples: int | None = Field(None, ge=1, le=2**20)
    """Draw this many responses to each prompt instead of the greedy one."""
    pass_at: list[PositiveInt] = []
    """Each k for which pass@k is reported, besides `samples` itself."""
    temperature: float | None = Field(None, gt=0)
    """Replaces `rollout.temperature`."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Replaces `rollout.top_p`."""
    max_new_tokens: int | None = Field(None, ge=1, le=2**24)
    """Replaces `rollout.max_new_tokens`."""

    @model_validator(mode="after")
    def _check(self) -> "EvaluationConfig":
        if self.samples is None:
            self.refuse_changed("pass_at", "temperature", "top_p", because="on greedy evaluation, without 'samples'")
        elif max(self.pass_at, default=0) > self.samples:
            raise ValueError("pass@k needs at least k responses to each prompt. Raise 'samples'.")
        return self

    def sampling(self, rollout: RolloutConfig) -> RolloutConfig:
        own = self.model_dump(include={"temperature", "top_p", "max_new_tokens"}, exclude_none=True)
        return rollout.model_copy(update=own)


class SelectionConfig(Section):
    """Which responses rejection sampling keeps. One that was cut off, or that a reward calls wrong, never is."""

    keep: int = Field(1, ge=1)
    """The most for one prompt: the different responses with the highest rewards."""
    min_reward: float | None = None
    """The lowest reward that is kept."""
