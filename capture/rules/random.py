"""Random tensors. They have eager's distributions, but not the same values for a seed."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import torch
from torch import Tensor

from ...ir import ops
from ...ir.types import (
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    DType,
    TensorType,
    extremes,
    is_complex,
    is_float,
    real_dtype,
    widened,
)
from ...ir.value import Value
from ..context import current
from .operands import Operand, as_value, promoted, require_at_run_time
from .searching import insertion_points
from .table import aten, equivalent, rule, self_typed


def _unit(out: TensorType | Value, dtype: DType) -> Value:
    """A fresh draw from [0, 1) in the shape of `out`."""
    if is_complex(dtype):
        return ops.make_complex(_unit(out, real_dtype(dtype)), _unit(out, real_dtype(dtype)))
    return ops.unit_interval(current().randomness.bits(out.shape), dtype)


def _standard_normal(out: TensorType, dtype: DType) -> Value:
    if is_complex(dtype):
        parts = (_standard_normal(out, real_dtype(dtype)) * math.sqrt(0.5) for _ in range(2))
        return ops.make_complex(*parts)
    # Box and Muller's transform. 1 - u is never 0.
    radius = ops.sqrt(-2 * ops.log(1 - _unit(out, dtype)))
    return radius * ops.cos(2 * math.pi * _unit(out, dtype))


@rule(aten.rand, aten.rand_like)
def rand(out: TensorType, *_: Any) -> Value:
    return _unit(out, out.dtype)


@rule(aten.uniform_, aten.uniform)
def uniform(out: TensorType, _: Value, low: float, high: float) -> Value:
    if low > high:
        raise RuntimeError(f"uniform_ expects a range, but found from={low} > to={high}")
    corner = complex(low, low) if is_complex(out.dtype) else low
    return ops.widen(_unit(out, out.dtype)) * (high - low) + corner


@rule(aten.randn, aten.randn_like)
def randn(out: TensorType, *_: Any) -> Value:
    return _standard_normal(out, widened(out.dtype))


@rule(aten.normal)
def normal(out: TensorType, mean: Operand, deviation: Operand, *_: Any) -> Value:
    draw = randn(out)
    if isinstance(deviation, Value):
        require_at_run_time(deviation >= 0, "normal expects all elements of std >= 0.0")
    return draw * as_value(deviation, draw.dtype) + as_value(mean, draw.dtype)


@rule(aten.normal_, aten.normal_functional)
def normal_like(out: TensorType, _: Value, mean: float, deviation: float) -> Value:
    return normal(out, mean, deviation)


@rule(aten.exponential_, aten.exponential)
def exponential(out: TensorType, _: Value, rate: float) -> Value:
    # Never 0, since callers such as gumbel_softmax take its logarithm.
    return ops.maximum(-ops.log1p(-_unit(out, FLOAT64)), 2.0**-54) / rate


@rule(aten.bernoulli, aten.bernoulli_)
def bernoulli(out: TensorType, x: Value, probability: Operand | None = None) -> Value:
    chance = as_value(x if probability is None else probability, FLOAT32)
    require_at_run_time((chance >= 0) & (chance <= 1), "bernoulli expects p to be in [0, 1]")
    # Written to pick the elements that `dropout` keeps. Eager implements dropout with either op,
    # and ws.verify needs the two to agree.
    return _unit(out, FLOAT32) >= 1 - (probability if isinstance(probability, float) else chance)


@rule(aten.native_dropout)
def dropout(
    out: list[TensorType], x: Value, rate: float, train: bool | None
) -> tuple[Value, Value]:
    if train is False:
        return x, ops.constant(True)
    kept = _unit(x, FLOAT32) >= rate
    return dropout_backward(out[0], x, kept, 1 / (1 - rate) if rate < 1 else 0), kept


@rule(aten.native_dropout_backward)
def dropout_backward(out: TensorType, grad: Value, kept: Value, scale: float) -> Value:
    (grad,) = promoted(out.dtype, grad)
    return grad * (ops.cast(kept, grad.dtype) * scale)


@rule(aten.randint.low, aten.randint.low_generator)
def integers(out: TensorType, low: int, high: int, *_: Any) -> Value:
    if high <= low:
        raise RuntimeError(f"random_ expects 'from' to be less than 'to', but got {low} >= {high}")
    if not is_float(out.dtype) and not extremes(out.dtype)[0] <= low < high <= _end(out.dtype):
        raise RuntimeError(f"random_'s range, {low} to {high}, is out of bounds for {out.dtype}")
    bits = current().randomness.bits(out.shape)
    if high - low < 2**64:
        bits = ops.rem(bits, ops.constant(high - low, UINT64))
    return ops.bitcast(bits, INT64) + low


def _end(dtype: DType) -> int:
    """One more than the largest integer up to which `dtype` represents all integers."""
    return 1 + (
        2 ** (ml_dtypes.finfo(dtype).nmant + 1) if is_float(dtype) else int(extremes(dtype)[1])
    )


@rule(aten.randint.default, aten.randint.generator)
def randint(out: TensorType, high: int, *_: Any) -> Value:
    return integers(out, 0, high)


@rule(aten.randint_like.default, aten.random_.to)
def randint_like(out: TensorType, _: Value, high: int, *__: Any) -> Value:
    return integers(out, 0, high)


@rule(aten.randint_like.low_dtype, getattr(aten.random_, "from"))
@rule(aten.random_.default, aten.random.default)
def random(out: TensorType, _: Value, low: int = 0, high: int | None = None, *__: Any) -> Value:
    return integers(out, low, _end(out.dtype) if high is None else high)


@rule(aten.randperm)
def randperm(out: TensorType, *_: Any) -> Value:
    return ops.argsort(current().randomness.bits(out.shape), 0)


def _open_unit(out: TensorType | Value) -> Value:
    """A float64 draw that is neither 0 nor 1."""
    return ops.maximum(_unit(out, FLOAT64), 2.0**-54)


@rule(aten.cauchy_, aten.cauchy)
def cauchy(out: TensorType, _: Value, median: float, scale: float) -> Value:
    return median + scale * ops.tan(math.pi * (_open_unit(out) - 0.5))


@rule(aten.log_normal_, aten.log_normal)
def log_normal(out: TensorType, _: Value, mean: float, deviation: float) -> Value:
    return ops.exp(normal(out, mean, deviation))


@rule(aten.geometric_, aten.geometric)
def geometric(out: TensorType, _: Value, chance: float) -> Value:
    return ops.ceil(ops.log(_open_unit(out)) / math.log1p(-chance))


@rule(aten.multinomial)
def multinomial(out: TensorType, weights: Value, count: int, replacement: bool) -> Value:
    if count <= 0 or (count > weights.shape[-1] and not replacement) or not is_float(weights.dtype):
        raise RuntimeError(
            f"multinomial cannot draw {count} samples from {weights.type} with {replacement=}"
        )
    weights = ops.cast(weights, FLOAT64)
    require_at_run_time(
        (weights >= 0) & (weights < math.inf),
        "probability tensor contains either `inf`, `nan` or element < 0",
    )
    require_at_run_time(
        ops.reduce_sum(weights, [-1]) > 0,
        "invalid multinomial distribution (sum of probabilities <= 0)",
    )
    if replacement and count > 1:
        running = ops.scan("sum", weights, -1)
        # A parallel sum may round differently after a weight of 0, which must never be drawn.
        running = ops.scan("max", ops.select(weights > 0, running, 0), -1)
        total = ops.narrow(running, -1, weights.shape[-1] - 1, 1)
        return insertion_points(running, _open_unit(out) * total, False)
    # A race of exponential clocks: the order of arrival is a draw without replacement.
    arrival = -ops.log(_open_unit(weights)) / ops.absolute(weights)
    if count == 1:
        return ops.unsqueeze(ops.arg_reduce("min", arrival, -1), -1)
    return ops.narrow(ops.argsort(arrival, -1), -1, 0, count)


def _first_accepted(candidates: Value, accepted: Value) -> Value:
    """Rejection sampling with all tries, along the last axis, made at once."""
    first = ops.unsqueeze(ops.arg_reduce("max", accepted, -1), -1)
    return ops.reshape(ops.take_along(candidates, first, -1), candidates.shape[:-1])


def _gamma(shape: Value) -> Value:
    """Marsaglia and Tsang's method. It accepts 95% or more, so 12 tries fail once in 10^15."""
    shape = ops.cast(shape, FLOAT64)
    tries = TensorType(FLOAT64, (*shape.shape, 12))
    d = ops.unsqueeze(ops.select(shape < 1, shape + 1, shape) - 1 / 3, -1)
    x = _standard_normal(tries, FLOAT64)
    root = 1 + x * ops.rsqrt(9 * d)
    v = root * root * root
    accepted = ops.log(_open_unit(tries)) < 0.5 * x * x + d * (1 - v + ops.log(v))
    boost = ops.select(shape < 1, ops.power(_open_unit(shape), 1 / shape), 1)
    return _first_accepted(d * v, accepted) * boost


@self_typed(aten._standard_gamma.default)
def standard_gamma(shape: Value, generator: Any) -> Value:
    if not is_float(shape.dtype):
        raise RuntimeError(f"a gamma distribution needs floats, but got {shape.type}")
    least = float(ml_dtypes.finfo(shape.dtype).tiny)
    return ops.cast(ops.maximum(_gamma(shape), least), shape.dtype)


@equivalent(aten._sample_dirichlet)
def dirichlet(concentration: Tensor, generator: Any = None) -> Tensor:
    draws, limits = aten._standard_gamma(concentration.double()), torch.finfo(concentration.dtype)
    shares = (draws / draws.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)
    return shares.to(concentration.dtype)


@rule(aten.poisson)
def poisson(out: TensorType, given: Value) -> Value:
    require_at_run_time(given >= 0, "invalid Poisson rate, expected rate to be non-negative")
    rate = ops.unsqueeze(ops.cast(given, FLOAT64), -1)

    def log_chance(k: Value) -> Value:
        return k * ops.log(rate) - rate - ops.lgamma(k + 1)

    # Below a rate of 10, the distribution function is inverted.
    below = ops.scan("sum", ops.exp(log_chance(ops.cast(ops.iota(48), FLOAT64))), -1)
    small = ops.reduce_sum(ops.cast(below < _open_unit(rate), FLOAT64), [-1])
    # From there on, Hoermann's transformed rejection accepts 74% or more.
    tries = TensorType(FLOAT64, (*out.shape, 26))
    b = 0.931 + 2.53 * ops.sqrt(rate)
    a, u = 0.02483 * b - 0.059, _open_unit(tries) - 0.5
    edge = 0.5 - ops.absolute(u)
    k = ops.floor((2 * a / edge + b) * u + rate + 0.43)
    height = _open_unit(tries) * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
    large = _first_accepted(k, (k >= 0) & (ops.log(height) <= log_chance(k)))
    return ops.select(given < 10, small, large)


@self_typed(aten.binomial.default)
def binomial(count: Value, chance: Value, generator: Any) -> Value:
    if count.dtype != chance.dtype or count.dtype not in (FLOAT32, FLOAT64):
        raise RuntimeError(f"binomial cannot take {count.dtype} and {chance.dtype}")
    out = count.type
    n, given = (
        ops.unsqueeze(ops.broadcast(ops.cast(x, FLOAT64), out.shape), -1) for x in (count, chance)
    )
    p = ops.maximum(ops.minimum(given, 1 - given), 0)

    def log_chance(k: Value) -> Value:
        ways = ops.lgamma(n + 1) - ops.lgamma(k + 1) - ops.lgamma(n - k + 1)
        return ways + k * ops.log(p) + (n - k) * ops.log1p(-p)

    # Below a mean of 10, the distribution function is inverted.
    k = ops.cast(ops.iota(48), FLOAT64)
    below = ops.scan("sum", ops.exp(log_chance(ops.minimum(k, n))), -1)
    small = ops.reduce_sum(ops.cast((below < _open_unit(n)) & (k < n), FLOAT64), [-1], keep=True)
    # From there on, Hoermann's transformed rejection accepts 70% or more.
    tries, deviation = TensorType(FLOAT64, (*out.shape, 28)), ops.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    a, u = 0.0248 * b + 0.01 * p - 0.0873, _open_unit(tries) - 0.5
    edge = 0.5 - ops.absolute(u)
    k = ops.floor((2 * a / edge + b) * u + n * p + 0.5)
    height = _open_unit(tries) * (2.83 + 5.1 / b) * deviation / (a / (edge * edge) + b)
    fits = ops.log(height) <= log_chance(k) - log_chance(ops.floor((n + 1) * p))
    large = ops.unsqueeze(_first_accepted(k, (k >= 0) & (k <= n) & fits), -1)
    rarer = ops.select((p > 0) & (n > 0), ops.select(n * p < 10, small, large), 0)
    drawn = ops.select(given > 0.5, ops.maximum(n, 0) - rarer, rarer)
    drawn = ops.select(ops.is_nan(given), math.nan, drawn)
    return ops.cast(ops.reshape(drawn, out.shape), out.dtype)
