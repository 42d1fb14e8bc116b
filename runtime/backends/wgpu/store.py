"""A loaded program's tensors, which stay on the GPU between calls."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....ir.errors import StateLostError
from ....ir.types import Array, TensorType
from ...backend import ArrayCall, Backend, Store
from .frame import Frame
from .gpu import Gpu
from .kernels import Kernels, failures_explained
from .memory import Commands, allocate, upload


class GpuStore(Store):
    def __init__(self, arrays: dict[str, Array], gpu: Gpu, backend: Backend) -> None:
        self.backend, self._gpu = backend, gpu
        self._types = {name: TensorType(x.dtype, x.shape) for name, x in arrays.items()}
        regions = allocate(gpu, [x.nbytes for x in arrays.values()])
        self._regions = dict(zip(arrays, regions, strict=True))
        self._mirrors = {name: np.array(x) for name, x in arrays.items() if x.size == 1}
        """Tensors that the host may read before a call. A call that writes one brings it back."""
        self._frames: weakref.WeakValueDictionary[tuple[object, ...], Frame]
        self._frames = weakref.WeakValueDictionary()
        self._is_lost = False
        with failures_explained(gpu):
            for name, region in self._regions.items():
                upload(gpu, region, arrays[name])
            Commands(gpu).finish([])  # Frees the driver's staging copies.
        arrays.clear()

    def _require_state(self) -> None:
        if self._is_lost:
            raise _state_lost()

    def read(self, name: str) -> Array:
        self._require_state()
        with failures_explained(self._gpu):
            return Commands(self._gpu).finish([(self._regions[name], self._types[name])])[0]

    def peek(self, name: str) -> Array:
        self._require_state()
        if name not in self._mirrors:
            self._mirrors[name] = self.read(name)
        return self._mirrors[name]

    def bind(self, executable: Any, names: Sequence[str]) -> ArrayCall:
        """`executable` is one that `backend` has compiled."""
        kernels: Kernels = executable.kernels
        # The bindings for all sizes of a range share one frame.
        key = kernels, *names
        frame = self._frames.get(key) or kernels.new_frame([self._regions[x] for x in names])
        self._frames[key] = frame

        def call(arguments: Sequence[Array], numbers: Sequence[float]) -> list[Array]:
            self._require_state()
            watched = [number for number in kernels.written if names[number] in self._mirrors]
            try:
                outputs, updates = kernels.call(
                    frame, arguments, numbers, lambda number: self.peek(names[number]), watched
                )
            except Exception as error:
                if frame.is_writing and kernels.written:
                    self._is_lost = True
                    raise _state_lost() from error
                raise
            for number, update in zip(watched, updates, strict=True):
                self._mirrors[names[number]] = np.array(update)
            return list(map(np.array, outputs))

        return call


def _state_lost() -> StateLostError:
    return StateLostError(
        "the GPU failed in the middle of a step, and this program's state is lost: some of it may "
        "be updated and some not. Load the program again."
    )
