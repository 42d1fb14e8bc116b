"""Max and average pooling."""

from __future__ import annotations

from functools import partial
from typing import Any

from ...ir import ops
from ...ir.sizes import maximum
from ...ir.types import Shape, TensorType
from ...ir.value import Value
from .operands import per_axis, wide
from .table import aten, rule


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
    return ops.max_pool_grad(wide(grad), settings[-1], x.shape, window)


def _averaging(
    count: int, x: Value, pooled: Shape, *settings: Any
) -> tuple[ops.Window, Value | int]:
    """The window, and what each window's sum is divided by."""
    size, stride, padding, _, counts_padding, divisor = settings
    window = _window(count, x.shape, pooled, size, stride, padding, [1])
    if divisor is not None:
        return window, divisor
    counts = ops.constant(1, wide(x).dtype)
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
    return ops.sum_pool(wide(x), window) / divisor


def _avg_pool_backward(count: int, out: TensorType, grad: Value, x: Value, *settings: Any) -> Value:
    window, divisor = _averaging(count, x, grad.shape, *settings)
    return ops.sum_pool_grad(wide(grad) / divisor, x.shape, window)


for _count in (2, 3):
    rule(getattr(aten, f"max_pool{_count}d_with_indices"))(partial(_max_pool, _count))
    rule(getattr(aten, f"max_pool{_count}d_with_indices_backward"))(
        partial(_max_pool_backward, _count)
    )
    rule(getattr(aten, f"avg_pool{_count}d"))(partial(_avg_pool, _count))
    rule(getattr(aten, f"avg_pool{_count}d_backward"))(partial(_avg_pool_backward, _count))
