"""Max and average pooling, over regular, adaptive or fractional windows, and unpooling."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ...ir import ops
from ...ir.ops import resampling
from ...ir.sizes import maximum
from ...ir.types import INT64, Shape, TensorType
from ...ir.value import Value
from .operands import checked_index, per_axis
from .table import aten, rule, self_typed


def _window(
    count: int,
    shape: Shape,
    pooled: Shape,
    size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> ops.Window:
    """Pads the far side by as much as the pooled shape needs, which covers `ceil_mode`."""
    sizes, strides, before, gaps = (
        per_axis(x, count) for x in (size, stride or size, padding, dilation)
    )
    settings = zip(shape[-count:], pooled[-count:], sizes, strides, before, gaps, strict=True)
    both_sides = tuple(
        (low, maximum((windows - 1) * step + gap * (taps - 1) + 1 - length - low, 0))
        for length, windows, taps, step, low, gap in settings
    )
    return ops.Window(sizes, strides, both_sides, gaps)


def _max_pool(count: int, out: list[TensorType], x: Value, *settings: Any) -> tuple[Value, ...]:
    return ops.max_pool(x, _window(count, x.shape, out[0].shape, *settings[:4]))


def _max_pool_backward(count: int, out: TensorType, grad: Value, x: Value, *settings: Any) -> Value:
    window = _window(count, x.shape, grad.shape, *settings[:4])
    return ops.max_pool_grad(ops.widen(grad), settings[-1], x.shape, window)


def _averaging(
    count: int, x: Value, pooled: Shape, *settings: Any
) -> tuple[ops.Window, Value | int]:
    """The window, and what each window's sum is divided by."""
    size, stride, padding, _, counts_padding, divisor = settings
    window = _window(count, x.shape, pooled, size, stride, padding, [1])
    if divisor is not None:
        return window, divisor
    counts = ops.constant(1, ops.widen(x).dtype)
    for axis, (taps, step, (low, _), _) in enumerate(zip(*window, strict=True)):
        margin = low if counts_padding else 0
        first = ops.iota(pooled[axis - count]) * step - low
        covered = ops.minimum(first + taps, x.shape[axis - count] + margin) - ops.maximum(
            first, -margin
        )
        counts = counts * ops.along(ops.cast(covered, counts.dtype), axis, count)
    return window, counts


def _avg_pool(count: int, out: TensorType, x: Value, *settings: Any) -> Value:
    window, divisor = _averaging(count, x, out.shape, *settings)
    return ops.sum_pool(ops.widen(x), window) / divisor


def _avg_pool_backward(count: int, out: TensorType, grad: Value, x: Value, *settings: Any) -> Value:
    window, divisor = _averaging(count, x, grad.shape, *settings)
    return ops.sum_pool_grad(ops.widen(grad) / divisor, x.shape, window)


@rule(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg(out: TensorType, x: Value, size: list[int]) -> Value:
    return resampling.adaptive_average(x, shape=out.shape, count=len(size))


def _adaptive_avg_backward(count: int, out: TensorType, grad: Value, x: Value) -> Value:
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


def _scatter_to_maxima(count: int, out: Any, grad: Value, x: Value, *settings: Any) -> Value:
    return ops.put_flat(ops.widen(grad), settings[-1], x.shape, count, "add")


@self_typed(aten.fractional_max_pool3d_backward.default)
def fractional_max_backward(grad: Value, *arguments: Any) -> Value:
    return ops.cast(_scatter_to_maxima(3, None, grad, *arguments), grad.dtype)


def _unpool(count: int, x: Value, index: Value, size: Shape, *_: Any) -> Value:
    if index.type != TensorType(INT64, x.shape) or x.ndim - count not in (1, 2):
        raise RuntimeError(f"max_unpool{count}d cannot take {x.type} with indices {index.type}")
    if len(size) != count or min(size) < 0 or 0 in x.shape[1:]:
        raise RuntimeError(f"max_unpool{count}d cannot make an output of size {size} from {x.type}")
    index = checked_index(index, math.prod(size), "an index of max_unpool")
    return ops.put_flat(x, index, (*x.shape[:-count], *size), count, "set")


_IN_2D_AND_3D: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_backward,
    "adaptive_max_pool{}d_backward": _scatter_to_maxima,
}
rule(aten.fractional_max_pool2d_backward)(partial(_scatter_to_maxima, 2))
for _count in (2, 3):
    for _name, _build in _IN_2D_AND_3D.items():
        rule(getattr(aten, _name.format(_count)))(partial(_build, _count))
    self_typed(getattr(aten, f"max_unpool{_count}d").default)(partial(_unpool, _count))
