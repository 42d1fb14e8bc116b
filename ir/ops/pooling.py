"""Pooling over the last axes and its gradients, as composites."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ..registry import define
from ..types import INT64, Shape, TensorType, extremes
from ..value import Value, apply, broadcast, results
from .creation import full, iota
from .elementwise import add, eq, is_nan, maximum, minimum, select
from .indexing import gather, put_along, take_along
from .movement import pad_axis, reshape, transpose, unsqueeze
from .reduction import reduce, reduce_sum
from .window import Window

# A larger window is not expanded tap by tap, since the graph would grow with it.
_MAX_LISTED_TAPS = 27


def _is_large(window: Window) -> bool:
    return math.prod(window.size) > _MAX_LISTED_TAPS


def _first_axis(x: Value | TensorType, window: Window) -> int:
    return x.ndim - len(window.size)


def _infer_pool(x: TensorType, *, window: Window) -> TensorType:
    first = _first_axis(x, window)
    return TensorType(x.dtype, (*x.shape[:first], *window.output_shape(x.shape[first:])))


def _infer_max_pool(x: TensorType, *, window: Window) -> list[TensorType]:
    pooled = _infer_pool(x, window=window)
    return [pooled, TensorType(INT64, pooled.shape)]


def _infer_gradient(grad: TensorType, *_: TensorType, shape: Shape, window: Window) -> TensorType:
    return TensorType(grad.dtype, shape)


def _tap_positions(spatial: Shape, window: Window) -> list[Value]:
    """For each tap, the flat position that it covers in every window, or -1 in the padding."""
    return window.taps(reshape(iota(math.prod(spatial)), spatial), 0, fill=-1)


def _covered(length: int, count: int, window: Window, axis: int) -> Value:
    """[windows, taps] indices along one axis. A tap in the padding repeats a tap inside."""
    size, gap = window.size[axis], window.dilation[axis]
    start = unsqueeze(iota(count) * window.stride[axis] - window.padding[axis][0], 1)
    lowest, highest = (maximum(-start, 0) + (gap - 1)) / gap, (length - 1 - start) / gap
    return start + maximum(minimum(iota(size), highest), lowest) * gap


def _max_pool(x: Value, *, window: Window) -> tuple[Value, Value]:
    first = _first_axis(x, window)
    if _is_large(window):
        sizes = enumerate(zip(x.shape[first:], window.output_shape(x.shape[first:]), strict=True))
        return max_among(x, [_covered(*entry, window, axis) for axis, entry in sizes])
    taps = window.taps(x, first, fill=extremes(x.dtype)[0])
    places = _tap_positions(x.shape[first:], window)
    best, index = taps[0], broadcast(places[0], taps[0].shape)
    for tap, place in zip(taps[1:], places[1:], strict=True):
        better = (tap > best) | is_nan(tap)
        best, index = select(better, tap, best), select(better | (index < 0), place, index)
    return best, index


def _max_pool_grad(grad: Value, index: Value, *, shape: Shape, window: Window) -> Value:
    if _is_large(window):
        return put_flat(grad, index, shape, len(window.size), "add")
    first = _first_axis(grad, window)
    taps = [select(eq(index, place), grad, 0) for place in _tap_positions(shape[first:], window)]
    return window.spread(taps, first, shape[first:])


def _is_tiled(window: Window, axis: int, count: int) -> bool:
    """Whether `count` windows lie side by side along `axis`."""
    return window.dilation[axis] == 1 and (count == 1 or window.stride[axis] == window.size[axis])


def _sum_pool(x: Value, *, window: Window) -> Value:
    first = _first_axis(x, window)
    if not _is_large(window):
        return functools.reduce(add, window.taps(x, first))
    for axis, count in enumerate(window.output_shape(x.shape[first:])):
        at, size, before = first + axis, window.size[axis], window.padding[axis][0]
        if _is_tiled(window, axis, count):
            x = pad_axis(x, at, before, count * size - before - x.shape[at])
            x = reduce_sum(reshape(x, (*x.shape[:at], count, size, *x.shape[at + 1 :])), [at + 1])
        else:
            x = functools.reduce(add, window.along(axis).taps(x, first))
    return x


def _sum_pool_grad(grad: Value, *, shape: Shape, window: Window) -> Value:
    first = _first_axis(grad, window)
    if not _is_large(window):
        return window.spread([grad] * math.prod(window.size), first, shape[first:])
    for axis, count in enumerate(grad.shape[first:]):
        at, size, before = first + axis, window.size[axis], window.padding[axis][0]
        outer, inner = grad.shape[:at], grad.shape[at + 1 :]
        if _is_tiled(window, axis, count):
            grad = broadcast(unsqueeze(grad, at + 1), (*outer, count, size, *inner))
            grad = reshape(grad, (*outer, count * size, *inner))
            grad = pad_axis(grad, at, -before, shape[at] + before - count * size)
        else:
            spatial = (*outer[first:], shape[at], *inner)
            grad = window.along(axis).spread([grad] * size, first, spatial)
    return grad


define("max_pool", _infer_max_pool, expand=_max_pool)
define("max_pool_grad", _infer_gradient, expand=_max_pool_grad)
define("sum_pool", _infer_pool, expand=_sum_pool)
define("sum_pool_grad", _infer_gradient, expand=_sum_pool_grad)


def max_pool(x: Value, window: Window) -> tuple[Value, ...]:
    """Each window's maximum, and its flat position among the pooled axes."""
    return results(apply("max_pool", x, window=window))


def max_pool_grad(grad: Value, index: Value, shape: Shape, window: Window) -> Value:
    return apply("max_pool_grad", grad, index, shape=shape, window=window)


def sum_pool(x: Value, window: Window) -> Value:
    return apply("sum_pool", x, window=window)


def sum_pool_grad(grad: Value, shape: Shape, window: Window) -> Value:
    return apply("sum_pool_grad", grad, shape=shape, window=window)


def max_among(x: Value, windows: Sequence[Value]) -> tuple[Value, Value]:
    """`max_pool` over listed windows: for each of the last axes, indices as [..., windows, taps].

    The position is that of the last NaN, or else of the first maximum.
    """
    count = len(windows)
    planes, spatial = x.shape[:-count], x.shape[-count:]
    terms = []
    for axis, index in enumerate(windows):
        shape = [1] * (2 * count)
        shape[axis], shape[count + axis] = index.shape[-2:]
        terms.append(reshape(index, (*index.shape[:-2], *shape)) * math.prod(spatial[axis + 1 :]))
    places = functools.reduce(add, terms)
    pooled, taps = places.shape[-2 * count : -count], math.prod(places.shape[-count:])
    flat, total = reshape(x, (*planes, math.prod(spatial))), math.prod(pooled) * taps
    if places.ndim == 2 * count:
        values = gather(flat, [reshape(places, (total,))], [len(planes)])
        values = transpose(values, (*range(1, values.ndim), 0))
    else:
        values = take_along(flat, reshape(places, (*planes, total)), -1)
    values = reshape(values, (*planes, *pooled, taps))
    places = reshape(places, (*places.shape[:-count], taps))
    best = reduce("max", values, [-1], keep=True)
    first = reduce("min", select(eq(values, best), places, math.prod(spatial)), [-1])
    last_nan = reduce("max", select(is_nan(values), places, -1), [-1])
    return reshape(best, first.shape), select(last_nan < 0, first, last_nan)


def put_flat(values: Value, index: Value, shape: Shape, count: int, combine: str) -> Value:
    """Zeros of `shape`, with `values` at flat positions among the last `count` axes."""
    target = full((*shape[:-count], math.prod(shape[-count:])), 0, values.dtype)
    flat = (*shape[:-count], math.prod(values.shape[-count:]))
    filled = put_along(target, reshape(values, flat), reshape(index, flat), -1, combine)
    return reshape(filled, shape)
