"""Running sums, products and extremes."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from ...ir import ops
from ...ir.types import BOOL, UINT8, TensorType, is_complex
from ...ir.value import Value
from .table import aten, rule


def _cumulative(kind: str, out: TensorType, x: Value, dim: int, *_: Any) -> Value:
    return ops.scan(kind, ops.widen(ops.cast(x, out.dtype)), dim) if x.ndim and x.size else x


rule(aten.cumsum.default)(partial(_cumulative, "sum"))
rule(aten.cumprod.default)(partial(_cumulative, "prod"))


def _running_extreme(kind: str, out: list[TensorType], x: Value, dim: int) -> tuple[Value, Value]:
    if x.size <= 1:
        return x, ops.full_like(out[1], 0)
    x = ops.cast(x, UINT8) if x.dtype == BOOL else ops.widen(x)
    values = ops.scan(kind, x, dim)
    # Among equal elements, and among NaNs, eager returns the last index.
    leads = ops.eq(x, values) | ops.is_nan(x)
    return values, ops.scan("max", ops.select(leads, ops.positions(x.shape, dim), 0), dim)


rule(aten.cummax.default)(partial(_running_extreme, "max"))
rule(aten.cummin.default)(partial(_running_extreme, "min"))


def _log_add_exp(a: Value, b: Value) -> Value:
    high, low = ops.maximum(a, b), ops.minimum(a, b)
    same_infinity = ops.eq(a, b) & ops.eq(ops.absolute(a), math.inf)
    return ops.select(same_infinity, a, high + ops.log1p(ops.exp(low - high)))


@rule(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(out: TensorType, x: Value, dim: int) -> Any:
    """A scan in log2(n) steps. Subtracting one overall maximum would underflow early elements."""
    if is_complex(x.dtype):
        return NotImplemented
    x, distance = ops.widen(x), 1
    while x.ndim and distance < x.shape[dim]:
        shifted = ops.pad_axis(x, dim, distance, -distance, -math.inf)
        x, distance = _log_add_exp(x, shifted), distance * 2
    return x
