"""Keeps vectors full where a few adjacent channels share a statistic, as in a group norm.

Such a group is too short to fill a vector. So a reduction first sums each channel by itself, and
the statistic is stored once per channel. The loops can then treat all channels as one long axis.
"""

from __future__ import annotations

import itertools
import math

from ....ir import ops, traits
from ....ir.graph import Graph
from ....ir.passes.substitute import substitute
from ....ir.source import built_at
from ....ir.types import Order
from ....ir.value import Value
from ...fusion.layout import preferred_order
from ...fusion.ops import stored

_WHOLE_VECTORS = 16
_LONG = 64
# The per-channel values pay off only if they are this many times smaller than the image.
_MIN_SHARING = 8


def widen_short_axes(graph: Graph) -> Graph:
    orders: dict[Value, Order] = {x.value: tuple(range(x.value.ndim)) for x in graph.inputs}
    replacements: dict[Value, Value] = {}
    for node in graph.nodes:
        orders[node] = preferred_order(node, orders)
        with built_at(node.source):
            if node.op == "reduce":
                new = _reduce_in_two_steps(node, _innermost_first(node.operands[0], orders))
                replacements |= {} if new is None else {node: new}
            elif node.op in traits.ELEMENTWISE:
                for x in node.operands:
                    if x.op == "broadcast" and x not in replacements:
                        new = _store_per_channel(x, _innermost_first(node, orders))
                        replacements |= {} if new is None else {x: new}
    return substitute(graph, replacements)


def _innermost_first(x: Value, orders: dict[Value, Order]) -> list[int]:
    return [axis for axis in reversed(orders[x] or range(x.ndim)) if x.shape[axis] > 1]


def _is_short(size: int) -> bool:
    return 1 < size < _LONG and size % _WHOLE_VECTORS > 0


def _reduce_in_two_steps(node: Value, order: list[int]) -> Value | None:
    (x,), kind, axes = node.operands, node.attrs["kind"], node.attrs["axes"]
    group = list(itertools.takewhile(lambda axis: axis in axes, order))
    members = math.prod(x.shape[axis] for axis in group)
    if not _is_short(members) or x.size < node.size * members * _MIN_SHARING or not x.size:
        return None
    partial = ops.reduce(kind, x, [axis for axis in axes if axis not in group], keep=True)
    return ops.reduce(kind, partial, axes)


def _store_per_channel(spread: Value, order: list[int]) -> Value | None:
    (x,) = spread.operands
    if x.ndim != spread.ndim or len(order) < 3:
        return None
    member, group = order[:2]
    members = spread.shape[member]
    if x.shape[member] > 1 or x.shape[group] == 1 or not _is_short(members):
        return None
    if spread.size < x.size * members * _MIN_SHARING or not x.size:
        return None
    shape = tuple(members if axis == member else size for axis, size in enumerate(x.shape))
    return ops.broadcast(stored(ops.broadcast(x, shape)), spread.shape)
