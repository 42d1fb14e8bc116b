"""All that a loaded program keeps between calls: tensors, hyperparameters and the random state."""

from __future__ import annotations

import copy
import random
from collections.abc import Sequence
from typing import Any

from ...ir.errors import DeviceError, GuardError
from ...ir.program.environment import Run
from ...ir.program.file_form.contents import Contents
from ...ir.types import FLOAT64, Array, DType
from ..arrays import to_array
from ..backend import Executable
from ..call.checked import CheckedExecutable
from ..devices import Device
from .conversion import to_tensor


class SavedState:
    def __init__(self, contents: Contents, arrays: dict[str, Array], device: Device) -> None:
        self.tensors, self.hyperparameters = Tensors(arrays, device), Hyperparameters(contents)
        self.seeds = None if contents.random_state is None else Seeds(contents.random_state)
        self.differentiated = contents.differentiated


class Tensors:
    """Arrays, or torch tensors for a device that runs on nothing else."""

    def __init__(self, arrays: dict[str, Array], device: Device) -> None:
        self._held: dict[str, Any] = arrays
        self._device = device
        self.moves = 0
        """How often a back end has moved the arrays. Code that was bound before is then stale."""

    def read(self, name: str) -> Array:
        return to_array(self._held[name])

    def bind(self, executable: CheckedExecutable, names: Sequence[str]) -> Run:
        if type(executable.inner).bind_arrays is Executable.bind_arrays:
            return self._bind_tensors(executable, names)
        # The list alone holds them, so that each is freed as soon as it has moved.
        state = [self._held.pop(name) for name in names]
        addresses = [array.ctypes.data for array in state]
        try:
            executable.inner.move_arrays(state)
        finally:
            self._held.update(zip(names, state, strict=True))
            self.moves += addresses != [array.ctypes.data for array in state]
        return executable.bind_arrays(state)

    @property
    def place(self) -> str:
        """The torch device that the back end computes on."""
        if "cpu" in self._device.backend.tensor_devices:
            return "cpu"
        kind, index = self._device.backend.tensor_devices[0], self._device.name.partition(":")[2]
        return f"{kind}:{index if index.isdecimal() else 0}"

    def require_reachable(self, tensor: Any, name: str) -> None:
        if str(tensor.device) != self.place:
            raise DeviceError(
                f"the '{self._device}' device cannot reach tensors on {tensor.device}. Move "
                f"argument {name} with .to('{self.place}'), or load the program on another device."
            )

    def _bind_tensors(self, executable: CheckedExecutable, names: Sequence[str]) -> Run:
        place = self.place
        for name in names:
            self._held[name] = to_tensor(self._held[name]).to(place)
        run = executable.bind([self._held[name] for name in names], [None] * len(names)).run
        return lambda arguments, numbers: run([to_tensor(x).to(place) for x in arguments], numbers)


class Hyperparameters:
    """`groups` is the user's to change. It is looked at again only when it has."""

    def __init__(self, contents: Contents) -> None:
        self._saved, self._places = contents.param_groups, contents.hyperparameters
        self.groups: Any = [copy.deepcopy(dict(group)) for group in contents.param_groups]
        self._seen: Any = None
        self._values: dict[str, float] = {}

    def values(self) -> dict[str, float]:
        """The graph's hyperparameters by name. It is the same dict for as long as none changes."""
        try:
            if self.groups == self._seen:
                return self._values
        except (RuntimeError, ValueError):  # An array has no truth value. The check below names it.
            pass
        groups = self.current()
        self._values = {
            name: groups[group][key] if item is None else groups[group][key][item]
            for name, (group, key, item) in self._places.items()
        }
        self._seen = groups
        return self._values

    def current(self) -> list[dict[str, Any]]:
        """A copy of `groups` in plain numbers. Raises for a change that the graph cannot follow."""
        if not isinstance(self.groups, list) or len(self.groups) != len(self._saved):
            raise GuardError(f"param_groups has to stay a list of {len(self._saved)} groups.")
        checked = []
        for index, (saved, group) in enumerate(zip(self._saved, self.groups, strict=True)):
            where = f"param_groups[{index}]"
            if not isinstance(group, dict) or group.keys() != saved.keys():
                keys = (
                    sorted(map(str, saved.keys() ^ group.keys())) if isinstance(group, dict) else ""
                )
                raise GuardError(
                    f"{where} has to keep the keys {list(saved)}, and now differs in "
                    f"{keys or 'kind'}."
                )
            checked.append(
                {key: _like(old, group[key], f"{where}[{key!r}]") for key, old in saved.items()}
            )
        return checked


def _like(old: Any, new: Any, where: str) -> Any:
    if isinstance(old, tuple | list) and isinstance(new, tuple | list) and len(old) == len(new):
        return type(old)(_like(a, b, where) for a, b in zip(old, new, strict=True))
    if type(old) in (int, float):
        number = new.item() if getattr(new, "shape", None) in ((), (1,)) else new
        if type(number) not in (int, float):
            raise GuardError(f"{where} is {new!r}. Give a number.")
        return number
    if type(new) is not type(old) or new != old:
        raise GuardError(
            f"{where} changed from {old!r:.80} to {new!r:.80}, but the graph is fixed for the "
            "first. Only numbers can change. Undo that change, or trace the step again."
        )
    return copy.deepcopy(old)


def number_of(values: dict[str, float], name: str, dtype: DType) -> float:
    value = values[name]
    if dtype != FLOAT64 and not (abs(value) < 2**63 and value == int(value)):
        raise GuardError(f"{name} is {value}, and the step was traced with a whole number.")
    return float(value) if dtype == FLOAT64 else int(value)


class Seeds:
    """Continues torch's generator from where it stood at saving, on Python's Mersenne Twister."""

    def __init__(self, words: Sequence[int]) -> None:
        self._generator = random.Random(0)
        self._generator.setstate((3, tuple(words), None))
        self._before_next = tuple(words)
        self.next = self._draw()
        """For the next call. It stays until a call has succeeded."""

    def _draw(self) -> int:
        return (self._generator.getrandbits(32) << 32 | self._generator.getrandbits(32)) % 2**63

    def advance(self) -> None:
        self._before_next = self._generator.getstate()[1]
        self.next = self._draw()

    def state(self) -> list[int]:
        return list(self._before_next)
