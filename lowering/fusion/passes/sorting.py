"""Keys that let a sort compare only integers."""

from __future__ import annotations

import numpy as np

from ....ir import ops
from ....ir.types import INT32, INT64, is_float
from ....ir.value import Value


def sort_keys(x: Value) -> Value:
    """Integer keys that sort as `x` does: the two zeros are equal, and NaN comes last."""
    if is_float(x.dtype):
        x = ops.widen(x)
        bits = ops.bitcast(x, INT64 if x.dtype.itemsize == 8 else INT32)
        highest = np.iinfo(bits.dtype).max
        return ops.select(ops.is_nan(x), highest, ops.select(bits < 0, -(bits & highest), bits))
    if x.dtype == np.uint64:
        return ops.bitcast(x, INT64) ^ np.iinfo(INT64).min
    return ops.cast(x, INT32 if np.can_cast(x.dtype, INT32) else INT64)
