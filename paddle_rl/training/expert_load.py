"""How evenly a mixture's experts are used, counted at the trained tokens so that packing cannot change it."""

from collections import Counter

import numpy as np

from paddle_rl.models.architecture import Architecture
from paddle_rl.models.parts import MixtureOfExperts
from paddle_rl.models.routing import Routing
from paddle_rl.parallel.ranks import Ranks
from paddle_rl.records import Ints


class ExpertLoad:
    def __init__(self, architecture: Architecture) -> None:
        self._layers = architecture.layers_with(MixtureOfExperts)
        self._experts = architecture.mixture.experts if architecture.mixture else 0
        self._visits = np.zeros((len(self._layers), self._experts), np.int64)
        self._choices: Counter[str] = Counter()

    def add(self, routing: Routing, rows: Ints) -> None:
        """For the mixtures of this pipeline stage."""
        for number in routing.chosen:
            load = routing.load(number, rows, self._experts)
            self._visits[number] += load.visits
            self._choices.update(replayed=load.replayed, differing=load.differing)

    def take_metrics(self, world: Ranks) -> dict[str, float]:
        """Collective. A layer's load is that of its busiest expert, as a multiple of the mean."""
        if not self._layers:
            return {}
        shares = world.gather([self._visits.tolist(), self._choices])
        self._visits[:], self._choices = 0, Counter()
        visits = np.sum([own for own, _ in shares], axis=0)
        if not visits.any():
            return {}
        loads = visits.max(1) / visits.mean(1)
        metrics = {"experts/max_load": float(loads.max()), "experts/unvisited": float((visits == 0).mean())}
        metrics |= {f"experts/load/{layer}": float(load) for layer, load in zip(self._layers, loads, strict=True)}
        replayed, differing = (sum(own.get(key, 0) for _, own in shares) for key in ("replayed", "differing"))
        if replayed:
            metrics["experts/replay_changed"] = differing / replayed
        return metrics
