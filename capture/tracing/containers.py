"""What the methods of dicts, lists, deques and sets read and write, and what C code may read."""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import numbers
import types
from typing import Any

import numpy as np
from torch import Tensor

from ...ir.errors import PythonWriteError
from ...ir.program.guards import PLAIN_TYPES, is_plain, length_of
from ...ir.program.origins import MISSING, Field, builtin_base, fetch, is_a
from ..binding import fields
from ..context import StandIn
from ..frames import user_source
from ..scalars.numbers import number_of
from ..tensors.memory import current_memory
from . import natives
from .lookalikes import value_number
from .outer import Outer, contents_of, refill, stored_items
from .state import OuterState, has_state

COLLECTIONS = (dict, list, collections.deque, set)
_CHANGING = {
    *("__delitem__", "__iadd__", "__iand__", "__imul__", "__init__", "__ior__", "__isub__"),
    *("__ixor__", "__setitem__", "add", "append", "appendleft", "clear", "difference_update"),
    *("discard", "extend", "extendleft", "insert", "intersection_update", "move_to_end", "pop"),
    *("popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort", "update"),
    *("symmetric_difference_update", "__missing__"),
}
_MAX_KEYS_SEARCHED = 64
_MAX_ITEMS = 200_000
_MAX_ARRAY_BYTES = 1 << 20
"""Past these sizes, comparing data before each call would take longer than most steps."""


def plain(value: Any) -> Any:
    """Makes the symbolic numbers in a key or an index plain, which guards them."""
    if type(value) is tuple:
        return tuple(map(plain, value))
    if type(value) is slice:
        return slice(*plain((value.start, value.stop, value.step)))
    return value if (number := number_of(value)) is None else number.concrete()


def iterator_error(source: Outer) -> PythonWriteError:
    return PythonWriteError(
        f"the step takes its data from an iterator, the {type(source.value).__name__} "
        f"{source.label}, and every call would use this one item. To compile the step whole, call "
        "next() outside it, and pass the batch in.",
        user_source(),
    )


class Containers:
    def __init__(self, state: OuterState) -> None:
        self._state = state
        self.touched_tensors: dict[int, Outer] = {}
        """Outer tensors whose metadata Python may have looked at."""
        self._array_copies: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._has_key: dict[int, Field] = {}
        """By the key's id, so that every layer's asking the same of a set needs one guard."""

    def find(self, value: Any) -> Outer | None:
        """The record of an outer collection, or of the one behind a read-only view."""
        if type(value) is types.MappingProxyType:
            value = fields.behind_proxy(value)
        return self._state.known.get(id(value)) if is_a(value, COLLECTIONS) else None

    def before_method(self, outer: Outer, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Notes what the built-in method will do. Returns the arguments to call it with."""
        handle = self._on_dict if is_a(outer.value, dict) else self._on_sequence
        is_keyed = is_a(outer.value, dict) and name in natives.KEYED_METHODS and bool(args)
        if outer.unwatched is natives.EVERY_KEY and is_keyed:
            key = plain(args[0])
            if not any(x is key for x in outer.looked_for[-_MAX_KEYS_SEARCHED:]):
                outer.looked_for += (key,)
            handled: tuple[Any, ...] | None = (key, *args[1:])
        elif outer.unwatched is natives.EVERY_KEY or outer.is_refilled:
            handled = None
        elif name == "__bool__":
            handled = self._truth(outer)
        else:
            handled = handle(outer, name, args)
        if handled is None:
            self.read_whole(outer)
            if name in _CHANGING and outer.unwatched is not natives.EVERY_KEY:
                outer.is_refilled = True
                self._state.written.append((outer, MISSING))
            handled = args if name in natives.STORING_METHODS else tuple(map(self.expose, args))
            if name in natives.COMPARING_METHODS:
                self.expose(outer.value)
        return outer.current, *handled

    def _truth(self, outer: Outer) -> tuple[()] | None:
        if outer.writes or getattr(outer.value, "maxlen", None) == 0:
            return None
        if not outer.appended:
            self._state.read(outer, fields.IS_FILLED if length_of(outer.value) else fields.LENGTH)
        return ()

    def length(self, outer: Outer) -> Any:
        """`len`, which is a symbolic number if the container grows from call to call."""
        is_simple = not outer.appended or is_a(outer.value, list)
        is_simple &= outer.unwatched is not natives.EVERY_KEY
        if outer.is_read_whole or not is_simple or (outer.writes and is_a(outer.value, dict)):
            return length_of(self.read_whole(outer))
        count = self._state.read(outer, fields.COUNT)
        return count + len(outer.appended) if outer.appended else count

    def _key(self, outer: Outer, key: Any) -> Any:
        if type(key) is str:
            return key
        hash(key := plain(key))
        for part in key if type(key) is tuple else (key,):
            if type(part) is int:
                part = self._state.identified.get(part, part)
            if is_a(part, StandIn) and not self._state.is_for_graph:
                self._state.refuse(
                    f"the step uses one of its own tensors as a key of {outer.label}, and which "
                    "tensor that is differs from call to call. Use a name or a number as the key."
                )
            if not is_plain(part) and (known := self._state.known.get(id(part))) is not None:
                known.is_pinned = True
        return key

    def _is_searchable(self, keyed: Any, key: Any) -> bool:
        return value_number(key) is not None and length_of(keyed) <= _MAX_KEYS_SEARCHED

    def among(self, keys: Any, key: Any) -> Any:
        """A plain key with the same answer to `in`. Hashing a counter would guard its value."""
        if value_number(key) is None or len(keys) > _MAX_KEYS_SEARCHED:
            return key
        listed = (builtin_base(keys) or frozenset).__iter__(keys)
        return next((x for x in listed if is_a(x, numbers.Real) and key == x), object())

    def _on_dict(self, outer: Outer, name: str, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        state = self._state
        if name in ("update", "__ior__") and len(args) == 1 and type(args[0]) is dict:
            for key, value in self.expose(args[0], deep=False).items():
                self._assign(outer, self._key(outer, key), value)
            return ({},)
        if not args or name not in natives.KEYED_METHODS:
            return None
        if name in ("__contains__", "get") and self._is_searchable(outer.current, args[0]):
            return self.among(self.read_whole(outer), args[0]), *args[1:]
        key, *others = self._key(outer, args[0]), *args[1:]
        if name == "__setitem__":
            self._assign(outer, key, *others)
            return key, *others
        found = state.read(outer, key)
        fills = name == "setdefault" or (name == "__getitem__" and _fills_itself(outer.value))
        if found is MISSING and fills:
            self._assign(outer, key, MISSING)
        elif found is not MISSING and name in ("pop", "__delitem__"):
            state.write(outer, key, found)
        return key, *others

    def _assign(self, outer: Outer, key: Any, value: Any) -> None:
        was_deleted = key in outer.writes and fetch(outer.shadow, key) is MISSING
        if was_deleted and outer.writes[key] is not MISSING and not outer.is_namespace:
            self.read_whole(outer)  # The key moves to the end.
            outer.is_refilled = True
        self._state.write(outer, key, value)

    def _on_sequence(
        self, outer: Outer, name: str, args: tuple[Any, ...]
    ) -> tuple[Any, ...] | None:
        state, is_set = self._state, is_a(outer.value, set)
        if len(args) == 1 and name in ("append", "add"):
            added = [self._key(outer, args[0])] if is_set else [*args]
        elif len(args) == 1 and name in ("extend", "__iadd__") and type(args[0]) in (list, tuple):
            args = (added := list(self.expose(args[0], deep=False)),)
        elif name == "__contains__" and is_set and self._is_searchable(outer.current, *args):
            return (self.among(self.read_whole(outer), *args),)
        elif name == "__contains__" and is_set and not outer.appended:
            key = self._key(outer, *args)
            has_key = fields.computed("an entry of {}", lambda x: set.__contains__(x, key))
            state.read(outer, self._has_key.setdefault(id(key), has_key))
            return (key,)
        elif name in ("__getitem__", "__setitem__") and not is_set:
            return self._at_index(outer, name, plain(args[0]), args[1:])
        else:
            return None
        state.shadow_for(outer)
        outer.appended += added
        state.written.append((outer, MISSING))
        return args

    def _at_index(
        self, outer: Outer, name: str, index: Any, others: tuple[Any, ...]
    ) -> tuple[Any, ...] | None:
        state, appended = self._state, len(outer.appended)
        if type(index) is not int or (appended and not is_a(outer.value, list)):
            return None
        if name == "__getitem__" and -appended <= index < 0:
            return (index,)
        if name == "__setitem__" or appended or outer.writes:
            length = state.read(outer, fields.LENGTH)
            index += length + appended if index < 0 else 0
            if not 0 <= index < length:
                return None
        if name == "__setitem__":
            state.write(outer, index, *others)
        else:
            state.read(outer, index)
        return index, *others

    def read_whole(self, outer: Outer) -> Any:
        """Returns the shadow, so that an iterator over it sees the step's later writes."""
        state = self._state
        state.shadow_for(outer)
        was_read, outer.is_read_whole = outer.is_read_whole, True
        if was_read or outer.unwatched is natives.EVERY_KEY:
            return outer.shadow
        if (length := state.read(outer, fields.LENGTH)) > _MAX_ITEMS:
            if state.is_for_graph:
                return outer.shadow
            state.refuse(
                f"the step reads all {length:,} entries of {outer.label}, too many to compare "
                "before each call. Keep them in a tensor."
            )
        if is_a(outer.value, dict | set):
            for key in state.read(outer, fields.KEYS) if length else ():
                if has_state(key):
                    state.root(key, f"a key of {outer.label}")
                if is_a(outer.value, dict):
                    state.read(outer, key)
        elif is_a(outer.value, collections.deque) and outer.appended:
            kept = contents_of(outer.shadow)
            refill(outer.shadow, [outer.stored(index) for index in range(length)])
            items = [state.read(outer, index) for index in range(length)]
            refill(
                outer.shadow,
                [*items, *outer.appended][len(items) + len(outer.appended) - len(kept) :],
            )
        else:
            for index in range(length):
                state.read(outer, index)
        return outer.shadow

    def expose(self, value: Any, deep: bool = True) -> Any:
        """Notes that C code may read all of `value`. Returns what to give it."""
        cls = type(value)
        if cls in PLAIN_TYPES or issubclass(cls, StandIn):
            return value
        if (outer := self.find(value)) is not None:
            shadow = self.read_whole(outer)
            value = types.MappingProxyType(shadow) if cls is types.MappingProxyType else shadow
        elif (outer := self._state.known.get(id(value))) is not None:
            self._expose_object(outer)
        if deep and issubclass(cls, (*COLLECTIONS, tuple)):
            self._expose_items(value, {id(value)})
        return value

    def _expose_items(self, container: Any, visited: set[int]) -> None:
        for item in stored_items(container):
            cls = type(item)
            if cls in PLAIN_TYPES or issubclass(cls, StandIn) or id(item) in visited:
                continue
            visited.add(id(item))
            if (outer := self.find(item)) is not None:
                self.read_in_place(outer)
            elif (outer := self._state.known.get(id(item))) is not None and not callable(item):
                self._expose_object(outer, is_nested=True)
            if issubclass(cls, (*COLLECTIONS, tuple)):
                self._expose_items(item, visited)

    def read_in_place(self, outer: Outer) -> None:
        """Notes that C code reads the container itself, where no shadow can be put in its place."""
        state = self._state
        if outer.unwatched is natives.EVERY_KEY:
            return
        if outer.is_written and not state.is_for_graph:
            state.refuse(
                f"the step changes {outer.label}, and then has built-in code read it from inside "
                "another object. Give that code a copy."
            )
        self.read_whole(outer)
        for key in list(outer.seen):
            state.read_plain(outer, key)

    def expose_attributes(self, value: Any) -> None:
        """Notes that C code may read any attribute of `value`, as `copy.copy` does."""
        if (outer := self._state.find(value)) is not None and not is_a(value, Tensor):
            hidden = is_a(type(value).__getattribute__, types.FunctionType)
            if (namespace := self._state.namespace_of(outer, hidden)) is not None:
                self.read_in_place(namespace)
                self._expose_items(namespace.value, set())
            for descriptor in natives.slots_of(type(value)):
                self._state.read_plain(outer, fields.member(descriptor))

    def _expose_object(self, outer: Outer, is_nested: bool = False) -> None:
        value = outer.value
        if is_a(value, Tensor):
            self.touched_tensors[id(value)] = outer
        elif is_a(value, np.ndarray):
            self._expose_array(outer)
        elif type(value) is types.SimpleNamespace:
            self.expose_attributes(value)
        elif type(value) is functools.partial:  # Its parts have been read, so any like it will do.
            self._expose_items((value.args, value.keywords), set())
        elif not is_a(value, tuple | enum.Enum) and natives.has_hidden_state(type(value)):
            outer.is_pinned = True
            # PyTorch numbers the classes that it makes, and no result depends on those numbers.
            is_serial = self._state.reader_is_framework and type(value) is itertools.count
            if natives.is_stream(type(value)) and not (
                is_nested or is_serial or self._state.is_for_graph
            ):
                raise iterator_error(outer)

    def _expose_array(self, outer: Outer) -> None:
        array, state = outer.value, self._state
        self.require_unwritten(outer)
        if array.nbytes <= _MAX_ARRAY_BYTES and not array.dtype.hasobject:
            state.read(outer, fields.ARRAY_CONTENTS)
            self.protect_array(array)
        elif not state.is_for_graph:
            state.refuse(
                f"the step computes with {outer.label}, a NumPy array that cannot be compared "
                "before each call. Use torch.from_numpy on it, and compute with that."
            )

    def require_unwritten(self, outer: Outer) -> None:
        if any(x.written for x in current_memory().externals.within(outer.value)):
            raise PythonWriteError(
                f"the step writes to {outer.label} through a tensor, and then NumPy reads it, "
                "before that write has been made. Read it through the tensor.",
                user_source(),
            )

    def protect_array(self, array: np.ndarray) -> None:
        if array.flags.writeable and not self._state.is_for_graph:
            self._array_copies.setdefault(id(array), (array, array.copy()))

    def restore_arrays(self) -> bool:
        """Undoes what NumPy has written to outer arrays. Returns whether it had."""
        copies, self._array_copies = self._array_copies.values(), {}
        changed = [(array, old) for array, old in copies if array.tobytes() != old.tobytes()]
        for array, old in reversed(changed):
            array[...] = old
        return bool(changed)


def _fills_itself(table: dict[Any, Any]) -> bool:
    return is_a(table, collections.defaultdict) and builtin_base(table) is dict
