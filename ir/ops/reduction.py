"""Ops that combine or order the elements along an axis. A NaN is greater than any number."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..registry import define, require
from ..types import BOOL, INT64, Array, Shape, TensorType, extremes
from ..value import Value, apply
from .movement import reshape

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _without(x: TensorType, axes: Shape) -> Shape:
    require(all(0 <= axis < x.ndim for axis in axes), "no such axis")
    return tuple(size for axis, size in enumerate(x.shape) if axis not in axes)


def _infer_reduce(x: TensorType, *, kind: str, axes: Shape) -> TensorType:
    require(kind in _UFUNCS, "no such reduction")
    require(x.dtype != BOOL or kind in ("max", "min"), "bools have only max (any) and min (all)")
    return TensorType(x.dtype, _without(x, axes))


def _reduce(x: Array, *, kind: str, axes: Shape) -> Any:
    if kind in ("max", "min"):
        return _UFUNCS[kind].reduce(x, axes, initial=extremes(x.dtype)[kind == "min"])
    # NumPy adds one by one along an outer axis, which loses digits in a narrow float.
    total = _UFUNCS[kind].reduce(x, axes, dtype=np.float64 if x.dtype.kind in "fV" else x.dtype)
    return total.astype(x.dtype)


def _infer_scan(x: TensorType, *, kind: str, axis: int) -> TensorType:
    _infer_reduce(x, kind=kind, axes=(axis,))
    return x


define("reduce", _infer_reduce, _reduce)
define("scan", _infer_scan, lambda x, *, kind, axis: _UFUNCS[kind].accumulate(x, axis, x.dtype))
define(
    "arg_reduce",
    lambda x, *, kind, axis: TensorType(INT64, _without(x, (axis,))),
    lambda x, *, kind, axis: (np.argmax if kind == "max" else np.argmin)(x, axis),
)
define(
    "argsort",
    lambda x, *, axis: TensorType(INT64, x.shape),
    lambda x, *, axis: np.argsort(
        x.astype(np.float32) if x.dtype.kind == "V" else x, axis, "stable"
    ),
)


def reduce(kind: str, x: Value, axes: Iterable[int] | None = None, keep: bool = False) -> Value:
    """Reduces `axes`, or all of them. `keep` leaves them in place with size 1."""
    axes = tuple(range(x.ndim)) if axes is None else tuple(sorted(axis % x.ndim for axis in axes))
    result = apply("reduce", x, kind=kind, axes=axes) if axes else x
    if keep:
        return reshape(result, (1 if axis in axes else size for axis, size in enumerate(x.shape)))
    return result


def reduce_sum(x: Value, axes: Iterable[int] | None = None, keep: bool = False) -> Value:
    return reduce("sum", x, axes, keep)


def mean(x: Value, axes: Iterable[int] | None = None, keep: bool = False) -> Value:
    axes = tuple(range(x.ndim) if axes is None else axes)
    return reduce_sum(x, axes, keep) / math.prod(x.shape[axis] for axis in axes)


def scan(kind: str, x: Value, axis: int) -> Value:
    return apply("scan", x, kind=kind, axis=axis % x.ndim)


def arg_reduce(kind: str, x: Value, axis: int) -> Value:
    """The index of the first NaN, or else of the first "max" or "min"."""
    return apply("arg_reduce", x, kind=kind, axis=axis % x.ndim)


def argsort(x: Value, axis: int) -> Value:
    """Stable and ascending."""
    return apply("argsort", x, axis=axis % x.ndim)
