"""Decoding steps as graphs, which cost the host one call. Each is used only after it has been seen to be right."""

import logging
import os
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from paddle_rl.device import Capture, Graph, current_device
from paddle_rl.errors import RunStopped, UserError
from paddle_rl.kernels import StepShape
from paddle_rl.models.decoding_step import DecodingStep
from paddle_rl.tensors import to_tensor

logger = logging.getLogger(__name__)

SMALLEST_SIZE = 16
# Of a row's largest entry. A replay runs the same kernels on the same numbers, so it should not differ at all.
TOLERANCE = 0.02


def padded(count: int) -> int:
    """The next of 16, 24, 32, 48, 64, 96 and so on."""
    power = max(SMALLEST_SIZE, 1 << (count - 1).bit_length())
    return power * 3 // 4 if power > SMALLEST_SIZE and count <= power * 3 // 4 else power


class _Captured(NamedTuple):
    graph: Graph
    integers: Tensor  # that it reads
    hidden: Tensor  # that it writes


class StepGraphs:
    """One graph for each shape of step. After a fault it runs plain steps for good."""

    def __init__(self) -> None:
        choice = os.environ.get("PADDLE_RL_GRAPHS") or "auto"
        if choice not in ("auto", "off"):
            raise UserError(f"The environment variable PADDLE_RL_GRAPHS is '{choice}'. Set it to 'auto' or 'off'.")
        self.is_wanted = choice == "auto"
        self._capture: Capture | None = None
        self._graphs: dict[StepShape, _Captured] = {}
        self.fault: str | None = None
        self.replays = 0

    def can_run(self, step: DecodingStep) -> bool:
        return self.is_wanted and not self.fault and step.can_be_captured and current_device().has_graphs

    def run(self, step: DecodingStep, shape: StepShape, integers: Tensor) -> Tensor:
        """What `step` returns, valid until the next call."""
        is_new = shape not in self._graphs
        try:
            if is_new:
                self._add(step, shape)
            captured = self._graphs[shape]
            captured.integers.copy_(integers, False)
            captured.graph.replay()
            self.replays += 1
            if not is_new:
                return captured.hidden
            replayed = captured.hidden.astype("float32").numpy()
        except RunStopped:
            raise
        except Exception as error:  # whatever a driver raises. For want of memory too: a plain step may still fit
            self._turn_off(_described(error))
            return step(shape, integers)
        plain = step(shape, integers)  # second, so that the cache ends up with its keys and values
        expected = plain.astype("float32").numpy()
        bounds = TOLERANCE * np.abs(expected).max(1, keepdims=True)
        if np.isfinite(expected).all() and not (np.abs(replayed - expected) <= bounds).all():
            self._turn_off(f"differs from the plain step by {np.abs(replayed - expected).max():.2g}")
        return plain

    def _add(self, step: DecodingStep, shape: StepShape) -> None:
        """Captures an idle step, so that a graph which ignores its input fails the comparison and harms no sequence."""
        if all(max(shape.blocks) > max(other.blocks) for other in self._graphs):
            self.clear()  # the graphs' memory cannot be used for larger tensors, and would add up
        self._capture = self._capture or current_device().graph_capture()
        integers = to_tensor(step.layout.idle(shape))
        step(shape, integers)  # libraries make their handles and choose their kernels at first use
        graph, hidden = self._capture(lambda: step(shape, integers))
        self._graphs[shape] = _Captured(graph, integers, hidden)

    def clear(self) -> None:
        """Call it before any tensor that a step reads is moved or freed."""
        graphs = [captured.graph for captured in self._graphs.values()]
        self._graphs, self._capture = {}, None
        for graph in graphs:
            graph.reset()

    def _turn_off(self, fault: str) -> None:
        self.fault = fault
        logger.warning(
            "The graph of a decoding step %s. Generation goes on without graphs, more slowly. "
            "PADDLE_RL_GRAPHS=off skips the attempt.",
            fault,
        )
        with suppress(Exception):  # a graph that could not be replayed may not be reset either
            self.clear()


def _described(error: Exception) -> str:
    return f"raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
