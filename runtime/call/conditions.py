"""Checks, before a call, the branches that Python took on hyperparameters and step counters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.interpreter import Interpreter
from ...ir.program.environment import Transaction
from ...ir.program.guards import MismatchError
from ...ir.program.program import Program


class ConditionChecker:
    def __init__(self, program: Program) -> None:
        graph, origins = program.conditions
        self._checks, self._inputs = graph.checks, [entry.value for entry in graph.inputs]
        self._evaluate = Interpreter(self._inputs, graph.roots)
        positions: dict[Any, int] = {origin: i for i, origin in enumerate(program.numbers)}
        self._places: list[Any] = [positions.get(origin, origin) for origin in origins]
        """A position among the numbers, or the origin of a tensor."""
        self._last_passed: list[Any] | None = None

    def require(self, numbers: Sequence[float], transaction: Transaction) -> None:
        values = [
            numbers[place] if type(place) is int else transaction.read(place).tolist()
            for place in self._places
        ]
        if values == self._last_passed:
            return
        arrays = [
            np.array(value, x.dtype).reshape(x.shape) if x.shape else x.dtype.type(value)
            for x, value in zip(self._inputs, values, strict=True)
        ]
        for check, passed in zip(self._checks, self._evaluate(arrays), strict=True):
            if not passed:
                where = f" (decided under {check.source})" if check.source else ""
                raise MismatchError(check.message + where)
        self._last_passed = values
