"""Where a call finds a value, or puts one.

An origin may refer to one of the user's objects. It only uses Python's own protocols on it, so this
layer needs no framework. A saved program's origins refer to nothing but names.
"""

from __future__ import annotations

import operator
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

from ..types import INT64, DType

Leaves: TypeAlias = Sequence[Any]
"""The tensors of one call, in the order in which its signature lists them."""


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


@dataclass(frozen=True, eq=False, repr=False)
class Slot:
    """A rebindable place in a Python object: an item, an attribute or a closure's variable.

    Reading it bypasses a subclass's own `__getitem__`, which may compute a value or have effects.
    """

    container: Any
    key: Any
    label: str

    def fetch(self, leaves: Leaves = ()) -> Any:
        container = self.container
        try:
            if isinstance(container, dict):
                return dict.get(container, self.key, MISSING)
            if isinstance(self.key, int):
                return builtin_base(container).__getitem__(container, self.key)
            if isinstance(container, type):
                return vars(container).get(self.key, MISSING)
            return getattr(container, self.key)
        except (IndexError, AttributeError, ValueError):
            return MISSING

    def store(self, leaves: Leaves, value: Any) -> None:
        """A subclass's own `__setitem__` does run: it may mirror the item in an attribute."""
        container = self.container
        assign: Any
        delete: Any
        if isinstance(container, dict | list):
            assign, delete = operator.setitem, operator.delitem
        else:
            base: Any = type if isinstance(container, type) else object
            assign, delete = base.__setattr__, base.__delattr__
        if value is not MISSING:
            assign(container, self.key, value)
        elif self.fetch() is not MISSING:
            delete(container, self.key)

    def __str__(self) -> str:
        return self.label


def builtin_base(container: Any) -> Any:
    """The built-in collection that holds its items, whose methods no subclass has redefined."""
    for base in _COLLECTIONS:
        if isinstance(container, base):
            return base
    return None


_COLLECTIONS = (OrderedDict, dict, list, deque, set)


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
        attributes = vars(self.optimizer)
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
NumberOrigin: TypeAlias = OptimizerNumber | IsFirstStep | Seed | Saved
Target: TypeAlias = Slot | Attribute | Entry
"""Where an effect can store a value."""
