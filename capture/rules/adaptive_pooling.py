"""Pooling whose windows are unevenly spaced, and unpooling."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from ...ir import ops
from ...ir.ops import resampling
from ...ir.types import INT64, Shape, TensorType
from ...ir.value import Value
from .operands import checked_index, wide
from .self_typed import self_typed
from .table import aten, rule


@rule(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def average(out: TensorType, x: Value, size: list[int]) -> Value:
    return resampling.adaptive_average(x, shape=out.shape, count=len(size))


def _average_backward(count: int, out: TensorType, grad: Value, x: Value) -> Value:
    return resampling.adaptive_average_grad(grad, shape=x.shape, count=count)


@rule(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max(out: list[TensorType], x: Value, size: list[int]) -> tuple[Value, Value]:
    where = {"shape": out[0].shape, "count": len(size)}
    return resampling.adaptive_max(x, **where), resampling.adaptive_max_index(x, **where)


@rule(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def fractional_max(
    out: list[TensorType], x: Value, size: list[int], pooled: list[int], samples: Value
) -> tuple[Value, Value]:
    count, windows = len(pooled), []
    planes = x.shape[:-count]
    samples = ops.narrow(samples, 0, 0, math.prod(planes[:-1]))
    for axis, (length, taps, outputs) in enumerate(
        zip(x.shape[-count:], size, pooled, strict=True)
    ):
        # Eager's 2-d kernel reads its samples in reverse axis order, and its 3-d kernel does not.
        sample = ops.narrow(samples, 2, 1 - axis if count == 2 else axis, 1)
        sample, counter = ops.reshape(sample, (*planes, 1)), ops.iota(outputs)
        step = ops.constant(length - taps, x.dtype) / max(outputs - 1, 1)
        moved = ops.cast((ops.cast(counter, x.dtype) + sample) * step, INT64)
        first = moved - ops.cast(sample * step, INT64)
        first = ops.select(ops.eq(counter, outputs - 1), length - taps, first)
        first = checked_index(first, length - taps + 1, "a window of fractional max pooling")
        windows.append(ops.unsqueeze(first, -1) + ops.iota(taps))
    return ops.max_among(x, windows)


def _max_backward(count: int, out: Any, grad: Value, x: Value, *settings: Any) -> Value:
    return ops.put_flat(wide(grad), settings[-1], x.shape, count, "add")


@self_typed(aten.fractional_max_pool3d_backward.default)
def fractional_max_backward(grad: Value, *arguments: Any) -> Value:
    return ops.cast(_max_backward(3, None, grad, *arguments), grad.dtype)


def _unpool(count: int, x: Value, index: Value, size: Shape, *_: Any) -> Value:
    if index.type != TensorType(INT64, x.shape) or x.ndim - count not in (1, 2):
        raise RuntimeError(f"max_unpool{count}d cannot take {x.type} with indices {index.type}")
    if len(size) != count or min(size) < 0 or 0 in x.shape[1:]:
        raise RuntimeError(f"max_unpool{count}d cannot make an output of size {size} from {x.type}")
    index = checked_index(index, math.prod(size), "an index of max_unpool")
    return ops.put_flat(x, index, (*x.shape[:-count], *size), count, "set")


rule(aten.fractional_max_pool2d_backward)(partial(_max_backward, 2))
for _count in (2, 3):
    rule(getattr(aten, f"_adaptive_avg_pool{_count}d_backward"))(partial(_average_backward, _count))
    rule(getattr(aten, f"adaptive_max_pool{_count}d_backward"))(partial(_max_backward, _count))
    self_typed(getattr(aten, f"max_unpool{_count}d").default)(partial(_unpool, _count))
