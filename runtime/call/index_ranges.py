"""Bounds on a graph's inputs that imply its index checks, and cost far less to test."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir import ops, traits
from ...ir.graph import Check
from ...ir.value import Value
from ..arrays import to_array

_MAX_STEPS = 64
_MAX_LISTED = 128
"""Up to this size, `min` and `max` on a list take less time than one NumPy call."""


class Bounds(NamedTuple):
    """Each element of `value` is from `low` to `high - 1`, or else equals `exempt`."""

    value: Value
    low: int
    high: int
    exempt: int | None = None

    @property
    def hold(self) -> Callable[[Any], bool]:
        """The quickest test for a tensor or an array of this size."""
        value, low, high, exempt = self
        if value.size == 1:
            return lambda given: low <= (found := given.item()) < high or found == exempt
        if value.size > _MAX_LISTED:
            return self._hold_for_many
        is_flat = value.ndim == 1

        def hold_for_few(given: Any) -> bool:
            distinct = {*(given if is_flat else given.flatten()).tolist()}
            distinct.discard(exempt)
            return not distinct or (low <= min(distinct) and max(distinct) < high)

        return hold_for_few

    def _hold_for_many(self, given: Any) -> bool:
        _, low, high, exempt = self
        given = to_array(given)
        if np.maximum.reduce(given, None) < high and low <= np.minimum.reduce(given, None):
            return True
        return exempt is not None and bool((given[(given < low) | (given >= high)] == exempt).all())


def sufficient_bounds(checks: Sequence[Check]) -> list[Bounds] | None:
    """If these hold, every check passes; if not, it still may. None if there are no such bounds."""
    tightest: dict[Value, Bounds] = {}
    for check in checks:
        found = _on_inputs(check.passed) if check.passed.op == "in_range" else None
        if found is None:
            return None
        for new in found:
            old = tightest.setdefault(new.value, new)
            exempt = next((x.exempt for x in (old, new) if _allow(x.exempt, old, new)), None)
            low, high = max(old.low, new.low), min(old.high, new.high)
            tightest[new.value] = Bounds(new.value, low, high, exempt)
    return list(tightest.values())


def _allow(element: int | None, *all_bounds: Bounds) -> bool:
    return element is not None and all(
        x.low <= element < x.high or element == x.exempt for x in all_bounds
    )


def _on_inputs(in_range: Value) -> list[Bounds] | None:
    pending = [Bounds(in_range.operands[0], in_range.attrs["low"], in_range.attrs["high"])]
    found: list[Bounds] = []
    for _ in range(_MAX_STEPS):
        if not pending:
            return found
        bounds = pending.pop()
        if bounds.value.op == "input":
            found.append(bounds)
        elif (implying := _on_operands(bounds)) is None:
            return None
        else:
            pending += implying
    return None


def _on_operands(bounds: Bounds) -> list[Bounds] | None:
    value, low, high, exempt = bounds
    if (known := _extremes(value)) is not None:
        return [] if (low <= known[0] and known[1] < high) or known == (exempt, exempt) else None
    if value.op in traits.VIEW or value.op in ("concat", "pad"):  # Each only copies elements.
        return [bounds._replace(value=operand) for operand in value.operands]
    if value.op in ("unpack", "take", "mask"):  # The other operands are sizes and positions.
        return [bounds._replace(value=x) for x in value.operands[: 1 + (value.op == "mask")]]
    if value.op == "select":
        condition, chosen, other = value.operands
        if condition.op == "ne" and condition.operands[0] is chosen:  # A loss's ignore_index.
            ignored = ops.uniform_constant(condition.operands[1])
            exempt = exempt if ignored is None else int(ignored)
        return [Bounds(chosen, low, high, exempt), bounds._replace(value=other)]
    if value.op == "cast" and np.can_cast(value.operands[0].dtype, value.dtype):
        return [bounds._replace(value=value.operands[0])]
    if value.op == "add" and value.dtype.kind in "iu":
        limits = np.iinfo(value.dtype)  # Within these, the sum does not wrap around.
        low, high = max(low, limits.min), min(high, limits.max)
        for operand, other in (value.operands, value.operands[::-1]):
            if (known := _extremes(other)) is not None:
                return [Bounds(operand, low - known[0], high - known[1])]
    return None


def _extremes(value: Value) -> tuple[int, int] | None:
    """The least and the greatest element of a value that depends on no input."""
    while value.op in ("broadcast", "reshape"):
        value = value.operands[0]
    if value.op == "constant" and value.size:
        return int(value.attrs["data"].min()), int(value.attrs["data"].max())
    return (0, value.size - 1) if value.op == "iota" and value.size else None
