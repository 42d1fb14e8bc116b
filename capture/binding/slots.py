"""Rebindable places in Python objects, and a fast check that many of them are unchanged."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from itertools import compress, repeat
from operator import attrgetter, getitem, is_, ne
from types import CellType, MemberDescriptorType
from typing import Any

from ..internals import dict_version


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()
_CELL = "cell_contents"
_cell_contents = attrgetter(_CELL)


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


class _Group:
    """Slots that are read in the same way, and what each has to hold."""

    __slots__ = ("containers", "expected", "keys", "slots")

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.containers: list[Any] = []
        self.keys: list[Any] = []
        self.expected: list[Any] = []

    def add(self, slot: Slot) -> None:
        self.slots.append(slot)
        self.containers.append(slot.container)
        self.keys.append(slot.key)
        self.expected.append(slot.get())

    def require(self) -> None:
        for index, (slot, old) in enumerate(zip(self.slots, self.expected, strict=True)):
            new = slot.get()
            if new is old:
                continue
            if not (_is_plain(old) and _is_plain(new)):
                raise MismatchError(f"{slot.label} was replaced")
            if repr(new) != repr(old):
                raise MismatchError(f"{slot.label} changed from {old!r} to {new!r}")
            self.expected[index] = new


class Unchanged:
    """Slots and container sizes, as they are when added. `holds` runs almost wholly in C.

    Nearly all lie in dicts, and a dict is looked into only if its version has changed.
    """

    def __init__(self) -> None:
        self._sizes: dict[int, tuple[Any, int, str]] = {}
        """By id: the container, its size and its label."""
        self._empty: list[Any] = []
        self._sized: list[Any] = []
        self._lengths: list[int] = []
        self._dicts: list[dict[Any, Any]] = []
        self._versions: list[int] = []
        """At which each of `_dicts` was last found to hold."""
        self._in_dicts: dict[int, _Group] = {}
        self._in_lists, self._in_cells, self._elsewhere = _Group(), _Group(), _Group()

    def add(self, slot: Slot) -> None:
        container = slot.container
        if isinstance(container, dict):
            self._watch(container).add(slot)
        elif isinstance(container, list):
            self.add_size(container, slot.label.rpartition("[")[0])
            self._in_lists.add(slot)
        elif isinstance(container, CellType) and slot.get() is not MISSING:
            self._in_cells.add(slot)
        else:
            self._elsewhere.add(slot)

    def add_size(self, container: Any, label: str) -> None:
        if id(container) in self._sizes:
            return
        self._sizes[id(container)] = container, len(container), label
        if not container:
            self._empty.append(container)
        elif isinstance(container, dict):
            self._watch(container)
        else:
            self._sized.append(container)
            self._lengths.append(len(container))

    def add_all(self, container: Any, label: str) -> None:
        self.add_size(container, label)
        for key in contents(container):
            self.add(Slot(container, key, label))

    def _watch(self, table: dict[Any, Any]) -> _Group:
        if id(table) not in self._in_dicts:
            self._in_dicts[id(table)] = _Group()
            self._dicts.append(table)
            self._versions.append(-1)
        return self._in_dicts[id(table)]

    def holds(self) -> bool:
        if any(self._empty):
            return False
        versions = [*map(dict_version, self._dicts)]
        if versions != self._versions:
            changed = compress(self._dicts, map(ne, versions, self._versions))
            if not all(map(self._dict_holds, changed)):
                return False
            self._versions = versions
        lists, cells, elsewhere = self._in_lists, self._in_cells, self._elsewhere
        if self._sized and not (
            [*map(len, self._sized)] == self._lengths
            and all(map(is_, map(getitem, lists.containers, lists.keys), lists.expected))
        ):
            return False
        try:
            if cells.slots and not all(
                map(is_, map(_cell_contents, cells.containers), cells.expected)
            ):
                return False
        except ValueError:  # The variable was deleted.
            return False
        return not elsewhere.slots or all(
            map(is_, map(Slot.get, elsewhere.slots), elsewhere.expected)
        )

    def _dict_holds(self, table: dict[Any, Any]) -> bool:
        group, sized = self._in_dicts[id(table)], self._sizes.get(id(table))
        found = map(dict.get, group.containers, group.keys, repeat(MISSING))
        return (sized is None or len(table) == sized[1]) and all(map(is_, found, group.expected))

    def require(self) -> None:
        """Raises MismatchError, naming the first change. An equal number or string is no change."""
        for group in (*self._in_dicts.values(), self._in_lists, self._in_cells, self._elsewhere):
            group.require()
        for container, size, label in self._sizes.values():
            if len(container) != size:
                raise MismatchError(f"{label} changed from {size} entries to {len(container)}")


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)
