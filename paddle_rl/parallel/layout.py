"""How ranks are arranged, as plain arithmetic that needs no process group."""

import math
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Place:
    """The part of a model that a rank holds."""

    tensor: int = 1
    tensor_rank: int = 0
    stages: int = 1
    stage: int = 0
    sequence_parallel: bool = False
    expert: int = 1
    expert_rank: int = 0

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1


class Coordinates(NamedTuple):
    """A rank's number along each axis of a layout."""

    data: int
    stage: int
    sharding: int
    tensor: int


class Seat(NamedTuple):
    """A replica among those that hold a tensor: `data` copies of it, each cut over `sharding` ranks."""

    data: int
    data_rank: int
    sharding: int
    sharding_rank: int
    sharding_stage: int

    def flat_range(self, elements: int) -> range:
        """The range of a flattened parameter that it stores under sharding stage 3. It may reach past the end."""
        length = -(-elements // self.sharding)
        return range(self.sharding_rank * length, (self.sharding_rank + 1) * length)


@dataclass(frozen=True)
class Layout:
    """Degrees of parallelism. Ranks count through tensor first, then sharding, pipeline and data, as in fleet."""

    data: int = 1
    pipeline: int = 1
    sharding: int = 1
    tensor: int = 1
    sharding_stage: int = 0  # 0 without sharding
    sequence_parallel: bool = False
    expert: int = 1  # replicas that share out the experts. It is taken from sharding first, and then from data

    @property
    def ranks(self) -> int:
        return self.data * self.pipeline * self.sharding * self.tensor

    @property
    def replicas(self) -> int:
        """How many different micro-batches are worked on at once."""
        return self.data * self.sharding

    def coordinates(self, rank: int) -> Coordinates:
        rest, tensor = divmod(rank, self.tensor)
        rest, sharding = divmod(rest, self.sharding)
        data, stage = divmod(rest, self.pipeline)
        return Coordinates(data, stage, sharding, tensor)

    def rank_at(self, data: int, stage: int, sharding: int, tensor: int) -> int:
        return ((data * self.pipeline + stage) * self.sharding + sharding) * self.tensor + tensor

    def replica(self, rank: int) -> int:
        at = self.coordinates(rank)
        return at.data * self.sharding + at.sharding

    def place(self, rank: int) -> Place:
        at = self.coordinates(rank)
        experts = self.expert, self.expert_rank(rank)
        return Place(self.tensor, at.tensor, self.pipeline, at.stage, self.sequence_parallel, *experts)

    def expert_rank(self, rank: int) -> int:
        at, (of_data, of_sharding) = self.coordinates(rank), self._expert_factors
        return at.data % of_data * of_sharding + at.sharding % of_sharding

    def seat(self, rank: int, *, of_experts: bool = False) -> Seat:
        """Experts are copied and sharded only among the replicas with the same expert rank."""
        at, (of_data, of_sharding) = self.coordinates(rank), self._expert_factors if of_experts else (1, 1)
        sharding = self.sharding // of_sharding
        stage = self.sharding_stage if sharding > 1 else 0
        return Seat(self.data // of_data, at.data // of_data, sharding, at.sharding // of_sharding, stage)

    def rank_in_seat(self, place: Place, data_rank: int, sharding_rank: int, *, of_experts: bool = False) -> int:
        """Undoes `place` and `seat`."""
        if of_experts:
            of_data, of_sharding = self._expert_factors
            data_rank = data_rank * of_data + place.expert_rank // of_sharding
            sharding_rank = sharding_rank * of_sharding + place.expert_rank % of_sharding
        return self.rank_at(data_rank, place.stage, sharding_rank, place.tensor_rank)

    @property
    def _expert_factors(self) -> tuple[int, int]:
        """What the expert degree takes from the data degree, and from the sharding degree."""
        of_sharding = math.gcd(self.expert, self.sharding)
        return self.expert // of_sharding, of_sharding

    def serves_rollout(self, rollout_tensor: int) -> bool:
        """Whether the training weights are already where rollout needs them."""
        return self.pipeline == self.expert == 1 and self.sharding_stage != 3 and self.tensor == rollout_tensor

    def __str__(self) -> str:
        degrees = {"data": self.data, "pipeline": self.pipeline, "sharding": self.sharding, "tensor": self.tensor}
        notes = {"sharding": f" (stage {self.sharding_stage})"}
        if self.sequence_parallel:
            notes["tensor"] = " (with sequence)"
        parts = [f"{name} {degree}{notes.get(name, '')}" for name, degree in degrees.items() if degree > 1]
        experts = f", with experts over {self.expert}" if self.expert > 1 else ""
        return (" × ".join(parts) or "one process") + experts
