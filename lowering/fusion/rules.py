"""Rewrites into the few forms that the planner has kernels for."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...ir import ops
from ...ir.ops.contraction import free_axes
from ...ir.passes.rewrite import Rules
from ...ir.types import is_float, widened
from ...ir.value import Value
from .ops import times_unless_padding

rules = Rules()


@rules("in_range")
def _all_in_range(node: Value) -> Value:
    (index,) = node.operands
    return ops.reduce("min", (index >= node.attrs["low"]) & (index < node.attrs["high"]))


@rules("arg_reduce")
def _first_extreme(node: Value) -> Value:
    (x,), axis = node.operands, node.attrs["axis"]
    is_best = ops.eq(x, ops.reduce(node.attrs["kind"], x, [axis], keep=True))
    if is_float(x.dtype):
        is_best |= ops.is_nan(x)
    return ops.reduce(
        "min", ops.select(is_best, ops.positions(x.shape, axis), x.shape[axis]), [axis]
    )


@rules("reduce")
def _accumulate_widely(node: Value) -> Value | None:
    (x,), wide = node.operands, widened(node.dtype)
    if wide == node.dtype:
        return None
    return ops.cast(ops.reduce(node.attrs["kind"], ops.cast(x, wide), node.attrs["axes"]), x.dtype)


@rules("dot", "padded_dot")
def _empty_product(node: Value) -> Value | None:
    return None if all(x.size for x in node.operands) else ops.full_like(node, 0)


def product_sizes(node: Value) -> tuple[int, int, int]:
    """The rows, the columns and the terms of each of a `dot`'s matrix products."""
    (a, b), contract, batch = node.operands, node.attrs["contract"], node.attrs["batch"]
    rows, columns = (
        math.prod(x.shape[axis] for axis in free_axes(x.ndim, side, contract, batch))
        for side, x in enumerate((a, b))
    )
    return rows, columns, math.prod(a.shape[axis] for axis in contract[0])


def is_float_matrix_product(node: Value) -> bool:
    return is_float(node.dtype) and min(product_sizes(node)) > 1


def untiled_products(is_tiled: Callable[[Value], bool]) -> Rules:
    """Turns each product that tiles would not speed up, such as one of vectors, into a sum."""
    found = Rules()
    found("dot", "padded_dot")(lambda x: None if is_tiled(x) else product_as_reduction(x))
    return found


def product_as_reduction(node: Value) -> Value:
    """A `dot` or a `padded_dot` as a sum over broadcast operands."""
    (a, b), contract, batch = node.operands, node.attrs["contract"], node.attrs["batch"]
    free = [free_axes(x.ndim, side, contract, batch) for side, x in enumerate((a, b))]
    count, terms = len(batch[0]), len(contract[0])
    spread = []
    for side, x in enumerate((a, b)):
        x = ops.transpose(ops.cast(x, node.dtype), (*batch[side], *free[side], *contract[side]))
        gap = count if side else count + len(free[0])
        spread.append(ops.reshape(x, (*x.shape[:gap], *[1] * len(free[1 - side]), *x.shape[gap:])))
    multiply = times_unless_padding if node.op == "padded_dot" else ops.mul
    return ops.reduce_sum(multiply(*spread), range(node.ndim, node.ndim + terms))
