"""The `ndarray` back end: the IR's own NumPy interpreter."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...ir.graph import Graph, Role
from ...ir.interpreter import Interpreter
from ...ir.types import Array, Order
from ..arrays import as_array, new_tensor, state_array
from ..backend import ArrayCall, Backend, BoundExecutable, Executable

if TYPE_CHECKING:
    from torch import Tensor


class NdarrayBackend(Backend):
    is_thread_safe = True

    def compile(self, graph: Graph) -> Executable:
        return _Interpreted(graph)


class _Interpreted(Executable):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.evaluate = Interpreter(graph.call_inputs(), graph.roots)

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        return _Bound(self, list(map(state_array, state, orders)))

    def bind_arrays(self, state: Sequence[Array]) -> ArrayCall:
        return functools.partial(
            _Bound(self, list(state)).call, functools.partial(np.array, order="C")
        )

    def listing(self) -> str:
        return str(self.graph)


class _Bound(BoundExecutable):
    def __init__(self, executable: _Interpreted, state: list[Array]) -> None:
        graph = executable.graph
        self._evaluate, self._state = executable.evaluate, state
        self._output_count = len(graph.outputs)
        self._number_types = [value.dtype.type for value in graph.inputs_of(Role.NUMBER)]
        self._updated = [state[number] for number in graph.updated_positions()]

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        return self.call(new_tensor, list(map(as_array, arguments)), numbers)

    def call(
        self, copy: Callable[[Array], Any], arguments: Sequence[Array], numbers: Sequence[float]
    ) -> list[Any]:
        scalars = [make(x) for make, x in zip(self._number_types, numbers, strict=True)]
        results = self._evaluate([*arguments, *self._state, *scalars])
        outputs = list(map(copy, results[: self._output_count]))
        # A result may be a view of state, so all are copied before any is stored.
        updates = [np.array(array) for array in results[self._output_count :]]
        for target, update in zip(self._updated, updates, strict=True):
            target[...] = update
        return outputs


def create(name: str) -> Backend:
    return NdarrayBackend()
