"""Calls on the user's own tensors. They stay the truth, and the server has copies of them."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from ....ir.graph import Graph, Role
from ....ir.types import Array, Order
from ....ir.value import ancestors
from ...arrays import as_array, new_tensor, overlapping, state_array
from ...backend import BoundExecutable
from ...internals import version_of
from ...stamps import Stamps
from .messages import dense_bytes
from .program import ServerProgram
from .session import Handle, Session

if TYPE_CHECKING:
    from torch import Tensor


class _Copy(Handle):
    """The server's copy of some memory. All programs of a session that use that memory share it."""

    digest: bytes | None = None
    """That of the server's contents. None if they are unknown."""


_copies: weakref.WeakValueDictionary[Hashable, _Copy] = weakref.WeakValueDictionary()


def _copies_of(arrays: Sequence[Array], session: Session) -> list[_Copy]:
    found, earlier = [], collections.Counter[Hashable]()
    for array in arrays:
        place = id(session), array.ctypes.data, array.dtype, array.shape, array.strides
        key = place, earlier[place]  # Two inputs of one graph may not share a tensor.
        earlier[place] += 1
        if (copy := _copies.get(key)) is None:
            copy = _copies[key] = _Copy(session)
        found.append(copy)
    return found


def _digest(array: Array) -> bytes:
    return xxhash.xxh3_128_digest(dense_bytes(array))


class _Seen(NamedTuple):
    """A frozen tensor, when its contents were last read."""

    stamp: Hashable
    storage: weakref.ref[Any]
    """`.data = ...` moves no version counter, and the new storage may get the old address."""
    digest: bytes


class LiveProgram:
    """Which of a graph's state has to travel, and in which direction."""

    def __init__(self, graph: Graph, program: Callable[[], ServerProgram], frozen: bool) -> None:
        """`program` gives the graph in a session that is open, as far as is known."""
        self.program, self.frozen = program, frozen
        needed = set(ancestors(graph.roots))
        self.read = [i for i, value in enumerate(graph.inputs_of(Role.STATE)) if value in needed]
        self.written = graph.updated_positions()
        self.latest_copies: Sequence[_Copy] = ()
        """Kept so that binding the same weights again does not send them again."""


class LiveBinding(BoundExecutable):
    def __init__(self, live: LiveProgram, state: Sequence[Tensor], orders: Sequence[Order]) -> None:
        self._live, self._tensors = live, state
        self._arrays = list(map(state_array, state, orders))
        self._frozen: list[int] = []
        if live.frozen:
            changing = {*live.written, *overlapping(state, set(live.written))}
            steady = (i for i in live.read if i not in changing)
            self._frozen = [i for i in steady if version_of(state[i]) is not None]
        self._stamps = Stamps([state[i] for i in self._frozen])
        self._seen: dict[int, _Seen] = {}
        self._session: Session | None = None

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        live, arrays = self._live, self._arrays
        program = live.program()
        if program.session is not self._session:
            self._copies = live.latest_copies = _copies_of(arrays, program.session)
            self._session, self._names = program.session, [copy.name for copy in self._copies]
            self._steady = program.prepare(self._names, (), live.written)
        copies = self._copies
        stamps = dict(zip(self._frozen, self._stamps.now(), strict=True))
        digests = ((i, self._present_digest(i, stamps.get(i))) for i in live.read)
        stale = {i: digest for i, digest in digests if digest != copies[i].digest}
        for position in (*stale, *live.written):
            copies[position].digest = None
        call = program.prepare(self._names, list(stale), live.written) if stale else self._steady
        outputs, updates = call([*(arrays[i] for i in stale), *map(as_array, arguments)], numbers)
        results = list(map(new_tensor, outputs))
        # Only now has the whole reply come, so a link that breaks leaves the tensors as they were.
        for position, digest in stale.items():
            copies[position].digest = digest
        for position, update in zip(live.written, updates, strict=True):
            np.copyto(arrays[position], update)
            copies[position].digest = _digest(update)
        return results

    def _present_digest(self, position: int, stamp: Hashable) -> bytes:
        """A write through `.data` or NumPy leaves no trace, so only the contents can show one."""
        if stamp is None:
            return _digest(self._arrays[position])
        tensor, seen = self._tensors[position], self._seen.get(position)
        if (
            seen is None
            or seen.stamp != stamp
            or seen.storage() is None
            or seen.digest != self._copies[position].digest
        ):
            storage = weakref.ref(tensor.untyped_storage())
            seen = self._seen[position] = _Seen(stamp, storage, _digest(self._arrays[position]))
        return seen.digest
