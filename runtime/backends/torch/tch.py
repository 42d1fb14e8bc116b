"""The `tch` back end: the graph replayed on PyTorch's kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ....ir import ops
from ....ir.graph import Graph, Role
from ....ir.types import Order
from ...arrays import as_array, number_tensor, state_tensor
from ...backend import Backend, BoundExecutable, Executable
from .foreign import copy_of, plain_kernels
from .kernels import Function, torch_interpreter


class TchBackend(Backend):
    is_thread_safe = True

    def compile(self, graph: Graph) -> Executable:
        return Replayed(graph, torch_interpreter(graph, graph.call_inputs()))


class Replayed(Executable):
    def __init__(self, graph: Graph, evaluate: Function) -> None:
        """`evaluate` takes the arguments, the state and the numbers, and gives the roots."""
        self.graph, self.evaluate = graph, evaluate
        self.fallbacks = list({x.attrs["target"]: None for x in ops.fallback_nodes(graph.nodes)})

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        return _Bound(self, state, orders)


class _Bound(BoundExecutable):
    def __init__(
        self, executable: Replayed, state: Sequence[Tensor], orders: Sequence[Order]
    ) -> None:
        graph = executable.graph
        self._evaluate, self._state, self._orders = executable.evaluate, state, orders
        self._output_count = len(graph.outputs)
        self._number_types = [value.dtype for value in graph.inputs_of(Role.NUMBER)]
        self._updated = graph.updated_positions()

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        state = list(map(state_tensor, self._state, self._orders))
        scalars = map(number_tensor, numbers, self._number_types)
        with plain_kernels():
            computed = self._evaluate([*map(torch.detach, arguments), *state, *scalars])
            # A result may be a view of state, so all are copied before any is stored.
            results = list(map(copy_of, computed))
        for index, update in zip(self._updated, results[self._output_count :], strict=True):
            # Through NumPy, since version counters are for the caller to move.
            as_array(state[index])[...] = as_array(update)
        return results[: self._output_count]


def interpret(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The graph's roots, computed once. They may be views of the inputs."""
    with plain_kernels():
        return torch_interpreter(graph, [entry.value for entry in graph.inputs])(inputs)


def create(name: str) -> Backend:
    return TchBackend()
