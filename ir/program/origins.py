"""Where a call finds a value, or puts one.

An origin may refer to one of the user's objects. It only uses Python's own protocols on it, so this
layer needs no framework. A saved program's origins refer to nothing but names.
"""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

from ..types import INT64, DType

Leaves: TypeAlias = Sequence[Any]
"""The tensors of one call, in the order in which its signature lists them."""


class LeavesAndObjects(list[Any]):
    """Leaves, for a program that also looks up other things on each call."""

    __slots__ = ("objects",)
    objects: list[Any]
    """The numbers and the objects that may be other ones in each call."""


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()
"""What an unset slot holds. Storing it deletes the slot."""


@dataclass(frozen=True, eq=False, repr=False)
class Fixed:
    """Always this very tensor, such as a parameter."""

    tensor: Any

    def fetch(self, leaves: Leaves) -> Any:
        return self.tensor

    def __str__(self) -> str:
        return "a fixed tensor"


@dataclass(eq=False)
class Leaf:
    """A tensor among the call's arguments, or in a slot that the step reads and rebinds."""

    index: int

    def fetch(self, leaves: Leaves) -> Any:
        return leaves[self.index]

    def __str__(self) -> str:
        return f"tensor {self.index} of the call"


@dataclass(frozen=True, eq=False)
class Attribute:
    """An attribute of a tensor."""

    owner: Origin
    name: str

    def fetch(self, leaves: Leaves) -> Any:
        return getattr(self.owner.fetch(leaves), self.name)

    def store(self, leaves: Leaves, value: Any) -> None:
        setattr(self.owner.fetch(leaves), self.name, value)

    def __str__(self) -> str:
        return f"the {self.name} of {self.owner}"


@dataclass(frozen=True, eq=False)
class GradOf(Attribute):
    name: str = "grad"


@dataclass(eq=False)
class Found:
    """One of the call's `objects`: a counter, say, or a batch object that each call brings anew."""

    index: int
    dtype: DType = INT64
    """For a number, the type of the graph's input."""
    label: str = ""

    def fetch(self, leaves: Any) -> Any:
        return leaves.objects[self.index]

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True, eq=False)
class Field:
    """A key for anything that an object tells other than its items, such as its class."""

    name: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object] | None = None
    """Unsets the field when it is given MISSING."""
    is_constant: bool = False
    """Whether one object always gives the same, so that a guard on its identity is enough."""
    is_computed: bool = False
    """Whether each reading may give a new object, which is then compared by value."""
    form: str = "{}.{name}"
    """How it is written, given the name of the object."""


def fetch(container: Any, key: Any) -> Any:
    """Bypasses a subclass's own `__getitem__`, which may compute a value or have effects."""
    try:
        if type(key) is Field:
            return key.get(container)
        if issubclass(type(container), dict):
            return dict.get(container, key, MISSING)
        return (builtin_base(container) or tuple).__getitem__(container, key)
    except (LookupError, AttributeError, ValueError, TypeError, ReferenceError):
        return MISSING


def store(container: Any, key: Any, value: Any) -> None:
    if value is MISSING and fetch(container, key) is MISSING:
        return
    if type(key) is Field:
        assert key.set is not None
        key.set(container, value)
    elif value is MISSING:
        builtin_base(container).__delitem__(container, key)
    else:
        builtin_base(container).__setitem__(container, key, value)


@dataclass(frozen=True, eq=False, repr=False)
class Slot:
    """A place in a Python object: an item, or a Field. A variable is an item of its namespace."""

    container: Any
    """The object itself, or the Found or Leaf that gives it."""
    key: Any
    label: str

    @property
    def is_per_call(self) -> bool:
        return type(self.container) in (Found, Leaf)

    def fetch(self, leaves: Any = ()) -> Any:
        if type(container := self.container) is Found:
            return fetch(leaves.objects[container.index], self.key)
        return fetch(container.fetch(leaves) if type(container) is Leaf else container, self.key)

    def store(self, leaves: Leaves, value: Any) -> None:
        store(self.container.fetch(leaves) if self.is_per_call else self.container, self.key, value)

    def __str__(self) -> str:
        return self.label


def is_a(value: Any, classes: Any) -> bool:
    """`isinstance`, without asking for `value.__class__`, which can run the user's code."""
    return issubclass(type(value), classes)


def builtin_base(container: Any) -> Any:
    """The built-in collection that holds its items, whose methods no subclass has redefined."""
    if (cls := type(container)) is dict or cls is list:
        return cls
    for base in _COLLECTIONS:
        if issubclass(cls, base):
            return base
    return None


_COLLECTIONS = (OrderedDict, dict, list, deque, set)


class _PrivateTables(threading.local):
    def __init__(self) -> None:
        self.by_optimizer: dict[int, dict[str, Any]] = {}


private_tables = _PrivateTables()
"""The copies of optimizers' attributes on which this thread's capture works."""


def tables_of(optimizer: Any) -> dict[str, Any]:
    return private_tables.by_optimizer.get(id(optimizer)) or vars(optimizer)


class Entry:
    """One key of a parameter group, of a parameter's state, or among an optimizer's attributes.

    It is looked up from the optimizer each time, since `load_state_dict` replaces those tables.
    """

    def __init__(
        self, optimizer: Any, section: Literal["group", "state", "attribute"], where: Any, key: str
    ) -> None:
        self.optimizer, self.section, self.where, self.key = optimizer, section, where, key
        # Without the optimizer, since one that wraps another shares its tables.
        self._identity = (section, where if isinstance(where, int | str) else id(where), key)

    def container(self) -> dict[str, Any]:
        attributes = tables_of(self.optimizer)
        if self.section == "attribute":
            return attributes
        if self.section == "group":
            return attributes["param_groups"][self.where]
        return attributes["state"] if self.where is None else attributes["state"][self.where]

    def fetch(self, leaves: Leaves = ()) -> Any:
        return self.container().get(self.key, MISSING)

    def store(self, leaves: Leaves, value: Any) -> None:
        self.container()[self.key] = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entry) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __str__(self) -> str:
        return f"{type(self.optimizer).__name__}'s {self.section} entry {self.key!r}"


@dataclass(frozen=True, eq=False)
class _InEntry:
    entry: Entry
    item: int | None
    """The position in a tuple, as for Adam's `betas`."""

    def fetch(self, leaves: Leaves) -> Any:
        value = self.entry.container()[self.entry.key]
        return value if self.item is None else value[self.item]

    def __str__(self) -> str:
        return f"{self.entry}" if self.item is None else f"{self.entry}[{self.item}]"


class OptimizerTensor(_InEntry):
    pass


@dataclass(frozen=True, eq=False)
class OptimizerNumber(_InEntry):
    dtype: DType


@dataclass(frozen=True, eq=False, repr=False)
class IsFirstStep:
    """1 in the call that creates the optimizer's state, and 0 after it."""

    optimizer: Any
    dtype: ClassVar[DType] = INT64

    def __str__(self) -> str:
        return f"whether {type(self.optimizer).__name__} has no state yet"


@dataclass(frozen=True, eq=False)
class Seed:
    """Drawn anew for each call that runs."""

    dtype: ClassVar[DType] = INT64

    def __str__(self) -> str:
        return "a new seed"


@dataclass(frozen=True)
class Saved:
    """A tensor or a hyperparameter of a saved program, which only its file's state can look up."""

    name: str
    dtype: DType

    def fetch(self, leaves: Leaves) -> Any:
        raise LookupError(f"{self} is not among a call's tensors or the user's objects")

    def __str__(self) -> str:
        return f"the saved {self.name}"


Origin: TypeAlias = Fixed | Leaf | Attribute | OptimizerTensor | Saved
"""Where a tensor is found."""
NumberOrigin: TypeAlias = OptimizerNumber | Found | IsFirstStep | Seed | Saved
Target: TypeAlias = Slot | Attribute | Entry
"""Where an effect can store a value."""
