"""Turns float32 matrices in scratch memory into words of two bfloat16s, for such a multiplier."""

from __future__ import annotations

from typing import NamedTuple

from ....ir.types import BFLOAT16, FLOAT32
from ..emit.builder import Function, Register
from ..emit.elementwise import compute, to_memory
from ..products.tiles import first_lanes
from .visibility import F32


def _narrowed(x: Register) -> Register:
    return to_memory(compute("cast", BFLOAT16, FLOAT32, x), BFLOAT16)


class RowPairs(NamedTuple):
    """Row `n` of the target gets rows `2n` and `2n + 1`. It may be the source."""

    width: int
    lanes: int
    stride: int

    def call(self, source: Register, rows: Register, target: Register) -> None:
        source.function.call_shared(self, self._write, source, rows, target)

    def _write(self, f: Function) -> None:
        source, rows, target = f.parameters
        with f.loop(0, rows, 2) as row, f.loop(0, self.width, self.lanes) as column:
            at = source.at(row.counter * self.stride + column.counter, F32)
            even, odd = (at.at(x, F32).load(F32, self.lanes) for x in (0, self.stride))
            odd = (row.counter + 1 < rows).choose(odd, 0)
            low, high = (_narrowed(x).convert("zext", "i32") for x in (even, odd))
            place = target.at(row.counter // 2 * self.stride + column.counter, F32)
            place.store(low | high.apply("shl", 16))


class ColumnPairs(NamedTuple):
    """Narrows the first `columns` of each row in place, with zeros after them."""

    lanes: int
    stride: int

    def call(self, start: Register, rows: Register, columns: Register) -> None:
        start.function.call_shared(self, self._write, start, rows, columns)

    def _write(self, f: Function) -> None:
        start, rows, columns = f.parameters
        with f.loop(0, rows) as row, f.loop(0, columns, self.lanes) as column:
            line = start.at(row.counter * self.stride, F32)
            wide = line.at(column.counter, F32).load(F32, self.lanes)
            is_real = first_lanes(columns - column.counter, self.lanes)
            line.at(column.counter, "i16").store(_narrowed(is_real.choose(wide, 0)))
