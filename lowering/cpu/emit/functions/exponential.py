"""The exponential, powers, and the hyperbolic functions."""

from __future__ import annotations

import math

from ..builder import Register
from .arithmetic import (
    FORMATS,
    at_most,
    bits_of,
    clamp,
    fma,
    from_bits,
    odd_series,
    per_lane,
    polynomial,
    saturating,
)
from .logarithm import log

# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2.
_EXPM1 = {
    "float": (0.5, 0.166666667, 0.041666464, 0.00833331082, 0.00139337514, 0.000198911034),
    "double": (
        0.5,
        0.1666666666666667,
        0.04166666666666667,
        0.00833333333332607,
        0.0013888888888883703,
        0.00019841269875048905,
        2.480158732571076e-05,
        2.755725511097889e-06,
        2.755727343657049e-07,
        2.510533724466521e-08,
        2.091477283224809e-09,
    ),
}
_EXP = {
    "float": (1, 1, 0.50000001, 0.166665187, 0.0416662047, 0.00836890258, 0.00139505799),
    "double": (1, 1, *_EXPM1["double"]),
}
# The odd series of sinh, for |x| <= 1.
_SINH = {
    "float": (0.166666666, 0.00833333968, 0.00019838102, 2.80628026e-06),
    "double": (
        0.16666666666666666,
        0.008333333333333299,
        0.00019841269841324198,
        2.7557319191381816e-06,
        2.5052117695907823e-08,
        1.6057679623801638e-10,
        7.746178593018827e-13,
    ),
}
_TANH_NUMERATOR = (1, 0.133797179, 0.00349403448, 2.05834803e-05, 1.33190709e-08)
_TANH_DENOMINATOR = (1, 0.467130331, 0.0258710729, 0.000328309273, 7.76201896e-07)
# Beyond these, the exponential rounds to zero, or overflows.
_LOWEST = {"float": -104, "double": -746}
_HIGHEST = {"float": 89, "double": 710}
_NEGLIGIBLE = -40
"""Below this, exp(x) is too small to change 1 when it is added."""


def _reduce(x: Register, tail: Register | None = None) -> tuple[Register, Register]:
    """`n` in the low bits of an integer, and a small `r`, with `x + tail == n * ln(2) + r`."""
    format = FORMATS[x.base]
    shifted = fma(x if tail is None else x + tail, 1 / math.log(2), format.rounder)
    whole = shifted - format.rounder
    rest = fma(whole, -format.ln2_high, x)
    return bits_of(shifted), fma(whole, -format.ln2_low, rest if tail is None else rest + tail)


def scaled_exp(x: Register, tail: Register | None = None, doublings: int = 0) -> Register:
    """`exp(x + tail) * 2**doublings`, for an `x` that is not far outside the usual range."""
    format, (count, reduced) = FORMATS[x.base], _reduce(x, tail)
    # Two factors, since the power of two can be out of range when the result is not.
    exponent = count.apply("shl", format.fraction_bits - 1)
    half = exponent & -(1 << format.fraction_bits)
    first = from_bits(half + (format.one + (doublings << format.fraction_bits)))
    second = from_bits(exponent + exponent - half + format.one)
    return polynomial(reduced, _EXP[x.base]) * first * second


def exp(x: Register) -> Register:
    # Far below, the result is exactly zero. Reaching that by underflow is slow on some processors.
    vanishes = x < _LOWEST[x.base]
    return vanishes.choose(0, scaled_exp(vanishes.choose(0, at_most(x, _HIGHEST[x.base]))))


def exp_of_nonpositive(x: Register) -> Register:
    """A cheaper `exp` for a softmax's weights: x <= 0, and float32's subnormals flush to zero."""
    format, (count, reduced) = FORMATS[x.base], _reduce(x)
    scale = from_bits(count.apply("shl", format.fraction_bits) + format.one)
    return (x < -87).choose(0, polynomial(reduced, _EXP[x.base]) * scale)


def expm1(x: Register) -> Register:
    format, (count, reduced) = FORMATS[x.base], _reduce(clamp(x, _NEGLIGIBLE, _HIGHEST[x.base]))
    small = fma(polynomial(reduced, _EXPM1[x.base]) * reduced, reduced, reduced)
    # By halves, since the power of two can overflow when the result does not.
    half_power = from_bits((count + (format.bias - 1)).apply("shl", format.fraction_bits))
    half = fma(half_power, small, half_power - 0.5)
    return (x.intrinsic("fabs") < math.exp(_NEGLIGIBLE)).choose(x, half + half)


def _half_exp(size: Register) -> Register:
    return scaled_exp(at_most(size, _HIGHEST[size.base] + 1), doublings=-1)


def sinh(x: Register) -> Register:
    size = x.intrinsic("fabs")
    half = _half_exp(size)
    result = (size < 1).choose(odd_series(size, _SINH[x.base]), half - x.like(0.25) / half)
    return result.intrinsic("copysign", x)


def cosh(x: Register) -> Register:
    half = _half_exp(x.intrinsic("fabs"))
    return half + x.like(0.25) / half


def tanh(x: Register) -> Register:
    if x.base == "float":
        return saturating(x, _TANH_NUMERATOR, _TANH_DENOMINATOR, 9.01)
    grown = expm1(at_most(x.intrinsic("fabs") * 2, -_NEGLIGIBLE))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def power(x: Register, y: Register) -> Register:
    """`x ** y`. float32's is computed in float64, so that a power which it can hold is exact."""
    if x.base != "float":
        return per_lane("pow", x, y)
    size = x.intrinsic("fabs")
    exponent = log(size.convert("fpext", "double")) * y.convert("fpext", "double")
    result = scaled_exp(clamp(exponent, _LOWEST[x.base], _HIGHEST[x.base]))
    result = result.convert("fptrunc", "float")
    is_whole, half = y.compare("oeq", y.intrinsic("floor")), y * 0.5
    is_odd = is_whole & half.compare("one", half.intrinsic("floor"))
    result = is_odd.choose(result.intrinsic("copysign", x), result)
    result = ((x < 0) & (x > -math.inf) & (is_whole ^ 1)).choose(math.nan, result)
    is_one_to_infinity = size.compare("oeq", 1) & y.intrinsic("fabs").compare("oeq", math.inf)
    return (y.compare("oeq", 0) | x.compare("oeq", 1) | is_one_to_infinity).choose(1, result)
