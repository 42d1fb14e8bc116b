"""Division that must be correctly rounded.

XLA divides by a scalar by multiplying with its reciprocal, and 49 * (1 / 49) is less than 1. That
is mere rounding, until a `floor` or a comparison turns it into a different answer.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax import Array, lax

from ...ir import traits
from ...ir.types import is_float
from ...ir.value import Value


def sensitive_quotients(nodes: Sequence[Value]) -> set[Value]:
    """The divisions by a broadcast value whose elements reach a discontinuous op."""
    sensitive: set[Value] = set()
    for node in reversed(nodes):
        jumps = node.op in traits.DISCONTINUOUS or (node.op == "cast" and not is_float(node.dtype))
        moves = node.op in traits.VIEW or node.op in ("concat", "gather")
        if jumps or (node in sensitive and (moves or node.op in traits.ELEMENTWISE)):
            sensitive.update(x for x in node.operands if is_float(x.dtype))
    return {x for x in sensitive if x.op == "div" and x.operands[1].op in ("broadcast", "constant")}


def exact_divide(a: Array, b: Array) -> Array:
    return lax.div(a, lax.optimization_barrier(b))
