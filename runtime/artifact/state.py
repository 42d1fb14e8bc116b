"""All that a loaded program keeps between calls: tensors, hyperparameters and the random state."""

from __future__ import annotations

import copy
import random
from collections.abc import Sequence
from typing import Any

from ...ir.errors import DeviceError, GuardError
from ...ir.program.file_form.contents import Contents
from ...ir.program.origins import Saved
from ...ir.types import FLOAT64, Array
from ..devices import Device
from ..local_store import LocalStore, torch_place


class SavedState:
    def __init__(self, contents: Contents, arrays: dict[str, Array], device: Device) -> None:
        self.contents = contents
        backend = device.backend.for_files()
        self.store = backend.store(arrays) or LocalStore(arrays, backend, torch_place(device))
        tensors = (x for case in contents.cases for x in case.tensors if not x.per_call)
        self.store.changing = {x.name for x in tensors if x.written}
        self.device = device.using(self.store.backend)
        self.param_groups: Any = [copy.deepcopy(dict(group)) for group in contents.param_groups]
        """The user's to change."""
        self.seeds = None if contents.random_state is None else Seeds(contents.random_state)

    def read(self, name: str) -> Array:
        return self.store.read(name)

    def require_reachable(self, tensor: Any, name: str) -> None:
        place, reached = torch_place(self.device), self.device.backend.tensor_devices
        if str(tensor.device) != place and not (place == "cpu" and tensor.device.type in reached):
            raise DeviceError(
                f"the '{self.device}' device cannot reach tensors on {tensor.device}. Move "
                f"argument {name} with .to('{place}'), or load the program on another device."
            )

    def checked_groups(self) -> list[dict[str, Any]]:
        """A copy of `param_groups` in plain numbers. Raises if the graph cannot follow a change."""
        groups, originals = self.param_groups, self.contents.param_groups
        if not isinstance(groups, list) or len(groups) != len(originals):
            raise GuardError(f"param_groups has to stay a list of {len(originals)} groups.")
        checked = []
        for index, (saved, group) in enumerate(zip(originals, groups, strict=True)):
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

    def hyperparameter(self, groups: list[dict[str, Any]], number: Saved) -> float:
        group, key, item = self.contents.hyperparameters[number.name]
        value = groups[group][key] if item is None else groups[group][key][item]
        if number.dtype == FLOAT64:
            return float(value)
        if not (abs(value) < 2**63 and value == int(value)):
            raise GuardError(
                f"{number.name} is {value}, and the step was traced with a whole number."
            )
        return int(value)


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


class Seeds:
    """Continues torch's generator from where it stood at saving, on Python's Mersenne Twister."""

    def __init__(self, words: Sequence[int]) -> None:
        self._generator = random.Random(0)
        self._generator.setstate((3, tuple(words), None))
        self.advance()

    def advance(self) -> None:
        """Draws `next`, which stays until a call has succeeded. `words` is the state before it."""
        self.words, draw = self._generator.getstate()[1], self._generator.getrandbits
        self.next = (draw(32) << 32 | draw(32)) % 2**63
