"""Checks, before a call, the branches that Python took on hyperparameters and step counters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...ir.interpreter import Interpreter
from .captured import Assumptions
from .slots import MismatchError


class Conditions:
    def __init__(self, assumptions: Assumptions) -> None:
        self._graph, self._origins = assumptions.conditions, assumptions.condition_inputs
        self._inputs = [entry.value for entry in self._graph.inputs]
        self._evaluate = Interpreter(self._inputs, self._graph.roots)
        self._reads_only_numbers = all(isinstance(origin, int) for origin in self._origins)
        self._last_passed: list[Any] | None = None

    def require(self, numbers: Sequence[float], leaves: Sequence[Tensor]) -> None:
        if self._reads_only_numbers:
            values = [*map(numbers.__getitem__, self._origins)]  # type: ignore[arg-type]
        else:
            values = [
                numbers[origin] if isinstance(origin, int) else origin.fetch(leaves).item()
                for origin in self._origins
            ]
        if values == self._last_passed:
            return
        arrays = [
            np.full(x.shape, value, x.dtype) if x.shape else x.dtype.type(value)
            for x, value in zip(self._inputs, values, strict=True)
        ]
        for check, passed in zip(self._graph.checks, self._evaluate(arrays), strict=True):
            if not passed:
                where = f" (decided under {check.source})" if check.source else ""
                raise MismatchError(check.message + where)
        self._last_passed = values
