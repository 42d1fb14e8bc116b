"""Finds the word in an object's memory that holds its class, its length or one of its fields.

A model has thousands of these to check, on every call. Asking Python for each waits for one cache
miss after another, while one `take` overlaps them. No layout is assumed: offsets are measured on
objects with known contents, and what is not found is left to Python.
"""

from __future__ import annotations

import ctypes
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

import numpy as np

from ...ir.program.origins import Field, builtin_base
from ...ir.types import Array
from ..internals import dict_version
from .fields import CELL, CLASS, HIDDEN_NAMESPACE, NAMESPACE

_WORD = ctypes.sizeof(ctypes.c_size_t)
_HAS_MANAGED_DICT = 1 << 4
"""The flag of a class whose instances keep their `__dict__` in front of their header."""
_class_flags = vars(type)["__flags__"].__get__
_dict_offset = vars(type)["__dictoffset__"].__get__


def reader(addresses: Sequence[int]) -> Callable[[], Array]:
    """Gives the words at these addresses. The caller keeps their objects alive."""
    first = min(addresses, default=0)
    places = (np.array(addresses, np.intp) - first) // _WORD
    if not addresses:
        return places.copy
    span: Any = (ctypes.c_ubyte * (max(addresses) + _WORD - first)).from_address(first)
    memory = np.frombuffer(span, np.uintp)
    # It has unmapped gaps, so a closure keeps it from whatever prints or copies attributes.
    return lambda: memory.take(places)


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _measured(samples: Sequence[Any], word_of: Callable[[Any], int], start: int = 0) -> int | None:
    """The one offset at which each of these objects of one class has its word."""
    offsets = range(start, type(samples[0]).__basicsize__, _WORD)
    found = [n for n in offsets if all(word_of(x) == _word_at(id(x) + n) for x in samples)]
    return found[0] if len(found) == 1 else None


def _shrunk(cls: Any, length: int) -> Any:
    """It has lost an item, so that its length is not also its capacity or its last index."""
    container = cls(dict.fromkeys(range(length + 1)))
    (cls.pop if issubclass(cls, dict) else cls.remove)(container, 0)
    return container


def _function() -> FunctionType:
    return FunctionType(_function.__code__.replace(), {})


def _field_offset(make: Callable[[], Any], name: str, value: Callable[[], Any]) -> int | None:
    samples = make(), make()
    for sample in samples:
        setattr(sample, name, value())
    return _measured(samples, lambda x: id(getattr(x, name)))


_Plain = type("Plain", (), {})
_CLASS_OFFSET = _measured([_Plain(), _Plain()], lambda x: id(type(x)))
_MANAGED_DICT_OFFSET = _measured([_Plain(), _Plain()], lambda x: id(vars(x)), -3 * _WORD)
_VERSION_OFFSET = _measured([{1: 2}, {3: 4}], dict_version)
_LENGTH_OFFSETS = {
    cls: _measured([_shrunk(cls, 37), _shrunk(cls, 41)], len)
    for cls in (dict, OrderedDict, list, deque, set)
}
_FIELD_OFFSETS: dict[tuple[type, str], int | None] = {
    (CellType, CELL.name): _field_offset(CellType, "cell_contents", object),
    (FunctionType, "__code__"): _field_offset(_function, "__code__", lambda: _function().__code__),
    (FunctionType, "__defaults__"): _field_offset(_function, "__defaults__", lambda: (object(),)),
    (FunctionType, "__kwdefaults__"): _field_offset(_function, "__kwdefaults__", dict),
}


def length_address(container: Any) -> int | None:
    offset = _LENGTH_OFFSETS.get(builtin_base(container))
    return None if offset is None else id(container) + offset


def field_address(owner: Any, field: Field, value: Any) -> int | None:
    """Where `owner` points to `value`, if that is what its `field` gives now."""
    cls = type(owner)
    if field is CLASS:
        offset = _CLASS_OFFSET
    elif field is NAMESPACE or field is HIDDEN_NAMESPACE:
        if _class_flags(cls) & _HAS_MANAGED_DICT:
            offset = _MANAGED_DICT_OFFSET
        else:
            offset = max(_dict_offset(cls), 0) or None
    elif cls is FunctionType or cls is CellType:
        offset = _FIELD_OFFSETS.get((cls, field.name))
    else:
        return None
    # A function with no defaults has a null pointer, and gives None.
    word = 0 if value is None and cls is FunctionType else id(value)
    return id(owner) + offset if offset and _word_at(id(owner) + offset) == word else None


def version_reader(tables: Sequence[dict[Any, Any]]) -> Callable[[], Array]:
    """Gives a word for each of these dicts, which changes when the dict does."""
    if _VERSION_OFFSET is not None:
        return reader([id(x) + _VERSION_OFFSET for x in tables])

    def versions() -> Array:
        # From Python 3.12 on, `update` can fill an empty dict and leave torch's version alone.
        found = np.fromiter(map(dict_version, tables), np.uintp, len(tables))
        return 2 * found + np.fromiter(map(dict.__len__, tables), np.bool_, len(tables))

    return versions
