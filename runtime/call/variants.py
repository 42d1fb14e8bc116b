"""The cache of compiled variants: one for each set of shapes and guards that has been met."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ...ir.program.effects import Call
from ...ir.program.guards import MismatchError, OtherBranchError
from .caller import Caller

Template = TypeVar("Template")


class Variants(Generic[Template]):
    """Any thread may use `call_compiled`. All else needs the turn that `compiling` gives."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.callers: list[Caller] = []
        """The most recently used first. Other threads read it, so it is replaced, not changed."""
        self.templates: list[Template] = []
        """What a variant for other sizes can be made from, with no new capture."""
        self.wasted = 0
        """How many runs have ended in finding that the data takes another branch."""

    def add(self, caller: Caller) -> Caller:
        self.callers = [caller, *self.callers[: self.limit - 1]]
        return caller

    def call_compiled(self, call: Call) -> Any:
        """Calls the variant that fits. If none does, raises MismatchError with the first cause."""
        cause, callers = "", self.callers
        shapes: dict[object, object] = {}
        for position, caller in enumerate(callers):
            if caller.slot_shapes:
                read, expected = caller.slot_shapes
                if read not in shapes and caller.environment.structure == call.structure:
                    shapes[read] = read(call)
                if shapes.get(read, expected) != expected:
                    cause = cause or "the size of a tensor that the step looks up changed"
                    continue
            # The latest is always asked, since its reason is the one to report.
            if position and caller.environment.structure != call.structure:
                continue
            try:
                result = caller.call(call)
            except MismatchError as mismatch:
                # Not the error: its context leads back to this frame, and so holds the arguments.
                cause = cause or str(mismatch)
                self.wasted += isinstance(mismatch, OtherBranchError)
                continue
            if position:
                reordered = [caller, *callers[:position], *callers[position + 1 :]]
                if self.callers is callers:
                    self.callers = reordered
            return result
        raise MismatchError(cause or "the first call")

    def call(self, call: Call, specialize: Callable[[Template, Any], Caller]) -> Any:
        """`call_compiled`, which compiles a variant for these sizes if a template has them."""
        try:
            return self.call_compiled(call)
        except MismatchError as mismatch:
            cause = str(mismatch)
        return self.call_specialized(call, specialize, cause)

    def call_specialized(
        self, call: Call, specialize: Callable[[Template, Any], Caller], cause: str
    ) -> Any:
        """For a call that no compiled variant fits, for this cause."""
        callers = self.callers
        # The oldest first, so that a new one takes over no sizes for which there is code already.
        for template in reversed(self.templates):
            try:
                return self.add(specialize(template, call)).call(call)
            except MismatchError as mismatch:
                self.callers = callers
                cause = str(mismatch)
        raise MismatchError(cause)
