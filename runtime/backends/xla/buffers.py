"""The buffers of a call on XLA's CPU client, on NumPy's view of the state."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import repeat, starmap
from operator import attrgetter, setitem
from typing import Any

import jax
import numpy as np

from ....ir.errors import DeviceError, StateLostError
from ....ir.graph import Graph, Role
from ....ir.types import Array, TensorType
from ....ir.value import Value
from ....lowering.xla.packing import PackedGraph
from ...arrays import ALIGNMENT, aligned_empty, array_at, bytes_of, out_of_memory
from . import internals
from .resident import Resident, resident_under
from .scratch import has_room

_LARGE_BLOCK = 4 << 20
_array_of = attrgetter("array")


class _Copies:
    """Copies between fixed places. Contiguous ones are made without a Python loop."""

    def __init__(self) -> None:
        self._assignments: list[tuple[Any, Any, Any]] = []

    def add(self, target: Array, source: Array) -> None:
        if target.flags.c_contiguous and source.flags.c_contiguous:
            self._assignments.append((bytes_of(target), slice(None), bytes_of(source)))
        else:
            self._assignments.append((target, ..., source))

    def run(self) -> None:
        collections.deque(starmap(setitem, self._assignments), maxlen=0)


class Buffers:
    def __init__(
        self,
        graph: Graph,
        packed: PackedGraph,
        compiled: Any,
        scratch: AbstractContextManager[None],
        scratch_bytes: int,
        state: Mapping[Value, Array],
        shared: Collection[Value],
    ) -> None:
        """The `shared` inputs share their memory with another, so XLA must not write there."""
        self._compiled, self._sharding = compiled, internals.sharding_on(internals.host_device())
        self._scratch = scratch
        allocated = [scratch_bytes, *(x.type.nbytes for x in packed.graph.outputs)]
        self._large_blocks = [size for size in allocated if size >= _LARGE_BLOCK]
        self._before, self._after = _Copies(), _Copies()
        self._lost, self._has_updates = False, bool(graph.updates)

        residents = {x: self._resident(state[x], x in shared) for x in packed.resident}
        residents |= {
            x: Resident(np.zeros(x.shape, x.dtype), self._sharding) for x in packed.outboxes
        }
        inboxes = {x: aligned_empty(x.type) for x in packed.inboxes}
        boxes = inboxes | {x: residents[x].contents() for x in packed.outboxes}
        self._residents = [residents[x] for x in packed.graph.updates]
        self._addresses = [resident.address for resident in self._residents]

        self._borrowed = [self._shared_with_xla(inboxes[x]) for x in packed.inboxes]
        self._borrowed += [self._borrow(state[x]) for x in packed.borrowed]
        for value, contents in state.items():
            if value in packed.incoming:
                self._before.add(packed.incoming[value].view(boxes), contents)
            if value in packed.stored:
                self._after.add(contents, packed.stored[value].view(boxes))
        self._number_views: list[Any] = [
            packed.incoming[x].view(boxes) for x in graph.inputs_of(Role.NUMBER)
        ]
        self.argument_views = [
            packed.incoming[x].view(boxes) if x in packed.incoming else None
            for x in graph.inputs_of(Role.ARGUMENT)
        ]
        """Where each small argument goes before a call."""
        self.output_views = [
            (value.type, None if place is None else place.view(boxes))
            for value, place in zip(graph.outputs, packed.returned, strict=True)
        ]
        """Where each small output lies after a call."""

    def _resident(self, contents: Array, shared: bool) -> Resident:
        resident = None if shared else resident_under(contents)
        if resident is None:
            # It has to stay where it is, so a resident twin is copied from it and back to it.
            resident = Resident(contents, self._sharding)
            self._before.add(resident.contents(), contents)
            self._after.add(contents, resident.contents())
        return resident

    def _borrow(self, contents: Array) -> Any:
        if not contents.flags.c_contiguous or contents.ctypes.data % ALIGNMENT:
            twin = aligned_empty(TensorType(contents.dtype, contents.shape))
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

    def run_on_arrays(self, arguments: Sequence[Array], numbers: Sequence[float]) -> list[Array]:
        internals.require_threads()
        large = []
        for array, view in zip(arguments, self.argument_views, strict=True):
            if view is None:
                large.append(internals.put(array, self._sharding, copy=False))
            else:
                view[...] = array
        fresh = iter(self.run(large, numbers))
        return [
            _owned(next(fresh), type) if view is None else view.copy()
            for type, view in self.output_views
        ]

    def run(self, large: list[Any], numbers: Sequence[float]) -> list[Any]:
        """From XLA's handles for the large arguments to those for the large outputs."""
        if self._lost:
            raise _state_lost()
        self._before.run()
        collections.deque(map(setitem, self._number_views, repeat(()), numbers), maxlen=0)
        with self._scratch:
            # XLA allocates only once it has been given the state, which it drops if that fails.
            if self._large_blocks and not has_room(self._large_blocks):
                raise out_of_memory(sum(self._large_blocks))
            results = self._execute(large)
        self._after.run()
        return results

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
            # With no updates, only these buffers are lost, and the error may be a signal handler's.
            if self._lost and self._has_updates:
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


def _owned(handle: Any, type: TensorType) -> Array:
    return array_at(handle.unsafe_buffer_pointer(), type, handle)
