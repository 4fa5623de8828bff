"""The loss of learning from pairs."""

from typing import Literal

from pydantic import Field, model_validator

from paddle_rl.config.section import Section


class PreferenceConfig(Section):
    """How a chosen answer is set against a rejected one. docs/preferences.md has the formulas."""

    loss: Literal["dpo", "ipo", "simpo", "orpo"] = "dpo"
    """The first two measure against a reference model. The others load none."""
    beta: float = Field(0.1, gt=0)
    """dpo and ipo: a higher one keeps the model nearer the reference. simpo: the margin's scale. orpo: its weight."""
    gamma: float = Field(0.5, ge=0)
    """simpo: the margin to reach."""
    likelihood_coef: float | None = Field(None, ge=0)
    """Weight of the chosen answers' negative log-likelihood, as in SFT. By default 0, and 1 for orpo."""
    likelihood_of_prompt: bool | None = None
    """Whether that term covers the prompt too. By default only for orpo."""

    @property
    def needs_reference(self) -> bool:
        return self.loss in ("dpo", "ipo")

    @property
    def likelihood_weight(self) -> float:
        return float(self.loss == "orpo") if self.likelihood_coef is None else self.likelihood_coef

    @property
    def learns_prompt(self) -> bool:
        wanted = self.loss == "orpo" if self.likelihood_of_prompt is None else self.likelihood_of_prompt
        return wanted and self.likelihood_weight > 0

    @model_validator(mode="after")
    def _check(self) -> "PreferenceConfig":
        if self.loss != "simpo":
            self.refuse_changed("gamma", because=f"with the loss '{self.loss}'")
        if not self.likelihood_weight:
            self.refuse_changed("likelihood_of_prompt", because="while likelihood_coef is 0")
        return self
