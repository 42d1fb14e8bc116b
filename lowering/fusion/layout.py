"""The order in which each value's axes lie in memory: that of what it is computed from.

So images stay channels-last from one convolution to the next, and transposes cost nothing.
"""

from __future__ import annotations

from collections.abc import Mapping

from ...ir import traits
from ...ir.types import Order, Shape, strides_of
from ...ir.value import Value

Orders = Mapping[Value, Order]
"""Here None is for a value with no preference, such as a broadcast."""


def preferred_order(node: Value, orders: Orders) -> Order:
    own = tuple(range(node.ndim))
    if node.op in traits.KEEPS_AXES or node.op in traits.ELEMENTWISE:
        ordered = [x for x in node.operands if x.ndim == node.ndim and orders[x] is not None]
        found = [orders[x] for x in [x for x in ordered if x.op != "broadcast"] or ordered]
        return next((order for order in found if order != own), own) if found else None
    if node.op == "iota":
        return None
    if node.op not in ("transpose", "reshape", "reduce", "broadcast"):
        return own
    (x,) = node.operands
    order = orders[x]
    if order is None:
        return None
    if node.op == "broadcast":
        return order if x.ndim and x.shape[order[-1]] > 1 and _long_axes(x) > 2 else None
    if node.op == "transpose":
        return tuple(node.attrs["order"].index(axis) for axis in order)
    if node.op == "reduce":
        kept = [axis for axis in range(x.ndim) if axis not in node.attrs["axes"]]
        return tuple(kept.index(axis) for axis in order if axis in kept)
    return _reshaped(x.shape, order, node.shape)


def _long_axes(x: Value) -> int:
    return sum(size > 1 for size in x.shape)


def _reshaped(old: Shape, order: Shape, new: Shape) -> Shape:
    """Sorts the new axes by how far one step along each moves in the old memory."""
    spans = list(zip(old, strides_of(old), strides_of(old, order), strict=True))

    def distance(step: int) -> float:
        moved = (step / unit * far for size, unit, far in spans if unit <= step < unit * size)
        return next(moved, 0)

    steps = strides_of(new)
    long = sorted((a for a, size in enumerate(new) if size > 1), key=lambda a: -distance(steps[a]))
    for axis in (axis for axis, size in enumerate(new) if size <= 1):
        long.insert(long.index(axis - 1) + 1 if axis else 0, axis)
    return tuple(long)


def result_order(node: Value, number: int) -> Order:
    """Attention's results lie as [batch, length, heads, width], as the next product reads them."""
    return (0, 2, 1, 3) if node.op in traits.ATTENTION and node.parts[number].ndim == 4 else None
