"""Identities that hold for every input, NaN and infinity included: `x * 0` is not among them.

The one liberty is that `x + 0` keeps the sign of a negative zero.
"""

from __future__ import annotations

import numpy as np

from .. import ops, traits
from ..patterns import under_broadcast
from ..types import BOOL, INT64, is_complex, is_float
from ..value import Value
from .rewrite import Rules

rules = Rules()
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0}


def _is_filled_with(value: Value, number: float) -> bool:
    fill = ops.uniform_constant(value)
    return fill is not None and bool(fill == number)


@rules(*_NEUTRAL)
def _neutral_operand(node: Value) -> Value | None:
    a, b = node.operands
    if is_complex(node.dtype) and node.op in ("mul", "div"):
        return None  # inf * (1 + 0j) has a NaN part.
    neutral = _NEUTRAL[node.op]
    if _is_filled_with(b, neutral):
        return a
    return b if node.op in traits.COMMUTATIVE and _is_filled_with(a, neutral) else None


@rules("and")
def _and_constant(node: Value) -> Value | None:
    for a, b in (node.operands, node.operands[::-1]):
        if node.dtype == BOOL and (fill := ops.uniform_constant(b)) is not None:
            return a if fill else b
    return None


@rules("neg", "not")
def _applied_twice(node: Value) -> Value | None:
    (x,) = node.operands
    return x.operands[0] if x.op == node.op else None


@rules("select")
def _decided_select(node: Value) -> Value | None:
    condition, if_true, if_false = node.operands
    if (fill := ops.uniform_constant(condition)) is not None:
        return if_true if fill else if_false
    return if_true if if_true is if_false else None


@rules("cast")
def _cast_through_wider_type(node: Value) -> Value | None:
    (x,) = node.operands
    if x.op != "cast":
        return None
    first = x.operands[0].dtype
    if is_float(first) == is_float(x.dtype) and np.can_cast(first, x.dtype):
        return ops.cast(x.operands[0], node.dtype)
    return None


@rules("reduce")
def _reduce_single_elements(node: Value) -> Value | None:
    (x,) = node.operands
    unit = all(x.shape[axis] == 1 for axis in node.attrs["axes"])
    return ops.reshape(x, node.shape) if unit else None


@rules("in_range")
def _index_known_in_range(node: Value) -> Value | None:
    (index,) = node.operands
    while index.op in traits.VIEW or index.op == "gather":
        index = index.operands[0]
    if index.op == "iota":
        limit = index.size
    elif index.op in ("arg_reduce", "argsort"):
        limit = index.operands[0].shape[index.attrs["axis"]]
    else:
        return None
    return ops.constant(True) if node.attrs["low"] <= 0 and limit <= node.attrs["high"] else None


def _constant_along(value: Value, axis: int) -> Value | None:
    """`value` with `axis` cut to size 1, if it only repeats itself there."""
    if value.op != "broadcast" or value.operands[0].shape[axis : axis + 1] not in ((), (1,)):
        return None
    return ops.broadcast(value.operands[0], (*value.shape[:axis], 1, *value.shape[axis + 1 :]))


def _is_positions(value: Value, axis: int) -> bool:
    line = under_broadcast(value)
    if line.ndim != value.ndim or not line.size == line.shape[axis] == value.shape[axis]:
        return False
    line = line.operands[0] if line.op == "reshape" else line
    if line.op == "constant":
        return np.array_equal(line.attrs["data"].ravel(), np.arange(line.size))
    return line.op == "iota"


@rules("reduce")
def _sum_of_one_hot(node: Value) -> Value | None:
    """The sum of a one-hot row, as in a cross-entropy's gradient, is its one entry."""
    (x,), axes = node.operands, node.attrs["axes"]
    if node.attrs["kind"] != "sum" or len(axes) != 1 or x.op != "select":
        return None
    (axis,), (condition, chosen, others) = axes, x.operands
    if condition.op != "eq" or not _is_filled_with(others, 0):
        return None
    places, labels = condition.operands
    index, entry = (_constant_along(y, axis) for y in (labels, chosen))
    if index is None or entry is None or places.dtype != INT64 or not _is_positions(places, axis):
        return None
    return ops.reshape(ops.select((index >= 0) & (index < x.shape[axis]), entry, 0), node.shape)
