"""Complex products, quotients and functions, as real ops on their operands' parts."""

from __future__ import annotations

import math
from collections.abc import Callable

from ....ir import ops
from ....ir.passes.rewrite import Rule, Rules
from ....ir.types import FLOAT64, is_complex
from ....ir.value import Value

rules = Rules()


def _formula(op: str) -> Callable[[Callable[..., Value]], Rule]:
    """Adds a rule for `op` on complex numbers. The formula takes each operand's two parts."""

    def add(formula: Callable[..., Value]) -> Rule:
        def rule(node: Value) -> Value | None:
            if not is_complex(node.operands[0].dtype):
                return None
            return formula(*(part(z) for z in node.operands for part in (ops.real, ops.imag)))

        return rules(op)(rule)

    return add


@_formula("abs")
def _magnitude(a: Value, b: Value) -> Value:
    return ops.cast(ops.hypot(a, b), a.dtype)


@_formula("div")
def _quotient(a: Value, b: Value, c: Value, d: Value) -> Value:
    """Smith's method, which squares nothing that could overflow."""
    is_wide = ops.absolute(c) >= ops.absolute(d)
    large, small = ops.select(is_wide, c, d), ops.select(is_wide, d, c)
    by_zero = ops.eq(c, 0) & ops.eq(d, 0)
    ratio = ops.select(by_zero, 0, small / large)
    divisor = ops.select(by_zero, 0, large + small * ratio)
    real = ops.select(by_zero, a, ops.select(is_wide, a + b * ratio, a * ratio + b))
    imag = ops.select(by_zero, b, ops.select(is_wide, b - a * ratio, b * ratio - a))
    return ops.make_complex(real / divisor, imag / divisor)


@_formula("exp")
def _exponential(a: Value, b: Value) -> Value:
    # A large magnitude is applied in two halves, since a part may be finite where it is not.
    is_large, is_unbounded = a > 80, ~(ops.absolute(b) < math.inf)
    first = ops.exp(ops.select(is_large, a * 0.5, a))
    second = ops.select(is_large, first, 1)
    angle = ops.select(is_unbounded & ops.eq(a, -math.inf), 0, b)
    real = ops.select(is_unbounded & ops.eq(a, math.inf), a, ops.cos(angle) * first * second)
    return ops.make_complex(real, ops.select(ops.eq(b, 0), b, ops.sin(angle) * first * second))


@_formula("log")
def _logarithm(a: Value, b: Value) -> Value:
    return ops.make_complex(ops.cast(ops.log(ops.hypot(a, b)), a.dtype), ops.atan2(b, a))


@_formula("sqrt")
def _root(a: Value, b: Value) -> Value:
    """The larger part comes from a sum of magnitudes, so nothing cancels."""
    x, y = (ops.absolute(ops.cast(part, FLOAT64)) for part in (a, b))
    is_steep = ops.eq(y, math.inf)
    large = ops.select(is_steep, y, ops.sqrt(ops.hypot(a, b) * 0.5 + x * 0.5))
    small = ops.select(is_steep | ops.eq(large, 0), large, y / (large * 2))
    real, imag = (ops.select(a < 0, *pair) for pair in ((small, large), (large, small)))
    is_below = (b < 0) | (1 / b < 0)  # The second test tells -0.0, which is below the branch cut.
    imag = ops.select(is_below, -imag, imag)
    return ops.make_complex(ops.cast(real, a.dtype), ops.cast(imag, a.dtype))


@rules("dot")
def _as_one_real_product(node: Value) -> Value | None:
    """The sum also runs over the two parts. The smaller operand gets an axis for the result's."""
    if not is_complex(node.dtype):
        return None
    smaller = int(node.operands[1].size <= node.operands[0].size)
    operands, contract, batch = [], [], []
    for side, z in enumerate(node.operands):
        a, b, added = ops.real(z), ops.imag(z), 1 + (side == smaller)
        parts = [a, -b, b, a] if side == smaller else [a, b]
        operands.append(ops.reshape(ops.stack(parts, 0), (*[2] * added, *z.shape)))
        contract.append([added - 1, *(axis + added for axis in node.attrs["contract"][side])])
        batch.append([axis + added for axis in node.attrs["batch"][side]])
    product = ops.dot(operands[0], operands[1], (contract[0], contract[1]), (batch[0], batch[1]))
    axis = operands[0].ndim - len(contract[0]) if smaller else len(batch[0])
    return ops.make_complex(*(ops.slice_at(product, axis, part) for part in (0, 1)))
