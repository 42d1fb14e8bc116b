"""Runs a graph on one of JAX's accelerators, copying written state back after each call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ....ir.graph import Graph, Role
from ....ir.types import Array, Order
from ...arrays import as_array, new_tensor
from ...backend import ArrayCall, BoundExecutable, Executable
from .compiler import compile_graph

if TYPE_CHECKING:
    from torch import Tensor


class AcceleratorExecutable(Executable):
    def __init__(self, graph: Graph, device: Any) -> None:
        inputs = [entry for role in Role for entry in graph.inputs if entry.role is role]
        self.graph, self.device = Graph(inputs, graph.outputs, graph.updates), device
        self.compiled = compile_graph(self.graph, device, donate=False)
        self.scratch_bytes = getattr(self.compiled.memory_analysis(), "temp_size_in_bytes", None)

    def listing(self) -> str:
        return self.compiled.as_text() or ""

    def call(self, arrays: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
        """From the arguments and the state to the updates and the outputs, on the accelerator."""
        types = (value.dtype for value in self.graph.inputs_of(Role.NUMBER))
        with jax.enable_x64(True):
            placed = (jax.device_put(array, self.device) for array in arrays)
            return self.compiled(*placed, *map(np.array, numbers, types))

    def bind_arrays(self, state: Sequence[Array]) -> ArrayCall:
        arrays = dict(zip(self.graph.inputs_of(Role.STATE), state, strict=True))
        updated = [arrays[value] for value in self.graph.updates]
        with jax.enable_x64(True):
            inputs = [
                array if value in self.graph.updates else jax.device_put(array, self.device)
                for value, array in arrays.items()
            ]

        def run(arguments: Sequence[Array], numbers: Sequence[float]) -> list[Array]:
            results = list(map(np.array, self.call([*arguments, *inputs], numbers)))
            for target, update in zip(updated, results, strict=False):
                target[...] = update
            return results[len(updated) :]

        return run

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        pairs = zip(state, orders, strict=True)
        return _Bound(self, [x if order is None else x.permute(order) for x, order in pairs])


class _Bound(BoundExecutable):
    def __init__(self, executable: AcceleratorExecutable, state: list[Tensor]) -> None:
        self._executable, self._state = executable, state
        self._updated = [state[number] for number in executable.graph.updated_positions()]

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        import torch

        tensors = [*arguments, *self._state]
        on_host = all(tensor.is_cpu for tensor in tensors)
        with jax.enable_x64(True):
            arrays = self._executable.call(list(map(_imported, tensors)), numbers)
            results = [
                new_tensor(np.asarray(x)) if on_host else torch.from_dlpack(x).clone()
                for x in arrays
            ]
        for target, update in zip(self._updated, results, strict=False):
            target.data.copy_(update)
        return results[len(self._updated) :]


def _imported(tensor: Tensor) -> Any:
    if tensor.is_cpu:
        return as_array(tensor)
    return jax.dlpack.from_dlpack(tensor.detach().contiguous())
