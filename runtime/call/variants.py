"""The cache of compiled variants: one for each set of shapes and guards that has been met."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ...ir.program.effects import Call
from ...ir.program.guards import MismatchError
from .caller import Caller

Template = TypeVar("Template")


class Variants(Generic[Template]):
    """Not thread-safe: `call_lock` must be held."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.callers: list[Caller] = []
        """The most recently used first."""
        self.templates: list[Template] = []
        """What a variant for other sizes can be made from, with no new capture."""

    def add(self, caller: Caller) -> Caller:
        self.callers = [caller, *self.callers[: self._limit - 1]]
        return caller

    def call(self, call: Call, specialize: Callable[[Template, Any], Caller]) -> Any:
        """Calls the variant that fits. If none does, raises MismatchError with the first cause."""
        cause: MismatchError | str | None = None
        callers = self.callers
        for position, caller in enumerate(callers):
            # The latest is always asked, since its reason is the one to report.
            if position and caller.environment.structure != call.structure:
                continue
            try:
                result = caller.call(call)
            except MismatchError as mismatch:
                cause = cause or mismatch.with_traceback(None)
                continue
            if position:
                callers.insert(0, callers.pop(position))
            return result
        for position, template in enumerate(self.templates):
            try:
                return self.add(specialize(template, call)).call(call)
            except MismatchError as mismatch:
                self.callers = callers
                # Not the error: its context leads back to this frame, and so holds the arguments.
                cause = cause if position else str(mismatch)
        raise MismatchError(str(cause or "the first call"))
