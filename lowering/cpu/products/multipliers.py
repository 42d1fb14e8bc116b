"""The instruction at the heart of a matrix product, by instruction set and operand types.

Each adds, to every 32-bit lane of a sum, the products of the `terms` narrow numbers that two words
hold. So a tile only ever moves words, and is the same code for all of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....ir.types import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, DType, is_float, is_integer
from ..emit.builder import Register
from ..machine import Machine


class Multiplier(NamedTuple):
    total: DType
    operands: tuple[DType, DType]
    instruction: str = ""
    """Empty for a multiplication and an addition in the type of the total."""
    feature: str = ""
    vector_bytes: int = 0
    intrinsic: str = ""
    argument: str = ""
    """The element type of the intrinsic's operands."""
    is_swapped: bool = False
    """Whether the intrinsic takes the operands in the other order."""

    @staticmethod
    def plain(dtype: DType) -> Multiplier:
        return Multiplier(dtype, (dtype, dtype))

    @property
    def terms(self) -> int:
        return self.total.itemsize // self.operands[0].itemsize

    @property
    def unrolls(self) -> bool:
        """LLVM reorders the integer additions of an unrolled tile, and then lacks registers."""
        return is_float(self.total) or self.instruction not in ("", "pmaddwd")

    def swapped(self) -> Multiplier:
        if self.operands[0] == self.operands[1]:
            return self
        return self._replace(operands=self.operands[::-1], is_swapped=not self.is_swapped)

    def add(self, total: Register, a: Register, b: Register) -> Register:
        """`total + a b`. The words of `a` and `b` have the register type of the total."""
        if not self.instruction:
            return a.intrinsic("fmuladd", b, total) if is_float(self.total) else total + a * b
        lanes = total.lanes * (1 if self.argument == "i32" else self.terms)
        pair = [x.regrouped(self.argument, lanes) for x in ((b, a) if self.is_swapped else (a, b))]
        if self.instruction == "pmaddwd":  # It has no operand for the total.
            return total + total.function.call(self.intrinsic, pair, total.base, total.lanes)
        return total.function.call(self.intrinsic, [total, *pair], total.base, total.lanes)


_BF16 = FLOAT32, (BFLOAT16, BFLOAT16)
_MIXED, _BYTES, _SHORTS = ((INT32, x) for x in ((UINT8, INT8), (INT8, INT8), (INT16, INT16)))
_X86, _NEON = "llvm.x86.", "llvm.aarch64.neon."
TABLE = (
    Multiplier(*_BF16, "vdpbf16ps", "avx512bf16", 64, f"{_X86}avx512bf16.dpbf16ps.512", "bfloat"),
    Multiplier(*_BF16, "bfdot", "bf16", 16, f"{_NEON}bfdot.v4f32.v8bf16", "bfloat"),
    Multiplier(*_MIXED, "vpdpbusd", "avx512vnni", 64, f"{_X86}avx512.vpdpbusd.512", "i32"),
    Multiplier(*_MIXED, "vpdpbusd", "avxvnni", 32, f"{_X86}avx512.vpdpbusd.256", "i32"),
    Multiplier(*_BYTES, "sdot", "dotprod", 16, f"{_NEON}sdot.v4i32.v16i8", "i8"),
    # Bytes are widened for this one: pmaddubsw, which takes them as they are, saturates.
    Multiplier(*_SHORTS, "pmaddwd", "avx512bw", 64, f"{_X86}avx512.pmaddw.d.512", "i16"),
    Multiplier(*_SHORTS, "pmaddwd", "avx2", 32, f"{_X86}avx2.pmadd.wd", "i16"),
    Multiplier(*_SHORTS, "pmaddwd", "sse2", 16, f"{_X86}sse2.pmadd.wd", "i16"),
)
"""The fastest first."""


def holds(wide: DType, narrow: DType) -> bool:
    """Whether a cast from `narrow` keeps every value, and the kind of number."""
    if is_float(wide) and is_float(narrow):
        return wide == narrow or wide.itemsize > narrow.itemsize
    return is_integer(wide) and is_integer(narrow) and np.can_cast(narrow, wide)


def multipliers(machine: Machine, total: DType, left: DType, right: DType) -> Iterator[Multiplier]:
    """Those of several terms that this machine has for such operands, the fastest first."""
    for entry in TABLE:
        is_there = entry.feature in machine.features and entry.vector_bytes == machine.vector_bytes
        for x in dict.fromkeys((entry, entry.swapped())) if is_there else ():
            if x.total == total and all(map(holds, x.operands, (left, right))):
                yield x
