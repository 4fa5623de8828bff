"""Graphs for the simulated device, which has none: a record of operator calls that a replay makes again.

As in a CUDA graph, no Python runs in a replay. Sizes and numbers are fixed, and every tensor from outside must lie
where it did. The simulator's counts show that nothing crosses to the host, and that no operator escapes the record.
"""

from contextlib import ExitStack
from unittest.mock import patch

import paddle
from paddle import Tensor, _C_ops

from tests.accelerator.controls import counting

TRANSFERS = ("uploads", "downloads", "collectives")
METHODS = ("__add__", "__mul__", "__floordiv__", "__getitem__", "astype", "multiply_", "mean")


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


class RecordedGraph:
    def __init__(self, function):
        self._calls, self._depth, self.is_reset = [], 0, False
        operators = [
            (_C_ops, name) for name in dir(_C_ops) if not name.startswith("_") and callable(getattr(_C_ops, name))
        ]
        with ExitStack() as stack, counting() as self._counted:
            for holder, name in [*operators, *((Tensor, name) for name in METHODS), (paddle, "rsqrt")]:
                stack.enter_context(patch.object(holder, name, self._recording(getattr(holder, name))))
            self.output = function()
        assert not any(self._counted[kind] for kind in TRANSFERS), self._counted
        made = {id(tensor) for *_, result in self._calls for tensor in _tensors(result)}
        given = [tensor for _, arguments, _, _ in self._calls for tensor in _tensors(arguments)]
        self._addresses = [(tensor, tensor.data_ptr()) for tensor in given if id(tensor) not in made]
        self.output.scale_(float("nan"))  # a capture computes nothing

    def _recording(self, operator):
        def record(*arguments, **options):
            self._depth += 1
            result = operator(*arguments, **options)
            self._depth -= 1
            if self._depth == 0:
                self._calls.append((operator, arguments, options, result))
            return result

        return record

    def replay(self):
        assert not self.is_reset and all(tensor.data_ptr() == address for tensor, address in self._addresses)
        fresh = {}

        def renewed(value):
            return type(value)(map(renewed, value)) if type(value) in (list, tuple) else fresh.get(id(value), value)

        with counting() as counted:
            for operator, arguments, options, result in self._calls:
                again = operator(*renewed(arguments), **options)
                fresh.update(zip(map(id, _tensors(result)), _tensors(again), strict=True))
        assert counted["operators"] == self._counted["operators"]
        self.output.copy_(fresh[id(self.output)], False)

    def reset(self):
        self.is_reset = True


def give_graphs(device, monkeypatch, kind=RecordedGraph):
    """Returns the list of the graphs that are captured from now on."""
    graphs = []

    def capture(function):
        graphs.append(kind(function))
        return graphs[-1], graphs[-1].output

    monkeypatch.setattr(type(device), "has_graphs", True)
    monkeypatch.setattr(type(device), "graph_capture", lambda _: capture)
    return graphs
