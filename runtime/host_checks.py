"""The checks that the host makes before a call, on the IR's interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir.graph import Check, Graph, Role
from ..ir.interpreter import Interpreter
from ..ir.passes.checks import index_sources
from ..ir.types import Array, Shape
from ..ir.value import Value, ancestors
from .arrays import as_array

_MAX_LISTED = 512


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
        self._ranges = _sufficient_ranges(checks, graph.inputs_of(Role.ARGUMENT))

    def require(
        self,
        arguments: Sequence[Any],
        numbers: Sequence[float],
        state: Sequence[Any],
        orders: Sequence[Shape | None],
    ) -> None:
        """Raises for the first check that fails. Takes tensors or arrays."""
        if self._ranges is not None:
            for position, low, high in self._ranges:
                labels = arguments[position].tolist()
                if min(labels) < low or max(labels) >= high:
                    break
            else:
                return
        arrays: list[Any] = []
        for role, position, value in self._inputs:
            if role is Role.NUMBER:
                arrays.append(value.dtype.type(numbers[position]))
            elif role is Role.ARGUMENT:
                arrays.append(_on_host(arguments[position]))
            else:
                array, order = _on_host(state[position]), orders[position]
                arrays.append(array if order is None else array.transpose(order))
        for check, passed in zip(self._checks, self._evaluate(arrays), strict=True):
            if not passed:
                raise check.error(self._detail(check.passed, arrays))

    def _detail(self, failed: Value, arrays: list[Array]) -> str:
        if failed.op != "in_range":
            return ""
        (index,) = Interpreter(self._values, failed.operands)(arrays)
        return f", but got {index.min() if index.min() < failed.attrs['low'] else index.max()}"


def _sufficient_ranges(
    checks: Sequence[Check], arguments: list[Value]
) -> list[tuple[int, int, int]] | None:
    """Positions and bounds of short label vectors that, if they hold, imply every check.

    They only ever spare the interpreter, which alone decides that a check has failed.
    """
    ranges = {}
    for check in checks:
        sources = index_sources(check)
        if sources is None:
            return None
        for source in sources:
            if source not in arguments or source.ndim != 1 or not 0 < source.size <= _MAX_LISTED:
                return None
            bounds = check.passed.attrs
            ranges[arguments.index(source), bounds["low"], bounds["high"]] = None
    return list(ranges)


def _on_host(given: Any) -> Array:
    if isinstance(given, np.ndarray):
        return given
    return as_array(given if given.is_cpu else given.cpu())
