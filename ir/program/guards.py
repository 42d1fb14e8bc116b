"""What must be as it was at capture for a program to be right.

A guard is a subject and a test, and it prints itself. A new one needs only a class here: every
caller checks it, and saving requires it. `capture/binding/guards.py` may then batch it for speed.
"""

from __future__ import annotations

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from ..graph import Graph
from .origins import MISSING, Found, Leaf, Leaves, NumberOrigin, Origin, Slot, builtin_base


class MismatchError(Exception):
    """A program does not fit this call, for the given reason. Nothing has been changed."""


class OtherBranchError(MismatchError):
    """That was found only by running it."""


class Guard(ABC):
    is_about_objects = True
    """False for one about the caller, or about autograd, neither of which a file remembers."""
    is_incidental = False
    """True for one of the many on how code was looked up, which a listing only counts."""

    @abstractmethod
    def violation(self, leaves: Leaves) -> str | None:
        """What has changed, as a clause, or None if the guard holds."""

    @abstractmethod
    def __str__(self) -> str: ...


def first_violation(guards: Iterable[Guard], leaves: Leaves = ()) -> str | None:
    return next(filter(None, (guard.violation(leaves) for guard in guards)), None)


def require(guards: Iterable[Guard], leaves: Leaves = ()) -> None:
    if (problem := first_violation(guards, leaves)) is not None:
        raise MismatchError(problem)


@dataclass(frozen=True, eq=False, repr=False)
class Holds(Guard):
    """A slot holds this very object, or a plain value that equals it."""

    slot: Slot
    expected: Any
    is_incidental: bool = False

    def violation(self, leaves: Leaves) -> str | None:
        found = self.slot.fetch(leaves)
        return None if found is self.expected else self.violation_by(found)

    def violation_by(self, found: Any) -> str | None:
        if is_same(found, self.expected):
            return None
        if not (is_plain(self.expected) and is_plain(found)) or isinstance(found, bytes):
            return f"{self.slot} was replaced"
        return f"{self.slot} changed from {self.expected!r} to {found!r}"

    def __str__(self) -> str:
        if is_plain(self.expected):
            return f"{self.slot} == {reprlib.repr(self.expected)}"
        what = "unset" if self.expected is MISSING else f"the same {type(self.expected).__name__}"
        return f"{self.slot} is {what}"


PLAIN_TYPES = {type(None), bool, int, float, complex, str, bytes, range}
"""Immutable, with no attributes, and equal if they print alike. Capture adds torch's own."""


def is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_plain, value))
    return type(value) in PLAIN_TYPES


def is_same(a: Any, b: Any) -> bool:
    """Stricter than `==`, which takes 1 for True and -0.0 for 0.0, and may run the user's code."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    if type(a) in (int, str, bytes):
        return a == b
    return type(a) in PLAIN_TYPES and repr(a) == repr(b)


def length_of(container: Any) -> int:
    """How many items it holds, whatever a subclass's own `__len__` says."""
    return (builtin_base(container) or tuple).__len__(container)


@dataclass(frozen=True, eq=False, repr=False)
class HasLength(Guard):
    container: Any
    length: int
    label: str
    is_incidental: bool = False

    def violation(self, leaves: Leaves) -> str | None:
        if (length := length_of(self.container)) == self.length:
            return None
        return f"{self.label} changed from {self.length} entries to {length}"

    def __str__(self) -> str:
        return f"len({self.label}) == {self.length}"


@dataclass(frozen=True, eq=False, repr=False)
class Reads(Guard):
    """Any other fact about the user's objects: `read()` gives what it gave at capture."""

    label: str
    read: Callable[[], Any]
    expected: Any

    def violation(self, leaves: Leaves) -> str | None:
        if (found := self.read()) == self.expected:
            return None
        return f"{self.label} changed from {self.expected} to {found}"

    def __str__(self) -> str:
        return f"{self.label} is {self.expected}"


@dataclass(frozen=True, eq=False, repr=False)
class InModes(Guard):
    """The calling thread's modes, such as grad mode and autocast. `read` gives them all at once."""

    names: Sequence[str]
    read: Callable[[], tuple[Any, ...]]
    expected: tuple[Any, ...]
    is_about_objects = False

    def violation(self, leaves: Leaves) -> str | None:
        if (found := self.read()) == self.expected:
            return None
        changes = zip(self.names, self.expected, found, strict=True)
        return next(f"{name} changed from {a} to {b}" for name, a, b in changes if a != b)

    def __str__(self) -> str:
        return ", ".join(map("{} is {}".format, self.names, self.expected))


@dataclass(frozen=True, eq=False, repr=False)
class IsNotState(Guard):
    """An argument is still not the tensor with which the step has compared it by `is`."""

    argument: Leaf
    tensor: Any
    is_about_objects = False

    def violation(self, leaves: Leaves) -> str | None:
        is_state = self.argument.fetch(leaves) is self.tensor
        return "an argument is now a tensor that the step compares it with" if is_state else None

    def __str__(self) -> str:
        return f"{self.argument} is not a certain tensor of the state"


@dataclass(frozen=True, eq=False, repr=False)
class IsState(Guard):
    """An argument is still the tensor that the step also reaches by itself."""

    argument: Leaf | Found
    tensor: Any
    is_about_objects = False

    def violation(self, leaves: Leaves) -> str | None:
        if self.argument.fetch(leaves) is self.tensor:
            return None
        kind = "tensor" if isinstance(self.argument, Leaf) else "object"
        return f"an argument that was also part of the state is another {kind}"

    def __str__(self) -> str:
        return f"{self.argument} is the same tensor of the state"


@dataclass(frozen=True, eq=False)
class HasOffset(Guard):
    """`as_strided` counts from the start of a storage, so its result depends on the offset."""

    tensor: Origin
    offset: int
    label: str
    is_about_objects = False

    def violation(self, leaves: Leaves) -> str | None:
        if self.tensor.fetch(leaves).storage_offset() == self.offset:
            return None
        return "the storage offset of a tensor under as_strided changed"

    def __str__(self) -> str:
        return f"{self.label}.storage_offset() == {self.offset}"


@dataclass(frozen=True, eq=False)
class HasGrad(Guard):
    tensor: Origin
    present: bool
    label: str
    is_about_objects = False

    def violation(self, leaves: Leaves) -> str | None:
        if (self.tensor.fetch(leaves).grad is not None) == self.present:
            return None
        return f"{self.label}.grad is {'now' if self.present else 'no longer'} None"

    def __str__(self) -> str:
        return f"{self.label}.grad is {'not ' * self.present}None"


@dataclass(frozen=True, eq=False, repr=False)
class HaveNoHooks(Guard):
    tensors: Sequence[Any]
    hook_tables: Sequence[attrgetter[Any]]
    is_about_objects = False

    def violation(self, leaves: Leaves) -> str | None:
        for hooks_of in self.hook_tables:
            if any(map(hooks_of, self.tensors)):
                return "a hook was registered on a parameter"
        return None

    def __str__(self) -> str:
        return f"none of {len(self.tensors)} parameters has a hook"


class Conditions(NamedTuple):
    """The branches that Python took on hyperparameters and step counters, as a graph's checks."""

    graph: Graph
    inputs: Sequence[Origin | NumberOrigin]
    """One for each input of the graph."""
