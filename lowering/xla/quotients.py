"""Division that must be correctly rounded.

XLA divides by a scalar by multiplying with its reciprocal, and 49 * (1 / 49) is less than 1. That
is mere rounding, until a `floor` or a comparison turns it into a different answer.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax import Array, lax

from ...ir.registry import OPS
from ...ir.types import is_float
from ...ir.value import Value

_JUMPS = {"floor", "ceil", "round", "rem", "eq", "ne", "lt", "le"}
_MOVES = {"reshape", "transpose", "broadcast", "slice", "concat", "reverse", "gather"}


def sensitive_quotients(nodes: Sequence[Value]) -> set[Value]:
    """The divisions by a broadcast value whose elements reach a function with jumps."""
    sensitive: set[Value] = set()
    for node in reversed(nodes):
        jumps = node.op in _JUMPS or (node.op == "cast" and not is_float(node.dtype))
        if jumps or (node in sensitive and (OPS[node.op].elementwise or node.op in _MOVES)):
            sensitive.update(x for x in node.operands if is_float(x.dtype))
    return {x for x in sensitive if x.op == "div" and x.operands[1].op in ("broadcast", "constant")}


def exact_divide(a: Array, b: Array) -> Array:
    return lax.div(a, lax.optimization_barrier(b))
