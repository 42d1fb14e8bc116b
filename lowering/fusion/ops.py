"""Two ops that only the planner's own rewrites build."""

from __future__ import annotations

import numpy as np

from ...ir.registry import define
from ...ir.types import Array, Shape, TensorType
from ...ir.value import Value, apply

Sliding = tuple[tuple[int, int, int, int], ...]
"""For each sliding axis: how many windows, their step, how many taps, and the taps' step."""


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
    return x[(*[slice(None)] * first, *picks)]


define("windows", _infer_windows, _windows)
define("stored", lambda x: x, lambda x: x)


def windows(x: Value, first: int, sliding: Sliding, starts: Shape | None = None) -> Value:
    """A view in which the sliding axes, from `first` on, become the windows and then the taps."""
    return apply("windows", x, first=first, sliding=sliding, starts=starts or (0,) * len(sliding))


def stored(x: Value) -> Value:
    """`x`, held in memory with its axes in their own order."""
    return apply("stored", x)
