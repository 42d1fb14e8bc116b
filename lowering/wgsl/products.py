"""Tiled matrix products with their epilogues. Each thread sums a block of 4 by 4 elements."""

from __future__ import annotations

import math

from ...ir.types import ceil_div, widened
from ..fusion.expr import expressions, make
from ..fusion.index import Axis, of, weighted_sum
from ..fusion.kernels import Product, Strided
from .code import Code
from .expressions import Expressions
from .limits import library_iterations, require_32_bits, require_short_loops
from .target import WORKGROUP, Target

MAX_DEPTH = 7 << 16
"""A longer sum would fail `require_short_loops`."""
_RUN = 1024
"""A sum restarts after this many terms, so that it rounds less."""
_SIDE = math.isqrt(WORKGROUP)
_TILE = 4 * _SIDE
_STEP = WORKGROUP // _SIDE
"""How many terms a tile holds at once, so that each thread loads one vector of each operand."""


def product_kernel(kernel: Product, target: Target) -> Code:
    out = Expressions(target)
    write, (batch, rows, columns) = out.write, (kernel.batch, kernel.rows, kernel.columns)
    dtype = widened(kernel.parameters[kernel.left.buffer].dtype)
    name, depth = out.scalars.type_name(dtype), Axis("term", math.prod(kernel.depth))
    down, across = ceil_div(rows.size, _TILE), ceil_div(columns.size, _TILE)
    tiles = Axis("group", batch.size * down * across)
    require_32_bits([], tiles.size)
    epilogue = 16 * (1 + library_iterations(expressions(kernel.stores)))
    require_short_loops(ceil_div(depth.size, _STEP) + epilogue)
    write(f"if group >= {tiles.size} {{ return; }}")
    out.split(tiles, [batch, Axis("down", down), Axis("across", across)])
    write(f"let top = down * {_TILE};", f"let left = across * {_TILE};")
    firsts = {batch: (batch.name, 1), rows: ("top", _TILE), columns: ("left", _TILE)}
    ends = {}
    for extent in kernel.extents:
        end, period = out.extent(extent), extent.unit * extent.size
        if extent.axis in firsts:
            first, count = firsts[extent.axis]
            at = out.define(f"{first} % {period}", "at")
            write(f"if ({at} >= {end}) & ({at} + {count} <= {period}) {{ return; }}")
        else:
            ends[extent.axis] = end
    end = str(depth.size)
    if (outermost := kernel.depth_axes[0]) in ends:
        end = f"{ends.pop(outermost)} * {depth.size // outermost.size}"
    write(f"let high = lane / {_SIDE};", f"let low = lane % {_SIDE};")
    write(f"var sums = mat4x4<{name}>();", "var earlier = sums;")
    with out.block(f"for (var start = 0; start < {end}; start += {_STEP})"):
        write("let term = start + high;")
        out.split(depth, kernel.depth_axes)
        inside = [f"(term < {end})", *(f"({axis.name} < {x})" for axis, x in ends.items())]
        write(f"let is_term = {' & '.join(inside)};")
        _load_tile(out, kernel, kernel.left, rows, "top", "lefts")
        _load_tile(out, kernel, kernel.right, columns, "left", "rights")
        write("workgroupBarrier();", f"var part = mat4x4<{name}>();")
        # Unrolled, so that each step is one iteration for `require_short_loops`.
        for term in range(0, WORKGROUP, _SIDE):
            a, b = out.define(f"lefts[{term} + high]"), out.define(f"rights[{term} + low]")
            terms = [f"{a}[{i}] * {b}" for i in range(4)]
            if kernel.skips_padding:
                terms = [
                    f"select({x}, vec4<{name}>(), is_padding_{name}({a}[{i}]))"
                    for i, x in enumerate(terms)
                ]
            write(f"part += mat4x4({', '.join(terms)});")
        write("sums += part;", "workgroupBarrier();")
        if depth.size > _RUN:
            with out.block(f"if start % {_RUN} == 0"):
                write("earlier += sums;", f"sums = mat4x4<{name}>();")
    write("sums += earlier;")
    with out.block("for (var cell = 0; cell < 16; cell++)"):
        write(f"let {rows.name} = top + high * 4 + cell / 4;")
        write(f"let {columns.name} = left + low * 4 + cell % 4;")
        with out.block(f"if ({rows.name} < {rows.size}) & ({columns.name} < {columns.size})"):
            out.names[make("product", dtype)] = out.define("sums[cell / 4][cell % 4]")
            out.store(kernel.stores)
    shared = (
        f"var<workgroup> {x}: array<vec4<{name}>, {WORKGROUP}>;\n" for x in ("lefts", "rights")
    )
    return Code("product", len(kernel.parameters), "".join(shared), write.text(), tiles.size)


def _load_tile(
    out: Expressions, kernel: Product, operand: Strided, axis: Axis, first: str, tile: str
) -> None:
    """Rows past the edge load anything, since their sums are dropped. Terms past it are zero."""
    dtype = kernel.parameters[operand.buffer].dtype
    offset = operand.offset + weighted_sum(map(of, kernel.depth_axes), operand.strides)
    vector = f"vec4<{out.scalars.type_name(dtype)}>"
    loaded = out.define(f"{vector}()", keyword="var")
    for position in range(4):
        with out.block(""):
            out.write(f"let {axis.name} = {first} + low * 4 + {position};")
            value = out.load(operand.buffer, out.index(offset), dtype)
            out.write(f"{loaded}[{position}] = {value};")
    out.write(f"{tile}[lane] = select({vector}(), {loaded}, is_term);")
