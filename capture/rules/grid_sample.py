"""`F.grid_sample` in two and three dimensions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ...ir import ops
from ...ir.types import INT64, TensorType
from ...ir.value import Value
from .table import aten, equivalent, rule

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
_A = -0.75
"""The free parameter of the cubic kernel."""


class _Tap(NamedTuple):
    """One neighbour of each grid point along one axis."""

    place: Value
    inside: Value
    weight: Value
    slope: Value
    """The derivative of the weight with respect to the grid's coordinate."""


def _folded(at: Value, size: int, padding: int, aligned: bool) -> tuple[Value, Value]:
    """A position brought inside the image as `padding` says, and the derivative of that."""
    slope = ops.full_like(at, 1)
    if padding == ZEROS:
        return at, slope
    if padding == REFLECTION:
        low, span = (0, size - 1) if aligned else (-0.5, size)
        if span == 0:
            return ops.full_like(at, 0), ops.full_like(at, 0)
        extra = ops.rem(ops.absolute(at - low), 2 * span)
        slope = ops.select(ops.ne(at < low, extra > span), -slope, slope)
        at = ops.minimum(extra, 2 * span - extra) + low
    clipped = ops.select(at > 0, ops.minimum(at, size - 1), 0)
    return clipped, ops.select((at > 0) & (at < size - 1), slope, 0)


def _cubic_weights(t: Value) -> Iterator[tuple[Value, Value]]:
    """Each neighbour's weight, and the derivative of that with respect to `t`."""
    for offset, x in enumerate((t + 1, t, 1 - t, 2 - t), -1):
        if offset in (0, 1):
            weight = ((_A + 2) * x - (_A + 3)) * x * x + 1
            slope = (3 * (_A + 2) * x - 2 * (_A + 3)) * x
        else:
            weight, slope = _A * (((x - 5) * x + 8) * x - 4), _A * ((3 * x - 10) * x + 8)
        yield weight, (1 if offset <= 0 else -1) * slope


def _taps(coordinate: Value, size: int, mode: int, padding: int, aligned: bool) -> list[_Tap]:
    def tap(at: Value, weight: Value, slope: Value) -> _Tap:
        inside = (at >= 0) & (at < size)
        return _Tap(ops.cast(ops.select(inside, at, 0), INT64), inside, weight, slope * scale)

    scale = (size - 1) / 2 if aligned else size / 2
    at = (coordinate + 1) * scale - (0 if aligned else 0.5)
    if mode == CUBIC:
        first = ops.floor(at)
        return [
            tap(_folded(first + offset, size, padding, aligned)[0], *weights)
            for offset, weights in enumerate(_cubic_weights(at - first), -1)
        ]
    at, slope = _folded(at, size, padding, aligned)
    if mode == NEAREST:
        return [tap(ops.round_even(at), ops.full_like(at, 1), ops.full_like(at, 0))]
    first = ops.floor(at)
    return [tap(first, 1 - (at - first), -slope), tap(first + 1, at - first, slope)]


def _corners(x: Value, grid: Value, *settings: Any) -> Iterator[tuple[_Tap, ...]]:
    """Each combination of one tap per axis. A grid point lists its coordinates last axis first."""
    if x.dtype != grid.dtype:
        raise RuntimeError(f"grid_sample needs one dtype, but got {x.dtype} and {grid.dtype}")
    along = [
        _taps(ops.slice_at(ops.widen(grid), -1, i), size, *settings[:3])
        for i, size in enumerate(x.shape[:1:-1])
    ]
    return itertools.product(*along[::-1])


def _address(corner: tuple[_Tap, ...]) -> tuple[list[Value], list[int]]:
    indices = [ops.positions(corner[0].place.shape, 0), *(tap.place for tap in corner)]
    return indices, [0, *range(2, len(corner) + 2)]


def _if_inside(corner: tuple[_Tap, ...], values: Value) -> Value:
    inside = functools.reduce(ops.bitwise_and, (tap.inside for tap in corner))
    return ops.select(ops.unsqueeze(inside, -1), values, 0)


def _read(x: Value, corner: tuple[_Tap, ...]) -> Value:
    """The pixels at one corner, with the channels last, and 0 outside the image."""
    return _if_inside(corner, ops.gather(ops.widen(x), *_address(corner)))


def _product(factors: Iterable[Value]) -> Value:
    return ops.unsqueeze(functools.reduce(ops.mul, factors), -1)


@rule(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(out: TensorType, x: Value, grid: Value, *settings: Any) -> Value:
    terms = (
        _read(x, corner) * _product(tap.weight for tap in corner)
        for corner in _corners(x, grid, *settings)
    )
    return ops.move_axis(functools.reduce(ops.add, terms), -1, 1)


@rule(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(
    out: list[TensorType], grad: Value, x: Value, grid: Value, *settings: Any
) -> tuple[Value, Value]:
    grad = ops.move_axis(ops.widen(grad), 1, -1)
    x_grad, grid_grad = ops.full_like(ops.widen(x), 0), ops.full_like(ops.widen(grid), 0)
    for corner in _corners(x, grid, *settings):
        share = _if_inside(corner, grad * _product(tap.weight for tap in corner))
        x_grad = ops.scatter(x_grad, share, *_address(corner), "add")
        slopes = [
            _product(tap.slope if tap is moved else tap.weight for tap in corner)
            for moved in reversed(corner)
        ]
        if settings[0] != NEAREST:
            pull = ops.reduce_sum(grad * _read(x, corner), [-1], keep=True)
            grid_grad = grid_grad + pull * ops.concat(slopes, -1)
    return x_grad, grid_grad


@equivalent(aten.cudnn_grid_sampler)
def cudnn_grid_sampler(x: Tensor, grid: Tensor) -> Tensor:
    return aten.grid_sampler_2d(x, grid, *_CUDNN_SETTINGS)


@equivalent(aten.cudnn_grid_sampler_backward)
def cudnn_grid_sampler_backward(x: Tensor, grid: Tensor, grad: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(grad, x, grid, *_CUDNN_SETTINGS, [True, True])


_CUDNN_SETTINGS = 0, 0, True
"""Bilinear, zeros outside the image, and aligned corners: all that cuDNN's kernel does."""
