"""Runs a graph on one of JAX's accelerators, on state that the caller owns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ....ir.graph import Graph, Role
from ....ir.types import Array, Order
from ...arrays import as_array, new_tensor, state_array, state_tensor
from ...backend import ArrayCall, BoundExecutable, Executable
from . import dlpack
from .compiler import compile_graph
from .internals import unowned_alias

if TYPE_CHECKING:
    from torch import Tensor


class AcceleratorExecutable(Executable):
    def __init__(self, graph: Graph, device: Any, donates: bool = False) -> None:
        """If it `donates`, a call uses up the written state's arrays, which XLA has to own."""
        inputs = [entry for role in Role for entry in graph.inputs if entry.role is role]
        self.graph, self.device = Graph(inputs, graph.outputs, graph.updates), device
        self.compiled = compile_graph(self.graph, device, donates)
        self.scratch_bytes = getattr(self.compiled.memory_analysis(), "temp_size_in_bytes", None)
        self.written = self.graph.updated_positions()
        self._number_types = [value.dtype for value in self.graph.inputs_of(Role.NUMBER)]

    def listing(self) -> str:
        return self.compiled.as_text() or ""

    def call(self, inputs: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
        """From the arguments and the state to the updates and the outputs, on the accelerator.

        An input is an array of JAX's or NumPy's, or a tensor.
        """
        with jax.enable_x64(True):
            placed = [x if isinstance(x, jax.Array) else self._placed(x) for x in inputs]
            return self.compiled(*placed, *map(np.array, numbers, self._number_types))

    def _placed(self, given: Any) -> Any:
        if dlpack.is_on_gpu(given):
            return dlpack.imported(given, self.device)
        return jax.device_put(
            given if isinstance(given, np.ndarray) else as_array(given), self.device
        )

    def bind_arrays(self, state: Sequence[Array]) -> ArrayCall:
        written = set(self.written)
        with jax.enable_x64(True):
            inputs = [x if n in written else self._placed(x) for n, x in enumerate(state)]

        def run(arguments: Sequence[Array], numbers: Sequence[float]) -> list[Array]:
            results = jax.device_get(self.call([*arguments, *inputs], numbers))
            for number, update in zip(self.written, results, strict=False):
                inputs[number][...] = update
            return [*map(np.array, results[len(written) :])]

        return run

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        return _Bound(self, state, orders)


class _Bound(BoundExecutable):
    """XLA reads a GPU's tensors where they lie, and writes their new contents to its own memory.

    They cannot be donated: XLA may end the process when it is given memory that it does not own.
    """

    def __init__(
        self, executable: AcceleratorExecutable, state: Sequence[Tensor], orders: Sequence[Order]
    ) -> None:
        self._executable, self._state = executable, state
        # A plain view would count as the user's, and a gradient would get new memory in each call.
        self._inputs: list[Any] = [
            state_array(x, order) if x.is_cpu else state_tensor(unowned_alias(x), order)
            for x, order in zip(state, orders, strict=True)
        ]
        self._updated = [self._inputs[number] for number in executable.written]
        on_gpu = [number for number, x in enumerate(state) if not x.is_cpu]
        self._is_on_gpu = bool(on_gpu)
        # Each call imports the first again, which makes XLA wait for what torch has queued.
        for number in on_gpu[1:]:
            if (view := dlpack.view(self._inputs[number], executable.device)) is not None:
                self._inputs[number] = view

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        # Waiting for the results finds a fault before any state is written.
        results = jax.block_until_ready(self._executable.call([*arguments, *self._inputs], numbers))
        updates = [*zip(self._updated, results, strict=False)]
        on_host = [(target, x) for target, x in updates if not dlpack.is_on_gpu(target)]
        for (target, _), x in zip(on_host, jax.device_get([x for _, x in on_host]), strict=True):
            target[...] = x
        outputs = results[len(updates) :]
        if self._is_on_gpu or any(map(dlpack.is_on_gpu, arguments)):
            return dlpack.copy_out([x for x in updates if dlpack.is_on_gpu(x[0])], outputs)
        return [*map(new_tensor, jax.device_get(outputs))]
