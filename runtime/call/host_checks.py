"""The checks that the host makes before a call, on the IR's interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...ir.graph import Check, Graph, Role
from ...ir.interpreter import Interpreter
from ...ir.types import Array, Shape
from ...ir.value import Value, ancestors
from ..arrays import to_array
from .index_ranges import sufficient_bounds


class HostChecks:
    def __init__(self, checks: Sequence[Check], graph: Graph) -> None:
        self._checks = checks
        passed = [check.passed for check in checks]
        needed = set(ancestors(passed))
        self._inputs = [
            (role, position, value)
            for role in Role
            for position, value in enumerate(graph.inputs_of(role))
            if value in needed
        ]
        self._values = [value for _, _, value in self._inputs]
        self._evaluate = Interpreter(self._values, passed)
        places = {value: (role, position) for role, position, value in self._inputs}
        bounds = sufficient_bounds(checks)
        self._bounds = None
        """A quick proof that all checks pass. Only the interpreter decides that one has failed."""
        if bounds is not None and all(places[x.value][0] is not Role.NUMBER for x in bounds):
            self._bounds = [(x.hold, *places[x.value]) for x in bounds]

    def require(
        self,
        arguments: Sequence[Any],
        numbers: Sequence[float],
        state: Sequence[Any],
        orders: Sequence[Shape | None],
    ) -> None:
        """Raises for the first check that fails. Takes tensors or arrays."""
        if self._bounds is not None:
            for hold, role, position in self._bounds:
                if not hold((state if role is Role.STATE else arguments)[position]):
                    break
            else:
                return
        arrays: list[Any] = []
        for role, position, value in self._inputs:
            if role is Role.NUMBER:
                arrays.append(value.dtype.type(numbers[position]))
            elif role is Role.ARGUMENT:
                arrays.append(to_array(arguments[position]))
            else:
                array, order = to_array(state[position]), orders[position]
                arrays.append(array if order is None else array.transpose(order))
        for check, passed in zip(self._checks, self._evaluate(arrays), strict=True):
            if not passed:
                raise check.error(self._detail(check.passed, arrays))

    def _detail(self, failed: Value, arrays: list[Array]) -> str:
        if failed.op != "in_range":
            return ""
        (index,) = Interpreter(self._values, failed.operands)(arrays)
        return f", but got {index.min() if index.min() < failed.attrs['low'] else index.max()}"
