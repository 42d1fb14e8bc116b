"""Each elementwise op as a Triton expression, with the IR's meaning.

Operands are names of Triton values. Triton's own `/`, `sqrt`, `exp` and `log` are approximations,
and its integer division and shifts are undefined in places, so none of those is used bare.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.types import BOOL, FLOAT32, FLOAT64, INT32, DType, is_float, widened

_SAME_IN_LIBDEVICE = (
    "exp expm1 log log1p rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf "
    "erfc erfinv lgamma pow atan2 nextafter hypot"
)
LIBDEVICE = {name: name for name in _SAME_IN_LIBDEVICE.split()} | {"round": "rint", "rem": "fmod"}
INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ON_FLOATS = {
    "neg": "{0} * -1.0",  # Triton 3.6 subtracts from zero, which loses the sign of a zero.
    "abs": "tl.abs({0})",
    "floor": "tl.floor({0})",
    "ceil": "tl.ceil({0})",
    "maximum": "nan_max({0}, {1})",
    "minimum": "nan_min({0}, {1})",
}
_EXACT = {
    FLOAT32: {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"},
    FLOAT64: {"div": "{0} / {1}", "sqrt": "libdevice.sqrt({0})"},
}
_ON_INTEGERS = {
    "neg": "0 - {0}",
    "maximum": "tl.maximum({0}, {1})",
    "minimum": "tl.minimum({0}, {1})",
}
_ON_BOOLS = {
    "not": "~{0}",
    "maximum": "{0} | {1}",
    "minimum": "{0} & {1}",
    "eq": "~({0} ^ {1})",
    "ne": "{0} ^ {1}",
    "lt": "~{0} & {1}",
    "le": "~{0} | {1}",
}
COMBINERS = {"sum": "plus", "prod": "times", "max": "nan_max", "min": "nan_min"}


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def stored_type_name(dtype: DType) -> str:
    return "tl.int8" if dtype == BOOL else type_name(dtype)


def from_memory(loaded: str, dtype: DType) -> str:
    return f"{loaded} != 0" if dtype == BOOL else loaded


def to_memory(value: str, dtype: DType) -> str:
    return f"{value}.to(tl.int8)" if dtype == BOOL else value


def literal(number: Any, dtype: DType, shape: str = "[]") -> str:
    if dtype != widened(dtype):
        return f"{literal(number, FLOAT32, shape)}.to({type_name(dtype)})"
    if not is_float(dtype):
        return f"tl.full({shape}, {int(number)}, {type_name(dtype)})"
    number = float(number)
    if number == 0 and math.copysign(1, number) < 0:  # Triton would make it +0.
        bits = np.array(number, dtype).view(f"int{dtype.itemsize * 8}")
        return f"{literal(bits, bits.dtype, shape)}.to({type_name(dtype)}, bitcast=True)"
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    return f"tl.full({shape}, {text}, {type_name(dtype)})"


def cast(x: str, old: DType, new: DType) -> str:
    if old == new:
        return x
    if old != widened(old) and new != FLOAT32:
        return cast(f"{x}.to(tl.float32)", FLOAT32, new)
    if new == BOOL:
        return f"({x} != 0)"
    if new != widened(new) and old != FLOAT32:
        x = f"{x}.to(tl.float32)"
    elif is_float(old) and not is_float(new) and (new.itemsize < 4 or new.name == "uint32"):
        x = f"{x}.to(tl.int64)"  # So that a value out of range wraps, as in PyTorch.
    return f"{x}.to({type_name(new)})"


def expression(op: str, operands: Sequence[str], dtype: DType, result: DType) -> str:
    """The source text of one op. `dtype` is the type of its last operand."""
    if op == "select":
        return f"tl.where({', '.join(operands)})"
    if op == "cast":
        return cast(operands[0], dtype, result)
    if op == "bitcast":
        return f"{operands[0]}.to({type_name(result)}, bitcast=True)"
    if dtype != widened(dtype):
        if op == "nextafter":
            return _next_16_bit_float(operands[0], operands[1], dtype)
        wide = expression(op, [f"{x}.to(tl.float32)" for x in operands], FLOAT32, widened(result))
        return wide if result == BOOL else f"({wide}).to({type_name(result)})"
    if dtype == BOOL and op in _ON_BOOLS:
        return _ON_BOOLS[op].format(*operands)
    if op in INFIX or op in COMPARISONS:
        return f" {INFIX.get(op) or COMPARISONS[op]} ".join(operands)
    if not is_float(dtype):
        return _on_integers(op, dtype).format(*operands)
    if op in LIBDEVICE:
        return f"libdevice.{LIBDEVICE[op]}({', '.join(operands)})"
    return (_ON_FLOATS.get(op) or _EXACT[dtype][op]).format(*operands)


def _on_integers(op: str, dtype: DType) -> str:
    signed, bits = dtype.kind == "i", dtype.itemsize * 8
    trivial = "({1} == 0) | ({1} == -1)" if signed else "{1} == 0"
    in_range = f"{{1}}.to(tl.uint{bits}) < {bits}"
    if op == "div":
        return f"tl.where({trivial}, {{0}} * {{1}}, {{0}} // tl.where({trivial}, 1, {{1}}))"
    if op == "rem":
        return f"{{0}} % tl.where({trivial}, 1, {{1}})"
    if op == "not":  # The interpreter's `~` fails on unsigned types.
        return f"{{0}} ^ {-1 if signed else 2**bits - 1}"
    if op == "abs":
        return "tl.where({0} < 0, 0 - {0}, {0})" if signed else "{0}"
    if op == "shift_right" and signed:
        return f"{{0}} >> tl.where({in_range}, {{1}}, {bits - 1})"
    if op in ("shift_left", "shift_right"):
        shift = "<<" if op == "shift_left" else ">>"
        return f"tl.where({in_range}, {{0}} {shift} ({{1}} & {bits - 1}), 0)"
    return _ON_INTEGERS[op]


def _next_16_bit_float(a: str, b: str, dtype: DType) -> str:
    x, y, name = f"{a}.to(tl.float32)", f"{b}.to(tl.float32)", type_name(dtype)
    bits, toward = (f"{value}.to(tl.int16, bitcast=True)" for value in (a, b))
    stepped = f"tl.where(({x} < {y}) == ({x} > 0), {bits} + 1, {bits} - 1)"
    moved = f"tl.where({x} == 0, ({toward} & -32768) | 1, {stepped}).to({name}, bitcast=True)"
    ordered = f"({x} < {y}) | ({y} < {x})"
    return f"tl.where({ordered}, {moved}, tl.where({x} == {y}, {b}, ({x} + {y}).to({name})))"


def accumulator_type(dtype: DType) -> DType:
    if is_float(dtype):
        return widened(dtype)
    return INT32 if dtype.itemsize < 4 else dtype
