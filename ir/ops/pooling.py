"""Pooling over the last axes and its gradients, as composites."""

from __future__ import annotations

import math
from functools import reduce

from ..registry import define
from ..types import INT64, Shape, TensorType, extremes
from ..value import Value, apply, broadcast, results
from .creation import iota
from .elementwise import add, eq, is_nan, select
from .movement import reshape
from .window import Window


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


def _max_pool(x: Value, *, window: Window) -> tuple[Value, Value]:
    first = _first_axis(x, window)
    taps = window.taps(x, first, fill=extremes(x.dtype)[0])
    places = _tap_positions(x.shape[first:], window)
    best, index = taps[0], broadcast(places[0], taps[0].shape)
    for tap, place in zip(taps[1:], places[1:], strict=True):
        better = (tap > best) | is_nan(tap)
        best, index = select(better, tap, best), select(better | (index < 0), place, index)
    return best, index


def _max_pool_grad(grad: Value, index: Value, *, shape: Shape, window: Window) -> Value:
    first = _first_axis(grad, window)
    taps = [select(eq(index, place), grad, 0) for place in _tap_positions(shape[first:], window)]
    return window.spread(taps, first, shape[first:])


def _sum_pool(x: Value, *, window: Window) -> Value:
    return reduce(add, window.taps(x, _first_axis(x, window)))


def _sum_pool_grad(grad: Value, *, shape: Shape, window: Window) -> Value:
    first = _first_axis(grad, window)
    return window.spread([grad] * math.prod(window.size), first, shape[first:])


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
