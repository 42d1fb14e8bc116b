"""Comparisons, logic and selection."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from ...ir import ops
from ...ir.types import BOOL, TensorType, is_complex, is_float
from ...ir.value import Value
from .operands import Operand, as_value, common_dtype
from .table import aten, rule


def _comparison(
    compare: Callable[[Value, Value], Value], out: TensorType, a: Operand, b: Operand
) -> Value:
    dtype = common_dtype(a, b)
    return compare(as_value(a, dtype), as_value(b, dtype))


def _logical(combine: Callable[..., Value]) -> Callable[..., Value]:
    return lambda out, *operands: combine(*(ops.cast(x, BOOL) for x in operands))


rule(aten.eq)(partial(_comparison, ops.eq))
rule(aten.ne)(partial(_comparison, ops.ne))
rule(aten.lt)(partial(_comparison, ops.lt))
rule(aten.le)(partial(_comparison, ops.le))
rule(aten.gt)(partial(_comparison, lambda a, b: a > b))
rule(aten.ge)(partial(_comparison, lambda a, b: a >= b))
rule(aten.logical_and)(_logical(ops.bitwise_and))
rule(aten.logical_or)(_logical(ops.bitwise_or))
rule(aten.logical_xor)(_logical(ops.bitwise_xor))
rule(aten.logical_not)(_logical(ops.invert))


@rule(aten.isnan)
def isnan(out: TensorType, x: Value) -> Value:
    return ops.is_nan(x)


@rule(aten.isinf)
def isinf(out: TensorType, x: Value) -> Value:
    if is_complex(x.dtype):
        return isinf(out, ops.real(x)) | isinf(out, ops.imag(x))
    return ops.eq(ops.absolute(x), math.inf) if is_float(x.dtype) else ops.constant(False)


@rule(aten.where.self)
def where(out: TensorType, condition: Value, a: Operand, b: Operand) -> Value:
    return ops.select(ops.cast(condition, BOOL), as_value(a, out.dtype), as_value(b, out.dtype))


@rule(aten.masked_fill)
def masked_fill(out: TensorType, x: Value, mask: Value, fill: Operand) -> Value:
    return where(out, mask, fill, x)
