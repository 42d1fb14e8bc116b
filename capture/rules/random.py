"""Random tensors. They have eager's distributions, and not its bits."""

from __future__ import annotations

import math
from typing import Any

from ...ir import ops
from ...ir.types import (
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    DType,
    TensorType,
    is_complex,
    real_dtype,
    widened,
)
from ...ir.value import Value
from ..context import current
from .operands import Operand, as_value, require_at_run_time, wide
from .table import aten, rule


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
    corner = complex(low, low) if is_complex(out.dtype) else low
    return wide(_unit(out, out.dtype)) * (high - low) + corner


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
    return _unit(out, FLOAT32) < chance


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
    return wide(grad) * (ops.cast(kept, widened(grad.dtype)) * scale)


def _integers(out: TensorType, low: int, high: int) -> Value:
    if high <= low:
        raise RuntimeError(f"random_ expects 'from' to be less than 'to', but got {low} >= {high}")
    bits = current().randomness.bits(out.shape)
    return ops.bitcast(ops.rem(bits, ops.constant(high - low, UINT64)), INT64) + low


@rule(aten.randint.default, aten.randint.generator)
def randint(out: TensorType, high: int, *_: Any) -> Value:
    return _integers(out, 0, high)


@rule(aten.randint.low, aten.randint.low_generator)
def randint_between(out: TensorType, low: int, high: int, *_: Any) -> Value:
    return _integers(out, low, high)


@rule(aten.randint_like.default, aten.random_.to)
def randint_like(out: TensorType, _: Value, high: int, *__: Any) -> Value:
    return _integers(out, 0, high)


@rule(aten.randint_like.low_dtype, getattr(aten.random_, "from"))
def randint_like_between(out: TensorType, _: Value, low: int, high: int | None, *__: Any) -> Any:
    return NotImplemented if high is None else _integers(out, low, high)


@rule(aten.randperm)
def randperm(out: TensorType, *_: Any) -> Value:
    return ops.argsort(current().randomness.bits(out.shape), 0)
