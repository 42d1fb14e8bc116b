"""Reads Python containers without running their code, and checks many slots of them at once."""

from __future__ import annotations

import contextlib
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from operator import getitem, is_
from typing import Any

import numpy as np

from ...ir.program.guards import Guard, HasLength, Holds, first_violation, length_of
from ...ir.program.origins import MISSING, Field, Leaves, Slot, builtin_base
from ...ir.types import Array
from ..internals import dict_version
from . import words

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

    A dict is looked into only if its version has changed. Most lengths and fields are *watched*:
    they are asked for only if one of the words that hold them has changed.
    """

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._all = list(guards)
        self._dicts: list[dict[Any, Any]] = []
        self._in_dicts: dict[int, tuple[_Group, list[Guard]]] = {}
        self._by_reader: dict[Any, _Group] = {}
        self._watched_by_reader: dict[Any, _Group] = {}
        self._watched_lengths: list[Guard] = []
        self._addresses: list[int] = []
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
        self._groups, self._watched = (
            [*self._by_reader.values()],
            [*self._watched_by_reader.values()],
        )
        self._read_words = words.reader(self._addresses)
        self._read_versions = words.version_reader(self._dicts)
        self._words: bytes | None = None
        self._versions: bytes | None = None
        """What those two gave when all was last found unchanged."""

    def _add_slot(self, guard: Holds) -> None:
        container, key = guard.slot.container, guard.slot.key
        is_versioned = isinstance(container, dict) and _TRUSTS_VERSIONS
        if type(key) is not Field:
            if is_versioned:
                self._of_dict(container)[0].add(guard)
            elif isinstance(container, dict):
                _group(self._by_reader, dict.get).add(guard)
            elif type(container) in _UNSUBCLASSED and guard.expected is not MISSING:
                _group(self._by_reader, getitem).add(guard)
            else:
                self._others.append(guard)
        elif not key.is_computed and _is_stored(guard):
            is_watched = self._watch(words.field_address(container, key, guard.expected))
            _group(self._watched_by_reader if is_watched else self._by_reader, key.get).add(guard)
        elif is_versioned and key.is_computed and not isinstance(container, OrderedDict):
            self._of_dict(container)[1].append(guard)
        else:
            self._others.append(guard)

    def _add_length(self, guard: HasLength) -> None:
        is_watched = self._watch(words.length_address(guard.container))
        (self._watched_lengths if is_watched else self._others).append(guard)

    def _watch(self, address: int | None) -> bool:
        if address is not None:
            self._addresses.append(address)
        return address is not None

    def _of_dict(self, table: dict[Any, Any]) -> tuple[_Group, list[Guard]]:
        if id(table) not in self._in_dicts:
            self._in_dicts[id(table)] = _Group(dict.get), []
            self._dicts.append(table)
        return self._in_dicts[id(table)]

    def holds(self) -> bool:
        """Stricter than `violation`: a number that was replaced by an equal one is a change."""
        if (found := self._read_words().tobytes()) != self._words:
            self._words = None  # `violation` may let go of an object, whose address is then reused.
            if first_violation(self._watched_lengths) or not all(map(_Group.holds, self._watched)):
                return False
            self._words = found
        if (found := (versions := self._read_versions()).tobytes()) != self._versions:
            for group, others in self._changed(versions):
                if not group.holds() or (others and first_violation(others)):
                    return False
            self._versions = found
        for group in self._groups:
            if not group.holds():
                return False
        return not self._others or first_violation(self._others) is None

    def _changed(self, versions: Array) -> list[tuple[_Group, list[Guard]]]:
        """The guards on the dicts that have other versions now."""
        if (seen := self._versions) is None:
            return [*self._in_dicts.values()]
        (positions,) = (versions != np.frombuffer(seen, versions.dtype)).nonzero()
        return [self._in_dicts[id(self._dicts[n])] for n in positions.tolist()]

    def violation(self, leaves: Leaves = ()) -> str | None:
        if self.holds():
            return None
        in_dicts = self._changed(self._read_versions())
        groups = [*(group for group, _ in in_dicts), *self._watched, *self._groups]
        problems = (group.violation() for group in groups if not group.holds())
        if (problem := next(filter(None, problems), None)) is not None:
            return problem
        others = [*(guard for _, guards in in_dicts for guard in guards), *self._others]
        return first_violation(self._watched_lengths) or first_violation(others)

    def __str__(self) -> str:
        return " and ".join(dict.fromkeys(map(str, self._all)))


def _group(groups: dict[Any, _Group], read: Callable[..., Any]) -> _Group:
    return groups.get(read) or groups.setdefault(read, _Group(read))
