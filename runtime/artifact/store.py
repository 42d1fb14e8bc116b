"""The store of a loaded program whose back end has none of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...ir.types import Array
from ..arrays import to_array
from ..backend import ArrayCall, Executable, Store
from ..devices import Device
from .conversion import to_tensor


def torch_place(device: Device) -> str:
    """The torch device that the back end computes on."""
    if "cpu" in device.backend.tensor_devices:
        return "cpu"
    kind, index = device.backend.tensor_devices[0], device.name.partition(":")[2]
    return f"{kind}:{index if index.isdecimal() else 0}"


class LocalStore(Store):
    def __init__(self, arrays: dict[str, Array], device: Device) -> None:
        self.backend, self._place = device.backend, torch_place(device)
        self.held: dict[str, Any] = arrays
        """Arrays, or torch tensors for a device that runs on nothing else."""

    def read(self, name: str) -> Array:
        return to_array(self.held[name])

    def bind(self, executable: Executable, names: Sequence[str]) -> ArrayCall:
        if type(executable).bind_arrays is Executable.bind_arrays:
            return self._bind_tensors(executable, names)
        # The list alone holds them, so that each is freed as soon as it has moved.
        state = [self.held.pop(name) for name in names]
        addresses = [array.ctypes.data for array in state]
        try:
            executable.move_arrays(state)
        finally:
            self.held.update(zip(names, state, strict=True))
            self.moves += addresses != [array.ctypes.data for array in state]
        return executable.bind_arrays(state)

    def _bind_tensors(self, executable: Executable, names: Sequence[str]) -> ArrayCall:
        place = self._place
        for name in names:
            self.held[name] = to_tensor(self.held[name]).to(place)
        run: Any = executable.bind([self.held[name] for name in names], [None] * len(names)).run
        return lambda arguments, numbers: run([to_tensor(x).to(place) for x in arguments], numbers)
