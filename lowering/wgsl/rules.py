"""Which ops have a WGSL kernel, and the rewrites that leave only loops and products."""

from __future__ import annotations

import math

from ...ir import ops, traits
from ...ir.graph import Graph
from ...ir.passes.partition import Executor, has_foreign_op
from ...ir.passes.rewrite import Rules
from ...ir.passes.substitute import substitute
from ...ir.source import built_at
from ...ir.types import FLOAT32, FLOAT64, INT32, INT64, is_complex, is_float, real_dtype, widened
from ...ir.value import Value, apply
from ..fusion.complex_numbers import lacks_real_form
from ..fusion.ops import stored
from ..fusion.passes import pooling
from ..fusion.passes.sorting import sort_keys
from ..fusion.planning.building import is_planned
from ..fusion.rules import product_as_reduction
from .products import MAX_DEPTH
from .scalars import COMBINERS, FLOAT_OPS, FUNCTIONS
from .target import Target

# Counting takes time in the square of the length, so the host sorts longer rows.
_MAX_SORTED = 4096
_MOVE_BITS = ("select", "bitcast", "complex", "real", "imag")
_PRODUCTS = ("dot", "padded_dot")


def executor_for(node: Value, target: Target) -> Executor | None:
    if has_foreign_op(node):
        return Executor.PYTORCH
    return None if _has_kernel(node, target) else Executor.NUMPY


def _lacks_float64(node: Value, target: Target) -> bool:
    types = (real_dtype(x.dtype) for x in (node, *node.operands))
    return not target.has_float64 and FLOAT64 in types


def _has_kernel(node: Value, target: Target) -> bool:
    op, is_elementwise = node.op, node.op in traits.ELEMENTWISE
    if not (is_elementwise or is_planned(node)) or lacks_real_form(node):
        return False
    combine = node.attrs.get("combine", "set")
    computes = is_elementwise or op in ("reduce", *_PRODUCTS) or combine != "set"
    if not computes or op in _MOVE_BITS:
        return True
    if _lacks_float64(node, target):
        return False
    dtype = node.operands[0].dtype
    if op in _PRODUCTS:
        return not is_complex(dtype)
    if op == "scatter":
        # WGSL's atomics have 32 bits, and come in any order.
        if is_float(real_dtype(dtype)):
            return real_dtype(dtype).itemsize <= 4 and not target.deterministic
        return dtype.itemsize <= 4 or combine == "add"
    if op == "abs" and is_complex(dtype):
        return node.dtype == FLOAT32
    if not is_float(dtype) or op in ("cast", "reduce") or op in FLOAT_OPS:
        return True
    return op in FUNCTIONS[widened(dtype)] and (op != "nextafter" or dtype == FLOAT32)


def rules_for(target: Target) -> Rules:
    rules = Rules(pooling.rules)

    @rules(*_PRODUCTS)
    def long_product(node: Value) -> Value | None:
        depth = math.prod(node.operands[0].shape[axis] for axis in node.attrs["contract"][0])
        is_long = depth > MAX_DEPTH and _has_kernel(node, target)
        return product_as_reduction(node) if is_long else None

    @rules("scan", "argsort")
    def along_an_axis(node: Value) -> Value | None:
        if is_complex(node.operands[0].dtype) or _lacks_float64(node, target):
            return None
        return _scan_by_doubling(node) if node.op == "scan" else _sort_by_counting(node)

    return rules


def _scan_by_doubling(node: Value) -> Value:
    """After each round, an element covers twice as many before it (Hillis and Steele, 1986)."""
    x, axis, reach = ops.widen(node.operands[0]), node.attrs["axis"], 1
    length = x.shape[axis]
    while reach < length:
        earlier, later = (ops.narrow(x, axis, start, length - reach) for start in (0, reach))
        joined = apply(COMBINERS[node.attrs["kind"]], earlier, later)
        x, reach = stored(ops.concat([ops.narrow(x, axis, 0, reach), joined], axis)), reach * 2
    return ops.cast(x, node.dtype)


def _sort_by_counting(node: Value) -> Value | None:
    """Each key's place is the number of keys that come before it."""
    (x,), axis = node.operands, node.attrs["axis"]
    length = x.shape[axis]
    if not x.size or length == 1:
        return ops.full_like(node, 0)
    if length > _MAX_SORTED:
        return None
    keys = stored(ops.move_axis(sort_keys(x), axis, -1))
    pairs = (*keys.shape, length)
    own, other = (ops.broadcast(ops.unsqueeze(keys, keys.ndim - i), pairs) for i in (0, 1))
    is_earlier = ops.positions(pairs, keys.ndim) < ops.positions(pairs, keys.ndim - 1)
    comes_first = ops.select(is_earlier, other <= own, other < own)
    places = ops.cast(ops.reduce_sum(ops.cast(comes_first, INT32), [-1]), INT64)
    numbers = ops.cast(ops.positions(keys.shape, keys.ndim - 1), INT32)
    order = ops.put_along(ops.full_like(numbers, 0), numbers, places, -1, "add")
    return ops.move_axis(ops.cast(order, INT64), -1, axis)


def last_update_wins(graph: Graph) -> Graph:
    """Gives all of a scatter's updates to one place the value of the last, as eager's CPU does.

    Otherwise racing threads could leave an element with one word, or some bits, from each.
    """
    replacements = {}
    for node in graph.nodes:
        if node.op != "scatter" or node.attrs["combine"] != "set":
            continue
        (x, updates, *indices), axes = node.operands, node.attrs["axes"]
        listed, count = indices[0].shape, indices[0].size
        if count > 1 and x.size and updates.size:
            with built_at(node.source):
                numbers, own = (
                    ops.cast(ops.reshape(ops.iota(count), listed), INT32),
                    range(len(axes)),
                )
                places = ops.full([x.shape[axis] for axis in axes], 0, INT32)
                last = ops.gather(ops.scatter(places, numbers, indices, own, "max"), indices, own)
                rows = ops.reshape(updates, (count, *updates.shape[len(listed) :]))
                chosen = ops.gather(rows, [ops.cast(last, INT64)], [0])
                replacements[node] = ops.scatter(x, chosen, indices, axes)
    return substitute(graph, replacements)
