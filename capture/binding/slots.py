"""Reads Python containers without running their code, and checks many slots of them at once."""

from __future__ import annotations

import contextlib
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, repeat
from operator import getitem, is_, ne
from typing import Any

from ...ir.program.guards import Guard, HasLength, Holds, first_violation, length_of
from ...ir.program.origins import MISSING, Field, Leaves, Slot, builtin_base
from ..internals import dict_version

_UNSUBCLASSED = (dict, OrderedDict, list, deque, set)


def contents(container: Any) -> dict[Any, Any]:
    """A shallow copy of a dict or a collection, by key or by position.

    It holds what is stored. A subclass's own methods may compute something else, or import a whole
    library, as those of Hugging Face's lazy tables do, so none of them is called.
    """
    base = builtin_base(container)
    is_keyed = issubclass(base, dict)
    return dict(base.items(container) if is_keyed else enumerate(base.__iter__(container)))


def attributes(value: Any) -> dict[str, Any]:
    """What an object stores in its `__dict__` and its `__slots__`."""
    return {**getattr(value, "__dict__", {}), **slot_values(value)}


def slot_values(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    tables = (vars(cls) for cls in type(value).__mro__ if "__slots__" in vars(cls))
    for name, member in (item for table in tables for item in table.items()):
        if isinstance(member, types.MemberDescriptorType):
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


def _versions_see_attributes() -> bool:
    """Not so on Python 3.13.0, where `obj.name = x` leaves the version of `vars(obj)` alone."""
    probe = type("Probe", (), {})()
    probe.name, namespace = 0, vars(probe)
    versions = set()
    for value in range(100):  # Often enough for the interpreter to specialize the store.
        probe.name = value + 1
        versions.add(dict_version(namespace))
    return len(versions) == 100


_TRUSTS_VERSIONS = _versions_see_attributes()


def _is_stored(guard: Holds) -> bool:
    """False for a field such as `co_varnames`, whose every reading makes an equal new object."""
    return guard.expected is not MISSING and guard.slot.fetch() is guard.slot.fetch()


class _Group:
    """Slots that one function reads, as parallel lists for `map`."""

    __slots__ = ("_columns", "_expected", "_read", "guards")

    def __init__(self, read: Callable[..., Any]) -> None:
        self._read = read
        self.guards: list[Holds] = []
        self._expected: list[Any] = []
        self._columns: list[Any] = [[]]

    def add(self, guard: Holds) -> None:
        self.guards.append(guard)
        self._expected.append(guard.expected)
        self._columns[0].append(guard.slot.container)
        if self._read is dict.get or self._read is getitem:
            if len(self._columns) == 1:
                self._columns += [[], repeat(MISSING)] if self._read is dict.get else [[]]
            self._columns[1].append(guard.slot.key)

    def holds(self) -> bool:
        try:
            return all(map(is_, map(self._read, *self._columns), self._expected))
        except (LookupError, AttributeError, ValueError):
            return False

    def violation(self) -> str | None:
        for index, guard in enumerate(self.guards):
            found = guard.slot.fetch()
            if (problem := guard.violation_by(found)) is not None:
                return problem
            self._expected[index] = found  # An equal number, so that `is` finds it next time.
        return None


class Unchanged(Guard):
    """Many `Holds` and `HasLength` guards on fixed objects, checked almost wholly in C.

    Nearly all slots lie in dicts, and a dict is looked into only if its version has changed.
    """

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._all = list(guards)
        self._empty: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._dicts: list[dict[Any, Any]] = []
        self._versions: list[int] = []
        """The version at which each of `_dicts` was last found unchanged."""
        self._emptied: list[dict[Any, Any]] = []
        """Those that were empty then. `update` can fill such a dict and keep its version."""
        self._in_dicts: dict[int, tuple[_Group, list[Guard]]] = {}
        self._by_reader: dict[Any, _Group] = {}
        self._others: list[Guard] = []
        lengths = {id(x.container): x for x in self._all if isinstance(x, HasLength)}
        for length in lengths.values():
            self._add_length(length)
        for guard in self._all:
            if isinstance(guard, Holds):
                known = lengths.get(id(guard.slot.container))
                if known is None or known.length or type(guard.slot.key) is Field:
                    self._add_slot(guard)
            elif not isinstance(guard, HasLength):
                self._others.append(guard)
        self._groups = list(self._by_reader.values())

    def _add_slot(self, guard: Holds) -> None:
        container, key = guard.slot.container, guard.slot.key
        is_versioned = isinstance(container, dict) and _TRUSTS_VERSIONS
        if type(key) is not Field:
            if is_versioned:
                self._of_dict(container)[0].add(guard)
            elif isinstance(container, dict):
                self._group(dict.get).add(guard)
            elif type(container) in _UNSUBCLASSED and guard.expected is not MISSING:
                self._group(getitem).add(guard)
            else:
                self._others.append(guard)
        elif not key.is_computed and _is_stored(guard):
            self._group(key.get).add(guard)
        elif is_versioned and key.is_computed and not isinstance(container, OrderedDict):
            self._of_dict(container)[1].append(guard)
        else:
            self._others.append(guard)

    def _add_length(self, guard: HasLength) -> None:
        container = guard.container
        if guard.length and isinstance(container, dict) and _TRUSTS_VERSIONS:
            self._of_dict(container)[1].append(guard)
        elif type(container) not in _UNSUBCLASSED:
            self._others.append(guard)
        elif guard.length:
            self._sized.append(container)
            self._sizes.append(guard.length)
        else:
            self._empty.append(container)

    def _group(self, read: Callable[..., Any]) -> _Group:
        return self._by_reader.get(read) or self._by_reader.setdefault(read, _Group(read))

    def _of_dict(self, table: dict[Any, Any]) -> tuple[_Group, list[Guard]]:
        if id(table) not in self._in_dicts:
            self._in_dicts[id(table)] = _Group(dict.get), []
            self._dicts.append(table)
            self._versions.append(-1)
        return self._in_dicts[id(table)]

    def holds(self) -> bool:
        """Stricter than `violation`: a number that was replaced by an equal one is a change."""
        if any(self._empty) or (self._sized and [*map(len, self._sized)] != self._sizes):
            return False
        versions = [*map(dict_version, self._dicts)]
        if versions != self._versions or any(map(dict.__len__, self._emptied)):
            changed = [*compress(self._dicts, map(ne, versions, self._versions)), *self._emptied]
            if not all(map(self._dict_holds, changed)):
                return False
            self._emptied = [*{id(x): x for x in changed if not dict.__len__(x)}.values()]
            self._versions = versions
        for group in self._groups:
            if not group.holds():
                return False
        return not self._others or first_violation(self._others) is None

    def _dict_holds(self, table: dict[Any, Any]) -> bool:
        group, others = self._in_dicts[id(table)]
        return group.holds() and not (others and first_violation(others))

    def violation(self, leaves: Leaves = ()) -> str | None:
        if self.holds():
            return None
        versions = map(dict_version, self._dicts)
        changed = [*compress(self._dicts, map(ne, versions, self._versions)), *self._emptied]
        in_dicts = [self._in_dicts[id(table)] for table in changed]
        groups = [*(group for group, _ in in_dicts), *self._groups]
        problems = (group.violation() for group in groups if not group.holds())
        if (problem := next(filter(None, problems), None)) is not None:
            return problem
        others = [*(guard for _, guards in in_dicts for guard in guards), *self._others]
        lengths = (guard for guard in self._all if isinstance(guard, HasLength))
        return first_violation(lengths) or first_violation(others)

    def __str__(self) -> str:
        return " and ".join(dict.fromkeys(map(str, self._all)))
