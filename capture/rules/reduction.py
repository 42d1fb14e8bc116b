"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from ...ir import ops
from ...ir.types import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    TensorType,
    is_complex,
    is_float,
    widened,
)
from ...ir.value import Value
from ..scalars.numbers import Number
from .operands import at_least_1d, axes_of
from .table import aten, rule

Dims: TypeAlias = int | list[int] | None
_DOUBLED = {FLOAT32: FLOAT64, COMPLEX64: COMPLEX128}


def _reduced(kind: str, x: Value, out: TensorType, dims: Dims) -> Value:
    if x.dtype == BOOL:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    return ops.reshape(ops.reduce(kind, x, axes_of(x, dims)), out.shape)


def _over_all(build: Callable[..., Value]) -> Callable[..., Value]:
    return lambda out, x, *_: build(out, x, None)


def _accumulated(kind: str, out: TensorType, x: Value, dims: Dims, *_: Any) -> Value:
    return _reduced(kind, ops.widen(ops.cast(x, out.dtype)), out, dims)


@rule(aten.mean.dim)
def mean(out: TensorType, x: Value, dims: Dims, *_: Any) -> Value:
    return ops.reshape(ops.mean(ops.cast(x, widened(out.dtype)), axes_of(x, dims)), out.shape)


def _require_elements(x: Value, dims: Dims) -> None:
    if any(x.shape[axis] == 0 for axis in axes_of(x, dims)):
        kind = RuntimeError if dims is None or dims == [] else IndexError
        raise kind("max and min need elements, and the reduced dimension has size 0")


def _extreme(kind: str, out: TensorType, x: Value, dims: Dims, *_: Any) -> Value:
    _require_elements(x, dims)
    return _reduced(kind, x, out, dims)


def _arg_extreme(kind: str, out: TensorType, x: Value, dim: int | None, *_: Any) -> Value:
    _require_elements(x, dim)
    x = ops.flatten(x) if dim is None else at_least_1d(x)
    return ops.reshape(ops.arg_reduce(kind, x, dim or 0), out.shape)


def _extreme_and_index(kind: str, out: list[TensorType], x: Value, dim: int, *_: Any) -> Any:
    return _extreme(kind, out[0], x, dim), _arg_extreme(kind, out[1], x, dim)


def _truth(kind: str, out: TensorType, x: Value, dims: Dims = None, *_: Any) -> Value:
    return ops.cast(x, BOOL) if dims == [] else _reduced(kind, ops.cast(x, BOOL), out, dims)


rule(aten.sum.dim_IntList)(partial(_accumulated, "sum"))
rule(aten.prod.dim_int)(partial(_accumulated, "prod"))
rule(aten.sum.default)(_over_all(partial(_accumulated, "sum")))
rule(aten.prod.default)(_over_all(partial(_accumulated, "prod")))
rule(aten.mean.default)(_over_all(mean))
rule(aten.any)(partial(_truth, "max"))
rule(aten.all)(partial(_truth, "min"))
for _kind in ("max", "min"):
    rule(getattr(aten, f"a{_kind}"))(partial(_extreme, _kind))
    rule(getattr(aten, f"arg{_kind}"))(partial(_arg_extreme, _kind))
    rule(getattr(aten, _kind).default)(_over_all(partial(_extreme, _kind)))
    rule(getattr(aten, _kind).dim)(partial(_extreme_and_index, _kind))


def _squared_magnitude(x: Value) -> Value:
    return ops.real(x * ops.conj(x)) if is_complex(x.dtype) else x * x


@rule(aten.var_mean.correction)
def var_mean(
    out: list[TensorType], x: Value, dims: Dims, correction: float | None, *_: Any
) -> tuple[Value, Value]:
    """Takes twice the bits, as eager does, so that no square overflows, underflows or cancels."""
    x, axes = ops.cast(x, _DOUBLED.get(x.dtype, widened(x.dtype))), axes_of(x, dims)
    centre = ops.mean(x, axes, keep=True)
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    variance = ops.reduce_sum(_squared_magnitude(x - centre), axes) / max(freedom, 0)
    return ops.reshape(variance, out[0].shape), ops.reshape(centre, out[0].shape)


@rule(aten.var.correction)
def var(out: TensorType, *arguments: Any) -> Value:
    return var_mean([out], *arguments)[0]


@rule(aten.std.correction)
def std(out: TensorType, *arguments: Any) -> Value:
    return ops.sqrt(var(out, *arguments))


@rule(aten.std_mean.correction)
def std_mean(out: list[TensorType], *arguments: Any) -> tuple[Value, Value]:
    variance, centre = var_mean(out, *arguments)
    return ops.sqrt(variance), centre


@rule(aten.linalg_vector_norm)
def vector_norm(out: TensorType, x: Value, order: Any, dims: Dims, keep: bool, dtype: Any) -> Value:
    order = order.concrete() if isinstance(order, Number) else order
    x = ops.widen(x if dtype is None else ops.cast(x, dtype))
    # The norm of one element is its size, however large or small its powers are.
    lengths = [x.shape[axis] for axis in axes_of(x, dims)]
    if order != 0 and all(isinstance(length, int) and length == 1 for length in lengths):
        return ops.reshape(ops.absolute(x), out.shape)
    if order == 2:
        return ops.sqrt(_reduced("sum", _squared_magnitude(x), out, dims))
    size = ops.absolute(x)
    if math.isinf(order):
        return _reduced("max" if order > 0 else "min", size, out, dims)
    if order in (0, 1):
        return _reduced("sum", size if order else ops.cast(ops.ne(size, 0), size.dtype), out, dims)
    return ops.power(_reduced("sum", ops.power(size, order), out, dims), 1 / order)


@rule(aten.hash_tensor.default)
def xor_of_bits(out: TensorType, x: Value, dims: Dims, keep: bool, mode: int) -> Value:
    if mode != 0 or is_complex(x.dtype):
        raise RuntimeError("hash_tensor has only mode 0, for real tensors")
    _require_elements(x, dims)
    bits = ops.bitcast(ops.cast(x, FLOAT64 if is_float(x.dtype) else INT64), UINT64)
    places = ops.cast(ops.iota(64), UINT64)
    parity = ops.reduce_sum(ops.shift_right(ops.unsqueeze(bits, -1), places), axes_of(x, dims)) & 1
    return ops.reshape(ops.reduce_sum(ops.shift_left(parity, places), [-1]), out.shape)
