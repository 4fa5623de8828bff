"""The length of a run, its updates, evaluations and checkpoints."""

from typing import Literal

from pydantic import Field, model_validator

from paddle_rl.config.section import Section


class BestConfig(Section):
    """Keep the checkpoint of the best evaluation. `best: {}` takes the defaults."""

    metric: str = Field("eval/accuracy", pattern="^eval/")
    """An evaluation key of metrics.jsonl."""
    mode: Literal["max", "min"] = "max"
    """Whether higher or lower is better."""
    patience: int | None = Field(None, ge=1)
    """Stop after this many evaluations in a row without a gain."""
    threshold: float = Field(0.0, ge=0)
    """The gain that restarts the count for `patience` must be larger than this."""
    as_final: bool = False
    """Export the best checkpoint as `final/` instead of the last."""

    @model_validator(mode="after")
    def _check(self) -> "BestConfig":
        if self.patience is None:
            self.refuse_changed("threshold", because="without 'patience'")
        return self


class TrainConfig(Section):
    """A step is one rollout and its updates, or in supervised training one update."""

    steps: int | None = Field(None, ge=1)
    """Steps in the run. With `epochs` too, the run ends at whichever comes first."""
    epochs: float | None = Field(None, gt=0)
    """Passes over the training prompts; one if `steps` is not set either."""
    batch_size: int = Field(32, ge=1)
    """SFT, DPO and reward models: examples or pairs in one step, over all ranks."""
    mini_batch_prompts: int | None = Field(None, ge=1)
    """Prompts, with all their samples, in one optimiser update. By default the whole step."""
    epochs_per_rollout: int = Field(1, ge=1)
    """Passes over each step's samples."""
    micro_batch_tokens: int = Field(4096, ge=1)
    """Tokens in one forward pass on one replica. It changes memory, speed and LoRA dropout's masks, nothing else."""
    max_logprob_gap: float | None = Field(None, gt=0)
    """Stop when sampler and trainer differ by more on any token. By default a bound that suits the dtype."""
    max_mean_logprob_gap: float | None = Field(None, gt=0)
    """Stop when they differ by more on average. Either key replaces the default, which in 16 bits bounds the mean."""
    eval_every: int | None = Field(None, ge=1)
    """Steps between evaluations, besides those before and after training."""
    save_every: int = Field(50, ge=1)
    """Steps between checkpoints, besides those at the end and at a stop."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the newest whole checkpoints are kept, besides the best."""
    save_optimizer: bool = True
    """False saves weights only: a third of the size, but a resume then restarts the optimiser's moments."""
    save_buffer_gib: float | None = Field(None, ge=0, le=2**20)
    """A rank's host memory for saving in the background. By default a quarter of its free share; 0 waits instead."""
    best: BestConfig | None = None
    """Best-checkpoint tracking and early stopping."""
