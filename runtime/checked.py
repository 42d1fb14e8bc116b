"""Makes any back end raise for a failed check, with the state as it was."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..ir.graph import Check, Graph, Role
from ..ir.interpreter import Interpreter
from ..ir.passes.checks import ALL_PASSED, gate_on_checks, index_sources, split_checks
from ..ir.types import Array, Shape
from ..ir.value import Value, ancestors
from .arrays import as_array
from .backend import BoundExecutable, Executable

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

_MAX_LISTED = 512
_Range = tuple[int, int, int]
"""An argument's position, and the bounds of its elements."""


class CheckedExecutable(Executable):
    def __init__(self, graph: Graph, compile: Callable[[Graph], Executable]) -> None:
        self.host_checks, rest = split_checks(graph)
        self.gated_checks = rest.checks
        self.inner = compile(gate_on_checks(rest) if rest.checks else rest)
        self.fallbacks = self.inner.fallbacks
        passed = [check.passed for check in self.host_checks]
        needed = set(ancestors(passed))
        self.host_inputs = [
            (role, position, value)
            for role in Role
            for position, value in enumerate(graph.inputs_of(role))
            if value in needed
        ]
        self.evaluate = Interpreter([value for _, _, value in self.host_inputs], passed)
        self.ranges = _argument_ranges(self.host_checks, graph.inputs_of(Role.ARGUMENT))

    def bind(self, state: Sequence[Tensor], orders: Sequence[Shape | None]) -> BoundExecutable:
        inner = self.inner.bind(state, orders)
        if not self.host_checks and not self.gated_checks:
            return inner
        return _Checked(self, inner, state, orders)


def _argument_ranges(checks: Sequence[Check], arguments: list[Value]) -> list[_Range] | None:
    """Ranges for short vectors of labels that, if they hold, spare starting NumPy at all."""
    ranges = []
    for check in checks:
        sources = index_sources(check)
        if sources is None:
            return None
        for source in sources:
            if source not in arguments or source.ndim != 1 or not 0 < source.size <= _MAX_LISTED:
                return None
            bounds = check.passed.attrs
            ranges.append((arguments.index(source), bounds["low"], bounds["high"]))
    return ranges


def _within(ranges: list[_Range] | None, arguments: Sequence[Tensor]) -> bool:
    for position, low, high in ranges or ():
        labels = arguments[position].tolist()
        if min(labels) < low or max(labels) >= high:
            return False
    return ranges is not None


class _Checked(BoundExecutable):
    def __init__(
        self,
        executable: CheckedExecutable,
        inner: BoundExecutable,
        state: Sequence[Tensor],
        orders: Sequence[Shape | None],
    ) -> None:
        self._executable, self._inner = executable, inner
        self._state, self._orders = state, orders

    def wants_rebinding(self) -> bool:
        return self._inner.wants_rebinding()

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        executable = self._executable
        if executable.host_checks and not _within(executable.ranges, arguments):
            self._check_on_host(arguments, numbers)
        outputs = self._inner.run(arguments, numbers)
        if executable.gated_checks and (failed := int(outputs.pop())) != ALL_PASSED:
            raise executable.gated_checks[failed].error()
        return outputs

    def _check_on_host(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> None:
        executable = self._executable
        arrays: list[Any] = []
        for role, position, value in executable.host_inputs:
            if role is Role.NUMBER:
                arrays.append(value.dtype.type(numbers[position]))
            elif role is Role.ARGUMENT:
                arrays.append(_on_host(arguments[position], None))
            else:
                arrays.append(_on_host(self._state[position], self._orders[position]))
        for check, passed in zip(executable.host_checks, executable.evaluate(arrays), strict=True):
            if passed:
                continue
            if check.passed.op != "in_range":
                raise check.error()
            inputs = [value for _, _, value in executable.host_inputs]
            (index,) = Interpreter(inputs, check.passed.operands)(arrays)
            too_low = index.min() < check.passed.attrs["low"]
            raise check.error(f", but got {index.min() if too_low else index.max()}")


def _on_host(tensor: Tensor, order: Shape | None) -> Array:
    array = as_array(tensor if tensor.is_cpu else tensor.cpu())
    return array if order is None else array.transpose(order)
