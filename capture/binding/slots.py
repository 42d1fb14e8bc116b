"""Reads Python containers without running their code, and checks many slots of them at once."""

from __future__ import annotations

import contextlib
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import compress, repeat
from operator import attrgetter, getitem, is_, ne
from types import CellType, MemberDescriptorType
from typing import Any

from ...ir.program.guards import Guard, HasLength, Holds, first_violation, length_of
from ...ir.program.origins import MISSING, Leaves, Slot, builtin_base
from ..internals import dict_version

_CELL = "cell_contents"
_cell_contents = attrgetter(_CELL)
_UNSUBCLASSED = (dict, OrderedDict, list, deque, set)


def contents(container: Any) -> dict[Any, Any]:
    """A shallow copy of a dict, a collection, a cell, a class or an object's `__slots__`.

    It holds what is stored. A subclass's own methods may compute something else, or import a whole
    library, as those of Hugging Face's lazy tables do, so none of them is called.
    """
    if type(container) is dict:
        return container.copy()
    if (base := builtin_base(container)) is not None:
        is_keyed = issubclass(base, dict)
        return dict(base.items(container) if is_keyed else enumerate(base.__iter__(container)))
    if isinstance(container, type):
        return dict(vars(container))
    if isinstance(container, CellType):
        with contextlib.suppress(ValueError):  # The variable is unset.
            return {_CELL: container.cell_contents}
        return {}
    return _slot_values(container)


def attributes(value: Any) -> dict[str, Any]:
    """What an object stores in its `__dict__` and its `__slots__`."""
    return {**getattr(value, "__dict__", {}), **_slot_values(value)}


def _slot_values(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    tables = (vars(cls) for cls in type(value).__mro__ if "__slots__" in vars(cls))
    for name, member in (item for table in tables for item in table.items()):
        if isinstance(member, MemberDescriptorType):
            with contextlib.suppress(AttributeError):
                found.setdefault(name, member.__get__(value))
    return found


def keeps_length(container: Any, label: str) -> Guard:
    return HasLength(container, length_of(container), label)


def keeps_value(slot: Slot) -> Iterator[Guard]:
    """The guards that it holds what it does now. In a list, an insertion would move it."""
    if isinstance(slot.container, list):
        yield keeps_length(slot.container, slot.label.rpartition("[")[0])
    yield Holds(slot, slot.fetch())


def keeps_contents(container: Any, label: str) -> Iterator[Guard]:
    yield keeps_length(container, label)
    for key, value in contents(container).items():
        yield Holds(Slot(container, key, label), value)


class _Group:
    """Slots that are read in the same way, as parallel lists for `map`."""

    __slots__ = ("containers", "expected", "guards", "keys")

    def __init__(self) -> None:
        self.guards: list[Holds] = []
        self.containers: list[Any] = []
        self.keys: list[Any] = []
        self.expected: list[Any] = []

    def add(self, guard: Holds) -> None:
        self.guards.append(guard)
        self.containers.append(guard.slot.container)
        self.keys.append(guard.slot.key)
        self.expected.append(guard.expected)

    def violation(self) -> str | None:
        for index, guard in enumerate(self.guards):
            found = guard.slot.fetch()
            if (problem := guard.violation_by(found)) is not None:
                return problem
            self.expected[index] = found  # An equal number, so that `is` finds it next time.
        return None


class Unchanged(Guard):
    """Many `Holds` and `HasLength` guards, checked almost wholly in C.

    Nearly all slots lie in dicts, and a dict is looked into only if its version has changed.
    """

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._lengths: dict[int, HasLength] = {}
        """By the id of their container."""
        self._empty: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._dicts: list[dict[Any, Any]] = []
        self._versions: list[int] = []
        """The version at which each of `_dicts` was last found unchanged."""
        self._in_dicts: dict[int, _Group] = {}
        self._in_lists, self._in_cells = _Group(), _Group()
        self._others: list[Guard] = []
        for guard in guards:
            if isinstance(guard, Holds):
                self._add_slot(guard)
            elif not isinstance(guard, HasLength):
                self._others.append(guard)
            elif self._lengths.setdefault(id(guard.container), guard) is guard:
                self._add_length(guard)

    def _add_slot(self, guard: Holds) -> None:
        container = guard.slot.container
        if isinstance(container, dict):
            self._group_of(container).add(guard)
        elif type(container) is list and id(container) in self._lengths:
            self._in_lists.add(guard)
        elif isinstance(container, CellType) and guard.expected is not MISSING:
            self._in_cells.add(guard)
        else:
            self._others.append(guard)

    def _add_length(self, guard: HasLength) -> None:
        container = guard.container
        # An empty dict is not left to its version, which `update` can fail to change.
        if guard.length and isinstance(container, dict):
            self._group_of(container)
        elif type(container) not in _UNSUBCLASSED:
            self._others.append(guard)
        elif guard.length:
            self._sized.append(container)
            self._sizes.append(guard.length)
        else:
            self._empty.append(container)

    def _group_of(self, table: dict[Any, Any]) -> _Group:
        if id(table) not in self._in_dicts:
            self._in_dicts[id(table)] = _Group()
            self._dicts.append(table)
            self._versions.append(-1)
        return self._in_dicts[id(table)]

    def holds(self) -> bool:
        """Stricter than `violation`: a number that was replaced by an equal one is a change."""
        if any(self._empty):
            return False
        versions = [*map(dict_version, self._dicts)]
        if versions != self._versions:
            changed = compress(self._dicts, map(ne, versions, self._versions))
            if not all(map(self._dict_holds, changed)):
                return False
            self._versions = versions
        lists, cells = self._in_lists, self._in_cells
        if self._sized and not (
            [*map(len, self._sized)] == self._sizes
            and all(map(is_, map(getitem, lists.containers, lists.keys), lists.expected))
        ):
            return False
        try:
            if cells.guards and not all(
                map(is_, map(_cell_contents, cells.containers), cells.expected)
            ):
                return False
        except ValueError:  # The variable was deleted.
            return False
        return not self._others or first_violation(self._others) is None

    def _dict_holds(self, table: dict[Any, Any]) -> bool:
        group, length = self._in_dicts[id(table)], self._lengths.get(id(table))
        if length is not None and dict.__len__(table) != length.length:
            return False
        found = map(dict.get, group.containers, group.keys, repeat(MISSING))
        return all(map(is_, found, group.expected))

    def violation(self, leaves: Leaves = ()) -> str | None:
        if self.holds():
            return None
        problems = filter(None, map(_Group.violation, self._groups()))
        return next(problems, None) or first_violation([*self._others, *self._lengths.values()])

    def _groups(self) -> list[_Group]:
        return [*self._in_dicts.values(), self._in_lists, self._in_cells]

    def __str__(self) -> str:
        slots = (guard for group in self._groups() for guard in group.guards)
        return " and ".join(map(str, {*slots, *self._others, *self._lengths.values()}))
