"""The ways in which capture can replace something. `table.py` lists what it does replace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .. import internals
from ..context import active
from ..internals import Op


@dataclass(frozen=True, eq=False)
class Attribute:
    """Sets an attribute of a class or module to `replacement(owner, name)`, for all threads."""

    owners: Any
    """One, or a tuple of them."""
    names: str | Callable[[Any], list[str]]
    """Separated by spaces, or a function that finds them on an owner."""
    replacement: Callable[..., Any]

    def targets(self) -> Iterator[tuple[Any, str]]:
        for owner in self.owners if isinstance(self.owners, tuple) else [self.owners]:
            names = self.names.split() if isinstance(self.names, str) else self.names(owner)
            yield from ((owner, name) for name in names)

    def build(self, owner: Any, name: str) -> Any:
        return self.replacement(owner, name)


class Function(Attribute):
    """Wraps a function. A capturing thread calls `replacement(original, *arguments)` instead."""

    def build(self, owner: Any, name: str) -> Any:
        return while_capturing(getattr(owner, name), self.replacement)


class Callee(Attribute):
    """Where the step calls this function, the tracer calls `replacement(original, *arguments)`.

    Nothing is assigned, so no other code notices, and it does not matter how the step has come by
    the function.
    """

    def build(self, owner: Any, name: str) -> Any:
        function = getattr(owner, name)
        if type(function).__name__ == "instancemethod":  # As pybind11 wraps a class's functions.
            function = function.__func__
        return functools.partial(self.replacement, function)


@dataclass(frozen=True, eq=False)
class Kernel:
    """Replaces an ATen op above autograd, however the step has come by the function.

    The dispatch mode lies below autograd, which is too late for an op whose C++ definition or
    gradient formula reads tensor data. A capturing thread calls `replacement(original, *arguments)`
    instead, which may return NotImplemented to pass the call on.
    """

    ops: Sequence[Op]
    replacement: Callable[..., Any]
    takes_op: bool = False
    """Whether the replacement gets the op as an extra first argument."""

    def build(self, op: Op) -> Callable[..., Any]:
        handler = functools.partial(self.replacement, op) if self.takes_op else self.replacement

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            original = functools.partial(op.redispatch, internals.without_spare_key(keys))
            if active.recorder is not None:
                result = handler(original, *args, **kwargs)
                if result is not NotImplemented:
                    return result
            return original(*args, **kwargs)

        return kernel


def while_capturing(original: Callable[..., Any], handler: Callable[..., Any]) -> Any:
    """Calls `handler(original, ...)` on a capturing thread, and `original(...)` on any other."""

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if active.recorder is None:
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    return patched
