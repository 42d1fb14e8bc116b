"""Computes the real and the imaginary part of a sum or a product from those of its operands.

Where complex numbers are only a way to write a rotation, as in a rotary embedding, none remain.
"""

from __future__ import annotations

from ...ir import ops
from ...ir.passes.rewrite import Rules
from ...ir.types import is_complex
from ...ir.value import Value, apply

rules = Rules()
_PART_BY_PART = {"add", "sub", "neg", "select", "concat", "pad", "update_slice", "gather"}
_PART_BY_PART |= {"reshape", "transpose", "broadcast", "slice", "reverse"}


@rules("real", "imag")
def _from_operands(node: Value) -> Value | None:
    (z,), is_real = node.operands, node.op == "real"

    def part(x: Value) -> Value:
        return apply(node.op, x) if is_complex(x.dtype) else x

    if z.op == "complex":
        return z.operands[not is_real]
    if z.op == "constant":
        return ops.constant(getattr(z.attrs["data"], node.op).copy(), node.dtype)
    if z.op == "cast":
        (x,) = z.operands
        is_zero = not is_real and not is_complex(x.dtype)
        return ops.full_like(node, 0) if is_zero else ops.cast(part(x), node.dtype)
    if z.op == "mul":
        (a, b), (c, d) = ((apply("real", x), apply("imag", x)) for x in z.operands)
        return a * c - b * d if is_real else a * d + b * c
    if z.op in _PART_BY_PART or (z.op == "reduce" and z.attrs["kind"] == "sum"):
        return apply(z.op, *map(part, z.operands), **z.attrs)
    return None
