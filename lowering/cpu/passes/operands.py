"""Keeps the operands of products narrow in memory, for the products to convert as they read."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from ....ir import ops, traits
from ....ir.passes.rewrite import Rules
from ....ir.patterns import is_matrix_product, under_views
from ....ir.types import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, DType, is_float
from ....ir.value import Value, apply
from ...fusion.ops import stored
from ...fusion.rules import is_float_matrix_product, product_sizes
from ..machine import Machine
from ..products.blocking import panel_width
from ..products.multipliers import Multiplier, holds, multipliers

_MAX_CONVERSION_NODES = 16
# What a weight is converted with, such as its scales, is at least this many times smaller.
_MIN_SHARING = 4


@dataclass(frozen=True)
class Operands:
    machine: Machine
    weights: Container[Value]
    packed: Container[Value] = ()
    """The weights that a product can have packed into panels once."""

    def computed_in(self, product: Value) -> set[Value]:
        """The conversions of weights, and the widening casts that the multiplier does without."""
        computed = {x for side in product.operands for x in self._conversion(side)[0]}
        if self._multiplier(product, *map(_narrow_type, product.operands)):
            computed |= {x for x in map(under_views, product.operands) if _is_widening(x)}
        return computed

    def is_tiled(self, product: Value) -> bool:
        rows, columns, terms = product_sizes(product)
        is_narrow = all(holds(INT16, _narrow_type(x)) for x in product.operands)
        if not (is_float(product.dtype) or (product.dtype == INT32 and is_narrow)) or terms == 1:
            return False
        # A single row reads a weight in the same panels as many do, so that one copy serves both.
        width = panel_width(self.machine, product.dtype)
        sides = zip(product.operands, (rows, columns), strict=True)
        is_packed = any(self._conversion(x)[1] in self.packed and n % width == 0 for x, n in sides)
        return is_packed or is_float_matrix_product(product) or min(rows, columns) > 1

    def rules(self) -> Rules:
        rules = Rules()
        rules("dot")(_multiply_widely)
        rules("dot")(self._one_side_unsigned)
        if any(multipliers(self.machine, FLOAT32, BFLOAT16, BFLOAT16)):
            rules("stored")(_store_narrowly)
        return rules

    def _multiplier(self, product: Value, left: DType, right: DType) -> Multiplier | None:
        sizes = [product.operands[0].shape[axis] for axis in product.attrs["contract"][0]]
        found = multipliers(self.machine, product.dtype, left, right)
        return next((x for x in found if any(size % x.terms == 0 for size in sizes)), None)

    def _conversion(self, operand: Value) -> tuple[set[Value], Value | None]:
        """If it is a weight, or a cheap conversion of one: the nodes between, and that weight."""
        nodes, weights, pending = set[Value](), set[Value](), [operand]
        while pending and len(nodes) <= _MAX_CONVERSION_NODES:
            x = under_views(pending.pop())
            if x in self.weights:
                weights.add(x)
            elif x.op in traits.CHEAP or x.op in ("cast", "iota"):
                nodes.add(x)
                pending += x.operands
            elif x.op != "constant":
                return set(), None
        if pending or not weights or (nodes and all(x.op != "cast" for x in nodes)):
            return set(), None
        *others, weight = sorted(weights, key=lambda x: (x.size, x.serial))
        is_one = all(x.size * _MIN_SHARING <= under_views(operand).size for x in others)
        return (nodes, weight) if is_one else (set(), None)

    def _one_side_unsigned(self, node: Value) -> Value | None:
        """VNNI multiplies signed bytes by unsigned ones, so a b becomes (a + 128) b - 128 b."""
        if not is_matrix_product(node) or not all(map(_is_widening, node.operands)):
            return None
        narrow = [x.operands[0] for x in node.operands]
        signed, mixed = (self._multiplier(node, x, INT8) for x in (INT8, UINT8))
        if any(x.dtype != INT8 for x in narrow) or mixed is None or mixed == signed:
            return None
        side = int(self._conversion(narrow[0])[1] is not None)  # A weight is read as it lies.
        operands, other = [*node.operands], node.operands[1 - side]
        operands[side] = ops.cast(ops.bitcast(narrow[side] ^ -128, UINT8), INT32)
        sums = ops.reduce_sum(other, node.attrs["contract"][1 - side])
        return apply("dot", *operands, **node.attrs) - ops.along(sums, 1 - side, 2) * 128


def _is_widening(x: Value) -> bool:
    return x.op == "cast" and holds(x.dtype, x.operands[0].dtype)


def _narrow_type(operand: Value) -> DType:
    x = under_views(operand)
    return x.operands[0].dtype if _is_widening(x) else x.dtype


def _multiply_widely(node: Value) -> Value | None:
    a, b = (ops.cast(x, node.dtype) for x in node.operands)
    return None if a is node.operands[0] else ops.dot(a, b, **node.attrs)


def _store_narrowly(node: Value) -> Value | None:
    """A padded bfloat16 image is stored as such."""
    (x,) = node.operands
    narrow = _in_bfloat16(x) if x.op == "pad" and x.dtype == FLOAT32 else None
    return None if narrow is None else ops.widen(stored(narrow))


def _in_bfloat16(x: Value) -> Value | None:
    """The same numbers, if `x` only moves and chooses among those that bfloat16 holds."""
    if x.op == "cast":
        return x.operands[0] if x.operands[0].dtype == BFLOAT16 else None
    if x.op == "constant":
        return ops.cast(x, BFLOAT16) if ops.uniform_constant(x) == 0 else None
    if x.op not in (*traits.VIEW, "pad", "select"):
        return None
    operands = [_in_bfloat16(y) if y.dtype == x.dtype else y for y in x.operands]
    narrow = [y for y in operands if y is not None]
    return apply(x.op, *narrow, **x.attrs) if len(narrow) == len(operands) else None
