"""What the caller in `runtime/call` needs from whoever holds a program's state.

That is `capture/binding` for the user's live objects, and `runtime/artifact` for a file's arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from ..types import Order
from .effects import Call
from .guards import Guard
from .origins import Origin

Run: TypeAlias = Callable[[Sequence[Any], Sequence[float]], list[Any]]
"""Compiled code that is bound to its state. It takes arguments and numbers, and gives outputs."""


class BoundExecutable(Protocol):
    def run(self, arguments: Sequence[Any], numbers: Sequence[float]) -> list[Any]: ...

    def wants_rebinding(self) -> bool: ...


class Executable(Protocol):
    """As much of `runtime/backend.py` as an environment needs. `capture` may not import that."""

    @property
    def flops(self) -> int: ...

    def bind(self, state: Sequence[Any], orders: Sequence[Order]) -> BoundExecutable: ...


class Transaction(Protocol):
    """One call's dealings with the state. It ends in `commit` or in `roll_back`.

    Until then, any method may raise MismatchError.
    """

    def numbers(self) -> list[Any]:
        """A value for each of the program's numbers. That of the seed is left to the caller."""

    def read(self, call: Any, origin: Origin) -> Any:
        """A small tensor that a condition reads."""

    def inputs(self, call: Any) -> tuple[Run, Sequence[Any]]:
        """The code, bound to the state as it is now, and the arguments to give it."""

    def draw_seed(self) -> int: ...

    def commit(self, call: Any, outputs: list[Any]) -> Sequence[Any]:
        """Makes the program's write-backs, and gives a tensor for each of its recipes."""

    def roll_back(self) -> None:
        """Undoes all that the other methods have done to the state."""


class Environment(Protocol):
    """The state of one compiled program."""

    structure: Any
    """That of the calls that it serves."""
    guards: Sequence[Guard]
    """Equivalent to the program's, and perhaps faster to check."""
    is_interruptible: bool
    """Whether a call changes nothing, so that a signal's handler may end it anywhere."""

    def admit(self, call: Any) -> Call:
        """The call with all its tensors, or MismatchError if it does not fit the signature."""

    def begin(self) -> Transaction: ...

    def another(self) -> Environment:
        """One on the same state with its own binding of the code, for a call beside this one's."""
