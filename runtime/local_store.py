"""The store of a loaded program whose back end has none of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..ir.types import Array
from .arrays import to_array, to_tensor
from .backend import ArrayCall, Backend, Executable, Store
from .devices import Device


def torch_place(device: Device) -> str:
    """The torch device that the back end computes on."""
    if "cpu" in device.backend.tensor_devices:
        return "cpu"
    kind, index = device.backend.tensor_devices[0], device.name.partition(":")[2]
    return f"{kind}:{index if index.isdecimal() else 0}"


class LocalStore(Store):
    def __init__(self, arrays: dict[str, Array], backend: Backend, place: str) -> None:
        self.backend, self._place = backend, place
        self.held: dict[str, Any] = arrays
        """Arrays, or torch tensors for a device that runs on nothing else."""

    def read(self, name: str) -> Array:
        return to_array(self.held[name])

    def bind(self, executable: Executable, names: Sequence[str]) -> ArrayCall:
        if type(executable).bind_arrays is Executable.bind_arrays:
            return self._bind_tensors(executable, names)
        state = _Movable(self, names)
        executable.move_arrays(state)
        return executable.bind_arrays([*state])

    def _bind_tensors(self, executable: Executable, names: Sequence[str]) -> ArrayCall:
        place = self._place
        for name in names:
            self.held[name] = to_tensor(self.held[name]).to(place)
        run: Any = executable.bind([self.held[name] for name in names], [None] * len(names)).run
        return lambda arguments, numbers: run([to_tensor(x).to(place) for x in arguments], numbers)


class _Movable(list[Array]):
    """Replacing an array replaces it in the store too, so each is freed as soon as it has moved."""

    def __init__(self, store: LocalStore, names: Sequence[str]) -> None:
        super().__init__(store.held[name] for name in names)
        self._store, self._names = store, names

    def __setitem__(self, where: Any, new: Any) -> None:
        super().__setitem__(where, new)
        for position in range(len(self))[where] if isinstance(where, slice) else [where]:
            name, held = self._names[position], self._store.held
            self._store.moves += held[name].ctypes.data != self[position].ctypes.data
            held[name] = self[position]
