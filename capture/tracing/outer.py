"""The record of one object from outside the step."""

from __future__ import annotations

import collections
import reprlib
from collections.abc import Iterable
from typing import Any

from ...ir.program.guards import is_plain
from ...ir.program.origins import Field, builtin_base, fetch, is_a, store


class Outer:
    """What the step has read of an object, and what it has written, which the object never sees."""

    __slots__ = (
        *("value", "label", "path", "holder", "is_namespace", "in_module", "is_argument"),
        *("reads", "read_by_user", "given", "seen", "writes", "written_by_user"),
        *("appended", "is_refilled", "is_read_whole"),
        *("shadow", "_snapshot", "is_pinned", "unwatched", "looked_for", "is_only_globals"),
    )

    def __init__(self, value: Any, label: str, path: int) -> None:
        self.value, self.label, self.path = value, label, path
        self.holder: Outer | None = None
        """For the dict of an object's attributes, that object."""
        self.is_namespace = False
        """Whether its keys are names, as those of globals or attributes are."""
        self.in_module = self.is_argument = False
        self.reads: dict[Any, Any] = {}
        """What each key held when the step first read it, if the step had not written it."""
        self.read_by_user: set[Any] = set()
        self.given: dict[Any, Any] = {}
        """The symbolic number that the step got when it read a key, or the tuple that holds one."""
        self.seen: dict[Any, Any] = {}
        """What the step gets for a key in place of the stored value."""
        self.writes: dict[Any, Any] = {}
        """For each key that the step has written, what it held before."""
        self.written_by_user: set[Any] = set()
        self.appended: list[Any] = []
        self.is_refilled = False
        """Whether it has changed in some other way, so that only its whole contents tell."""
        self.is_read_whole = False
        self.shadow: Any = None
        """For a container, the private copy on which the step works, once it needs one."""
        self._snapshot = value
        self.is_pinned = False
        """Whether each call must find this very object, and not just one like it."""
        self.is_only_globals = False
        """Whether it was first met as some code's globals, and so may be the step's own dict."""
        self.unwatched: Any = ()
        """The keys that an optimizer's tracker looks after."""
        self.looked_for: tuple[Any, ...] = ()
        """Those of them that the step has asked a dict for."""

    @property
    def is_written(self) -> bool:
        return bool(self.writes or self.appended or self.is_refilled)

    @property
    def current(self) -> Any:
        """The container as the step sees it."""
        return self.value if self.shadow is None else self.shadow

    def stored(self, key: Any) -> Any:
        """What the key holds apart from the step. Another thread cannot change a snapshot."""
        is_item = type(key) is not Field or key.is_computed
        return fetch(self._snapshot if is_item else self.value, key)

    def make_shadow(self) -> Any:
        self._snapshot = copy_of(self.value)
        self.shadow = copy_of(self._snapshot)
        return self.shadow

    def show(self, key: Any, value: Any) -> None:
        """From now on the step finds `value` at `key`. An item needs the shadow."""
        self.seen[key] = value
        if type(key) is not Field:
            store(self.shadow, key, value)

    def final(self, key: Any) -> Any:
        is_in_shadow = self.shadow is not None and type(key) is not Field
        return self.seen[key] if key in self.seen and not is_in_shadow else fetch(self.current, key)

    def label_of(self, key: Any) -> str:
        if type(key) is Field:
            return key.form.format(self.label, name=key.name).lstrip(".")
        if self.is_namespace and is_a(key, str):
            return f"{self.label}.{key}".lstrip(".")
        return f"{self.label}[{reprlib.repr(key) if is_plain(key) else '...'}]"


def stored_items(container: Any) -> list[Any]:
    """The items of a built-in collection, or a dict's values. No method of a subclass is called."""
    base: Any = builtin_base(container) or (tuple if is_a(container, tuple) else frozenset)
    return list(base.values(container) if issubclass(base, dict) else base.__iter__(container))


def contents_of(container: Any) -> list[Any]:
    """What `refill` takes: the items of a collection, or the pairs of a dict."""
    base = builtin_base(container)
    return list(base.items(container) if issubclass(base, dict) else base.__iter__(container))


def refill(container: Any, contents: Iterable[Any]) -> None:
    base = builtin_base(container)
    base.clear(container)
    if base is collections.OrderedDict:  # Its `update` would call a subclass's `__setitem__`.
        for key, value in contents:
            base.__setitem__(container, key, value)
    else:
        (base.update if base in (dict, set) else base.extend)(container, contents)


def copy_of(container: Any) -> Any:
    """A container of the same class, with the same attributes, made without running its code."""
    cls = type(container)
    if cls is dict or cls is list or cls is set:
        return container.copy()
    base = builtin_base(container)
    copy = base.__new__(cls)
    if base is collections.deque:
        base.__init__(copy, (), container.maxlen)
    if is_a(container, collections.defaultdict):
        factory = vars(collections.defaultdict)["default_factory"]
        factory.__set__(copy, factory.__get__(container))
    refill(copy, contents_of(container))
    if cls.__dictoffset__ and cls is not base:
        object.__setattr__(copy, "__dict__", object.__getattribute__(container, "__dict__"))
    return copy
