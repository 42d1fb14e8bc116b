"""Distances between all pairs of rows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.types import INT64, TensorType
from ...ir.value import Value
from .table import aten, rule


def _norms(difference: Value, p: float) -> Value:
    size = ops.absolute(difference)
    if p == 0:
        return ops.reduce_sum(ops.minimum(ops.ceil(size), 1), [-1])
    if p == 1:
        return ops.reduce_sum(size, [-1])
    if p == 2:
        return ops.sqrt(ops.reduce_sum(size * size, [-1]))
    if p == math.inf:
        return ops.maximum(ops.reduce("max", size, [-1]), 0)
    return ops.power(ops.reduce_sum(ops.power(size, p), [-1]), 1 / p)


def _norms_backward(grad: Value, difference: Value, norms: Value, p: float) -> Value:
    grad, norms = ops.unsqueeze(ops.widen(grad), -1), ops.unsqueeze(ops.widen(norms), -1)
    if p == 0:
        return ops.full_like(difference, 0)
    if p == 2:
        return ops.select(ops.eq(norms, 0), 0, grad * difference / norms)
    size = ops.absolute(difference)
    signed = ops.select(difference < 0, -grad, grad)
    if p == math.inf:
        signed = ops.select(ops.eq(size, norms), signed, 0)
    elif p != 1:
        signed = signed * ops.power(size / norms, p - 1)
    return ops.select(ops.eq(size, 0), 0, signed)


def _all_differences(a: Value, b: Value) -> Value:
    return ops.unsqueeze(ops.widen(a), -2) - ops.unsqueeze(ops.widen(b), -3)


@rule(aten._cdist_forward)
def cdist(out: TensorType, a: Value, b: Value, p: float, *_: Any) -> Value:
    return _norms(_all_differences(a, b), p)


@rule(aten._cdist_backward)
def cdist_backward(
    out: TensorType, grad: Value, a: Value, b: Value, p: float, norms: Value
) -> Value:
    if not grad.size:
        return ops.full_like(out, 0)
    return ops.reduce_sum(_norms_backward(grad, _all_differences(a, b), norms, p), [-2])


def _pairs(x: Value) -> tuple[Value, Value, Value]:
    """The two rows of each pair, and their difference."""
    first, second = (ops.constant(rows, INT64) for rows in np.triu_indices(x.shape[0], 1))
    return (
        first,
        second,
        ops.gather(ops.widen(x), [first], [0]) - ops.gather(ops.widen(x), [second], [0]),
    )


@rule(aten._pdist_forward)
def pdist(out: TensorType, x: Value, p: float) -> Value:
    return _norms(_pairs(x)[2], p)


@rule(aten._pdist_backward)
def pdist_backward(out: TensorType, grad: Value, x: Value, p: float, norms: Value) -> Value:
    first, second, difference = _pairs(x)
    shares = _norms_backward(grad, difference, norms, p)
    total = ops.scatter(ops.full_like(ops.widen(x), 0), shares, [first], [0], "add")
    return ops.scatter(total, -shares, [second], [0], "add")
