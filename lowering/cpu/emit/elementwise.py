"""The IR's elementwise ops on registers. A 16-bit float is held widened to float32."""

from __future__ import annotations

from collections.abc import Callable

from ....ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT64, DType, is_float
from .builder import Register
from .functions import VECTOR_FUNCTIONS
from .functions.arithmetic import per_lane

_FROM_C_LIBRARY = ("lgamma", "nextafter")
_TO_WHOLE = {"floor": "floor", "ceil": "ceil", "round": "roundeven"}
# On 16-bit floats, these ops give a result that 16 bits hold exactly, so it needs no rounding.
_NEEDS_NO_ROUNDING = {*_TO_WHOLE, "neg", "abs", "maximum", "minimum", "select", "bitcast"}
_Op = Callable[..., Register]


def register_type(dtype: DType) -> str:
    if is_float(dtype):
        return "double" if dtype == FLOAT64 else "float"
    return "i1" if dtype == BOOL else f"i{dtype.itemsize * 8}"


def memory_type(dtype: DType) -> str:
    is_plain = dtype != BOOL and dtype.itemsize != 2
    return register_type(dtype) if is_plain else f"i{dtype.itemsize * 8}"


def from_memory(x: Register, dtype: DType) -> Register:
    if dtype == BOOL:
        return x.compare("ne", 0)
    if dtype == BFLOAT16:
        return x.convert("zext", "i32").apply("shl", 16).convert("bitcast", "float")
    return x.convert("bitcast", "half").convert("fpext", "float") if dtype == FLOAT16 else x


def to_memory(x: Register, dtype: DType) -> Register:
    if dtype == BOOL:
        return x.convert("zext", "i8")
    if dtype == BFLOAT16:
        return x.convert("bitcast", "i32").apply("lshr", 16).convert("trunc", "i16")
    return x.convert("fptrunc", "half").convert("bitcast", "i16") if dtype == FLOAT16 else x


def _rounded(x: Register, dtype: DType) -> Register:
    if dtype == BFLOAT16:
        bits = x.convert("bitcast", "i32")
        nearest = (bits + 0x7FFF + (bits.apply("lshr", 16) & 1)) & -0x10000
        return x.compare("uno", x).choose(0x7FC00000, nearest).convert("bitcast", "float")
    return x.convert("fptrunc", "half").convert("fpext", "float") if dtype == FLOAT16 else x


def _cast(x: Register, source: DType, target: DType) -> Register:
    base, sign = register_type(target), "s" if source.kind == "i" else "u"
    if target == BOOL:
        return x.compare("une" if is_float(source) else "ne", 0)
    if is_float(target) and not is_float(source):
        return x.convert(f"{sign}itofp", base)
    if is_float(source) and not is_float(target):
        # Through a wide integer, so that a narrow one wraps as it does in PyTorch.
        is_narrow = target.itemsize < 4 or target.name == "int32"
        instruction = "fptoui" if target.name == "uint64" else "fptosi"
        whole = x.convert(instruction, "i32" if is_narrow else "i64")
        x = x.function.emit(f"freeze {whole}", whole.base, whole.lanes)
        return x if x.base == base else x.convert("trunc", base)
    if x.base == base:
        return x
    if is_float(source):
        return x.convert("fpext" if target == FLOAT64 else "fptrunc", base)
    is_wider = source == BOOL or target.itemsize > source.itemsize
    return x.convert(("sext" if sign == "s" else "zext") if is_wider else "trunc", base)


def _extreme(name: str, predicate: str, dtype: DType, a: Register, b: Register) -> Register:
    if not is_float(dtype):
        return a.intrinsic(f"{'s' if dtype.kind == 'i' else 'u'}{name}", b)
    best = a.compare(predicate, b).choose(a, b)
    return a.compare("uno", a).choose(a, best)


def _divide(name: str, dtype: DType, a: Register, b: Register) -> Register:
    if is_float(dtype):
        return a / b if name == "div" else per_lane("fmod", a, b)
    # Integer division traps on 0, and on the lowest value by -1. The graph has a check for zero.
    by_zero = b.compare("eq", 0)
    if dtype.kind == "u":
        return by_zero.choose(0, a.apply(f"u{name}", by_zero.choose(1, b)))
    by_minus_one = b.compare("eq", -1)
    result = a.apply(f"s{name}", (by_zero | by_minus_one).choose(1, b))
    return by_zero.choose(0, by_minus_one.choose(-result, result))


def _shift(instruction: str, dtype: DType, a: Register, by: Register) -> Register:
    fits = by.compare("ult", dtype.itemsize * 8)
    shifted = a.apply(instruction, fits.choose(by, dtype.itemsize * 8 - 1))
    return shifted if instruction == "ashr" else fits.choose(shifted, 0)


def _comparison(of_floats: str, of_integers: str) -> _Op:
    def compare(dtype: DType, a: Register, b: Register) -> Register:
        sign = "" if of_integers in ("eq", "ne") else "s" if dtype.kind == "i" else "u"
        return a.compare(of_floats if is_float(dtype) else sign + of_integers, b)

    return compare


def _absolute(dtype: DType, x: Register) -> Register:
    if is_float(dtype):
        return x.intrinsic("fabs")
    return x if dtype.kind == "u" else (x < 0).choose(-x, x)


_OPS: dict[str, _Op] = {
    "neg": lambda _, x: -x,
    "abs": _absolute,
    "not": lambda _, x: x ^ -1,
    "sqrt": lambda _, x: x.intrinsic("sqrt"),
    "rsqrt": lambda _, x: x.like(1) / x.intrinsic("sqrt"),
    "add": lambda _, a, b: a + b,
    "sub": lambda _, a, b: a - b,
    "mul": lambda _, a, b: a * b,
    "fma": lambda _, a, b, c: a.intrinsic("fmuladd", b, c),
    "div": lambda dtype, a, b: _divide("div", dtype, a, b),
    "rem": lambda dtype, a, b: _divide("rem", dtype, a, b),
    "maximum": lambda dtype, a, b: _extreme("max", "ogt", dtype, a, b),
    "minimum": lambda dtype, a, b: _extreme("min", "olt", dtype, a, b),
    "and": lambda _, a, b: a & b,
    "or": lambda _, a, b: a | b,
    "xor": lambda _, a, b: a ^ b,
    "shift_left": lambda dtype, a, b: _shift("shl", dtype, a, b),
    "shift_right": lambda dtype, a, b: _shift("ashr" if dtype.kind == "i" else "lshr", dtype, a, b),
    "eq": _comparison("oeq", "eq"),
    "ne": _comparison("une", "ne"),
    "lt": _comparison("olt", "lt"),
    "le": _comparison("ole", "le"),
    "select": lambda _, condition, a, b: condition.choose(a, b),
}
SUPPORTED = {*_OPS, *_TO_WHOLE, *VECTOR_FUNCTIONS, *_FROM_C_LIBRARY, "cast", "bitcast"}
_COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
"""The op for each kind of reduction. A scatter's "add" and "mul" are ops' names already."""


def compute(op: str, dtype: DType, operand_dtype: DType, *operands: Register) -> Register:
    """Emits an elementwise op. `dtype` is the result's, and `operand_dtype` the last operand's."""
    x = operands[0]
    if op == "cast":
        result = _cast(x, operand_dtype, dtype)
    elif op == "bitcast":
        bits = to_memory(x, operand_dtype).convert("bitcast", memory_type(dtype))
        result = from_memory(bits, dtype)
    elif op in _OPS:
        result = _OPS[op](operand_dtype, *operands)
    elif op in _TO_WHOLE:
        result = x.intrinsic(_TO_WHOLE[op])
    elif op in VECTOR_FUNCTIONS:
        result = VECTOR_FUNCTIONS[op](*operands)
    else:
        result = per_lane(op, *operands)
    return result if op in _NEEDS_NO_ROUNDING else _rounded(result, dtype)


def combine(kind: str, dtype: DType, a: Register, b: Register) -> Register:
    """One step of a reduction or of a scatter."""
    if dtype == BOOL:
        return a | b if kind in ("sum", "add", "max") else a & b
    return compute(_COMBINERS.get(kind, kind), dtype, dtype, a, b)
