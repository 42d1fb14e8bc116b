"""What must be as it was at capture for a program to be right.

A guard is a subject and a test, and it prints itself. A new one needs only a class here: every
caller checks it, and saving requires it. `capture/binding/guards.py` may then batch it for speed.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from ..graph import Graph
from .origins import MISSING, Leaf, Leaves, NumberOrigin, Origin, Slot, builtin_base


class MismatchError(Exception):
    """A program does not fit this call, for the given reason. Nothing has been changed."""


class Guard(ABC):
    is_about_objects = True
    """False for one about the caller, or about autograd, neither of which a file remembers."""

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
    """A slot holds this very object, or a number or a string that equals it."""

    slot: Slot
    expected: Any

    def violation(self, leaves: Leaves) -> str | None:
        return self.violation_by(self.slot.fetch())

    def violation_by(self, found: Any) -> str | None:
        if found is self.expected:
            return None
        if not (_is_plain(self.expected) and _is_plain(found)):
            return f"{self.slot} was replaced"
        old, new = repr(self.expected), repr(found)
        return None if old == new else f"{self.slot} changed from {old} to {new}"

    def __str__(self) -> str:
        if _is_plain(self.expected):
            return f"{self.slot} == {self.expected!r}"
        what = "unset" if self.expected is MISSING else f"the same {type(self.expected).__name__}"
        return f"{self.slot} is {what}"


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def length_of(container: Any) -> int:
    """How many items it holds, whatever a subclass's own `__len__` says."""
    return (builtin_base(container) or type(container)).__len__(container)


@dataclass(frozen=True, eq=False, repr=False)
class HasLength(Guard):
    container: Any
    length: int
    label: str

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
class IsState(Guard):
    """An argument is still the tensor that the step also reaches by itself."""

    argument: Leaf
    tensor: Any
    is_about_objects = False

    def violation(self, leaves: Leaves) -> str | None:
        if self.argument.fetch(leaves) is self.tensor:
            return None
        return "an argument that was also part of the state is another tensor"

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
