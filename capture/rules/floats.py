"""Functions that depend on how a float is stored, or that must be exact at certain points."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ir import ops
from ...ir.types import FLOAT64, INT64, TensorType, is_complex, is_float
from ...ir.value import Value
from .. import internals
from .operands import as_value, promoted
from .table import aten, equivalent, promoting, rule

_FRACTION_BITS, _EXPONENT_OF_HALF = 52, 1022


def _sign_bit(x: Value) -> Value:
    return ops.bitcast(x, np.dtype(f"i{x.dtype.itemsize}")) < 0


@rule(aten.signbit)
def signbit(out: TensorType, x: Value) -> Value:
    return _sign_bit(x) if is_float(x.dtype) else x < 0


@promoting(aten.copysign)
def copysign(size: Value, sign: Value) -> Value:
    return ops.select(_sign_bit(sign), -ops.absolute(size), ops.absolute(size))


@rule(aten.nextafter)
def nextafter(out: TensorType, a: Value, b: Value) -> Value:
    return ops.nextafter(as_value(a, out.dtype), as_value(b, out.dtype))


@rule(aten.frexp.Tensor)
def frexp(out: list[TensorType], x: Value) -> tuple[Value, Value]:
    x = ops.cast(x, FLOAT64)
    size = ops.absolute(x)
    is_small = size < 2.0**-900  # It may be a denormal, which has no exponent to read.
    bits = ops.bitcast(ops.select(is_small, x * 2.0**64, x), INT64)
    shift = (ops.shift_right(bits, _FRACTION_BITS) & 0x7FF) - _EXPONENT_OF_HALF
    fraction = ops.bitcast(bits - ops.shift_left(shift, _FRACTION_BITS), FLOAT64)
    ordinary = (size > 0) & (size < math.inf)
    exponent = ops.select(is_small, shift - 64, shift)
    return ops.select(ordinary, fraction, x), ops.select(ordinary, exponent, 0)


@promoting(aten.exp2)
def exp2(x: Value) -> Value:
    return ops.exp(x * math.log(2)) if is_complex(x.dtype) else ops.power(2, x)


def _logarithm(base: int, x: Value) -> Value:
    result = ops.log(x)
    if is_complex(x.dtype):
        parts = ops.real(result), ops.imag(result)
        return ops.make_complex(*(part / math.log(base) for part in parts))
    # Exact at the powers of the base, since callers round it to count digits.
    result = result / math.log(base)
    nearest = ops.round_even(result)
    return ops.select(ops.eq(ops.power(base, nearest), x), nearest, result)


promoting(aten.log2)(partial(_logarithm, 2))
promoting(aten.log10)(partial(_logarithm, 10))


@rule(aten.round.decimals)
def round_to_decimals(out: TensorType, x: Value, decimals: int) -> Value:
    if not is_float(x.dtype):
        if decimals:
            raise NotImplementedError(f'"round" with decimals is not implemented for {x.dtype}')
        return x
    x, scale = ops.widen(x), 10.0 ** abs(decimals)
    if decimals < 0:
        return ops.round_even(x / scale) * scale
    return ops.round_even(x * scale) / scale


@promoting(aten.hypot)
def hypot(a: Value, b: Value) -> Value:
    return ops.hypot(a, b)


with internals.outside_dispatch():
    _MINUS_ZERO_HAS_AN_ANGLE = bool(torch.tensor(-0.0, device="cpu").angle())
"""Releases of torch differ in this."""


@rule(aten.angle)
def angle(out: TensorType, x: Value) -> Value:
    if is_complex(x.dtype):
        return ops.atan2(ops.imag(x), ops.real(x))
    (x,) = promoted(out.dtype, x)
    is_negative = (x < 0) | (1 / x < 0) if _MINUS_ZERO_HAS_AN_ANGLE else x < 0
    return ops.select(ops.is_nan(x), x, ops.cast(is_negative, x.dtype) * math.pi)


@rule(aten.complex)
def from_parts(out: TensorType, real: Value, imag: Value) -> Value:
    if real.dtype != imag.dtype:
        raise RuntimeError(f"complex expects one dtype, but got {real.dtype} and {imag.dtype}")
    return ops.make_complex(real, imag)


@rule(aten.polar)
def polar(out: TensorType, size: Value, angle: Value) -> Value:
    return from_parts(out, size * ops.cos(angle), size * ops.sin(angle))


@rule(aten._conj_physical, aten.conj_physical)
def conjugate(out: TensorType, x: Value) -> Value:
    return ops.conj(x)


@equivalent(aten._conj)
def conjugate_number(x: Tensor | complex) -> Any:
    """The gradient of `x * 1j` calls this op on a Python number in place of a tensor."""
    if isinstance(x, Tensor):
        return NotImplemented
    return torch.full((), x.conjugate(), dtype=torch.complex128, device="cpu")
