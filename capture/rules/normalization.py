"""Softmax, layer norm and batch norm."""

from __future__ import annotations

import math
from typing import Any

from ...ir import ops
from ...ir.types import TensorType
from ...ir.value import Value
from .operands import at_least_1d, wide
from .table import WithWrites, aten, rule


@rule(aten._softmax)
def softmax(out: TensorType, x: Value, dim: int, *_: Any) -> Value:
    return ops.reshape(ops.softmax(wide(at_least_1d(x)), dim), out.shape)


@rule(aten._log_softmax)
def log_softmax(out: TensorType, x: Value, dim: int, *_: Any) -> Value:
    return ops.reshape(ops.log_softmax(wide(at_least_1d(x)), dim), out.shape)


@rule(aten._safe_softmax)
def safe_softmax(out: TensorType, x: Value, dim: int, *_: Any) -> Value:
    x = ops.cast(x, out.dtype)
    masked = ops.reduce("min", ops.eq(x, -math.inf), [dim] if x.ndim else [], keep=True)
    return ops.select(masked, 0, softmax(out, x, dim))


@rule(aten._softmax_backward_data)
def softmax_backward(out: TensorType, grad: Value, y: Value, dim: int, *_: Any) -> Value:
    grad, y = wide(grad), wide(y)
    return y * (grad - ops.reduce_sum(grad * y, [dim] if y.ndim else [], keep=True))


@rule(aten._log_softmax_backward_data)
def log_softmax_backward(out: TensorType, grad: Value, y: Value, dim: int, *_: Any) -> Value:
    grad, y = wide(grad), wide(y)
    return grad - ops.exp(y) * ops.reduce_sum(grad, [dim] if y.ndim else [], keep=True)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * ops.cast(weight, x.dtype)
    return x if bias is None else x + ops.cast(bias, x.dtype)


@rule(aten.native_layer_norm)
def layer_norm(
    out: list[TensorType],
    x: Value,
    shape: list[int],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> tuple[Value, ...]:
    mean, variance = ops.moments(wide(x), range(x.ndim - len(shape), x.ndim))
    scale = ops.rsqrt(variance + eps)
    return _affine((wide(x) - mean) * scale, weight, bias), mean, scale


@rule(aten.native_layer_norm_backward)
def layer_norm_backward(
    out: list[TensorType],
    grad: Value,
    x: Value,
    shape: list[int],
    mean: Value,
    scale: Value,
    weight: Value | None,
    *_: Any,
) -> tuple[Value, ...]:
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    grad, scale = wide(grad), wide(scale)
    normalized = (wide(x) - wide(mean)) * scale
    x_grad = ops.normalize_grad(_affine(grad, weight, None), normalized, inner) * scale
    return x_grad, ops.reduce_sum(grad * normalized, outer), ops.reduce_sum(grad, outer)


def _per_channel(x: Value, *vectors: Value | None) -> list[Any]:
    return [None if v is None else ops.along(ops.cast(v, x.dtype), 1, x.ndim) for v in vectors]


@rule(aten.native_batch_norm, aten._native_batch_norm_legit.default)
def batch_norm(
    out: list[TensorType],
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> WithWrites:
    x, writes = wide(x), {}
    weight, bias, mean, variance = _per_channel(x, weight, bias, running_mean, running_var)
    if training:
        old = mean, variance
        mean, variance = ops.moments(x, (0, *range(2, x.ndim)))
        count = x.size // max(x.shape[1], 1)
        unbiased = variance * count / (count - 1)
        for position, before, now in zip((3, 4), old, (mean, unbiased), strict=True):
            if before is not None:
                writes[position] = ops.reshape(
                    momentum * now + (1 - momentum) * before, x.shape[1:2]
                )
    scale = ops.rsqrt(variance + eps)
    y = _affine((x - mean) * _affine(scale, weight, None), None, bias)
    saved = [
        ops.reshape(value, described.shape) if described.size else ops.full_like(described, 0)
        for value, described in zip((mean, scale), out[1:], strict=True)
    ]
    return WithWrites((y, *saved), writes)


@rule(aten.native_batch_norm_backward)
def batch_norm_backward(
    out: list[TensorType],
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    saved_mean: Value | None,
    saved_scale: Value | None,
    training: bool,
    eps: float,
    *_: Any,
) -> tuple[Value, ...]:
    grad, x, axes = wide(grad), wide(x), (0, *range(2, x.ndim))
    if training:
        weight, mean, scale = _per_channel(x, weight, saved_mean, saved_scale)
    else:
        weight, mean, variance = _per_channel(x, weight, running_mean, running_var)
        scale = ops.rsqrt(variance + eps)
    normalized = (x - mean) * scale
    through = ops.normalize_grad(grad, normalized, axes) if training else grad
    x_grad = through * _affine(scale, weight, None)
    return x_grad, ops.reduce_sum(grad * normalized, axes), ops.reduce_sum(grad, axes)
