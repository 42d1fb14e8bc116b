"""Ops that address elements by computed indices.

An index out of range is clamped, so these ops are total. Raising is the job of a graph's checks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..registry import define, require
from ..traits import MOVEMENT
from ..types import BOOL, INT64, Array, Shape, TensorType
from ..value import Value, apply, broadcast, common_shape
from .movement import positions

_COMBINERS: dict[str, Callable[..., Any]] = {
    "set": lambda target, index, updates: target.__setitem__(index, updates),
    "add": np.add.at,
    "mul": np.multiply.at,
    "min": np.minimum.at,
    "max": np.maximum.at,
}


def _infer_gather(x: TensorType, *indices: TensorType, axes: Shape) -> TensorType:
    require(len(set(axes)) == len(indices) > 0, "each index needs an axis of its own")
    require(all(0 <= axis < x.ndim for axis in axes), "no such axis")
    require(set(indices) == {TensorType(INT64, indices[0].shape)}, "indices are not alike int64")
    rest = (size for axis, size in enumerate(x.shape) if axis not in axes)
    return TensorType(x.dtype, (*indices[0].shape, *rest))


def _infer_scatter(
    x: TensorType, updates: TensorType, *indices: TensorType, axes: Shape, combine: str
) -> TensorType:
    require(combine in _COMBINERS, "no such way to combine")
    require(_infer_gather(x, *indices, axes=axes) == updates, "the updates do not fit the indices")
    return x


def _addressed(x: Array, indices: Sequence[Array], axes: Shape) -> tuple[Array, tuple[Array, ...]]:
    view = np.moveaxis(x, axes, range(len(axes)))
    return view, tuple(np.clip(i, 0, n - 1) for i, n in zip(indices, view.shape, strict=False))


def _gather(x: Array, *indices: Array, axes: Shape) -> Array:
    view, index = _addressed(x, indices, axes)
    if x.size == 0:
        return np.zeros(indices[0].shape + view.shape[len(axes) :], x.dtype)
    return view[index]


def _scatter(x: Array, updates: Array, *indices: Array, axes: Shape, combine: str) -> Array:
    result = np.array(x)
    if x.size:
        _COMBINERS[combine](*_addressed(result, indices, axes), updates)
    return result


def _in_range(index: Array, *, low: int, high: int) -> np.bool_:
    return np.bool_(index.size == 0 or (low <= index.min() and index.max() < high))


define("gather", _infer_gather, _gather, traits=[MOVEMENT])
define("scatter", _infer_scatter, _scatter, flops=lambda result, x, updates, *_, **__: updates.size)
define("in_range", lambda index, *, low, high: TensorType(BOOL, ()), _in_range)


def _aligned(indices: Sequence[Value]) -> list[Value]:
    shape = common_shape([index.shape for index in indices])
    return [broadcast(index, shape) for index in indices]


def gather(x: Value, indices: Sequence[Value], axes: Sequence[int]) -> Value:
    """Picks along `axes`. The result has the indices' shape, followed by the other axes of `x`."""
    return apply("gather", x, *_aligned(indices), axes=tuple(axes))


def scatter(
    x: Value, updates: Value, indices: Sequence[Value], axes: Sequence[int], combine: str = "set"
) -> Value:
    """The inverse of `gather`. Which of several updates to one place is "set" is unspecified."""
    indices = _aligned(indices)
    shape = _infer_gather(x.type, *(index.type for index in indices), axes=tuple(axes)).shape
    updates = broadcast(updates, shape)
    return apply("scatter", x, updates, *indices, axes=tuple(axes), combine=combine)


def _indices_along(index: Value, axis: int) -> list[Value]:
    axis %= index.ndim
    return [index if i == axis else positions(index.shape, i) for i in range(index.ndim)]


def take_along(x: Value, index: Value, axis: int) -> Value:
    return gather(x, _indices_along(index, axis), range(x.ndim))


def put_along(x: Value, updates: Value, index: Value, axis: int, combine: str = "set") -> Value:
    return scatter(x, updates, _indices_along(index, axis), range(x.ndim), combine)


def in_range(index: Value, low: int, high: int) -> Value:
    """Whether `low <= index < high` for all elements."""
    return apply("in_range", index, low=low, high=high)
