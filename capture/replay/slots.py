"""Rebindable places in Python objects, and a fast check that many of them are unchanged."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from itertools import repeat
from operator import getitem, is_
from types import CellType, MemberDescriptorType
from typing import Any


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()
_CELL = "cell_contents"


class MismatchError(Exception):
    """A captured graph does not fit this call, for the given reason. Nothing has been changed."""


def contents(container: Any) -> dict[Any, Any]:
    """A shallow copy of a dict, a collection, a cell, a class or an object's `__slots__`."""
    if isinstance(container, dict):
        return dict.copy(container)
    if isinstance(container, type):
        return dict(vars(container))
    if isinstance(container, CellType):
        with contextlib.suppress(ValueError):
            return {_CELL: container.cell_contents}
        return {}
    if isinstance(container, list | set) or type(container).__name__ == "deque":
        return dict(enumerate(list(container)))
    members = (item for cls in type(container).__mro__ for item in vars(cls).items())
    names = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    return {name: getattr(container, name) for name in names if hasattr(container, name)}


@dataclass(frozen=True, eq=False)
class Slot:
    container: Any
    key: Any
    label: str

    def get(self) -> Any:
        try:
            if isinstance(self.container, dict):
                return dict.get(self.container, self.key, MISSING)
            if isinstance(self.key, int):
                return self.container[self.key]
            if isinstance(self.container, type):
                return vars(self.container).get(self.key, MISSING)
            return getattr(self.container, self.key)
        except (IndexError, AttributeError, ValueError):
            return MISSING

    def set(self, value: Any) -> None:
        if isinstance(self.container, dict | list):
            if value is not MISSING:
                self.container[self.key] = value
            elif self.get() is not MISSING:
                del self.container[self.key]
            return
        base: Any = type if isinstance(self.container, type) else object
        if value is not MISSING:
            base.__setattr__(self.container, self.key, value)
        elif self.get() is not MISSING:
            base.__delattr__(self.container, self.key)


class Unchanged:
    """Slots and container sizes, as they are when added. `holds` runs almost wholly in C."""

    def __init__(self) -> None:
        self._empty: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._size_labels: dict[int, str] = {}
        # Parallel lists of slots, containers, keys and expected values.
        self._in_dicts: tuple[list[Any], ...] = ([], [], [], [])
        self._in_lists: tuple[list[Any], ...] = ([], [], [], [])
        self._elsewhere: tuple[list[Any], ...] = ([], [], [], [])

    def add(self, slot: Slot) -> None:
        columns = self._in_dicts if isinstance(slot.container, dict) else self._elsewhere
        if isinstance(slot.container, list):
            columns = self._in_lists
            self.add_size(slot.container, slot.label.rpartition("[")[0])
        for column, item in zip(columns, (slot, slot.container, slot.key, slot.get()), strict=True):
            column.append(item)

    def add_size(self, container: Any, label: str) -> None:
        if id(container) in self._size_labels:
            return
        self._size_labels[id(container)] = label
        if container:
            self._sized.append(container)
            self._sizes.append(len(container))
        else:
            self._empty.append(container)

    def add_all(self, container: Any, label: str) -> None:
        self.add_size(container, label)
        for key in contents(container):
            self.add(Slot(container, key, label))

    def holds(self) -> bool:
        _, dicts, keys, in_dicts = self._in_dicts
        _, lists, indices, in_lists = self._in_lists
        slots, _, _, elsewhere = self._elsewhere
        return (
            not any(self._empty)
            and list(map(len, self._sized)) == self._sizes
            and all(map(is_, map(dict.get, dicts, keys, repeat(MISSING)), in_dicts))
            and all(map(is_, map(getitem, lists, indices), in_lists))
            and all(map(is_, map(Slot.get, slots), elsewhere))
        )

    def require(self) -> None:
        """Raises MismatchError, naming the first change. An equal number or string is no change."""
        for slots, _, _, expected in (self._in_dicts, self._in_lists, self._elsewhere):
            for index, (slot, old) in enumerate(zip(slots, expected, strict=True)):
                new = slot.get()
                if new is old:
                    continue
                if not (_is_plain(old) and _is_plain(new)):
                    raise MismatchError(f"{slot.label} was replaced")
                if repr(new) != repr(old):
                    raise MismatchError(f"{slot.label} changed from {old!r} to {new!r}")
                expected[index] = new
        sizes = [*zip(self._sized, self._sizes, strict=True), *zip(self._empty, repeat(0))]
        for container, size in sizes:
            if len(container) != size:
                label = self._size_labels[id(container)]
                raise MismatchError(f"{label} changed from {size} entries to {len(container)}")


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)
