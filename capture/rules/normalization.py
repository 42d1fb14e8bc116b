"""Softmax, and layer, batch, group and weight norm."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.types import TensorType
from ...ir.value import Value
from .layouts import channels_last_like
from .operands import at_least_1d
from .table import WithWrites, aten, equivalent, rule


@rule(aten._softmax)
def softmax(out: TensorType, x: Value, dim: int, *_: Any) -> Value:
    return ops.reshape(ops.softmax(ops.widen(at_least_1d(x)), dim), out.shape)


@rule(aten._log_softmax)
def log_softmax(out: TensorType, x: Value, dim: int, *_: Any) -> Value:
    return ops.reshape(ops.log_softmax(ops.widen(at_least_1d(x)), dim), out.shape)


@rule(aten._safe_softmax)
def safe_softmax(out: TensorType, x: Value, dim: int, *_: Any) -> Value:
    x = ops.cast(x, out.dtype)
    masked = ops.reduce("min", ops.eq(x, -math.inf), [dim] if x.ndim else [], keep=True)
    return ops.select(masked, 0, softmax(out, x, dim))


@rule(aten._softmax_backward_data)
def softmax_backward(out: TensorType, grad: Value, y: Value, dim: int, *_: Any) -> Value:
    grad, y = ops.widen(grad), ops.widen(y)
    return y * (grad - ops.reduce_sum(grad * y, [dim] if y.ndim else [], keep=True))


@rule(aten._log_softmax_backward_data)
def log_softmax_backward(out: TensorType, grad: Value, y: Value, dim: int, *_: Any) -> Value:
    grad, y = ops.widen(grad), ops.widen(y)
    return grad - ops.exp(y) * ops.reduce_sum(grad, [dim] if y.ndim else [], keep=True)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * ops.cast(weight, x.dtype)
    return x if bias is None else x + ops.cast(bias, x.dtype)


def _saved_types(described: list[Any], x: Tensor, *arguments: Any) -> list[Any]:
    """A CPU's kernels save their statistics in the parameters' type. The meta kernels do not."""
    if not x.is_cpu:
        return described
    types = {argument.dtype for argument in arguments if isinstance(argument, Tensor)} or {x.dtype}
    if types != {x.dtype} and (types != {torch.float32} or x.itemsize != 2):
        raise RuntimeError(f"mixed dtype (CPU): a norm of {x.dtype} has parameters of {types}")
    (dtype,) = types
    return [described[0], *(item._replace(dtype=dtype) for item in described[1:])]


@rule(aten.native_layer_norm, layout=_saved_types)
def layer_norm(
    out: list[TensorType],
    x: Value,
    shape: list[int],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> tuple[Value, ...]:
    mean, variance = ops.moments(ops.widen(x), range(x.ndim - len(shape), x.ndim))
    scale = ops.rsqrt(variance + eps)
    return _affine((ops.widen(x) - mean) * scale, weight, bias), mean, scale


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
    grad, scale = ops.widen(grad), ops.widen(scale)
    normalized = (ops.widen(x) - ops.widen(mean)) * scale
    x_grad = ops.normalize_grad(_affine(grad, weight, None), normalized, inner) * scale
    return x_grad, ops.reduce_sum(grad * normalized, outer), ops.reduce_sum(grad, outer)


def _per_channel(x: Value, *vectors: Value | None) -> list[Any]:
    return [None if v is None else ops.along(ops.cast(v, x.dtype), 1, x.ndim) for v in vectors]


@rule(aten.native_batch_norm, aten._native_batch_norm_legit.default, layout=_saved_types)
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
    x, writes = ops.widen(x), {}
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


@rule(aten._native_batch_norm_legit.no_stats, layout=_saved_types)
def batch_norm_without_statistics(out: list[TensorType], *arguments: Any) -> WithWrites:
    with_statistics: tuple[Any, ...] = (*arguments[:3], None, None, *arguments[3:])
    return batch_norm(out, *with_statistics)


@rule(aten._native_batch_norm_legit_no_training, layout=_saved_types)
def batch_norm_no_update(out: list[TensorType], *arguments: Any) -> tuple[Value, ...]:
    with_mode: tuple[Any, ...] = (*arguments[:5], False, *arguments[5:])
    return batch_norm(out, *with_mode).result


@equivalent(aten.native_batch_norm, aten._native_batch_norm_legit.default)
def batch_norm_for_inference(x: Tensor, *arguments: Any) -> Any:
    """In inference the CPU's kernel returns empty statistics, unlike the meta kernel."""
    *vectors, training, momentum, eps = arguments
    if training or not x.is_cpu:
        return NotImplemented
    y, mean, scale = aten._native_batch_norm_legit_no_training(x, *vectors, momentum, eps)
    return y, mean.new_empty(0), scale.new_empty(0)


equivalent(aten.miopen_batch_norm)(aten.native_batch_norm)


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
    grad, x, axes = ops.widen(grad), ops.widen(x), (0, *range(2, x.ndim))
    if training:
        weight, mean, scale = _per_channel(x, weight, saved_mean, saved_scale)
    else:
        weight, mean, variance = _per_channel(x, weight, running_mean, running_var)
        scale = ops.rsqrt(variance + eps)
    normalized = (x - mean) * scale
    through = ops.normalize_grad(grad, normalized, axes) if training else grad
    x_grad = through * _affine(scale, weight, None)
    return x_grad, ops.reduce_sum(grad * normalized, axes), ops.reduce_sum(grad, axes)


def _by_group(x: Value, channels: int, groups: int) -> Value:
    """[batch, groups, channels of a group, positions]."""
    return ops.reshape(
        ops.widen(x), (x.shape[0], groups, channels // groups, math.prod(x.shape[2:]))
    )


def _per_group(x: Value, *vectors: Value | None) -> list[Any]:
    return [None if v is None else ops.reshape(v, (*x.shape[1:3], 1)) for v in vectors]


def _group_layout(described: list[Any], x: Tensor, *arguments: Any) -> list[Any]:
    """On a CPU the result is channels-last if the input is."""
    y, *statistics = _saved_types(described, x, *arguments)
    return [channels_last_like(y, x) if x.is_cpu else y, *statistics]


def _group_backward_layout(described: list[Any], grad: Tensor, x: Tensor, *_: Any) -> list[Any]:
    return [channels_last_like(described[0], x) if x.is_cpu else described[0], *described[1:]]


@rule(aten.native_group_norm, layout=_group_layout)
def group_norm(
    out: list[TensorType], x: Value, weight: Value | None, bias: Value | None, *settings: Any
) -> tuple[Value, ...]:
    _, channels, _, groups, eps = settings
    x = _by_group(x, channels, groups)
    mean, variance = ops.moments(x, (2, 3))
    scale = ops.rsqrt(variance + eps)
    y = _affine((x - mean) * scale, *_per_group(x, weight, bias))
    return ops.reshape(y, out[0].shape), *(ops.reshape(v, x.shape[:2]) for v in (mean, scale))


@rule(aten.native_group_norm_backward, layout=_group_backward_layout)
def group_norm_backward(
    out: list[TensorType],
    grad: Value,
    x: Value,
    mean: Value,
    scale: Value,
    weight: Value | None,
    *settings: Any,
) -> tuple[Value, ...]:
    (_, channels, _, groups, _), shape = settings, x.shape
    grad, x = _by_group(grad, channels, groups), _by_group(x, channels, groups)
    mean, scale = (ops.reshape(ops.widen(v), (*x.shape[:2], 1, 1)) for v in (mean, scale))
    normalized = (x - mean) * scale
    through = ops.normalize_grad(_affine(grad, *_per_group(x, weight, None)), normalized, (2, 3))
    sums = (ops.reshape(ops.reduce_sum(v, (0, 3)), (channels,)) for v in (grad * normalized, grad))
    return ops.reshape(through * scale, shape), *sums


@rule(aten._weight_norm_interface_backward)
def weight_norm_backward(
    out: list[TensorType], grad: Value, direction: Value, length: Value, norm: Value, dim: int
) -> tuple[Value, Value]:
    others = [axis for axis in range(direction.ndim) if axis != dim % direction.ndim]
    length, norm = (ops.along(ops.widen(v), dim, direction.ndim) for v in (length, norm))
    grad, unit = ops.widen(grad), ops.widen(direction) / norm
    length_grad = ops.reduce_sum(grad * unit, others, keep=True)
    return (grad - unit * length_grad) * (length / norm), ops.reshape(length_grad, out[1].shape)
