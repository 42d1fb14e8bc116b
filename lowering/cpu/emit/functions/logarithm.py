"""Logarithms, and the inverse hyperbolic functions."""

from __future__ import annotations

import math

from ..builder import Register
from .arithmetic import FORMATS, bits_of, fma, from_bits, polynomial

# (log(1 + f) - f) / f**2, for 1 + f within a factor of sqrt(2) of 1.
_LOG = (
    -0.5,
    0.333333167,
    -0.250008091,
    0.200022866,
    -0.166245924,
    0.141811965,
    -0.131284262,
    0.128815403,
    -0.0786031442,
)
# 2 * (atanh(s) - s) / s**3 in powers of s**2, for s = f / (2 + f), which takes fewer terms.
_ATANH = (
    0.666666666666667,
    0.3999999999989945,
    0.28571428626001427,
    0.22222211130560726,
    0.18182889433757515,
    0.15331711346672997,
    0.14616576421644387,
)


def _split(x: Register) -> tuple[Register, Register]:
    """A whole `n` and a small `f`, with `x == 2**n * (1 + f)`."""
    format = FORMATS[x.base]
    digits, unit = format.fraction_bits, 2.0**format.fraction_bits
    is_subnormal = x < 2.0 ** (1 - format.bias)
    lowest = format.one - int((2 - math.sqrt(2)) * unit)  # The bits of sqrt(1/2).
    bits = bits_of(is_subnormal.choose(x * unit, x)) + (format.one - lowest)
    rest = from_bits((bits & ((1 << digits) - 1)) + lowest) - 1
    # Put into a float's low bits, since not every processor converts vectors of int64.
    whole = from_bits(bits.apply("lshr", digits) | bits_of(x.like(unit))) - (unit + format.bias)
    return is_subnormal.choose(whole - digits, whole), rest


def log(x: Register) -> Register:
    format, (whole, rest) = FORMATS[x.base], _split(x)
    if x.base == "float":
        excess = polynomial(rest, _LOG) * (rest * rest)
    else:
        ratio = rest / (rest + 2)
        square = ratio * ratio
        excess = ratio * fma(polynomial(square, _ATANH), square, -rest)
    result = fma(whole, format.ln2_high, fma(whole, format.ln2_low, excess) + rest)
    result = (x < math.inf).choose(result, x)
    return (x > 0).choose(result, x.compare("oeq", 0).choose(x.like(-math.inf), math.nan))


def log1p(x: Register) -> Register:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    is_tiny = rounded.compare("oeq", 1)
    return is_tiny.choose(x, log(rounded) + lost.compare("uno", lost).choose(0, lost))


def _log_of_sum(x: Register, less_one: Register) -> Register:
    """`log1p(less_one)`. For a large `x`, where `less_one` can overflow, it is `log(2 * x)`."""
    is_large = x > 2.0 ** FORMATS[x.base].fraction_bits
    result = log1p(is_large.choose(x, less_one))
    return is_large.choose(result + math.log(2), result)


def asinh(x: Register) -> Register:
    size, square = x.intrinsic("fabs"), x * x
    less_one = size + square / ((square + 1).intrinsic("sqrt") + 1)
    return _log_of_sum(size, less_one).intrinsic("copysign", x)


def acosh(x: Register) -> Register:
    above = x - 1
    result = _log_of_sum(x, above + (above * (x + 1)).intrinsic("sqrt"))
    return (x < 1).choose(math.nan, result)


def atanh(x: Register) -> Register:
    size = x.intrinsic("fabs")
    return (log1p((size + size) / (x.like(1) - size)) * 0.5).intrinsic("copysign", x)
