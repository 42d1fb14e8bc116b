"""Ops that only the rewrites for generated kernels build."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.registry import OPS, define
from ...ir.traits import KEEPS_AXES, VIEW
from ...ir.types import Array, Shape, TensorType
from ...ir.value import Value, apply

Sliding = tuple[tuple[int, int, int, int], ...]
"""For each sliding axis: how many windows, their step, how many taps, and the taps' step."""

Placement = tuple[tuple[int, int], ...]
"""For each axis, a start and a step."""
Matrix = tuple[tuple[float, ...], ...]


def _infer_windows(x: TensorType, *, first: int, sliding: Sliding, starts: Shape) -> TensorType:
    counts, taps = [entry[0] for entry in sliding], [entry[2] for entry in sliding]
    return TensorType(x.dtype, (*x.shape[:first], *counts, *taps, *x.shape[first + len(taps) :]))


def _windows(x: Array, *, first: int, sliding: Sliding, starts: Shape) -> Array:
    picks = []
    for axis, ((count, step, taps, gap), start) in enumerate(zip(sliding, starts, strict=True)):
        shape = [1] * 2 * len(sliding)
        shape[axis], shape[len(sliding) + axis] = count, taps
        picks.append(
            (start + np.arange(count)[:, None] * step + np.arange(taps) * gap).reshape(shape)
        )
    return x[(slice(None),) * first + tuple(picks)]


def _mosaic(*parts: Array, shape: Shape, regions: Sequence[Placement]) -> Array:
    result = np.empty(shape, parts[0].dtype)
    for part, region in zip(parts, regions, strict=True):
        result[tuple(slice(start, None, step) for start, step in region)] = part
    return result


def _infer_mix(x: TensorType, *, axes: Shape, matrix: Matrix) -> TensorType:
    return TensorType(
        x.dtype, tuple(len(matrix) if a in axes else n for a, n in enumerate(x.shape))
    )


def _mix(x: Array, *, axes: Shape, matrix: Matrix) -> Array:
    for axis in axes:
        x = np.moveaxis(np.tensordot(np.array(matrix, x.dtype), x, (1, axis)), 0, axis)
    return x


def _padded_dot(a: Array, b: Array, **axes: Any) -> Array:
    dot = OPS["dot"].evaluate
    assert dot is not None
    is_odd, is_real = ~np.isfinite(b), (a != 0) | ~np.signbit(a)
    # The terms with an infinite or NaN weight give an infinity if they all agree, and else NaN.
    count = dot(is_real.astype(a.dtype), is_odd.astype(b.dtype), **axes)
    signs = dot(np.sign(a), np.where(np.isinf(b), np.sign(b), 0), **axes)
    odd_sum = np.select([count == 0, abs(signs) == count], [0, signs * np.inf], np.nan)
    return dot(a, np.nan_to_num(b, posinf=1, neginf=-1), **axes) + odd_sum.astype(a.dtype)


define("padded_dot", OPS["dot"].infer, _padded_dot, flops=OPS["dot"].flops)
define(
    "mosaic",
    lambda *parts, shape, regions: TensorType(parts[0].dtype, shape),
    _mosaic,
    traits=[KEEPS_AXES],
)
define("mix", _infer_mix, _mix)
define("windows", _infer_windows, _windows, traits=[VIEW])
define("stored", lambda x: x, lambda x: x)


def windows(x: Value, first: int, sliding: Sliding, starts: Shape | None = None) -> Value:
    """A view in which the sliding axes, from `first` on, become the windows and then the taps."""
    return apply("windows", x, first=first, sliding=sliding, starts=starts or (0,) * len(sliding))


def marked_pad(x: Value, amounts: Sequence[tuple[int, int, int]]) -> Value:
    """Pads floats with -0.0, and makes their own zeros positive, so that the padding stands out."""
    return ops.pad(ops.select(ops.eq(x, 0), 0, x), amounts, -0.0)


def padded_dot(a: Value, b: Value, contract: ops.AxisPairs, batch: ops.AxisPairs) -> Value:
    """A `dot` with no terms for the padding in `a`, a view of a `marked_pad`.

    Those terms matter only if `b` has an infinity or a NaN, which a zero would turn into NaN.
    """
    return apply("padded_dot", a, b, contract=contract, batch=batch)


def times_unless_padding(a: Value, b: Value) -> Value:
    """One term of a `padded_dot`."""
    bits = np.iinfo(f"int{8 * a.dtype.itemsize}")
    return ops.select(ops.eq(ops.bitcast(a, bits.dtype), bits.min), 0, a * b)


def stored(x: Value) -> Value:
    """`x`, held in memory with its axes in their own order."""
    return apply("stored", x)


def mosaic(parts: Mapping[Placement, Value], shape: Shape) -> Value:
    """Parts that interleave to fill `shape`."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    return apply("mosaic", *parts.values(), shape=shape, regions=tuple(parts))


def mix(x: Value, axes: Shape, matrix: Matrix | Array) -> Value:
    """Multiplies each of `axes` by a small matrix, in registers. The result is `stored`."""
    return apply("mix", x, axes=axes, matrix=tuple(tuple(map(float, row)) for row in matrix))
