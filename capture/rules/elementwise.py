"""Arithmetic and mathematical functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...ir import ops
from ...ir.types import BOOL, INT32, TensorType, is_complex, is_float, is_integer
from ...ir.value import Value
from ..scalars.numbers import Number
from .operands import Operand, as_value, loop, promoted, require_at_run_time
from .table import aten, promoting, rule

_SAME_NAME = (
    "neg exp expm1 log log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh "
    "atanh erf erfc erfinv lgamma sigmoid atan2 maximum minimum bitwise_and bitwise_or bitwise_xor"
)
for _name in _SAME_NAME.split():
    promoting(getattr(aten, _name))(getattr(ops, _name))
promoting(aten.bitwise_not)(ops.invert)
promoting(aten.reciprocal)(lambda x: 1 / x)
promoting(aten.bitwise_left_shift, aten.__lshift__)(ops.shift_left)
promoting(aten.bitwise_right_shift, aten.__rshift__)(ops.shift_right)


def _rounding(build: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda out, x: build(ops.widen(x)) if is_float(x.dtype) else x


rule(aten.floor)(_rounding(ops.floor))
rule(aten.ceil)(_rounding(ops.ceil))
rule(aten.trunc)(_rounding(ops.trunc))
rule(aten.round.default)(_rounding(ops.round_even))


@rule(aten.abs)
def absolute(out: TensorType, x: Value) -> Value:
    return ops.absolute(x)


@rule(aten.sign, aten.sgn)
def sign(out: TensorType, x: Value) -> Value:
    if is_complex(x.dtype):
        return ops.select(ops.eq(x, 0), 0, x / ops.cast(ops.absolute(x), x.dtype))
    return x if x.dtype == BOOL else ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)


@promoting(aten.mul)
def times(a: Value, b: Value) -> Value:
    return a & b if a.dtype == BOOL else a * b


def _scaled(x: Value, factor: Operand) -> Value:
    is_one = not isinstance(factor, Value | Number) and factor == 1
    return x if is_one else times(x, as_value(factor, x.dtype))


@rule(aten.add, rounded_on_host=(0, 1, 2))
def add(out: TensorType, a: Operand, b: Operand, alpha: Operand) -> Value:
    a, b = promoted(out.dtype, a, b)
    return a | _scaled(b, alpha) if out.dtype == BOOL else a + _scaled(b, alpha)


@rule(aten.sub, rounded_on_host=(0, 1, 2))
def sub(out: TensorType, a: Operand, b: Operand, alpha: Operand) -> Value:
    a, b = promoted(out.dtype, a, b)
    return a - _scaled(b, alpha)


@rule(aten.rsub, rounded_on_host=(0, 1, 2))
def rsub(out: TensorType, a: Operand, b: Operand, alpha: Operand) -> Value:
    return sub(out, b, a, alpha)


def _divisor(out: TensorType, b: Value) -> Value:
    if is_integer(b.dtype) and 0 not in out.shape:
        require_at_run_time(ops.ne(b, 0), "ZeroDivisionError: an integer is divided by zero")
    return b


@rule(aten.div, rounded_on_host=(0,))
def div(out: TensorType, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    a, b = promoted(out.dtype, a, b)
    if rounding_mode == "floor":
        return ops.floor_divide(a, _divisor(out, b))
    quotient = a / _divisor(out, b)
    return ops.trunc(quotient) if rounding_mode == "trunc" and is_float(a.dtype) else quotient


def _remainder(take: Callable[..., Value], out: TensorType, *operands: Operand) -> Value:
    a, b = (ops.widen(as_value(x, out.dtype)) for x in operands)
    return take(a, _divisor(out, b))


rule(aten.floor_divide, rounded_on_host=(0,))(partial(div, rounding_mode="floor"))
rule(aten.remainder)(partial(_remainder, ops.floor_remainder))
rule(aten.fmod)(partial(_remainder, ops.rem))

_SIMPLE_POWERS: dict[complex, Callable[[Value], Value]] = {
    0: lambda x: ops.full_like(x, 1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: ops.sqrt,
    -0.5: ops.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@rule(aten.pow)
def power(out: TensorType, base: Operand, exponent: Operand) -> Value:
    x, y = promoted(out.dtype, base, exponent)
    if out.dtype == BOOL:
        return x | ~y
    is_plain = not isinstance(exponent, Value | Number)
    if is_integer(out.dtype):
        if is_plain and exponent < 0:  # type: ignore[operator]
            raise RuntimeError("Integers to negative integer powers are not allowed.")
        return _integer_power(x, y, int(exponent).bit_length() if is_plain else None)  # type: ignore[arg-type]
    simple = _SIMPLE_POWERS.get(exponent) if is_plain else None  # type: ignore[arg-type]
    return ops.power(x, y) if simple is None else simple(x)


def _integer_power(base: Value, exponent: Value, bits: int | None) -> Value:
    result, square = ops.full_like(base, 1), base
    for bit in range(base.dtype.itemsize * 8 if bits is None else bits):
        result = ops.select(ops.ne(ops.shift_right(exponent, bit) & 1, 0), result * square, result)
        square = square * square
    # A negative exponent gives 0, except for bases 1 and -1, where the loop's result is right.
    return ops.select((exponent < 0) & ops.ne(ops.absolute(base), 1), 0, result)


@promoting(aten.addcmul)
def addcmul(x: Value, a: Value, b: Value, value: Value) -> Value:
    return x + value * a * b


@promoting(aten.addcdiv)
def addcdiv(x: Value, a: Value, b: Value, value: Value) -> Value:
    return x + value * a / b


@promoting(aten.lerp)
def lerp(start: Value, end: Value, weight: Value) -> Value:
    # Measured from the nearer end, so that weights of 0 and 1 give that end exactly.
    near_start = ops.absolute(weight) < 0.5
    anchor = ops.select(near_start, start, end)
    return anchor + ops.select(near_start, weight, weight - 1) * (end - start)


@rule(aten.clamp)
def clamp(out: TensorType, x: Value, low: Operand | None, high: Operand | None) -> Value:
    (x,) = promoted(out.dtype, x)
    x = x if low is None else ops.maximum(x, *promoted(out.dtype, low))
    return x if high is None else ops.minimum(x, *promoted(out.dtype, high))


promoting(aten.clamp_min)(ops.maximum)
promoting(aten.clamp_max)(ops.minimum)


def _ignoring_nan(choose: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda a, b: ops.select(ops.is_nan(a), b, ops.select(ops.is_nan(b), a, choose(a, b)))


promoting(aten.fmax)(_ignoring_nan(ops.maximum))
promoting(aten.fmin)(_ignoring_nan(ops.minimum))


@promoting(aten.gcd)
def gcd(a: Value, b: Value) -> Value:
    def euclid(_: Value, a: Value, b: Value) -> list[Value]:
        done = ops.eq(b, 0)
        rest = ops.rem(a, ops.select(done, 1, b))
        return [ops.reduce("max", ops.ne(rest, 0)), ops.select(done, a, b), rest]

    shape = ops.common_shape([a.shape, b.shape])
    start = [ops.constant(True), ops.broadcast(a, shape), ops.broadcast(b, shape)]
    return ops.absolute(loop(start, euclid)[1])


@promoting(aten.lcm)
def lcm(a: Value, b: Value) -> Value:
    if a.dtype.itemsize < 4:  # As in C, narrow integers only wrap once the result is stored.
        a, b = ops.cast(a, INT32), ops.cast(b, INT32)
    common = gcd(a, b)
    return ops.absolute(a / ops.select(ops.eq(common, 0), 1, common) * b)
