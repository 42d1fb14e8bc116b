"""Guards for plain Python values that steer a step, and that no identity check would notice."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from ..binding.slots import Slot

MAX_ENTRIES = 64
"""A larger container is data rather than settings, and too slow to compare on every call."""


class _Holds:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot

    @property
    def a_tensor(self) -> bool:
        return isinstance(self._slot.get(), Tensor)


class _Array:
    def __init__(self, array: np.ndarray) -> None:
        self._array, self._bytes = array, array.tobytes()

    @property
    def is_unchanged(self) -> bool:
        return self._array.tobytes() == self._bytes


def stays_a_number(slot: Slot) -> Slot:
    """A guard that fails once a variable such as `previous = 0` comes to hold a tensor."""
    return Slot(_Holds(slot), "a_tensor", f"whether {slot.label} is a tensor")


def keeps_its_contents(array: np.ndarray, label: str) -> Slot:
    return Slot(_Array(array), "is_unchanged", f"whether {label} has its contents")
