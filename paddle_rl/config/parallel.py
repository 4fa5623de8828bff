"""How the work is split over ranks."""

import math
from typing import Literal

from pydantic import Field, model_validator

from paddle_rl.config.section import Section


class ParallelConfig(Section):
    """The layout. Ranks beyond tensor × pipeline × sharding are data parallel. It changes speed and memory."""

    tensor: int = Field(1, ge=1)
    """Ranks that split each layer."""
    sequence: bool = False
    """Also split the activations between layers over the tensor ranks."""
    pipeline: int = Field(1, ge=1)
    """Stages that split the layers."""
    sharding: int = Field(1, ge=1)
    """Data-parallel ranks that split the training state."""
    sharding_stage: Literal[1, 2, 3] = 1
    """What they split: 1 the optimiser state, 2 the gradients too, 3 the weights too."""
    expert: int = Field(1, ge=1)
    """Data-parallel or sharding ranks that share out a mixture's experts in training. It adds no ranks."""
    rollout_tensor: int | None = Field(None, ge=1)
    """Ranks in each generating replica. By default `tensor`, or its greatest common divisor with `rollout_ranks`."""
    rollout_ranks: int = Field(0, ge=0)
    """The job's last ranks only generate and score, and the others only train. At 0 every rank does both."""
    offload: list[Literal["frozen", "trained", "optimizer"]] = []
    """What leaves the device in the phases that do not need it."""
    bucket_mb: float = Field(256.0, gt=0)
    """The most that a rank buffers while it reshards."""
    stall_seconds: float | None = Field(1800.0, gt=0)
    """End a job whose ranks all wait this long for a device or each other. Decoding and rewards count as progress."""

    @property
    def rollout_degree(self) -> int:
        """`rollout_tensor`, with its default filled in."""
        return self.rollout_tensor or math.gcd(self.tensor, self.rollout_ranks)

    @model_validator(mode="after")
    def _check(self) -> "ParallelConfig":
        if self.tensor == 1:
            self.refuse_changed("sequence", because="unless 'tensor' is above 1")
        if self.sharding == 1:
            self.refuse_changed("sharding_stage", because="unless 'sharding' is above 1")
        if self.rollout_ranks % self.rollout_degree:
            raise ValueError("rollout_tensor does not divide rollout_ranks. Change either.")
        return self
