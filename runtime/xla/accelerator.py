"""Runs a graph on one of JAX's accelerators, copying written state back after each call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ...ir.graph import Graph, Role
from ...ir.types import Shape
from ..arrays import as_array, new_tensor
from ..backend import BoundExecutable, Executable
from .compiler import compile_graph

if TYPE_CHECKING:
    from torch import Tensor


class AcceleratorExecutable(Executable):
    def __init__(self, graph: Graph, device: Any) -> None:
        inputs = [entry for role in Role for entry in graph.inputs if entry.role is role]
        self.graph, self.device = Graph(inputs, graph.outputs, graph.updates), device
        self.compiled = compile_graph(self.graph, device, donate=False)

    def bind(self, state: Sequence[Tensor], orders: Sequence[Shape | None]) -> BoundExecutable:
        pairs = zip(state, orders, strict=True)
        return _Bound(self, [x if order is None else x.permute(order) for x, order in pairs])


class _Bound(BoundExecutable):
    def __init__(self, executable: AcceleratorExecutable, state: list[Tensor]) -> None:
        self._executable, self._state = executable, state
        tensors = dict(zip(executable.graph.inputs_of(Role.STATE), state, strict=True))
        self._updated = [tensors[value] for value in executable.graph.updates]

    def _imported(self, tensor: Tensor) -> Any:
        array = (
            as_array(tensor)
            if tensor.is_cpu
            else jax.dlpack.from_dlpack(tensor.detach().contiguous())
        )
        return jax.device_put(array, self._executable.device)

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        import torch

        tensors = [*arguments, *self._state]
        on_host = all(tensor.is_cpu for tensor in tensors)
        types = (value.dtype for value in self._executable.graph.inputs_of(Role.NUMBER))
        with jax.enable_x64(True):
            arrays = self._executable.compiled(
                *map(self._imported, tensors), *map(np.array, numbers, types)
            )
            results = [
                new_tensor(np.asarray(x)) if on_host else torch.from_dlpack(x).clone()
                for x in arrays
            ]
        for target, update in zip(self._updated, results, strict=False):
            target.data.copy_(update)
        return results[len(self._updated) :]
