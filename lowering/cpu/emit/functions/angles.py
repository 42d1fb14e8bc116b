"""The trigonometric functions and their inverses."""

from __future__ import annotations

import math

from ..builder import Register
from .arithmetic import FORMATS, bits_of, fma, odd_series, per_lane, polynomial

# The series of sine and cosine, for |x| <= pi / 4.
_SIN = {
    "float": (-0.166666548, 0.0083321691, -0.000195159512),
    "double": (
        -0.16666666666666666,
        0.008333333333330946,
        -0.000198412698367542,
        2.7557316100283695e-06,
        -2.5051131372218632e-08,
        1.5918095236696272e-10,
    ),
}
_COS = {
    "float": (1, -0.5, 0.0416666468, -0.00138873624, 2.44376361e-05),
    "double": (
        1,
        -0.5,
        0.041666666666666664,
        -0.0013888888888887395,
        2.480158729876295e-05,
        -2.755731727031051e-07,
        2.087614597263508e-09,
        -1.1382611119025631e-11,
    ),
}
# The odd series of atan, for |x| <= 1.
_ATAN = {
    "float": (
        -0.333333317,
        0.199997393,
        -0.142785687,
        0.110337641,
        -0.0865688043,
        0.0625016944,
        -0.035871539,
        0.0135077714,
        -0.00238699732,
    ),
    "double": (
        -0.3333333333333333,
        0.19999999999999554,
        -0.14285714285648404,
        0.11111111107234799,
        -0.09090908969557403,
        0.07692305354678655,
        -0.06666636435777692,
        0.05882074956371294,
        -0.05261265735709454,
        0.04752086773576656,
        -0.04308119655330471,
        0.03872640214042632,
        -0.033750132001619734,
        0.027567942297344678,
        -0.020238706986393514,
        0.012756172907694298,
        -0.006575683344151699,
        0.002622977891906089,
        -0.0007518472526973822,
        0.0001368724853148122,
        -1.1832505417555692e-05,
    ),
}
# pi / 2 as a sum (Cody and Waite): each part but the last times a count of quarter turns is exact.
_HALF_PI = {
    "float": (1.5707963109016418, 1.5893254773528196e-08),
    "double": (
        1.5707963267341256,
        6.077100506303966e-11,
        2.0222662487111665e-21,
        8.4784276603689e-32,
    ),
}
_MAX_REDUCED_ANGLE = 1e6


def _quadrant_sine_cosine(x: Register) -> tuple[Register, Register, Register]:
    """The quadrant of `x` in an integer's low bits, and sine and cosine of the reduced angle."""
    is_narrow = x.base == "float"
    rest = x.convert("fpext", "double") if is_narrow else x
    turns = (rest * (2 / math.pi)).intrinsic("roundeven")
    for part in _HALF_PI[x.base]:
        rest = fma(turns, -part, rest)
    if is_narrow:
        turns, rest = turns.convert("fptrunc", "float"), rest.convert("fptrunc", "float")
    sine = x.compare("oeq", 0).choose(x, odd_series(rest, _SIN[x.base]))
    return bits_of(turns + FORMATS[x.base].rounder), sine, polynomial(rest * rest, _COS[x.base])


def _unless_far(name: str, x: Register, result: Register) -> Register:
    """`result`, except for a huge angle: only the C library has enough digits of pi for that."""
    f, slot = x.function, x.function.allocate(x.base, x.lanes)
    slot.store(result)
    is_far = x.intrinsic("fabs") > _MAX_REDUCED_ANGLE
    with f.when(is_far.reduce("or") if x.lanes > 1 else is_far):
        slot.store(is_far.choose(per_lane(name, x), result))
    return slot.load(x.base, x.lanes)


def _sine_in_quadrant(quadrant: Register, sine: Register, cosine: Register) -> Register:
    result = (quadrant & 1).compare("eq", 0).choose(sine, cosine)
    return (quadrant & 2).compare("eq", 0).choose(result, -result)


def sin(x: Register) -> Register:
    return _unless_far("sin", x, _sine_in_quadrant(*_quadrant_sine_cosine(x)))


def cos(x: Register) -> Register:
    quadrant, sine, cosine = _quadrant_sine_cosine(x)
    return _unless_far("cos", x, _sine_in_quadrant(quadrant + 1, sine, cosine))


def tan(x: Register) -> Register:
    quadrant, sine, cosine = _quadrant_sine_cosine(x)
    is_even = (quadrant & 1).compare("eq", 0)
    return _unless_far("tan", x, is_even.choose(sine, -cosine) / is_even.choose(cosine, sine))


def _angle_of_slope(rise: Register, run: Register) -> Register:
    is_steep = rise > run
    slope = is_steep.choose(run, rise) / is_steep.choose(rise, run)
    # Two zeros, or two infinities, have no quotient.
    slope = rise.compare("oeq", run).choose((rise > 0).choose(rise.like(1), 0), slope)
    angle = odd_series(slope, _ATAN[rise.base])
    return is_steep.choose(angle.like(math.pi / 2) - angle, angle)


def atan2(y: Register, x: Register) -> Register:
    y, x = y.alike(x)
    angle = _angle_of_slope(y.intrinsic("fabs"), x.intrinsic("fabs"))
    return (bits_of(x) < 0).choose(x.like(math.pi) - angle, angle).intrinsic("copysign", y)


def atan(x: Register) -> Register:
    return _angle_of_slope(x.intrinsic("fabs"), x.like(1)).intrinsic("copysign", x)


def _sqrt_one_minus_square(x: Register) -> Register:
    return ((x.like(1) - x) * (x + 1)).intrinsic("sqrt")


def asin(x: Register) -> Register:
    return _angle_of_slope(x.intrinsic("fabs"), _sqrt_one_minus_square(x)).intrinsic("copysign", x)


def acos(x: Register) -> Register:
    return atan2(_sqrt_one_minus_square(x), x)
