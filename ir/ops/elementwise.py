"""Ops on each element by itself. Operands have one shape and, but for `select`, one type."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..registry import define, require
from ..traits import CHEAP, COMMUTATIVE, DISCONTINUOUS, Trait
from ..types import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    TensorType,
    is_complex,
    is_integer,
    kind,
    real_dtype,
    widened,
)
from ..value import Operand, Value, apply, constant
from ..value import elementwise as _elementwise


def _define(
    name: str,
    kinds: str,
    evaluate: Callable[..., Any],
    *traits: Trait,
    result: Callable[[DType], DType] | None = None,
) -> Callable[..., Value]:
    """Defines an op on the element types whose `kind` is in `kinds`, and returns its builder."""

    def infer(first: TensorType, *others: TensorType) -> TensorType:
        require(all(other == first for other in others), "the operands differ in type")
        require(kind(first.dtype) in kinds, "not defined on this element type")
        return first if result is None else TensorType(result(first.dtype), first.shape)

    define(name, infer, evaluate, elementwise=True, traits=traits)
    return lambda *operands: _elementwise(name, *operands)


def _per_element(function: Callable[[float], float]) -> Callable[[Array], Array]:
    """Applies a function that `math` has and NumPy lacks to each element of an array."""
    vectorized = np.vectorize(function, otypes=[float])
    return lambda x: vectorized(np.asarray(x, float)).astype(x.dtype)


def _erfinv(x: float) -> float:
    if not abs(x) < 1:
        return math.copysign(math.inf, x) if abs(x) == 1 else math.nan
    import statistics  # Its import would be a part of each saved program's start.

    guess = -statistics.NormalDist().inv_cdf((1 - abs(x)) / 2) / math.sqrt(2)
    if abs(x) < 0.5:  # 1 - x has lost the low digits of a small x; a Newton step restores them.
        guess -= (math.erf(guess) - abs(x)) * math.sqrt(math.pi) / 2 * math.exp(guess * guess)
    return math.copysign(guess, x)


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # The poles, and results past the largest float.
        return math.inf


def _divide(a: Array, b: Array) -> Array:
    """Integers divide toward zero."""
    return (a - np.fmod(a, b)) // b if is_integer(a.dtype) else a / b


def _make_complex(real: Array, imag: Array) -> Array:
    result = np.empty(real.shape, _complex_dtype(real.dtype))
    result.real, result.imag = real, imag
    return result


def _complex_dtype(dtype: DType) -> DType:
    return COMPLEX64 if dtype == FLOAT32 else COMPLEX128


neg = _define("neg", "iufc", np.negative, CHEAP)
absolute = _define("abs", "iufc", np.abs, CHEAP, result=real_dtype)
floor = _define("floor", "f", np.floor, CHEAP, DISCONTINUOUS)
ceil = _define("ceil", "f", np.ceil, CHEAP, DISCONTINUOUS)
round_even = _define("round", "f", np.rint, CHEAP, DISCONTINUOUS)
exp = _define("exp", "fc", np.exp)
expm1 = _define("expm1", "fc", np.expm1)
log = _define("log", "fc", np.log)
log1p = _define("log1p", "fc", np.log1p)
sqrt = _define("sqrt", "fc", np.sqrt)
rsqrt = _define("rsqrt", "fc", lambda x: np.reciprocal(np.sqrt(x)))
sin = _define("sin", "fc", np.sin)
cos = _define("cos", "fc", np.cos)
tan = _define("tan", "fc", np.tan)
asin = _define("asin", "fc", np.arcsin)
acos = _define("acos", "fc", np.arccos)
atan = _define("atan", "fc", np.arctan)
sinh = _define("sinh", "fc", np.sinh)
cosh = _define("cosh", "fc", np.cosh)
tanh = _define("tanh", "fc", np.tanh)
asinh = _define("asinh", "fc", np.arcsinh)
acosh = _define("acosh", "fc", np.arccosh)
atanh = _define("atanh", "fc", np.arctanh)
erf = _define("erf", "f", _per_element(math.erf))
erfc = _define("erfc", "f", _per_element(math.erfc))
erfinv = _define("erfinv", "f", _per_element(_erfinv))
lgamma = _define("lgamma", "f", _per_element(_lgamma))
invert = _define("not", "biu", np.invert, CHEAP)
real = _define("real", "c", np.real, CHEAP, result=real_dtype)
imag = _define("imag", "c", np.imag, CHEAP, result=real_dtype)

add = _define("add", "iufc", np.add, CHEAP, COMMUTATIVE)
sub = _define("sub", "iufc", np.subtract, CHEAP)
mul = _define("mul", "iufc", np.multiply, CHEAP, COMMUTATIVE)
div = _define("div", "iufc", _divide)
rem = _define("rem", "iuf", np.fmod, DISCONTINUOUS)  # Has the sign of the dividend.
power = _define("pow", "fc", np.power)
atan2 = _define("atan2", "f", np.arctan2)
nextafter = _define("nextafter", "f", np.nextafter)
# These two propagate NaN.
maximum = _define("maximum", "biuf", np.maximum, CHEAP, COMMUTATIVE)
minimum = _define("minimum", "biuf", np.minimum, CHEAP, COMMUTATIVE)
bitwise_and = _define("and", "biu", np.bitwise_and, CHEAP, COMMUTATIVE)
bitwise_or = _define("or", "biu", np.bitwise_or, CHEAP, COMMUTATIVE)
bitwise_xor = _define("xor", "biu", np.bitwise_xor, CHEAP, COMMUTATIVE)
shift_left = _define("shift_left", "iu", np.left_shift, CHEAP)
shift_right = _define("shift_right", "iu", np.right_shift, CHEAP)  # Arithmetic, on a signed type.
make_complex = _define("complex", "f", _make_complex, CHEAP, result=_complex_dtype)
eq = _define("eq", "biufc", np.equal, CHEAP, COMMUTATIVE, DISCONTINUOUS, result=lambda _: BOOL)
ne = _define("ne", "biufc", np.not_equal, CHEAP, COMMUTATIVE, DISCONTINUOUS, result=lambda _: BOOL)
lt = _define("lt", "biuf", np.less, CHEAP, DISCONTINUOUS, result=lambda _: BOOL)
le = _define("le", "biuf", np.less_equal, CHEAP, DISCONTINUOUS, result=lambda _: BOOL)


def _infer_select(condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    require(condition == TensorType(BOOL, a.shape), "the condition is not a bool of that shape")
    require(a == b, "the two sides differ in type")
    return a


def _infer_cast(x: TensorType, *, dtype: DType) -> TensorType:
    require(is_complex(dtype) or not is_complex(x.dtype), "take the real part first")
    return TensorType(dtype, x.shape)


def _infer_bitcast(x: TensorType, *, dtype: DType) -> TensorType:
    require(x.dtype.itemsize == dtype.itemsize, "the types differ in width")
    require(kind(x.dtype) in "iuf" and kind(dtype) in "iuf", "not defined on this element type")
    return TensorType(dtype, x.shape)


def _define_conversion(name: str, infer: Callable[..., Any], evaluate: Callable[..., Any]) -> None:
    define(name, infer, evaluate, elementwise=True, traits=[CHEAP], flops=lambda *_, dtype: 0)


define("select", _infer_select, np.where, elementwise=True, traits=[CHEAP])
_define_conversion("cast", _infer_cast, lambda x, *, dtype: x.astype(dtype))
_define_conversion("bitcast", _infer_bitcast, lambda x, *, dtype: x.view(dtype))


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return _elementwise("select", condition, if_true, if_false)


def cast(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return ne(x, 0)
    if is_complex(x.dtype) and not is_complex(dtype):
        return cast(real(x), dtype)
    return apply("cast", x, dtype=dtype)


def widen(x: Value) -> Value:
    """Casts a 16-bit float to float32, which arithmetic on it is carried out in."""
    return cast(x, widened(x.dtype))


def bitcast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else apply("bitcast", x, dtype=dtype)


def conj(x: Value) -> Value:
    return make_complex(real(x), -imag(x)) if is_complex(x.dtype) else x


def is_nan(x: Value) -> Value:
    return ne(x, x)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def hypot(a: Value, b: Value) -> Value:
    """The result is float64, whatever the operands are."""
    x, y = (absolute(cast(part, FLOAT64)) for part in (a, b))
    either_infinite = eq(x, math.inf) | eq(y, math.inf)
    if FLOAT64 not in (a.dtype, b.dtype):
        return select(either_infinite, math.inf, sqrt(x * x + y * y))
    # Scaling by a power of two keeps the squares in range, and is exact.
    large = maximum(x, y)
    scale = select(large > 1e150, constant(2.0**-600), 1)
    scale = select(large < 1e-150, 2.0**600, scale)
    x, y = x * scale, y * scale
    return select(either_infinite, math.inf, sqrt(x * x + y * y) / scale)


def trunc(x: Value) -> Value:
    return select(x < 0, ceil(x), floor(x))


def floor_remainder(a: Value, b: Value) -> Value:
    """Python's `%`: has the sign of the divisor."""
    remainder = rem(a, b)
    return select(ne(remainder, 0) & ne(remainder < 0, b < 0), remainder + b, remainder)


def floor_divide(a: Value, b: Value) -> Value:
    """Python's `//`."""
    remainder = rem(a, b)
    step_down = cast(ne(remainder, 0) & ne(remainder < 0, b < 0), a.dtype)
    if is_integer(a.dtype):
        return a / b - step_down
    # Not floor(a / b): that quotient can round up to a whole number which the true one is below.
    return select(eq(b, 0), a / b, round_even((a - remainder) / b - step_down))
