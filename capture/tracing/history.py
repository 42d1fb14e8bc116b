"""What the captures of one function have read so far, which tells what keeps changing."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ...ir.program.guards import is_plain, is_same
from ...ir.program.origins import MISSING, Field
from ..binding.trees import is_number

_FIXED_INDICES = 2


@dataclass
class History:
    """A value is guarded at first. Once it has been seen to change, each call looks it up.

    A place is known by its path: a hash of the keys by which the step reached it.
    """

    varying: set[int] = field(default_factory=set)
    pinned: set[int] = field(default_factory=set)
    """The numbers that have to stay plain, because the step failed with symbolic ones."""
    symbolic: set[int] = field(default_factory=set)
    """Those that the latest capture has made symbolic."""
    loose_arguments: set[int] = field(default_factory=set)
    """The parts of the arguments that vary, numbered as `LooselyFlattened` does."""
    _indexed: dict[Hashable, set[Hashable]] = field(default_factory=dict)
    """For each subscript in the step's code, the values that counters have had there."""
    has_looked_up: bool = False
    """Whether the latest capture has left such an index to the graph."""
    may_look_up: bool = True
    unseeded: set[int] = field(default_factory=set)
    """The ids of the optimizers whose first step needs a capture of its own."""
    _has_new_unseeded: bool = False
    _last: dict[int, Any] = field(default_factory=dict)

    def varies(self, path: int, value: Any) -> bool:
        """Notes what a capture has read at `path`."""
        new = value if value is MISSING or is_plain(value) else [id(value)]  # Keeps nothing alive.
        old = self._last.get(path, new)
        self._last[path] = new
        if old is not new and not (
            old == new if type(new) is list is type(old) else is_same(old, new)
        ):
            if _are_alike(old, new):
                self.varying.add(path)
            if type(old) is type(new) is tuple:
                self._last.update({child(path, i): item for i, item in enumerate(old)})
        return path in self.varying and path not in self.pinned

    def looks_up(self, subscript: Hashable, values: Hashable) -> bool:
        """A few values get a capture each, in which the index costs nothing."""
        seen = self._indexed.setdefault(subscript, set())
        if len(seen) <= _FIXED_INDICES:
            seen.add(values)
        is_left = self.may_look_up and len(seen) > _FIXED_INDICES
        self.has_looked_up |= is_left
        return is_left

    def stop_seeding(self, optimizer: object) -> None:
        self.unseeded.add(id(optimizer))
        self._has_new_unseeded = True

    def generalize_less(self) -> bool:
        """After a failed capture. False if the next one would be the same."""
        if self._has_new_unseeded:
            self._has_new_unseeded = False
            return True
        had, self.has_looked_up = self.has_looked_up, False
        self.may_look_up &= not had
        return had

    def pin_numbers(self) -> bool:
        """Makes the latest capture's symbolic numbers plain in the next. False if it had none."""
        numbers, self.symbolic = self.symbolic - self.pinned, set()
        self.pinned |= numbers
        return bool(numbers)


def child(path: int, key: Hashable) -> int:
    return hash((path, (key.name, key.form) if type(key) is Field else key))


def _are_alike(old: Any, new: Any) -> bool:
    """False for a change that is likely to be the only one, such as a cache being filled."""
    return (is_number(old) and is_number(new)) or (type(old) is type(new) in (list, tuple))
