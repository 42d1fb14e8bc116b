"""Special functions, built from elementwise ops and sums, so that no back end needs to know them.

Each takes and returns float64. Series, asymptotic expansions and Gauss-Legendre quadrature stand in
for tables of fitted coefficients.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..value import Operand, Value, constant
from .creation import full_like
from .elementwise import (
    absolute,
    acos,
    acosh,
    asinh,
    cos,
    cosh,
    eq,
    erfc,
    erfinv,
    exp,
    expm1,
    floor,
    is_nan,
    lgamma,
    log,
    log1p,
    maximum,
    minimum,
    ne,
    power,
    rem,
    round_even,
    rsqrt,
    select,
    sin,
    sinh,
    sqrt,
    tan,
)
from .movement import unsqueeze
from .reduction import reduce_sum

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""B2, B4, ..., B16."""
_SHIFT = 12
"""Terms summed one by one before an Euler-Maclaurin tail takes over."""
_NODES = 96
_DECAY = 42
"""An integrand counts as zero once it has fallen by this power of e."""
_FAR = 20
"""From here on the Bessel functions' asymptotic series reach float64's precision."""
_TINY = 1e-9


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """`coefficients` start with the constant term."""
    result = full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _integral(integrand: Callable[..., Value], end: Value, *parameters: Value) -> Value:
    """Integrates `integrand(t, *parameters)` over t from 0 to `end`, for each element."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    t = unsqueeze(end, -1) * constant((nodes + 1) / 2)
    heights = integrand(t, *(unsqueeze(x, -1) for x in parameters))
    return end * reduce_sum(heights * constant(weights / 2), [-1])


def _cases(otherwise: Value, *cases: tuple[Value, Operand]) -> Value:
    """The value of the first case whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = select(condition, value, otherwise)
    return otherwise


def _is_whole(x: Value) -> Value:
    return eq(x, floor(x))


def _minus_one_to(n: Value) -> Value:
    return 1 - 2 * absolute(rem(n, 2))


def erfcx(x: Value) -> Value:
    """exp(x^2) erfc(x)."""
    series = [math.prod(range(1, 2 * k, 2)) * (-0.5) ** k for k in range(9)]
    far = _polynomial(1 / (x * x), series) / (x * math.sqrt(math.pi))
    return select(x > 25, far, exp(x * x) * erfc(x))


def log_ndtr(x: Value) -> Value:
    """The logarithm of the standard normal distribution function."""
    t = x * math.sqrt(0.5)
    return select(x < -1, log(erfcx(-t) * 0.5) - t * t, log1p(erfc(t) * -0.5))


def ndtri(p: Value) -> Value:
    """The standard normal quantile."""
    tail = minimum(p, 1 - p)
    central = math.sqrt(2) * erfinv(2 * tail - 1)
    # 2p - 1 has lost the digits of a small p. Newton's method on the logarithm restores them.
    square = -2 * log(tail)
    x = select(tail > 1e-10, central, -sqrt(square - log(2 * math.pi * square)))
    for _ in range(3):
        half = erfcx(x * -math.sqrt(0.5)) * 0.5
        x = x - (log(half) + (square - x * x) * 0.5) * half * math.sqrt(2 * math.pi)
    x = select((tail > 0) & (tail < 0.01), x, central)
    return _cases(x, (tail < 0, math.nan), (p > 0.5, -x))


def digamma(x: Value) -> Value:
    y = select(x < 0, 1 - x, x)
    steps = reduce_sum(1 / (unsqueeze(y, -1) + constant(np.arange(_SHIFT), x.dtype)), [-1])
    y = y + _SHIFT
    series = [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
    right = log(y) - 0.5 / y - _polynomial(1 / (y * y), series) - steps
    left = select(_is_whole(x), math.nan, right - math.pi / tan(math.pi * (x - round_even(x))))
    return _cases(right, (eq(x, 0), -1 / x), (x < 0, left))


def _zeta_of_positive(s: Value, q: Value) -> Value:
    shifted = unsqueeze(q, -1) + constant(np.arange(_SHIFT), q.dtype)
    head, w = reduce_sum(power(shifted, -unsqueeze(s, -1)), [-1]), q + _SHIFT
    tail, rising = 0.5 + 0 * s, s / w
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail = tail + rising * (bernoulli / math.factorial(2 * k))
        rising = rising * (s + (2 * k - 1)) * (s + 2 * k) / (w * w)
    last = power(w, -s)
    return head + power(w, 1 - s) / (s - 1) + select(eq(last, 0), 0, last * tail)


def zeta(s: Value, q: Value) -> Value:
    """The Hurwitz zeta function: the sum of (q + k)^-s over k from 0."""
    fraction = q - floor(q)
    result = _zeta_of_positive(s, select(q > 0, q, fraction))
    negative_terms = _zeta_of_positive(s, 1 - fraction) - _zeta_of_positive(s, 1 - q)
    return _cases(
        result + _minus_one_to(s) * negative_terms,
        (eq(s, 1), math.inf),
        (s < 1, math.nan),
        (q > 0, result),
        (_is_whole(q), math.inf),
        (~_is_whole(s), math.nan),
    )


def incomplete_gamma(a: Value, x: Value) -> tuple[Value, Value]:
    """The regularized lower and upper incomplete gamma functions."""
    front = exp(a * log(x) - x - lgamma(a))
    series = full_like(front, 1)
    for k in range(22, 0, -1):
        series = 1 + series * x / (a + k)
    # Elsewhere the smaller tail is integrated, outward from x over t = x exp(side v).
    small = x < 1.5
    is_upper = ~small & (x >= a)
    side = select(is_upper, full_like(front, 1), -1)
    reach = sqrt(2 * _DECAY / x) + select(is_upper, 0, _DECAY / x)
    end = minimum(_DECAY / absolute(x - a), reach)
    area = _integral(lambda v, a, x, side: exp(side * a * v - x * expm1(side * v)), end, a, x, side)
    tail = front * select(small, series / a, area)
    undefined = (a < 0) | (x < 0) | is_nan(a) | is_nan(x)
    undefined |= eq(a, x) & (eq(a, 0) | eq(a, math.inf))
    nothing, all_of_it = eq(x, 0) | eq(a, math.inf), eq(a, 0) | eq(x, math.inf)
    lower, upper = select(is_upper, 1 - tail, tail), select(is_upper, tail, 1 - tail)
    return (
        _cases(lower, (undefined, math.nan), (nothing, 0), (all_of_it, 1)),
        _cases(upper, (undefined, math.nan), (nothing, 1), (all_of_it, 0)),
    )


def _hankel_coefficients(order: float) -> list[float]:
    factors = [(4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, 24)]
    return [math.prod(factors[:count]) for count in range(24)]


def _far_waves(order: float, x: Value, phase: Value) -> tuple[Value, Value]:
    """J and Y for a large `x`, given x - (order / 2 + 1 / 4) pi."""
    coefficients, step = _hankel_coefficients(order), -1 / (x * x)
    p, q = _polynomial(step, coefficients[::2]), _polynomial(step, coefficients[1::2]) / x
    size = sqrt((2 / math.pi) / x)
    return size * (p * cos(phase) - q * sin(phase)), size * (p * sin(phase) + q * cos(phase))


def bessel_j(order: int, x: Value) -> Value:
    """The Bessel function of the first kind. Here and for Y and I, `order` is 0 or 1."""

    def wave(t: Value, x: Value) -> Value:
        return sin(t) * sin(x * sin(t)) if order else cos(x * sin(t))

    size = absolute(x)
    near = _integral(wave, constant(math.pi / 2), size) * (2 / math.pi)
    far = _far_waves(order, size, size - (order / 2 + 0.25) * math.pi)[0]
    result = select(size > _FAR, far, near)
    return select(x < 0, -result, result) if order else result


def bessel_y(order: int, x: Value) -> Value:
    def decay(t: Value, x: Value) -> Value:
        return (sinh(t) if order else 1) * exp(-x * sinh(t))

    wave = _integral(lambda t, x: sin(x * sin(t) - order * t), constant(math.pi), x)
    near = (wave - 2 * _integral(decay, asinh(_DECAY / x), x)) / math.pi
    far = _far_waves(order, x, x - (order / 2 + 0.25) * math.pi)[1]
    return _cases(near, (x < _TINY, _pole(order, x) * (-2 / math.pi)), (x > _FAR, far))


def _pole(order: float, x: Value) -> Value:
    """The Bessel function K near its pole at 0."""
    return select(x < 0, math.nan, 1 / absolute(x) if order else -log(x * 0.5) - np.euler_gamma)


def scaled_bessel_i(order: int, x: Value) -> Value:
    """exp(-|x|) I(x)."""
    size = absolute(x)
    series = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(38)]
    near = _polynomial(x * x * 0.25, series) * exp(-size) * (size * 0.5 if order else 1)
    far = _polynomial(-1 / size, _hankel_coefficients(order)) * rsqrt(2 * math.pi * size)
    result = select(size > _FAR, far, near)
    return select(x < 0, -result, result) if order else result


def scaled_bessel_k(order: float, x: Value) -> Value:
    """exp(x) K(x). Away from 0, the order may be any between 0 and 1."""

    def decay(t: Value, x: Value) -> Value:
        half = sinh(t * 0.5)
        return exp(-2 * x * half * half) * cosh(order * t)

    area = _integral(decay, 2 * asinh(sqrt((_DECAY / 2) / x)), x)
    return _cases(area, (x < _TINY, _pole(order, x) * exp(x)), (eq(x, math.inf), 0))


def airy_ai(x: Value) -> Value:
    def series(start: int) -> Value:
        factors = [1 / ((3 * k + start) * (3 * k + start - 1)) for k in range(1, 32)]
        return _polynomial(x * x * x, [math.prod(factors[:count]) for count in range(32)])

    at_zero = 1 / (3 ** (2 / 3) * math.gamma(2 / 3))
    slope = -1 / (3 ** (1 / 3) * math.gamma(1 / 3))
    size = absolute(x)
    z, root = (2 / 3) * size * sqrt(size), sqrt(size / 3)
    right = root * scaled_bessel_k(1 / 3, z) * exp(-z) / math.pi
    left = root * _far_waves(1 / 3, z, z - math.pi / 4)[0]
    return _cases(at_zero * series(0) + slope * x * series(1), (x > 2, right), (x < -7.5, left))


def chebyshev(kind: str, x: Value, n: Value) -> Value:
    """The polynomial "t", "u", "v" or "w" of the whole degree `n`, and 0 for a negative one."""
    size = absolute(x)
    inside = size < 1
    angle = select(inside, acos(minimum(size, 1)), acosh(maximum(size, 1)))

    def ratio(turns: Value, unit: float) -> Value:
        """sin(turns angle) / sin(unit angle)."""
        outside = select(eq(size, 1), turns / unit, sinh(turns * angle) / sinh(unit * angle))
        return select(inside, sin(turns * angle) / sin(unit * angle), outside)

    def cosine(turns: Value) -> Value:
        return select(inside, cos(turns * angle), cosh(turns * angle))

    if kind in "tu":
        result = cosine(n) if kind == "t" else ratio(n + 1, 1)
    else:  # Negating x exchanges these two.
        v, w = cosine(n + 0.5) / cosine(constant(0.5)), ratio(n + 0.5, 0.5)
        result = select(ne(x < 0, kind == "v"), v, w)
    return _cases(select(x < 0, _minus_one_to(n) * result, result), (n < 0, 0), (eq(n, 0), 1))
