"""Calls on state in host memory. That stays the truth, so each call copies it to the GPU."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ....ir.types import Array, Order
from ....lowering.fusion.kernels import Space
from ...arrays import as_array, new_tensor, overlapping, state_array
from ...backend import BoundExecutable
from ...internals import version_of
from ...stamps import Stamps
from .frame import Frame
from .kernels import Kernels, failures_explained

if TYPE_CHECKING:
    from torch import Tensor


class LiveCalls:
    """All bindings of one executable share its frames, as those for a range of sizes are many."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._idle: list[tuple[Frame, dict[int, Hashable]]] = []
        """Each with the stamps of the state in it. A custom op's inner call takes a second one."""

    def prepare(self) -> None:
        self._idle = self._idle or [(self.kernels.new_frame(), {})]

    def call(
        self,
        state: Sequence[Array],
        stamp: Callable[[int], Hashable],
        arguments: Sequence[Array],
        numbers: Sequence[float],
    ) -> list[Array]:
        """State is not copied again while its `stamp` stays the same, unless that is None."""
        self.prepare()
        kernels, (frame, stamps) = self.kernels, self._idle.pop()
        try:
            with failures_explained(kernels.gpu):
                for number in kernels.read:
                    if (now := stamp(number)) is None or now != stamps.get(number):
                        frame.put((Space.STATE, number), state[number])
                        stamps[number] = now
            written = kernels.written
            outputs, updates = kernels.call(frame, arguments, numbers, state.__getitem__, written)
        finally:
            self._idle.append((frame, stamps))
        # Only now has the GPU finished, so one that fails leaves the state as it was.
        for number, update in zip(written, updates, strict=True):
            np.copyto(state[number], update)
        return outputs


class LiveBinding(BoundExecutable):
    def __init__(
        self,
        calls: LiveCalls,
        state: Sequence[Tensor],
        orders: Sequence[Order],
        frozen: bool,
        is_stale: Callable[[], bool],
    ) -> None:
        self._calls, self._tensors, self._is_stale = calls, state, is_stale
        self._arrays, written = list(map(state_array, state, orders)), {*calls.kernels.written}
        steady = {*calls.kernels.read} - written - overlapping(state, written) if frozen else ()
        self._frozen = [number for number in steady if version_of(state[number]) is not None]
        self._stamps = Stamps([state[number] for number in self._frozen])

    def _stamp(self, stamps: Mapping[int, Hashable], number: int) -> Hashable:
        if number not in stamps:
            return None
        tensor, array = self._tensors[number], self._arrays[number]
        # A new storage may get a freed one's address, but a dead reference equals no other.
        storage = weakref.ref(tensor.untyped_storage())
        return storage, stamps[number], array.ctypes.data, array.strides

    def wants_rebinding(self) -> bool:
        return self._is_stale()

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        stamp = partial(self._stamp, dict(zip(self._frozen, self._stamps.now(), strict=True)))
        outputs = self._calls.call(self._arrays, stamp, [*map(as_array, arguments)], numbers)
        return list(map(new_tensor, outputs))
