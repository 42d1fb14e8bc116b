"""Special functions. They are computed in float64 and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from ...ir import ops
from ...ir.types import FLOAT64, TensorType
from ...ir.value import Value
from ..internals import OpPacket
from .operands import as_value, loop, promoted
from .table import aten, promoting, rule


def _in_float64(op: OpPacket, build: Callable[..., Value]) -> None:
    promoting(op)(lambda *operands: build(*(ops.cast(x, FLOAT64) for x in operands)))


def _bessel_i(order: int, x: Value) -> Value:
    return ops.scaled_bessel_i(order, x) * ops.exp(ops.absolute(x))


def _bessel_k(order: int, x: Value) -> Value:
    return ops.scaled_bessel_k(order, x) * ops.exp(-x)


def _spherical_bessel_j0(x: Value) -> Value:
    finite = ops.select(ops.eq(x, 0), 1, ops.sin(x) / x)
    return ops.select(ops.eq(ops.absolute(x), math.inf), 0, finite)


_in_float64(aten.digamma, ops.digamma)
_in_float64(aten.special_erfcx, ops.erfcx)
_in_float64(aten.special_log_ndtr, ops.log_ndtr)
_in_float64(aten.special_ndtri, ops.ndtri)
_in_float64(aten.special_zeta, ops.zeta)
_in_float64(aten.special_airy_ai, ops.airy_ai)
_in_float64(aten.special_spherical_bessel_j0, _spherical_bessel_j0)
_in_float64(aten.igamma, lambda a, x: ops.incomplete_gamma(a, x)[0])
_in_float64(aten.igammac, lambda a, x: ops.incomplete_gamma(a, x)[1])
_in_float64(aten.i0, partial(_bessel_i, 0))
_in_float64(aten.special_i1, partial(_bessel_i, 1))
for _name, _build in {
    "special_bessel_j{}": ops.bessel_j,
    "special_bessel_y{}": ops.bessel_y,
    "special_i{}e": ops.scaled_bessel_i,
    "special_modified_bessel_i{}": _bessel_i,
    "special_modified_bessel_k{}": _bessel_k,
    "special_scaled_modified_bessel_k{}": ops.scaled_bessel_k,
}.items():
    for _order in (0, 1):
        _in_float64(getattr(aten, _name.format(_order)), partial(_build, _order))


@rule(aten.polygamma)
def polygamma(out: TensorType, n: int, given: Value) -> Value:
    (given,) = promoted(out.dtype, given)
    x = ops.cast(given, FLOAT64)
    if n == 0:
        return ops.digamma(x)
    if n > 1:
        factorial = math.factorial(n) * (-1) ** (n + 1)
        return ops.zeta(ops.constant(n + 1.0), x) * as_value(factorial, FLOAT64)
    # The sine is taken in the narrow type, which keeps the poles finite, as they are in eager.
    sine, reflected = ops.cast(ops.sin(math.pi * given), FLOAT64), x < 0.5
    right = ops.zeta(ops.constant(2.0), ops.select(reflected, 1 - x, x))
    return ops.select(reflected, math.pi**2 / (sine * sine) - right, right)


@rule(aten.polygamma_)
def polygamma_in_place(out: TensorType, x: Value, n: int) -> Value:
    return polygamma(out, n, x)


def _chebyshev(kind: str, shifted: bool, x: Value, n: Value) -> Value:
    return ops.chebyshev(kind, 2 * x - 1 if shifted else x, ops.trunc(n))


for _kind in "tuvw":
    for _prefix in ("", "shifted_"):
        _build = partial(_chebyshev, _kind, bool(_prefix))
        _in_float64(getattr(aten, f"special_{_prefix}chebyshev_polynomial_{_kind}"), _build)


def _by_recurrence(step: Callable[..., Value], x: Value, n: Value) -> Value:
    """`step(k, x, P[k], P[k - 1])` is P[k + 1]. A loop runs it up to the highest degree."""

    def advance(_: Value, k: Value, last: Value, before: Value, x: Value, n: Value) -> list[Value]:
        following = ops.select(k < n, step(k, x, last, before), last)
        return [ops.reduce("max", k + 1 < n), k + 1, following, last]

    shape = ops.common_shape([x.shape, n.shape])
    x, n = ops.broadcast(x, shape), ops.broadcast(ops.trunc(n), shape)
    n = ops.select(ops.absolute(n) < 2.0**63, n, -1)  # Eager's int64 cast makes these negative.
    start = [ops.reduce("max", n > 0), ops.constant(0.0), ops.cast(n >= 0, FLOAT64)]
    return loop([*start, ops.full_like(x, 0), x, n], advance)[2]


for _op, _step in {
    aten.special_hermite_polynomial_h: lambda k, x, p, q: 2 * (x * p - k * q),
    aten.special_hermite_polynomial_he: lambda k, x, p, q: x * p - k * q,
    aten.special_laguerre_polynomial_l: lambda k, x, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
    aten.special_legendre_polynomial_p: lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1),
}.items():
    _in_float64(_op, partial(_by_recurrence, _step))
