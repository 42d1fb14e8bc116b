"""Element types, shapes and tensor types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, DType]
Shape: TypeAlias = tuple[int, ...]
"""Sizes. Until `passes.bind_dims` has run, one may be a `sizes.Size` standing in for an int."""
Order: TypeAlias = tuple[int, ...] | None
"""The order in which a tensor's axes lie in memory, the outermost first. None for their own."""

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

DTYPES: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        BOOL,
        *(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *(FLOAT16, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128),
    )
}


def kind(dtype: DType) -> str:
    """One of b, i, u, f and c, as in NumPy, with bfloat16 counted as a float."""
    return "f" if dtype.kind == "V" else dtype.kind


def is_float(dtype: DType) -> bool:
    return kind(dtype) == "f"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is carried out in."""
    return FLOAT32 if dtype.itemsize == 2 and is_float(dtype) else dtype


def real_dtype(dtype: DType) -> DType:
    return np.dtype(f"float{dtype.itemsize * 4}") if is_complex(dtype) else dtype


def extremes(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value of a real type."""
    if is_float(dtype):
        return -math.inf, math.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def short_name(dtype: DType) -> str:
    if dtype == BOOL:
        return "bool"
    return "bf16" if dtype == BFLOAT16 else f"{dtype.kind}{dtype.itemsize * 8}"


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def strides_of(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides of a dense array whose axes lie in `order`, the outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{short_name(self.dtype)}[{','.join(map(str, self.shape))}]"
