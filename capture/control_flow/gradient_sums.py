"""Sums a shared tensor's gradient over a loop's trips, with its matrix products after the loop."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

from ...ir import ops, traits
from ...ir.types import is_float, widened
from ...ir.value import Value

Finish = Callable[[Mapping[Value, Value], Mapping[Value, Value]], Value]
"""Builds a value after the loop, from the sums of `summed` and the stacks of `stacked`."""


class GradientSums:
    """A weight's gradient is a sum of thin products, and so one product of their factors."""

    def __init__(self, varying: Container[Value]) -> None:
        self._varying = varying
        self.summed: dict[Value, None] = {}
        """The values of the body that the loop has to add up."""
        self.stacked: dict[Value, None] = {}

    def total(self, x: Value) -> Finish:
        if x in self._varying:
            if x.op == "add" or _is_linear(x):
                parts = [*map(self.total, x.operands)]
                return lambda *found: x.with_operands(tuple(part(*found) for part in parts))
            if x.op == "dot" and all(factor in self._varying for factor in x.operands):
                return self._product(x)
        self.summed[x] = None
        return lambda sums, _: ops.cast(sums[x], x.dtype)

    def _product(self, x: Value) -> Finish:
        a, b = map(self._stack, x.operands)
        contract, batch = ([*map(_shifted, x.attrs[name])] for name in ("contract", "batch"))
        over_trips = (0, *contract[0]), (0, *contract[1])
        return lambda *found: ops.dot(a(*found), b(*found), over_trips, (batch[0], batch[1]))

    def _stack(self, x: Value) -> Finish:
        """Looks through a transpose, since what lies under it is often stacked anyway."""
        if x.op == "transpose":
            whole, order = self._stack(x.operands[0]), (0, *_shifted(x.attrs["order"]))
            return lambda *found: ops.transpose(whole(*found), order)
        self.stacked[x] = None
        return lambda _, stacks: stacks[x]


def empty_sum(x: Value) -> Value:
    """A sum of 16-bit floats is kept in float32."""
    return ops.full(x.shape, 0, widened(x.dtype))


def _shifted(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _is_linear(x: Value) -> bool:
    if x.op == "cast":
        return is_float(x.dtype) and is_float(x.operands[0].dtype)
    return x.op in traits.VIEW or x.op in ("neg", "strided_read")
