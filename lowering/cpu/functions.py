"""The common float32 functions as vector code. The C library takes one element at a time.

The coefficients are minimax fits on the reduced ranges, the constant term first. The tests hold
each function to a few units in the last place, with infinities, NaN and subnormal numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .builder import Operand, Register

_EXP = (1, 1, 0.50000001, 0.166665187, 0.0416662047, 0.00836890258, 0.00139505799)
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
_TANH_ABOVE = (1, 0.133797179, 0.00349403448, 2.05834803e-05, 1.33190709e-08)
_TANH_BELOW = (1, 0.467130331, 0.0258710729, 0.000328309273, 7.76201896e-07)
_ERF_ABOVE = (1.12837915, 0.190783846, 0.0527902883, 0.00377961006, 0.000284808649, 2.04197096e-06)
_ERF_BELOW = (1, 0.502410501, 0.114257529, 0.0149974389, 0.00116521298, 3.80040793e-05)
_SIN = (-0.166666548, 0.0083321691, -0.000195159512)
_COS = (1, -0.5, 0.0416666468, -0.00138873624, 2.44376361e-05)
# In two parts, the first of which can be multiplied by an exponent without rounding.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to a whole number, which the low bits of the sum then hold.
_ROUNDER = 1.5 * 2**23
_HALF_PI_HIGH = 1.5707963109016418
_HALF_PI_LOW = 1.5893254773528196e-08
_MAX_REDUCED_ANGLE = 1e6


def per_lane(name: str, *operands: Register) -> Register:
    """A function of the C library."""
    first, *_ = operands = tuple(operands[0].alike(*operands[1:]))
    f, name = first.function, name + "f" * (first.base == "float")
    if first.lanes == 1:
        return f.call(name, operands, first.base)
    slots = [f.allocate(first.base, first.lanes) for _ in operands]
    for slot, x in zip(slots, operands, strict=True):
        slot.store(x)
    _call_on_slots(name, slots, first)
    return slots[0].load(first.base, first.lanes)


def _call_on_slots(name: str, slots: Sequence[Register], like: Register) -> None:
    with like.function.loop(0, like.lanes) as loop:
        places = [slot.at(loop.counter, like.base) for slot in slots]
        places[0].store(like.function.call(name, [x.load(like.base) for x in places], like.base))


def _fma(a: Register, b: Operand, c: Operand) -> Register:
    return a.intrinsic("fmuladd", b, c)


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _clamp(x: Register, low: float, high: float) -> Register:
    """Keeps a NaN."""
    x = (x < low).choose(low, x)
    return (x > high).choose(high, x)


def _exp(x: Register) -> Register:
    # Far below, the result is exactly zero. Reaching that by underflow is slow on some processors.
    vanishes = x < -104
    x = vanishes.choose(0, (x > 89).choose(89, x))
    shifted = _fma(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    reduced = _fma(whole, -_LN2_LOW, _fma(whole, -_LN2_HIGH, x))
    # Two factors, since the power of two can be out of range when the result is not.
    exponent = shifted.convert("bitcast", "i32").apply("shl", 22)
    half = exponent & -(1 << 23)
    first, second = (
        (bits + (127 << 23)).convert("bitcast", "float")
        for bits in (half, exponent + exponent - half)
    )
    return vanishes.choose(0, _polynomial(reduced, _EXP) * first * second)


def _log(x: Register) -> Register:
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.choose(x * 2.0**23, x).convert("bitcast", "i32")
    exponent = (bits - 0x3F3504F3).apply("ashr", 23)  # So that the rest lies around 1.
    rest = (bits - exponent.apply("shl", 23)).convert("bitcast", "float") - 1
    whole = exponent.convert("sitofp", "float")
    whole = is_subnormal.choose(whole - 23, whole)
    small = _fma(whole, _LN2_LOW, _polynomial(rest, _LOG) * (rest * rest))
    result = _fma(whole, _LN2_HIGH, small + rest)
    result = (x < math.inf).choose(result, x)
    return (x > 0).choose(result, x.compare("oeq", 0).choose(x.like(-math.inf), math.nan))


def _saturating(
    above: Sequence[float], below: Sequence[float], limit: float
) -> Callable[[Register], Register]:
    """An odd function that rounds to exactly 1 beyond `limit`."""

    def evaluate(x: Register) -> Register:
        square = x * x
        ratio = x * _polynomial(square, above) / _polynomial(square, below)
        return _clamp((square > limit * limit).choose(x, ratio), -1, 1)

    return evaluate


def _sine(x: Register, quarter_turns: int, name: str) -> Register:
    wide = x.convert("fpext", "double")
    turns = (wide * (2 / math.pi)).intrinsic("roundeven")
    reduced = _fma(turns, -_HALF_PI_LOW, _fma(turns, -_HALF_PI_HIGH, wide)).convert(
        "fptrunc", "float"
    )
    quadrant = (turns.convert("fptrunc", "float") + _ROUNDER).convert(
        "bitcast", "i32"
    ) + quarter_turns
    square = reduced * reduced
    sine = _fma(_polynomial(square, _SIN) * square, reduced, reduced)
    result = (quadrant & 1).compare("eq", 0).choose(sine, _polynomial(square, _COS))
    result = (quadrant & 2).compare("eq", 0).choose(result, -result)
    if not quarter_turns:
        result = x.compare("oeq", 0).choose(x, result)
    f, slot = x.function, x.function.allocate("float", x.lanes)
    slot.store(result)
    is_far = x.intrinsic("fabs") > _MAX_REDUCED_ANGLE
    any_far = (
        is_far
        if x.lanes == 1
        else f.call(f"llvm.vector.reduce.or.{is_far.mangled}", [is_far], "i1")
    )
    with f.when(any_far):
        slot.store(is_far.choose(per_lane(name, x), result))
    return slot.load("float", x.lanes)


FLOAT32_FUNCTIONS: dict[str, Callable[[Register], Register]] = {
    "exp": _exp,
    "log": _log,
    "tanh": _saturating(_TANH_ABOVE, _TANH_BELOW, 9.01),
    "erf": _saturating(_ERF_ABOVE, _ERF_BELOW, 3.92),
    "sin": lambda x: _sine(x, 0, "sin"),
    "cos": lambda x: _sine(x, 1, "cos"),
}


def exp_of_nonpositive(x: Register) -> Register:
    """For a softmax's weights. What would be subnormal is zero."""
    shifted = _fma(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    reduced = _fma(whole, -_LN2_LOW, _fma(whole, -_LN2_HIGH, x))
    power = (shifted.convert("bitcast", "i32").apply("shl", 23) + (127 << 23)).convert(
        "bitcast", "float"
    )
    return (x < -87).choose(0, _polynomial(reduced, _EXP) * power)
