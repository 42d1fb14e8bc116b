"""How a Gamma or a Dirichlet draw moves with its parameter, when its quantile is held fixed.

That is the derivative of the distribution function by the parameter, over the density at the draw
(Figurnov et al., Implicit Reparameterization Gradients). It equals an integral of the score over
either tail. Here the tail is measured by `u`, the distance in log x or in logit x.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...ir import ops
from ...ir.types import FLOAT64
from ...ir.value import Value
from .table import aten, self_typed

_NODES = 48
_START = -3.2
_DECAY = 40.0
"""The integral ends where the density has fallen by about e to this power."""


def _over_tail(
    integrand: Callable[..., Value], slope: Value, curvature: Value, rate: Value, *others: Value
) -> Value:
    """Integrates `integrand(u, *others)` from 0 on, by a double exponential rule.

    The log density has this `slope` and `curvature` at 0, and falls at `rate` far out.
    """
    scale = 1 / (ops.absolute(slope) + ops.sqrt(curvature) + 1)
    length = ops.log(_DECAY * ops.maximum(1 / (scale * rate), 1)) - _START
    t = _START + ops.unsqueeze(length, -1) * ops.constant(np.linspace(0, 1, _NODES))
    u = ops.unsqueeze(scale, -1) * ops.exp(t - ops.exp(-t))
    heights = integrand(u, *(ops.unsqueeze(x, -1) for x in others)) * u * (1 + ops.exp(-t))
    return ops.reduce_sum(heights, [-1]) * length / (_NODES - 1)


@self_typed(aten._standard_gamma_grad.default)
def gamma_gradient(concentration: Value, draw: Value) -> Value:
    a, x = ops.cast(concentration, FLOAT64), ops.cast(draw, FLOAT64)
    is_lower = x < a + 1
    side = ops.select(is_lower, ops.full_like(x, -1), 1)

    def integrand(u: Value, a: Value, x: Value, side: Value, score: Value) -> Value:
        return (side * score + u) * ops.exp(a * side * u - x * ops.expm1(side * u))

    score, rate = ops.log(x) - ops.digamma(a), ops.select(is_lower, a, x)
    gradient = x * _over_tail(integrand, a - x, x, rate, a, x, side, score)
    return ops.cast(ops.select(ops.eq(x, 0), 0, gradient), concentration.dtype)


@self_typed(aten._dirichlet_grad.default)
def dirichlet_gradient(draw: Value, concentration: Value, total: Value) -> Value:
    """That of a Beta draw, over `1 - draw`."""
    x, a, total = (ops.cast(value, FLOAT64) for value in (draw, concentration, total))
    is_lower = x < (a + 1) / (total + 2)
    lower = ops.cast(is_lower, FLOAT64)
    near, rate = ops.select(is_lower, x, 1 - x), ops.select(is_lower, a, total - a)

    def integrand(
        u: Value, near: Value, rate: Value, total: Value, lower: Value, score: Value
    ) -> Value:
        shift = ops.log1p(near * ops.expm1(-u))
        return (1 - 2 * lower) * (score - shift - lower * u) * ops.exp(-rate * u - total * shift)

    score = ops.log(x) - ops.digamma(a) + ops.digamma(total)
    shape = a - total * x, total * x * (1 - x), rate
    gradient = x * _over_tail(integrand, *shape, near, rate, total, lower, score)
    return ops.cast(ops.select(ops.eq(x, 0), 0, gradient), draw.dtype)
