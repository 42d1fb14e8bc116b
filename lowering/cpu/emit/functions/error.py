"""The error function and its complement."""

from __future__ import annotations

from ..builder import Register
from .arithmetic import FORMATS, at_most, bits_of, fma, from_bits, polynomial, saturating
from .exponential import exp_of_nonpositive, scaled_exp

# float32's erf(x) / x, as a ratio of polynomials in x**2.
_NUMERATOR = (1.12837915, 0.190783846, 0.0527902883, 0.00377961006, 0.000284808649, 2.04197096e-06)
_DENOMINATOR = (1, 0.502410501, 0.114257529, 0.0149974389, 0.00116521298, 3.80040793e-05)
# erf(x) / x - 1 in powers of x**2, for |x| <= 1.
_ERF = (
    0.12837916709551256,
    -0.37612638903183543,
    0.11283791670945006,
    -0.02686617064323777,
    0.0052239776071164225,
    -0.0008548325975389692,
    0.00012055294904839707,
    -1.492473690741966e-05,
    1.6447424703317362e-06,
    -1.6208483801871705e-07,
    1.3720064546777686e-08,
    -7.795898827002142e-10,
)
# erfc(x) * exp(x**2) in powers of (x - 1) / (x + 3), from 1 to 6, as exactly as `erf` needs it.
_ERF_TAIL = (
    0.427583576155807,
    -1.0928480591356133,
    1.3770969228185614,
    -1.2234841077406673,
    0.7239166905936415,
    -0.22394702769046423,
    -0.02236896552037392,
    0.04261948611662593,
    -0.0020590757274938057,
    -0.008807470259331603,
    0.0011019442070100477,
    0.001323545830194959,
)
# erfc(x) * exp(x**2) * (1 + 2 * x), which stays near 1, in powers of (x - pivot) / (x + pivot).
_TAIL = {
    "float": (
        1.27697838,
        -0.0927639562,
        -0.166030427,
        0.16405506,
        -0.0542140764,
        -0.00806145042,
        0.00866313716,
        0.00132829174,
        -0.0012623772,
        -0.000423322257,
    ),
    "double": (
        1.2329951186255526,
        -0.13962111684056264,
        0.015379652102606434,
        0.06809705425471074,
        -0.10103906603559304,
        0.09373283499772478,
        -0.0663303658271374,
        0.03716751554600587,
        -0.01619773389628393,
        0.005031969925454691,
        -0.0007577743135517262,
        -0.00019925657847632148,
        0.00015062573837285406,
        -2.4398917153665706e-05,
        -1.12323425606321e-05,
        5.707283228489271e-06,
        3.104608870181641e-07,
        -8.190803148450041e-07,
        5.829586025103651e-08,
        1.018155763923159e-07,
        -9.229782964906569e-09,
        -8.827824139476265e-09,
    ),
}
_PIVOT = {"float": 2, "double": 4}
_VANISHES = {"float": 10.1, "double": 27.3}


def _tail(size: Register) -> Register:
    """`erfc` of a non-negative argument."""
    base, pivot = size.base, _PIVOT[size.base]
    size = at_most(size, _VANISHES[base])
    scaled = polynomial((size - pivot) / (size + pivot), _TAIL[base]) / fma(size, 2, 1)
    # exp would magnify the rounding of size**2, so square its leading half, which is exact.
    high = from_bits(bits_of(size) & -(1 << (FORMATS[base].fraction_bits // 2 + 1)))
    return scaled * scaled_exp(-high * high, (high - size) * (high + size))


def erfc(x: Register) -> Register:
    tail = _tail(x.intrinsic("fabs"))
    return x.compare("oeq", 0).choose(1, (x < 0).choose(x.like(2) - tail, tail))


def erf(x: Register) -> Register:
    if x.base == "float":
        return saturating(x, _NUMERATOR, _DENOMINATOR, 3.92)
    size = at_most(x.intrinsic("fabs"), 6)
    square = size * size
    near = fma(polynomial(square, _ERF), size, size)
    far = fma(-polynomial((size - 1) / (size + 3), _ERF_TAIL), exp_of_nonpositive(-square), 1)
    return (size < 1).choose(near, far).intrinsic("copysign", x)
