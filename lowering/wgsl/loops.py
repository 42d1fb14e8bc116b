"""Elementwise and reduction kernels. A row goes to one thread, or to a whole workgroup."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from ...ir.types import DType, ceil_div, is_float
from ..fusion.expr import Expr, expressions, neutral, reduction_rounds, roots_of, walk
from ..fusion.index import Axis
from ..fusion.kernels import Loops
from .code import Code
from .expressions import Expressions
from .limits import library_iterations, require_32_bits, require_short_loops
from .target import WORKGROUP, Target

_RUN = 32
"""A thread's sum restarts after this many terms, so that it rounds less."""
_SHORT_ROW = 32
_LONG_ROW, _ROW_CHUNK = 16384, 4096
_LONG_COLUMN, _COLUMN_CHUNK = 256, 128


def partial_sum_length(rows: int, length: int, is_contiguous: bool) -> int:
    """Keeps each thread's loop short, which also rounds less."""
    if is_contiguous:
        return length if length <= _LONG_ROW else _ROW_CHUNK
    return length if length <= _LONG_COLUMN else _COLUMN_CHUNK


def loop_kernel(kernel: Loops, target: Target) -> Code:
    return _LoopWriter(kernel, target).code()


def _shares_rows(kernel: Loops, length: int, exprs: Sequence[Expr]) -> bool:
    """Whether a workgroup takes each row, so that neighbouring threads load neighbouring words."""
    if length > _LONG_COLUMN or length <= _SHORT_ROW:
        return length > _SHORT_ROW
    offsets = [x.attr.offset for x in exprs if x.op == "load"]
    return any(x.stride(axis) == 1 for x in offsets for axis in kernel.inner)


class _LoopWriter:
    def __init__(self, kernel: Loops, target: Target) -> None:
        self._kernel, self._out = kernel, Expressions(target)
        self._rows = Axis("row", math.prod(x.size for x in kernel.outer))
        self._terms = Axis("term", math.prod(x.size for x in kernel.inner))
        require_32_bits([], self._rows.size, self._terms.size)
        self._is_shared = _shares_rows(kernel, self._terms.size, expressions(kernel.stores))
        self._step = WORKGROUP if self._is_shared else 1
        self._shared_types: dict[str, None] = {}
        self._iterations = 0

    def code(self) -> Code:
        kernel, out, rows = self._kernel, self._out, self._rows.size
        out.write(f"let row = {'group' if self._is_shared else f'group * {WORKGROUP} + lane'};")
        out.write(f"if row >= {rows} {{ return; }}")
        out.split(self._rows, kernel.outer)
        for extent in (x for x in kernel.extents if x.axis in kernel.outer):
            out.write(f"if {extent.axis.name} >= {out.extent(extent)} {{ return; }}")
        for reductions in reduction_rounds(kernel.stores):
            self._reduce(reductions)
        self._hoist(roots_of(kernel.stores))
        if self._is_shared:
            out.write("storageBarrier();")  # All threads have loaded what thread 0 may replace.
        along = [x for x in kernel.stores if any(i.axes() & {*kernel.inner} for i in x.indices())]
        if along:
            with self._each_term(roots_of(along)):
                out.store(along)
        with out.block("if lane == 0") if self._is_shared else contextlib.nullcontext():
            out.store([x for x in kernel.stores if x not in along])
        require_short_loops(self._iterations)
        shared = (f"var<workgroup> all_{x}: array<{x}, {WORKGROUP}>;\n" for x in self._shared_types)
        name = "reduction" if kernel.inner else "loops"
        workgroups = rows if self._is_shared else ceil_div(rows, WORKGROUP)
        return Code(name, len(kernel.parameters), "".join(shared), out.write.text(), workgroups)

    def _hoist(self, roots: Sequence[Expr]) -> None:
        """Computes what is the same for the whole row."""
        out = self._out
        out.compute([x for x in walk(roots, out.names) if x.axes.isdisjoint(self._kernel.inner)])

    @contextlib.contextmanager
    def _each_term(self, roots: Sequence[Expr]) -> Iterator[None]:
        out, inner, length = self._out, self._kernel.inner, self._terms.size
        ends = {x.axis: out.extent(x) for x in self._kernel.extents if x.axis in inner}
        end = str(length)
        if inner and inner[0] in ends:
            end = f"{ends.pop(inner[0])} * {length // inner[0].size}"
        start, step = "lane" if self._is_shared else "0", self._step
        each = 1 + library_iterations(walk(roots, out.names))
        self._iterations += (ceil_div(length, step) + 1) * each
        with out.block(f"for (var term = {start}; term < {end}; term += {step})"):
            out.split(self._terms, inner)
            for axis, name in ends.items():
                out.write(f"if {axis.name} >= {name} {{ continue; }}")
            yield

    def _reduce(self, reductions: Sequence[Expr]) -> None:
        out, scalars, terms = self._out, self._out.scalars, [x.args[0] for x in reductions]
        self._hoist(terms)
        starts = (scalars.literal(neutral(x.attr, x.dtype).number, x.dtype) for x in reductions)
        totals = [out.define(text, "total", "var") for text in starts]
        is_long = self._terms.size > _RUN * self._step
        earlier = {
            total: out.define(total, "earlier", "var")
            for x, total in zip(reductions, totals, strict=True)
            if is_long and x.attr == "sum" and is_float(x.dtype)
        }
        with self._each_term(terms):
            if earlier:
                with out.block(f"if u32(term) % {_RUN * self._step}u < {self._step}u"):
                    out.write(*(f"{kept} += {x}; {x} = 0.0;" for x, kept in earlier.items()))
            out.compute(terms)
            for x, total, term in zip(reductions, totals, terms, strict=True):
                out.write(f"{total} = {scalars.combine(x.attr, total, out.names[term], x.dtype)};")
        out.write(*(f"{total} += {kept};" for total, kept in earlier.items()))
        for x, total in zip(reductions, totals, strict=True):
            if self._is_shared:
                self._across_threads(x.attr, total, x.dtype)
            out.names[x] = total

    def _across_threads(self, how: str, total: str, dtype: DType) -> None:
        """Combines the threads' totals in a tree, and gives each thread the result."""
        out, name = self._out, self._out.scalars.type_name(dtype)
        self._shared_types[name] = None
        self._iterations += WORKGROUP.bit_length()
        out.write(f"all_{name}[lane] = {total};", "workgroupBarrier();")
        with out.block(f"for (var width = {WORKGROUP // 2}; width > 0; width >>= 1u)"):
            with out.block("if lane < width"):
                other = out.define(f"all_{name}[lane + width]")
                out.write(f"{total} = {out.scalars.combine(how, total, other, dtype)};")
                out.write(f"all_{name}[lane] = {total};")
            out.write("workgroupBarrier();")
        out.write(f"{total} = all_{name}[0];", "workgroupBarrier();")
