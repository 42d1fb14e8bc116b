"""Rewrites into the few forms that the planner has kernels for."""

from __future__ import annotations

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
def _thin_product(node: Value) -> Value | None:
    """Turns a product of vectors, or of integers, into a reduction: tiles would gain nothing."""
    (a, b), contract, batch = node.operands, node.attrs["contract"], node.attrs["batch"]
    if not a.size or not b.size:
        return ops.full_like(node, 0)
    free = [free_axes(x.ndim, side, contract, batch) for side, x in enumerate((a, b))]
    is_matrix = all(any(x.shape[i] > 1 for i in own) for x, own in zip((a, b), free, strict=True))
    if is_matrix and is_float(a.dtype) and any(a.shape[axis] > 1 for axis in contract[0]):
        return None
    return product_as_reduction(node)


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
