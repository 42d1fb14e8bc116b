"""Puts matrix products in the forms that XLA's CPU kernels run fastest."""

from __future__ import annotations

from ...ir import ops
from ...ir.passes.rewrite import Rules
from ...ir.patterns import is_matrix_product
from ...ir.value import Value
from .primitives import barrier

rules = Rules()
_MAX_SKINNY_ROWS = 64
_MIN_WEIGHT_ELEMENTS = 1 << 15


@rules("dot")
def _outer_product(node: Value) -> Value | None:
    """An outer product becomes an elementwise multiplication, which fuses with its neighbours."""
    (a, b), contract = node.operands, node.attrs["contract"]
    if not is_matrix_product(node) or a.shape[contract[0][0]] != 1:
        return None
    column, row = ops.reshape(a, (a.size, 1)), ops.reshape(b, (1, b.size))
    return ops.cast(column, node.dtype) * ops.cast(row, node.dtype)


@rules("dot")
def _weight_on_the_left(node: Value) -> Value | None:
    """x W' as (W x')'. The kernels repack the right operand, and share out the left one's rows."""
    x, weight = node.operands
    if not is_matrix_product(node) or node.attrs["contract"] != ((1,), (1,)):
        return None
    rows, columns = node.shape
    if not 1 < rows <= min(_MAX_SKINNY_ROWS, columns // 2) or weight.size < _MIN_WEIGHT_ELEMENTS:
        return None
    (swapped,) = barrier(ops.dot(weight, x, ([1], [1])))
    return ops.transpose(swapped, (1, 0))
