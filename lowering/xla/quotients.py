"""Division that XLA must not rewrite.

XLA divides by a scalar by multiplying with its reciprocal, and 49 * (1 / 49) is less than 1. That
is mere rounding, until a `floor` or a comparison turns it into a different answer.

It also makes a / b / c into a / (b c), where the product can overflow or underflow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jax import Array, lax

from ...ir import traits
from ...ir.patterns import under_views
from ...ir.types import is_complex, is_float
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


def divider(node: Value, is_exact: bool) -> Callable[[Array, Array], Array]:
    """The lowering of one `div`. Negations keep it apart from other quotients, and still fuse."""
    rounds = is_float(node.dtype) or is_complex(node.dtype)
    negated = [rounds and under_views(x).op == "div" for x in node.operands]

    def divide(*operands: Array) -> Array:
        a, b = (lax.neg(x) if flag else x for x, flag in zip(operands, negated, strict=True))
        quotient = lax.div(a, lax.optimization_barrier(b) if is_exact else b)
        return lax.neg(quotient) if sum(negated) == 1 else quotient

    return divide
