"""Values that have no operands."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..patterns import under_broadcast
from ..registry import define
from ..traits import LITERAL
from ..types import INT64, Array, DType, Shape, TensorType
from ..value import Scalar, Value, apply, broadcast, constant


def _infer_constant(*, data: Array) -> TensorType:
    return TensorType(data.dtype, data.shape)


def _infer_iota(*, shape: Shape) -> TensorType:
    return TensorType(INT64, shape)


define("input", lambda *, type: type)
define("constant", _infer_constant, lambda *, data: data, traits=[LITERAL])
define("iota", _infer_iota, lambda *, shape: np.arange(shape[0]), traits=[LITERAL])
# Its true type is one of its operand's `parts`, which `infer` cannot see: `results` builds it.
define("result", lambda whole, *, index: whole, lambda whole, *, index: whole[index])


def placeholder(dtype: DType, shape: Iterable[int] = ()) -> Value:
    """A value that a graph can declare as an input."""
    return apply("input", type=TensorType(dtype, tuple(shape)))


def full(shape: Iterable[int], fill: Scalar, dtype: DType) -> Value:
    return broadcast(constant(fill, dtype), shape)


def full_like(like: Value | TensorType, fill: Scalar) -> Value:
    return full(like.shape, fill, like.dtype)


def iota(size: int) -> Value:
    """0, 1, ..., size - 1 as int64."""
    return apply("iota", shape=(size,))


def uniform_constant(value: Value) -> Array | None:
    """The 0-d array that every element of `value` equals, if it is built that way."""
    value = under_broadcast(value)
    return value.attrs["data"].reshape(()) if value.op == "constant" and value.size == 1 else None
