"""Each elementwise op as a WGSL expression, with the IR's meaning.

A narrow integer is held in 32 bits and a 16-bit float in an f32, and each is rounded to its type
after every op. A 64-bit type that the adapter lacks is a `vec2u`, with the low word first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, is_float, kind, short_name
from .target import Target

_UINT32 = np.dtype(np.uint32)
_FOR_FLOAT64 = (
    "exp expm1 log log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
)
_FOR_FLOAT32 = f"{_FOR_FLOAT64} erf erfc erfinv pow nextafter hypot rem"
FUNCTIONS = {FLOAT32: frozenset(_FOR_FLOAT32.split()), FLOAT64: frozenset(_FOR_FLOAT64.split())}
"""These are in `library/`, since WGSL's own may be wrong from the fourth digit on."""
_COMPARISONS = {"eq": "{0} == {1}", "ne": "!({0} == {1})", "lt": "{0} < {1}", "le": "{0} <= {1}"}
_ARITHMETIC = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}"}
_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"}
_ROUNDED = _ARITHMETIC | {
    "sub": "{0} - kept_{t}({1})",  # Or else x - x would be 0 for an infinity.
    "div": "{0} / kept_{t}({1})",
    "sqrt": "sqrt({0})",
    "rsqrt": "{t}(1) / kept_{t}(sqrt({0}))",
}
# WGSL may assume that no float is NaN, so these test the bits.
_ON_FLOATS = {
    "neg": "neg_{t}({0})",
    "abs": "abs_{t}({0})",
    "floor": "floor_{t}({0})",
    "ceil": "ceil_{t}({0})",
    "round": "round_{t}({0})",
    "maximum": "select({1}, {0}, is_nan_{t}({0}) | (({0} > {1}) & !is_nan_{t}({1})))",
    "minimum": "select({1}, {0}, is_nan_{t}({0}) | (({0} < {1}) & !is_nan_{t}({1})))",
    "eq": "({0} == {1}) & are_ordered_{t}({0}, {1})",
    "ne": "!(({0} == {1}) & are_ordered_{t}({0}, {1}))",
    "lt": "({0} < {1}) & are_ordered_{t}({0}, {1})",
    "le": "({0} <= {1}) & are_ordered_{t}({0}, {1})",
}
FLOAT_OPS = frozenset({*_ROUNDED, *_ON_FLOATS})
"""The ops that every float type has."""
_ON_BOOLS = _BITWISE | {
    "not": "!{0}",
    "xor": "{0} != {1}",
    "maximum": "{0} | {1}",
    "minimum": "{0} & {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "!{0} & {1}",
    "le": "!{0} | {1}",
}
_ON_INTEGERS = (_ARITHMETIC | _BITWISE | _COMPARISONS) | {
    "neg": "{t}(0) - {0}",
    "abs": "select({0}, {t}(0) - {0}, {0} < {t}(0))",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "div": "select({0} / {1}, {t}(0), {1} == {t}(0))",
    # Vulkan leaves `%` undefined on negative numbers.
    "rem": "select({0} - {0} / {1} * {1}, {t}(0), {1} == {t}(0))",
    "shift_left": "select({t}(0), {0} << u32({1}), {u}({1}) < {bits})",
    "shift_right": "select(({0} >> ({bits} - 1)) >> 1, {0} >> u32({1}), {u}({1}) < {bits})",
}
_ON_PAIRS = _BITWISE | {
    "add": "add_pair({0}, {1})",
    "sub": "add_pair({0}, neg_pair({1}))",
    "mul": "mul_pair({0}, {1})",
    "neg": "neg_pair({0})",
    "abs": "abs_pair({0}, {signed})",
    "div": "div_pair({0}, {1}, {signed})",
    "rem": "rem_pair({0}, {1}, {signed})",
    "maximum": "select({0}, {1}, less_pair({0}, {1}, {signed}))",
    "minimum": "select({1}, {0}, less_pair({0}, {1}, {signed}))",
    "shift_left": "shift_left_pair({0}, {1})",
    "shift_right": "shift_right_pair({0}, {1}, {signed})",
    "eq": "all({0} == {1})",
    "ne": "any({0} != {1})",
    "lt": "less_pair({0}, {1}, {signed})",
    "le": "!less_pair({1}, {0}, {signed})",
}
COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
"""The op for each kind of reduction. A scatter's "add" and "mul" are ops' names already."""


def _is_signed(dtype: DType) -> str:
    return "true" if dtype.kind == "i" else "false"


class Scalars:
    """Operands are names or calls, and so need no parentheses."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def is_pair(self, dtype: DType) -> bool:
        has_type = self._target.has_float64 if dtype == FLOAT64 else self._target.has_int64
        return dtype.itemsize == 8 and not has_type

    def type_name(self, dtype: DType) -> str:
        if dtype == BOOL:
            return "bool"
        return "vec2u" if self.is_pair(dtype) else f"{kind(dtype)}{max(dtype.itemsize, 4) * 8}"

    def from_bits(self, bits: str, dtype: DType) -> str:
        """`bits` is a `vec2u` for a 64-bit type, or else a `u32` whose low bits count."""
        name = self.type_name(dtype)
        if dtype.itemsize == 8:
            return bits if self.is_pair(dtype) else f"bitcast<{name}>(join_words({bits}))"
        if dtype == BOOL:
            return f"(({bits} & 255u) != 0u)"
        if dtype.itemsize == 2 and is_float(dtype):
            return f"from_{short_name(dtype)}({bits})"
        return self._rounded(bits if name == "u32" else f"bitcast<{name}>({bits})", dtype)

    def to_bits(self, x: str, dtype: DType) -> str:
        if dtype.itemsize == 8:
            return x if self.is_pair(dtype) else f"split_words(bitcast<u64>({x}))"
        if dtype.itemsize == 2 and is_float(dtype):
            return f"to_{short_name(dtype)}({x})"
        return f"u32({x})" if dtype == BOOL else f"bitcast<u32>({x})"

    def _rounded(self, x: str, dtype: DType) -> str:
        if dtype.itemsize >= 4 or dtype == BOOL:
            return x
        if is_float(dtype):
            return self.from_bits(self.to_bits(x, dtype), dtype)
        return f"extractBits({x}, 0u, {dtype.itemsize * 8}u)"

    def literal(self, number: Any, dtype: DType) -> str:
        if dtype == BOOL:
            return "true" if number else "false"
        if dtype.itemsize == 8:
            low, high = np.array([number], dtype).view(np.uint32)
            return self.from_bits(f"vec2u({low}u, {high}u)", dtype)
        if not is_float(dtype):
            return f"{self.type_name(dtype)}({int(number)})"
        if 1e-30 < abs(float(number)) < 1e30:
            return f"kept_f32({float(number):.9e}f)"
        return f"float_of({np.array(number, FLOAT32).view(np.uint32):#x}u)"

    def cast(self, x: str, old: DType, new: DType) -> str:
        name = self.type_name(new)
        if old == new:
            return x
        if new == BOOL:
            return f"({self.expression('ne', [x, self.literal(0, old)], old, BOOL)})"
        if old == BOOL:
            return f"select({self.literal(0, new)}, {self.literal(1, new)}, {x})"
        if self.is_pair(old):
            if is_float(new):
                return self._rounded(f"float_of_pair({x}, {_is_signed(old)})", new)
            return x if self.is_pair(new) else self.from_bits(f"{x}.x", new)
        if self.is_pair(new):
            if is_float(old):
                return f"pair_of_float({x})"
            return f"pair_of_int({x})" if old.kind == "i" else f"vec2u({x}, 0u)"
        if is_float(old) and not is_float(new) and new.itemsize < 8 and new != INT32:
            # Through a wider integer, so that a value out of range wraps as it does in PyTorch.
            wide = INT64 if new == _UINT32 else INT32
            return self.cast(self.cast(x, old, wide), wide, new)
        if {old.kind, new.kind} == {"i", "u"} and new.itemsize == 8:
            # wgpu would extend it by the new type's sign, and not by the old one's.
            return f"bitcast<{name}>({old.kind}64({x}))"
        return self._rounded(f"{name}({x})", new)

    def expression(self, op: str, operands: Sequence[str], dtype: DType, result: DType) -> str:
        """The source text of one op. `dtype` is the type of its last operand."""
        name = self.type_name(dtype)
        if op == "select":
            return "select({2}, {1}, {0})".format(*operands)
        if op == "cast":
            return self.cast(operands[0], dtype, result)
        if op == "bitcast":
            return self.from_bits(self.to_bits(operands[0], dtype), result)
        if dtype == BOOL:
            return _ON_BOOLS[op].format(*operands)
        if self.is_pair(dtype):
            return _ON_PAIRS[op].format(*operands, signed=_is_signed(dtype))
        if not is_float(dtype):
            text = _ON_INTEGERS[op].format(*operands, t=name, u=f"u{name[1:]}", bits=name[1:])
        elif op in _ON_FLOATS:
            return _ON_FLOATS[op].format(*operands, t=name)
        elif op in _ROUNDED:
            text = f"kept_{name}({_ROUNDED[op].format(*operands, t=name)})"
        else:
            text = f"{op}_{name}({', '.join(operands)})"
        return self._rounded(text, result)

    def combine(self, how: str, a: str, b: str, dtype: DType) -> str:
        """One step of a reduction or of a scatter."""
        op = COMBINERS.get(how, how)
        if dtype == BOOL:
            op = "or" if op in ("add", "maximum") else "and"
        return self.expression(op, [a, b], dtype, dtype)
