"""Runs a graph on XLA's CPU client, directly on torch's memory.

Each buffer that crosses into XLA costs microseconds, which a small model's step cannot afford for
its hundred little tensors. So a tensor takes one of three routes:

- Small ones, and all numbers, travel packed: one buffer per element type in each direction.
- Large state that the step writes is resident: XLA owns it, and updates it in place.
- All else is borrowed: XLA reads torch's memory where it lies.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import json
import os
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from ....ir import ops
from ....ir.graph import Graph, Role
from ....ir.types import Array, Order, TensorType
from ....ir.value import Value
from ....lowering.xla.packing import PackedGraph
from ...arrays import (
    ALIGNMENT,
    array_at,
    as_array,
    numpy_dtype,
    overlapping,
    state_array,
    tensor_at,
)
from ...backend import ArrayCall, BoundExecutable, Executable, Launch
from ...cache.versions import host_processor
from . import internals, kernels
from .buffers import Buffers
from .compiler import compile_graph
from .resident import adopted, can_ever_move, is_unaliased, move_if_safe, resident_under
from .scratch import scratch_for

if TYPE_CHECKING:
    from torch import Tensor

_ADDRESSES_KEPT = 64


@functools.cache
def host_code_version() -> str:
    """What an XLA executable for the CPU depends on."""
    packages = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib")]
    flags = os.environ.get("XLA_FLAGS", "").split()
    return ", ".join([*packages, host_processor(), *flags])


class HostExecutable(Executable):
    _prepared: Callable[[], Graph] | None = None
    """Set if the code was stored, since `graph` is then only an outline."""

    def __init__(self, graph: Graph, code: bytes | None = None) -> None:
        internals.require_threads()
        self.graph, self.packed = graph, PackedGraph(graph)
        device, packed = internals.host_device(), self.packed.graph
        self.sharding = internals.sharding_on(device)
        if code is None:
            self.compiled = compile_graph(packed, device)
        else:
            inputs = [entry.value.type for entry in packed.inputs]
            results = [value.type for value in (*packed.updates, *packed.outputs)]
            self.compiled = internals.deserialized(code, inputs, results, device)
        self.scratch_bytes = temporaries = self.compiled.memory_analysis().temp_size_in_bytes
        self.scratch = scratch_for(temporaries) or contextlib.nullcontext()

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        internals.require_threads()
        return _Bound(self, state, orders)

    def move_arrays(self, state: list[Array]) -> None:
        internals.require_threads()
        written = set(self.packed.resident)
        for position, value in enumerate(self.graph.inputs_of(Role.STATE)):
            if value in written and resident_under(state[position]) is None:
                state[position] = adopted(state[position], self.sharding).contents()

    def bind_arrays(self, state: Sequence[Array]) -> ArrayCall:
        values = self.graph.inputs_of(Role.STATE)
        return self.buffers(dict(zip(values, state, strict=True))).run_on_arrays

    def buffers(self, state: dict[Value, Array], shared: Collection[Value] = ()) -> Buffers:
        internals.require_threads()
        scratch = self.scratch, self.scratch_bytes or 0
        return Buffers(self.graph, self.packed, self.compiled, *scratch, state, shared)

    def listing(self) -> str:
        return self.compiled.as_text() or ""

    @functools.cached_property
    def launches(self) -> Sequence[Launch]:  # type: ignore[override]
        packed = self.packed if self._prepared is None else PackedGraph(self._prepared())
        return kernels.launches_in(self.listing(), packed.graph)

    def time_launches(self) -> list[float] | None:
        return kernels.profile(self, self.graph)

    def serialize(self) -> bytes | None:
        """One line with the version and what the passes did to the packing, then XLA's code."""
        position = {entry.value: index for index, entry in enumerate(self.graph.inputs)}
        written = [(position[x], x in self.packed.incoming) for x in self.graph.updates]
        header = json.dumps([host_code_version(), written])
        return (code := internals.serialized(self.compiled)) and header.encode() + b"\n" + code

    @staticmethod
    def deserialize(graph: Graph, code: bytes, prepared: Callable[[], Graph]) -> HostExecutable:
        """Skips the passes: packing needs only an outline that reads and writes the same inputs."""
        header, _, executable = code.partition(b"\n")
        version, written = json.loads(header)
        if version != host_code_version():  # `cpu` stores such code under a version without JAX's.
            raise ValueError(f"it is for {version}, and this is {host_code_version()}")
        updates = {}
        for position, is_read in written:
            value = graph.inputs[position].value
            updates[value] = value if is_read else ops.full_like(value, 0)
        outputs = [ops.full_like(value, 0) for value in graph.outputs]
        restored = HostExecutable(Graph(graph.inputs, outputs, updates), executable)
        restored._prepared = prepared
        return restored


class _Bound(BoundExecutable):
    def __init__(
        self, executable: HostExecutable, tensors: Sequence[Tensor], orders: Sequence[Order]
    ) -> None:
        self._sharding = executable.sharding
        self._handles: dict[tuple[int, int], Any] = {}
        values = executable.graph.inputs_of(Role.STATE)
        state = dict(zip(values, zip(tensors, orders, strict=True), strict=True))
        # XLA assumes that no two inputs share memory.
        shared = {values[number] for number in overlapping(tensors, set(range(len(values))))}
        # Moves come first, since they change the addresses that everything else takes.
        movable = [state[value] for value in executable.packed.resident if value not in shared]
        for tensor, order in movable:
            move_if_safe(tensor, order, self._sharding)
        self._waiting = [tensor for tensor, order in movable if can_ever_move(tensor, order)]

        buffers = executable.buffers({x: state_array(*state[x]) for x in state}, shared)
        self._buffers = buffers
        self._arguments = [(x, 0 if x is None else x.ctypes.data) for x in buffers.argument_views]
        self._outputs = [
            (type, None if x is None else _tensor_on(x)) for type, x in buffers.output_views
        ]

    def wants_rebinding(self) -> bool:
        return any(map(is_unaliased, self._waiting))

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        internals.require_threads()
        large = []
        for position, tensor in enumerate(arguments):
            view, address = self._arguments[position]
            if view is None:
                large.append(self._lent(position, tensor))
            elif tensor.is_contiguous():
                ctypes.memmove(address, tensor.data_ptr(), view.nbytes)
            else:
                view[...] = as_array(tensor)
        fresh = iter(self._buffers.run(large, numbers))
        return [
            _owned(next(fresh), type) if packed is None else packed.clone()
            for type, packed in self._outputs
        ]

    def _lent(self, position: int, tensor: Tensor) -> Any:
        """XLA's handle for an argument. torch reuses addresses, so handles are kept by address."""
        address = tensor.data_ptr()
        if not tensor.is_contiguous() or address % ALIGNMENT:
            return internals.put(as_array(tensor), self._sharding, copy=True)
        handle = self._handles.get((position, address))
        if handle is None:
            if len(self._handles) >= _ADDRESSES_KEPT + len(self._arguments):
                self._handles.clear()
            # It holds no reference to the tensor, and is used only while one lies there.
            array = array_at(address, TensorType(numpy_dtype(tensor.dtype), tensor.shape), None)
            handle = internals.put(array, self._sharding, copy=False)
            if handle.unsafe_buffer_pointer() == address:
                self._handles[position, address] = handle
        return handle


def _tensor_on(array: Array) -> Tensor:
    return tensor_at(array.ctypes.data, TensorType(array.dtype, array.shape), array)


def _owned(array: Any, type: TensorType) -> Tensor:
    return tensor_at(array.unsafe_buffer_pointer(), type, array)
