"""Runs a graph on XLA's CPU client, directly on torch's memory.

Each buffer that crosses into XLA costs microseconds, which a small model's step cannot afford for
its hundred little tensors. So a tensor takes one of three routes:

- Small ones, and all numbers, travel packed: one buffer per element type in each direction.
- Large state that the step writes is resident: XLA owns it, and updates it in place.
- All else is borrowed: XLA reads torch's memory where it lies.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter, setitem
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ...ir.errors import DeviceError, StateLostError
from ...ir.graph import Graph, Role
from ...ir.types import Array, Shape, TensorType
from ...ir.value import Value
from ...lowering.xla.packing import PackedGraph
from ..arrays import as_array, memory_at, numpy_dtype, state_array, tensor_at
from ..backend import BoundExecutable, Executable
from . import internals
from .compiler import compile_graph
from .resident import Resident, can_ever_move, is_unaliased, resident_of
from .scratch import scratch_for

if TYPE_CHECKING:
    from torch import Tensor

_ALIGNMENT = 64
_ADDRESSES_KEPT = 64
_EVERYTHING = slice(None)
_array_of = attrgetter("array")


def _aligned(type: TensorType) -> Array:
    """XLA borrows only aligned memory, and silently copies any other."""
    raw = np.zeros(type.nbytes + _ALIGNMENT, np.uint8)
    return np.ndarray(type.shape, type.dtype, raw, offset=-raw.ctypes.data % _ALIGNMENT)


def _bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class HostExecutable(Executable):
    def __init__(self, graph: Graph) -> None:
        self.graph, self.packed = graph, PackedGraph(graph)
        self.sharding = internals.sharding_on(internals.host_device())
        self.compiled = compile_graph(self.packed.graph, internals.host_device())
        temporaries = self.compiled.memory_analysis().temp_size_in_bytes
        self.scratch = scratch_for(temporaries) or contextlib.nullcontext()

    def bind(self, state: Sequence[Tensor], orders: Sequence[Shape | None]) -> BoundExecutable:
        values = self.graph.inputs_of(Role.STATE)
        return _Bound(self, dict(zip(values, zip(state, orders, strict=True), strict=True)))


class _Copies:
    """Copies between fixed places. Contiguous ones are made without a Python loop."""

    def __init__(self) -> None:
        self._targets: list[Any] = []
        self._sources: list[Any] = []
        self._keys: list[Any] = []

    def add(self, target: Array, source: Array) -> None:
        as_bytes = target.flags.c_contiguous and source.flags.c_contiguous
        self._targets.append(_bytes(target) if as_bytes else target)
        self._sources.append(_bytes(source) if as_bytes else source)
        self._keys.append(_EVERYTHING if as_bytes else ...)

    def run(self) -> None:
        collections.deque(map(setitem, self._targets, self._keys, self._sources), maxlen=0)


class _Bound(BoundExecutable):
    def __init__(
        self, executable: HostExecutable, state: dict[Value, tuple[Tensor, Shape | None]]
    ) -> None:
        graph, packed = executable.graph, executable.packed
        self._compiled, self._sharding = executable.compiled, executable.sharding
        self._scratch = executable.scratch
        self._before, self._after = _Copies(), _Copies()
        self._waiting: list[Tensor] = []
        self._handles: dict[tuple[int, int], Any] = {}
        self._lost = False

        # Moves come first, since they change the addresses that everything else takes.
        shared = _sharing_memory(state)
        residents = {x: self._resident(*state[x], x in shared) for x in packed.resident}
        residents |= {x: Resident(_aligned(x.type), self._sharding) for x in packed.outboxes}
        inboxes = {x: _aligned(x.type) for x in packed.inboxes}
        boxes = inboxes | {x: as_array(residents[x].tensor()) for x in packed.outboxes}
        self._residents = [residents[x] for x in packed.graph.updates]
        self._addresses = [resident.address for resident in self._residents]

        self._borrowed = [self._shared_with_xla(inboxes[x]) for x in packed.inboxes]
        self._borrowed += [self._borrow(state_array(*state[x])) for x in packed.borrowed]
        for value, (tensor, order) in state.items():
            if value in packed.incoming:
                self._before.add(packed.incoming[value].view(boxes), state_array(tensor, order))
            if value in packed.stored:
                self._after.add(state_array(tensor, order), packed.stored[value].view(boxes))
        views = [
            packed.incoming[x].view(boxes) if x in packed.incoming else None
            for x in graph.inputs_of(Role.ARGUMENT)
        ]
        self._arguments = [(view, 0 if view is None else view.ctypes.data) for view in views]
        self._number_views: list[Any] = [
            packed.incoming[x].view(boxes) for x in graph.inputs_of(Role.NUMBER)
        ]
        self._outputs = [
            (value.type, None if place is None else _tensor_on(place.view(boxes)))
            for value, place in zip(graph.outputs, packed.returned, strict=True)
        ]

    def _resident(self, tensor: Tensor, order: Shape | None, shared: bool) -> Resident:
        resident = None if shared else resident_of(tensor, order, self._sharding)
        if resident is None:
            # It has to stay where it is, so a resident twin is copied from it and back to it.
            contents = state_array(tensor, order)
            resident = Resident(contents, self._sharding)
            twin = as_array(resident.tensor())
            self._before.add(twin, contents)
            self._after.add(contents, twin)
            if not shared and can_ever_move(tensor, order):
                self._waiting.append(tensor)
        return resident

    def _borrow(self, contents: Array) -> Any:
        if not contents.flags.c_contiguous or contents.ctypes.data % _ALIGNMENT:
            twin = _aligned(TensorType(contents.dtype, contents.shape))
            self._before.add(twin, contents)
            contents = twin
        return self._shared_with_xla(contents)

    def _shared_with_xla(self, contents: Array) -> Any:
        handle = internals.put(contents, self._sharding, copy=False)
        if contents.size and handle.unsafe_buffer_pointer() != contents.ctypes.data:
            # Later changes to the tensor would not be seen.
            raise DeviceError(
                f"jax {jax.__version__} copies {contents.dtype} memory that it is asked to share. "
                "Use another release of it, or device='tch'."
            )
        return handle

    def wants_rebinding(self) -> bool:
        return any(map(is_unaliased, self._waiting))

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        if self._lost:
            raise _state_lost()
        self._before.run()
        collections.deque(map(setitem, self._number_views, repeat(()), numbers), maxlen=0)
        large = []
        for position, tensor in enumerate(arguments):
            view, address = self._arguments[position]
            if view is None:
                large.append(self._lent(position, tensor))
            elif tensor.is_contiguous():
                ctypes.memmove(address, tensor.data_ptr(), view.nbytes)
            else:
                view[...] = as_array(tensor)
        with self._scratch:
            results = self._execute(large)
        self._after.run()
        fresh = iter(results)
        return [
            _owned(next(fresh), type) if packed is None else packed.clone()
            for type, packed in self._outputs
        ]

    def _lent(self, position: int, tensor: Tensor) -> Any:
        """XLA's handle for an argument. torch reuses addresses, so handles are kept by address."""
        address = tensor.data_ptr()
        if not tensor.is_contiguous() or address % _ALIGNMENT:
            return internals.put(as_array(tensor), self._sharding, copy=True)
        handle = self._handles.get((position, address))
        if handle is None:
            if len(self._handles) >= _ADDRESSES_KEPT + len(self._arguments):
                self._handles.clear()
            # It holds no reference to the tensor, and is used only while one lies there.
            memory = memory_at(address, tensor.nbytes, owner=None)
            array = np.ndarray(tensor.shape, numpy_dtype(tensor.dtype), memory)
            handle = internals.put(array, self._sharding, copy=False)
            if handle.unsafe_buffer_pointer() == address:
                self._handles[position, address] = handle
        return handle

    def _execute(self, arguments: list[Any]) -> list[Any]:
        residents = self._residents
        try:
            results = self._compiled(*map(_array_of, residents), *self._borrowed, *arguments)
            updated = results[: len(residents)]
            collections.deque(map(setattr, residents, repeat("array"), updated), maxlen=0)
            if results:
                results[-1].block_until_ready()
        except Exception as error:
            self._lost = any(resident.array.is_deleted() for resident in residents)
            if self._lost:
                raise _state_lost() from error
            raise
        if [array.unsafe_buffer_pointer() for array in updated] != self._addresses:
            self._lost = True
            raise _state_lost()
        return results[len(residents) :]


def _state_lost() -> StateLostError:
    return StateLostError(
        "XLA failed while it was updating the parameters and the optimizer state in place, so "
        "their contents are lost. Build the model again from the last checkpoint."
    )


def _tensor_on(array: Array) -> Tensor:
    return tensor_at(array.ctypes.data, TensorType(array.dtype, array.shape), array)


def _owned(array: Any, type: TensorType) -> Tensor:
    return tensor_at(array.unsafe_buffer_pointer(), type, array)


def _sharing_memory(state: dict[Value, tuple[Tensor, Shape | None]]) -> set[Value]:
    """The inputs that lie in one storage with another. XLA assumes that none do."""
    storages = {value: tensor.untyped_storage() for value, (tensor, _) in state.items()}
    spans = sorted(
        ((x.data_ptr(), x.data_ptr() + x.nbytes(), value) for value, x in storages.items()),
        key=lambda span: span[:2],
    )
    shared: set[Value] = set()
    reach, furthest = 0, None
    for start, end, value in spans:
        if start < reach and furthest is not None:
            shared |= {value, furthest}
        if end > reach:
            reach, furthest = end, value
    return shared
