"""The composites that XLA does better whole than expanded."""

from __future__ import annotations

import math

import numpy as np
from jax import Array, lax

from ...ir import types
from ...ir.ops import Window
from ...ir.value import Value
from .primitives import lowers

# Up to this many taps, a pooling's expansion fuses into one loop with its neighbours.
_MAX_EXPANDED_TAPS = 27


def is_claimed(node: Value) -> bool:
    if node.op == "sum_pool":
        return math.prod(node.attrs["window"].size) > _MAX_EXPANDED_TAPS
    return node.op == "conv" and types.is_float(node.dtype)


@lowers("conv")
def _conv(x: Array, weight: Array, *, window: Window, groups: int) -> Array:
    return lax.conv_general_dilated(
        x,
        weight,
        window.stride,
        window.padding,
        rhs_dilation=window.dilation,
        feature_group_count=groups,
        precision=lax.Precision.HIGHEST,
        preferred_element_type=types.widened(x.dtype),
    )


@lowers("sum_pool")
def _sum_pool(x: Array, *, window: Window) -> Array:
    leading = x.ndim - len(window.size)
    size, stride, dilation = (
        (1,) * leading + s for s in (window.size, window.stride, window.dilation)
    )
    padding = ((0, 0),) * leading + window.padding
    return lax.reduce_window(
        x, np.zeros((), x.dtype), lax.add, size, stride, padding, None, dilation
    )
