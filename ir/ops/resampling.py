"""Interpolation in every mode and adaptive pooling, one axis at a time.

Source positions are worked out in the float type that eager uses for them, since its rounding
decides which element is the nearest.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..registry import define, require
from ..sizes import names_in
from ..traits import DEFERRED
from ..types import FLOAT32, FLOAT64, INT32, INT64, UINT8, Array, DType, Shape, TensorType
from ..value import Value, apply
from .elementwise import widen

# Up to this many, taps are added one by one, which fuses into a single loop.
_MAX_UNROLLED = 4


class Taps(NamedTuple):
    """A linear map along one axis, in which each output mixes a few inputs.

    Each field is [outputs, taps]. A source of -1 marks a tap that is not there.
    """

    source: Array
    weight: Array | None = None

    def transposed(self, inputs: int) -> Taps:
        """The adjoint map, as taps again, so that a gradient needs no scatter."""
        rows, columns = np.nonzero(self.source >= 0)
        order = np.argsort(self.source[rows, columns], kind="stable")
        rows, columns = rows[order], columns[order]
        sources = self.source[rows, columns]
        slots = np.arange(len(sources)) - np.searchsorted(sources, sources)
        index = np.full((inputs, slots.max(initial=0) + 1), -1)
        index[sources, slots] = rows
        if self.weight is None:
            return Taps(index)
        weight = np.zeros(index.shape)
        weight[sources, slots] = self.weight[rows, columns]
        return Taps(index, weight)

    def apply(self, x: Value, axis: int) -> Value:
        """Maps `x` along `axis`, which must be negative: it counts from the end."""
        outputs, count = self.source.shape
        before, after = x.shape[:axis], x.shape[x.ndim + axis + 1 :]
        if count > _MAX_UNROLLED or np.array_equal(self.source.ravel(), np.arange(x.shape[axis])):
            total = self._terms(x, axis, slice(None))
            total = ops.reduce_sum(total, [axis]) if count > 1 else total
        else:
            terms = (self._terms(x, axis, slice(tap, tap + 1)) for tap in range(count))
            total = reduce(ops.add, terms)
        return ops.reshape(total, (*before, outputs, *after))

    def _terms(self, x: Value, axis: int, chosen: slice) -> Value:
        index = self.source[:, chosen]
        shape = (*index.shape, *[1] * (-axis - 1))
        terms = _take(x, np.maximum(index, 0).ravel(), axis)
        terms = ops.reshape(terms, (*x.shape[:axis], *index.shape, *x.shape[x.ndim + axis + 1 :]))
        if self.weight is not None:
            terms = terms * ops.constant(self.weight[:, chosen].reshape(shape), x.dtype)
        if (index < 0).any():  # A weight of 0 would let a NaN through.
            terms = ops.select(ops.constant(index.reshape(shape) >= 0), terms, 0)
        return terms


def _take(x: Value, index: Array, axis: int) -> Value:
    """Picks `index` along `axis`. The caller must reshape the result: it may have an axis more."""
    size = x.shape[axis]
    repeats = len(index) // max(size, 1)
    if np.array_equal(index, np.arange(size).repeat(repeats)):
        shape = list(ops.unsqueeze(x, axis).shape)
        shape[axis] = repeats
        return ops.broadcast(ops.unsqueeze(x, axis), shape)
    return ops.move_axis(ops.gather(x, [ops.constant(index, INT64)], [x.ndim + axis]), 0, axis)


class _Axis(NamedTuple):
    inputs: int
    outputs: int
    factor: float | None
    aligned: bool
    dtype: DType

    @property
    def step(self) -> Any:
        """How far apart two neighbouring outputs lie in the input."""
        real = self.dtype.type
        if self.aligned:
            return real(self.inputs - 1) / real(max(self.outputs - 1, 1)) * (self.outputs > 1)
        return real(1 / self.factor) if self.factor else real(self.inputs) / real(self.outputs)

    @property
    def counter(self) -> Array:
        return np.arange(self.outputs, dtype=self.dtype)[:, None]

    @property
    def centres(self) -> Array:
        if self.aligned:
            return self.step * self.counter
        # Rounded once, as by the fused multiply-add in eager's kernels.
        return (float(self.step) * (self.counter.astype(FLOAT64) + 0.5) - 0.5).astype(self.dtype)

    def clamped(self, index: Array) -> Array:
        return np.clip(index, 0, self.inputs - 1).astype(np.int64)


def _nearest(axis: _Axis, offset: float = 0) -> Taps:
    return Taps(axis.clamped(np.floor(((axis.counter + offset) * axis.step).astype(FLOAT32))))


def _nearest_exact(axis: _Axis) -> Taps:
    return _nearest(axis, 0.5)


def _linear(axis: _Axis) -> Taps:
    if axis.inputs == axis.outputs:
        return Taps(axis.clamped(axis.counter))
    centres = np.maximum(axis.centres, 0)
    first = axis.clamped(np.floor(centres))
    fraction = np.clip(centres - first, 0, 1)
    return Taps(axis.clamped(first + np.arange(2)), np.hstack([1 - fraction, fraction]))


def _cubic_filter(distance: Array, a: float) -> Array:
    """Keys' cubic convolution kernel."""
    x = np.abs(distance)
    far = np.where(x < 2, a * (((x - 5) * x + 8) * x - 4), 0)
    return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, far)


def _cubic(axis: _Axis) -> Taps:
    first, offsets = np.minimum(np.floor(axis.centres), axis.inputs - 1), np.arange(-1, 3)
    fraction = np.clip(axis.centres - first, 0, 1)
    return Taps(axis.clamped(first + offsets), _cubic_filter(offsets - fraction, -0.75))


def _antialiased(radius: int, weigh: Callable[[Array], Array], axis: _Axis) -> Taps:
    """When shrinking, the filter is stretched to cover all the inputs."""
    stretch = max(axis.step, 1)
    centres, reach = axis.step * (axis.counter + 0.5), radius * stretch
    first = np.maximum((centres - reach + 0.5).astype(np.int64), 0)
    end = np.minimum((centres + reach + 0.5).astype(np.int64), axis.inputs)
    index = first + np.arange(max((end - first).max(), 1))
    weight = np.where(index < end, weigh((index - centres + 0.5) / stretch), 0)
    total = weight.sum(1, keepdims=True)
    return Taps(np.where(index < end, index, -1), weight / np.where(total == 0, 1, total))


Mode = Callable[[_Axis], Taps]
MODES: dict[str, Mode] = {
    **{f"upsample_nearest{count}d": _nearest for count in (1, 2, 3)},
    **{f"_upsample_nearest_exact{count}d": _nearest_exact for count in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _linear),
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": partial(_antialiased, 1, lambda x: np.maximum(1 - np.abs(x), 0)),
    "_upsample_bicubic2d_aa": partial(_antialiased, 2, lambda x: _cubic_filter(x, -0.5)),
    "_upsample_lanczos2d_aa": partial(
        _antialiased, 3, lambda x: np.where(np.abs(x) < 3, np.sinc(x) * np.sinc(x / 3), 0)
    ),
}


def _axes(mode: Mode, x: TensorType, outputs: Shape, options: tuple[Any, ...]) -> list[_Axis]:
    """The spatial axes, from the last to the first."""
    picks = mode in (_nearest, _nearest_exact)
    aligned, factors = (False, options) if picks else (options[0], options[1:])
    dtype = FLOAT64 if x.dtype == FLOAT64 or (x.dtype == UINT8 and not picks) else FLOAT32
    sizes = zip(x.shape[2:], outputs[2:], factors, strict=True)
    return [_Axis(*entry, aligned, dtype) for entry in sizes][::-1]


def _shortcut(axis: _Axis) -> _Axis:
    """Some of eager's nearest kernels ignore the factor if the size stays or doubles."""
    plain = axis.outputs in (axis.inputs, 2 * axis.inputs)
    return axis._replace(factor=None if plain else axis.factor, dtype=FLOAT32)


def kept_factor(inputs: int, outputs: int, factor: float | None) -> float | None:
    return _shortcut(_Axis(inputs, outputs, factor, False, FLOAT32)).factor


def _fixed_point(taps: Taps, x: Value, axis: int) -> Value:
    """Eager resizes bytes with 16-bit weights, and rounds after each axis."""
    assert taps.weight is not None
    # Taps that were clamped to one element of the border are rounded together.
    same = taps.source[:, :, None] == taps.source[:, None, :]
    is_first = same.argmax(2) == np.arange(same.shape[1])
    weight = np.where(is_first, (same * taps.weight[:, None, :]).sum(2), 0)
    bits = next((n for n in range(22) if weight.max() * 2 ** (n + 1) + 0.5 >= 2**15), 22)
    rounded = np.trunc(weight * 2**bits + np.copysign(0.5, weight))
    total = Taps(taps.source, rounded).apply(ops.cast(x, INT32), axis) + (1 << bits >> 1)
    return ops.minimum(ops.maximum(ops.shift_right(total, bits), 0), 255)


def _deferred(build: Callable[..., Value], dtype: DType | None = None) -> Callable[..., Value]:
    """Makes `build` wait, as an op of its name, until named sizes are bound: NumPy needs them.

    The result has the attribute `shape`, and `dtype` or else the operand's type.
    """
    name = build.__name__

    def infer(x: TensorType, *, shape: Shape, **_: Any) -> TensorType:
        return TensorType(x.dtype if dtype is None else dtype, shape)

    def expand(x: Value, **attrs: Any) -> Value:
        built = build(x, **attrs)
        require(built.type == infer(x.type, **attrs), f"{name} has another type once bound")
        return built

    def now_or_later(x: Value, **attrs: Any) -> Value:
        is_named = names_in((x.shape, *attrs.values()))
        return apply(name, x, **attrs) if is_named else build(x, **attrs)

    define(name, infer, expand=expand, traits=[DEFERRED])
    return now_or_later


@_deferred
def interpolate(x: Value, *, shape: Shape, kernel: str, options: tuple[Any, ...]) -> Value:
    """`kernel` is one of `MODES`, and `options` are that PyTorch kernel's, after its size."""
    mode, dtype = MODES[kernel], x.dtype
    axes, is_bytes = _axes(mode, x.type, shape, options), dtype == UINT8
    if mode is _nearest and x.ndim == 4 and sum(shape[2:]) <= 128:
        axes = list(map(_shortcut, axes))
    for position, axis in enumerate(axes, 1):
        taps = mode(axis)
        if taps.weight is None or not (is_bytes or kernel.endswith("_aa")):
            x = taps.apply(widen(x), -position)
        elif axis.inputs != axis.outputs:
            x = _fixed_point(taps, x, -position) if is_bytes else taps.apply(widen(x), -position)
    return ops.cast(x, dtype)


@_deferred
def interpolate_grad(grad: Value, *, shape: Shape, kernel: str, options: tuple[Any, ...]) -> Value:
    mode, dtype = MODES[kernel], grad.dtype
    axes = _axes(mode, TensorType(dtype, shape), grad.shape, options)
    if mode is _cubic and grad.shape == shape:
        return grad
    for position, axis in enumerate(map(_shortcut, axes) if mode is _nearest else axes, 1):
        grad = mode(axis).transposed(axis.inputs).apply(widen(grad), -position)
    return ops.cast(grad, dtype)


def _bounds(inputs: int, outputs: int) -> tuple[Array, Array]:
    """Each adaptive window's indices, run on to the longest one's length, and where it ends."""
    counter = np.arange(outputs)[:, None]
    first, end = counter * inputs // max(outputs, 1), -(-(counter + 1) * inputs // max(outputs, 1))
    return first + np.arange((end - first).max(initial=1)), end


def _averages(inputs: int, outputs: int) -> Taps:
    index, end = _bounds(inputs, outputs)
    inside = index < end
    return Taps(np.where(inside, index, -1), inside / inside.sum(1, keepdims=True))


@_deferred
def adaptive_average(x: Value, *, shape: Shape, count: int) -> Value:
    """Over the last `count` axes."""
    result = x
    for axis in range(-count, 0):
        result = _averages(x.shape[axis], shape[axis]).apply(widen(result), axis)
    return ops.cast(result, x.dtype)


@_deferred
def adaptive_average_grad(grad: Value, *, shape: Shape, count: int) -> Value:
    result = grad
    for axis in range(-count, 0):
        taps = _averages(shape[axis], grad.shape[axis]).transposed(shape[axis])
        result = taps.apply(widen(result), axis)
    return ops.cast(result, grad.dtype)


def _adaptive_max(x: Value, shape: Shape, count: int) -> tuple[Value, Value]:
    bounds = (_bounds(x.shape[axis], shape[axis]) for axis in range(-count, 0))
    return ops.max_among(x, [ops.constant(np.minimum(i, end - 1), INT64) for i, end in bounds])


@_deferred
def adaptive_max(x: Value, *, shape: Shape, count: int) -> Value:
    return _adaptive_max(x, shape, count)[0]


@partial(_deferred, dtype=INT64)
def adaptive_max_index(x: Value, *, shape: Shape, count: int) -> Value:
    return _adaptive_max(x, shape, count)[1]
