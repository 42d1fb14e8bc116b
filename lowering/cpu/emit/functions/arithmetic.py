"""The building blocks of the mathematical functions, for float32 and float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..builder import Operand, Register


class Format(NamedTuple):
    integer: str
    """The integer type of the same width."""
    fraction_bits: int
    bias: int
    ln2_high: float
    """The leading digits of ln(2): few enough that a product with an exponent is exact."""
    ln2_low: float

    @property
    def rounder(self) -> float:
        """Adding this rounds to a whole number, which the low bits of the sum then hold."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def one(self) -> int:
        """The bits of 1.0."""
        return self.bias << self.fraction_bits


FORMATS = {
    "float": Format("i32", 23, 127, 355 / 512, math.log(2) - 355 / 512),
    "double": Format("i64", 52, 1023, 0.6931471803691238, 1.9082149292705877e-10),
}


def bits_of(x: Register) -> Register:
    return x.convert("bitcast", FORMATS[x.base].integer)


def from_bits(bits: Register) -> Register:
    return bits.convert("bitcast", "float" if bits.base == "i32" else "double")


def fma(a: Register, b: Operand, c: Operand) -> Register:
    return a.intrinsic("fmuladd", b, c)


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def odd_series(x: Register, coefficients: Sequence[float]) -> Register:
    """`x` plus multiples of its third, fifth and further powers."""
    square = x * x
    return fma(polynomial(square, coefficients) * square, x, x)


def at_most(x: Register, high: float) -> Register:
    """The minimum of `x` and `high`. A NaN stays a NaN, here and in `clamp`."""
    return (x > high).choose(high, x)


def clamp(x: Register, low: float, high: float) -> Register:
    return at_most((x < low).choose(low, x), high)


def saturating(
    x: Register, numerator: Sequence[float], denominator: Sequence[float], limit: float
) -> Register:
    """An odd ratio of polynomials that rounds to exactly 1 beyond `limit`."""
    square = x * x
    ratio = x * polynomial(square, numerator) / polynomial(square, denominator)
    return clamp((square > limit * limit).choose(x, ratio), -1, 1)


def per_lane(name: str, *operands: Register) -> Register:
    """Calls a function of the C library once for each lane."""
    first, *_ = operands = tuple(operands[0].alike(*operands[1:]))
    f, name = first.function, name + "f" * (first.base == "float")
    if first.lanes == 1:
        return f.call(name, operands, first.base)
    slots = [f.allocate(first.base, first.lanes) for _ in operands]
    for slot, x in zip(slots, operands, strict=True):
        slot.store(x)
    with f.loop(0, first.lanes) as loop:
        places = [slot.at(loop.counter, first.base) for slot in slots]
        places[0].store(f.call(name, [x.load(first.base) for x in places], first.base))
    return slots[0].load(first.base, first.lanes)
