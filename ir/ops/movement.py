"""Ops that rearrange elements in a way that is known when the graph is built."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from .. import sizes
from ..registry import define, require
from ..traits import KEEPS_AXES, MOVEMENT, VIEW
from ..types import Array, Order, Shape, TensorType
from ..value import Operand, Value, apply, broadcast, constant
from .creation import iota

Region = tuple[tuple[int, int, int], ...]
"""For each axis: the first index, how many elements, and the step between them."""
Padding = tuple[tuple[int, int, int], ...]
"""For each axis: how many elements go before, after, and between neighbours."""


def _infer_reshape(x: TensorType, *, shape: Shape) -> TensorType:
    require(math.prod(shape) == x.size, "the sizes differ")
    return TensorType(x.dtype, shape)


def _infer_transpose(x: TensorType, *, order: Shape) -> TensorType:
    require(sorted(order) == list(range(x.ndim)), "the order is not a permutation of the axes")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in order))


def _infer_broadcast(x: TensorType, *, shape: Shape) -> TensorType:
    require(x.ndim in (0, len(shape)), "the operand is neither 0-d nor of the result's rank")
    require(all(old in (1, new) for old, new in zip(x.shape, shape, strict=False)), "sizes differ")
    return TensorType(x.dtype, shape)


def _infer_slice(x: TensorType, *, region: Region) -> TensorType:
    require(len(region) == x.ndim, "the region has another rank")
    for (start, count, step), size in zip(region, x.shape, strict=True):
        if (start, count, step) not in ((0, size, 1), (0, 0, 1)):
            inside = start >= 0 and step > 0 and count > 0 and start + (count - 1) * step < size
            require(inside, "the region is out of bounds")
    return TensorType(x.dtype, tuple(count for _, count, _ in region))


def _infer_update_slice(x: TensorType, update: TensorType, *, region: Region) -> TensorType:
    require(_infer_slice(x, region=region) == update, "the update does not fit the region")
    return x


def _infer_concat(*parts: TensorType, axis: int) -> TensorType:
    rests = {(part.dtype, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(rests) == 1 and 0 <= axis < parts[0].ndim, "the parts do not line up")
    ((dtype, before, after),) = rests
    return TensorType(dtype, (*before, sum(part.shape[axis] for part in parts), *after))


def _infer_pad(x: TensorType, fill: TensorType, *, padding: Padding) -> TensorType:
    require(fill == TensorType(x.dtype, ()), "the fill is not a 0-d value of that type")
    require(len(padding) == x.ndim and all(n >= 0 for p in padding for n in p), "bad padding")
    return TensorType(x.dtype, _padded_shape(x.shape, padding))


def _padded_shape(shape: Shape, padding: Padding) -> Shape:
    return tuple(
        before + size + max(size - 1, 0) * between + after
        for size, (before, after, between) in zip(shape, padding, strict=True)
    )


def slices_of(region: Region) -> tuple[slice, ...]:
    return tuple(slice(start, start + count * step, step) for start, count, step in region)


def _update_slice(x: Array, update: Array, *, region: Region) -> Array:
    result = np.array(x)
    result[slices_of(region)] = update
    return result


def _pad(x: Array, fill: Array, *, padding: Padding) -> Array:
    region = tuple((p[0], size, p[2] + 1) for size, p in zip(x.shape, padding, strict=True))
    return _update_slice(np.broadcast_to(fill, _padded_shape(x.shape, padding)), x, region=region)


define("reshape", _infer_reshape, lambda x, *, shape: x.reshape(shape), traits=[VIEW])
define("transpose", _infer_transpose, lambda x, *, order: x.transpose(order), traits=[VIEW])
define("broadcast", _infer_broadcast, lambda x, *, shape: np.full(shape, x, x.dtype), traits=[VIEW])
define("slice", _infer_slice, lambda x, *, region: x[slices_of(region)], traits=[VIEW, KEEPS_AXES])
define("update_slice", _infer_update_slice, _update_slice, traits=[MOVEMENT, KEEPS_AXES])
define(
    "concat",
    _infer_concat,
    lambda *parts, axis: np.concatenate(parts, axis),
    traits=[MOVEMENT, KEEPS_AXES],
)
define("pad", _infer_pad, _pad, traits=[MOVEMENT, KEEPS_AXES])
define(
    "reverse", lambda x, *, axes: x, lambda x, *, axes: np.flip(x, axes), traits=[VIEW, KEEPS_AXES]
)


def reshape(x: Value, shape: Iterable[int]) -> Value:
    shape = tuple(shape)
    if x.op == "reshape" and x.shape != shape:
        x = x.operands[0]
    return x if x.shape == shape else apply("reshape", x, shape=shape)


def transpose(x: Value, order: Iterable[int]) -> Value:
    """Axis `i` of the result is axis `order[i]` of `x`."""
    order = tuple(order)
    identity = tuple(range(x.ndim))
    if x.op == "transpose" and order != identity:
        x, order = x.operands[0], tuple(x.attrs["order"][axis] for axis in order)
    return x if order == identity else apply("transpose", x, order=order)


def inverse_order(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def in_order(x: Value, order: Order) -> Value:
    """`x` with its axes as they lie in memory."""
    return x if order is None else transpose(x, order)


def from_order(x: Value, order: Order) -> Value:
    """Undoes `in_order`."""
    return x if order is None else transpose(x, inverse_order(order))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return transpose(x, order)


def flatten(x: Value) -> Value:
    return reshape(x, (x.size,))


def unsqueeze(x: Value, axis: int) -> Value:
    axis %= x.ndim + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def along(vector: Value, axis: int, ndim: int) -> Value:
    """A vector laid along one of `ndim` axes, ready to broadcast."""
    return reshape(vector, (vector.size if i == axis % ndim else 1 for i in range(ndim)))


def positions(shape: Shape, axis: int) -> Value:
    """Each element's own index along `axis`."""
    return broadcast(along(iota(shape[axis]), axis, len(shape)), shape)


def whole_region(shape: Shape) -> Region:
    return tuple((0, size, 1) for size in shape)


def _canonical(region: Iterable[tuple[int, int, int]]) -> Region:
    return tuple(
        (0 if count == 0 else start, count, 1 if count in (0, 1) else step)
        for start, count, step in region
    )


def slice_region(x: Value, region: Iterable[tuple[int, int, int]]) -> Value:
    region = _canonical(region)
    return x if region == whole_region(x.shape) else apply("slice", x, region=region)


def narrow(x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
    region = list(whole_region(x.shape))
    region[axis] = (start, count, step)
    return slice_region(x, region)


def slice_at(x: Value, axis: int, index: int) -> Value:
    """The elements at `index` along `axis`, without that axis."""
    return reshape(narrow(x, axis, index, 1), (*x.shape[:axis], *x.shape[axis:][1:]))


def update_slice(x: Value, update: Value, region: Iterable[tuple[int, int, int]]) -> Value:
    region = _canonical(region)
    if region == whole_region(x.shape):
        return update
    return apply("update_slice", x, update, region=region)


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    return parts[0] if len(parts) == 1 else apply("concat", *parts, axis=axis % parts[0].ndim)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def pad(x: Value, padding: Iterable[tuple[int, int, int]], fill: Operand = 0) -> Value:
    """A negative amount before or after crops."""
    padding = tuple(padding)
    grown = tuple(
        (sizes.maximum(before, 0), sizes.maximum(after, 0), between)
        for before, after, between in padding
    )
    if any(amounts != (0, 0, 0) for amounts in grown):
        value = fill if isinstance(fill, Value) else constant(fill, x.dtype)
        x = apply("pad", x, value, padding=grown)
    kept = (
        (sizes.maximum(-before, 0), size + sizes.minimum(before, 0) + sizes.minimum(after, 0), 1)
        for size, (before, after, _) in zip(x.shape, padding, strict=True)
    )
    return slice_region(x, kept)


def pad_axis(x: Value, axis: int, before: int, after: int, fill: Operand = 0) -> Value:
    padding = [(0, 0, 0)] * x.ndim
    padding[axis] = (before, after, 0)
    return pad(x, padding, fill)


def reverse(x: Value, axes: Iterable[int]) -> Value:
    axes = tuple(sorted(axis % x.ndim for axis in axes if x.shape[axis] not in (0, 1)))
    return apply("reverse", x, axes=axes) if axes else x
