"""What a call does to Python objects and to its arguments, once its graph has run."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from .origins import Leaves, Target
from .trees import Tree


class Call(Protocol):
    """The arguments of one call, flattened."""

    @property
    def structure(self) -> object:
        """Equal for two calls if the same variants of a program can serve both."""

    @property
    def tensors(self) -> Leaves: ...

    @property
    def containers(self) -> Sequence[Any]: ...


class WriteBack(NamedTuple):
    """Copies an output into a tensor that is looked up on each call, and so cannot be state."""

    tensor: int
    """Its index among the program's tensors."""
    output: int


@dataclass(frozen=True, eq=False)
class Store:
    target: Target
    value: Tree

    def apply(self, call: Call, value: Any) -> None:
        self.target.store(call.tensors, value)

    def __str__(self) -> str:
        return f"{self.target} = {self.value}"


@dataclass(frozen=True, eq=False)
class Invoke:
    """Calls a built-in function that runs none of the user's code, such as `list.append`."""

    function: Callable[..., object]
    value: Tree
    """A tuple of the arguments."""
    label: str

    def apply(self, call: Call, value: Any) -> None:
        self.function(*value)

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True, eq=False)
class Refill:
    """Replaces all that a dict or a record among the arguments holds, as after `batch.pop(key)`."""

    position: int
    """Among the call's containers."""
    value: Tree

    def apply(self, call: Call, value: Any) -> None:
        table = refillable(call.containers[self.position])
        assert table is not None
        table.clear()
        table.update(value)

    def __str__(self) -> str:
        return f"container {self.position} of the call is refilled from {self.value}"


def refillable(container: Any) -> MutableMapping[Any, Any] | None:
    """The items of a mapping, or the attributes of a record."""
    if isinstance(container, MutableMapping):
        return container
    return None if isinstance(container, list) else getattr(container, "__dict__", None)


Effect: TypeAlias = Store | Invoke | Refill
"""The caller builds each one's `value`, and then gives it to `apply`."""
