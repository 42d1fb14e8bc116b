"""Guards for plain Python values that steer a step, and that no identity check would notice."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from ...ir.program.guards import Guard, Reads
from ...ir.program.origins import Slot

MAX_ENTRIES = 64
"""A larger container is data rather than settings, and too slow to compare on every call."""


def stays_a_number(slot: Slot) -> Guard:
    """A guard that fails once a variable such as `previous = 0` comes to hold a tensor."""
    return Reads(f"whether {slot} is a tensor", lambda: isinstance(slot.fetch(), Tensor), False)


def keeps_its_contents(array: np.ndarray, label: str) -> Guard:
    contents = array.tobytes()
    return Reads(f"whether {label} has its contents", lambda: array.tobytes() == contents, True)
