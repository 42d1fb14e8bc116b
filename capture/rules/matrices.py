"""What the rules of `torch.linalg` share."""

from __future__ import annotations

from ...ir import ops
from ...ir.types import INT32, is_complex, is_float
from ...ir.value import Value


def factorable(a: Value) -> Value:
    if a.ndim < 2:
        raise RuntimeError(f"linalg: expected a matrix or a batch of them, but got {a.type}")
    if not (is_float(a.dtype) or is_complex(a.dtype)) or a.dtype.itemsize < 4:
        raise RuntimeError(f"linalg: expected 32-bit or 64-bit floats, but got {a.dtype}")
    return a


def transposed(a: Value) -> Value:
    return ops.move_axis(a, -1, -2)


def adjoint(a: Value) -> Value:
    return ops.conj(transposed(a))


def triangle(a: Value, lower: bool, strict: bool = False) -> Value:
    rows, columns = (ops.positions(a.shape[-2:], axis) for axis in (0, 1))
    return ops.select((rows - columns if lower else columns - rows) >= int(strict), a, 0)


def diagonal(a: Value) -> Value:
    flat = ops.reshape(a, (*a.shape[:-2], a.shape[-2] * a.shape[-1]))
    return ops.narrow(flat, -1, 0, min(a.shape[-2:]), a.shape[-1] + 1)


def batched_alike(a: Value, b: Value) -> tuple[Value, Value]:
    if factorable(a).dtype != b.dtype:
        raise RuntimeError(f"linalg: expected one dtype, but got {a.dtype} and {b.dtype}")
    batch = ops.common_shape([a.shape[:-2], b.shape[:-2]])
    return ops.broadcast(a, batch + a.shape[-2:]), ops.broadcast(b, batch + b.shape[-2:])


def scaled_columns(a: Value, scales: Value) -> Value:
    return a * ops.unsqueeze(ops.cast(scales, a.dtype), -2)


def first_zero_pivot(a: Value) -> Value:
    """LAPACK's `info`: the place of the first zero on the diagonal, counted from 1, or 0."""
    pivots = diagonal(a)
    none = pivots.shape[-1] + 1
    places = ops.select(ops.eq(pivots, 0), ops.iota(pivots.shape[-1]) + 1, none)
    first = ops.reduce("min", places, [-1])
    return ops.cast(ops.select(first < none, first, 0), INT32)
