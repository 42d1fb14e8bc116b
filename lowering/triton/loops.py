"""Elementwise and reduction kernels. A program takes one tile, or one band of whole rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir.types import ceil_div
from ..fusion.expr import (
    INNER,
    Expr,
    Store,
    expressions,
    indices_of,
    neutral,
    reduction_rounds,
    roots_of,
    walk,
    with_axes,
)
from ..fusion.index import Axis, Index, needs_64_bits, of, unflatten
from ..fusion.kernels import Extent, Loops
from . import scalars
from .code import Writer, next_power_of_two
from .expressions import Expressions, hole

_VECTOR = 8
"""A size that is no multiple of this has a mask that stops Triton from loading 16 bytes at once."""
_LARGE = 1 << 18
_COLUMNS = 64
# Each lane adds its terms one by one, so a longer row or column than this would round too much.
_MAX_ROW, _MAX_COLUMN = 1 << 19, 8192


class Nest(NamedTuple):
    """A loop kernel over one or two axes."""

    form: str
    """flat; transposing, over two outer axes; or rows or columns, which reduce the second axis."""
    axes: tuple[Axis, ...]
    stores: Sequence[Store]
    wide: bool
    """Whether its indices need 64 bits."""
    tile_loads: int
    size: int
    """How many expressions it has."""
    extents: Sequence[Extent]


class Tiling(NamedTuple):
    tile: tuple[int, ...]
    masked: tuple[bool, ...]
    looped: bool = False
    """Whether a row is too long for the registers, and is read for each round of reductions."""
    peeled: bool = False
    """Whether full tiles take a branch without masks."""
    in_place: bool = False

    @property
    def warps(self) -> int:
        elements = math.prod(self.tile)
        return 8 if elements >= 2048 else min(max(elements // 128, 1), 4)


def nest_of(kernel: Loops) -> Nest:
    exprs = expressions(kernel.stores)
    offsets = [x.attr.offset for x in exprs if x.op == "load"]
    outer = [axis for axis in kernel.outer if axis.size > 1]
    if kernel.inner:
        accesses = [x for x in offsets if not x.axes().isdisjoint(kernel.inner)]
        along = sum(any(x.stride(axis) == 1 for axis in kernel.inner) for x in accesses)
        across = sum(any(x.stride(axis) == 1 for axis in outer) for x in accesses)
        form, groups = "columns" if across > along else "rows", {"x": outer, INNER: kernel.inner}
    elif cut := _transposed_at(outer, [*offsets, *(x.offset for x in kernel.stores)]):
        form, groups = "transposing", {"y": outer[:cut], "x": outer[cut:]}
    else:
        form, groups = "flat", {"x": outer}
    merged = {Axis(name, math.prod(x.size for x in old)): old for name, old in groups.items()}
    parts: dict[Axis, Index] = {}
    for new, old in merged.items():
        parts |= dict(zip(old, unflatten(of(new), tuple(x.size for x in old)), strict=True))
    stores = with_axes(kernel.stores, parts)
    wide = needs_64_bits(indices_of(stores), *(axis.size for axis in merged))
    whole = {axis for axis in merged if axis.size > 1}
    loads = sum(x.op == "load" and x.axes >= whole for x in expressions(stores))
    extents = [
        x._replace(axis=new, unit=math.prod(axis.size for axis in old[old.index(x.axis) + 1 :]))
        for new, old in merged.items()
        for x in kernel.extents
        if x.axis in old
    ]
    return Nest(form, tuple(merged), stores, wide, loads, len(exprs), extents)


def _transposed_at(axes: Sequence[Axis], offsets: Sequence[Index]) -> int:
    """How many axes go down a tile, if some access is contiguous along the last of those."""
    for cut, axis in enumerate(axes[:-1], 1):
        is_large = min(axis.size, math.prod(x.size for x in axes[cut:])) >= 16
        if is_large and any(x.stride(axis) == 1 and x.stride(axes[-1]) != 0 for x in offsets):
            return cut
    return 0


def partial_sum_length(rows: int, length: int, is_contiguous: bool) -> int:
    """Splits a reduction that would leave most of the GPU idle, or that would round too much."""
    if is_contiguous:
        if length <= (_MAX_ROW if rows >= 256 else 1 << (16 if rows == 1 else 17)):
            return length
        chunk = min(max(8192, rows * length // 2048), _MAX_ROW // 4)
    else:
        if length <= (_MAX_COLUMN if rows >= 128 * _COLUMNS else 512):
            return length
        chunk = min(max(128, ceil_div(rows, _COLUMNS) * length // 512), _MAX_COLUMN // 4)
    # Equal parts need no guard, and can share a kernel with elementwise work.
    whole = next_power_of_two(chunk)
    least = ceil_div(length, 2 * whole)
    if length % whole:
        for parts in range(least, 4 * least):
            if length % (parts * _VECTOR) == 0:
                return length // parts
    return whole


def choose_tiling(nests: Sequence[Nest], in_place: bool) -> Tiling:
    """One tiling for all of `nests`, which differ only in sizes and strides."""
    nest = max(nests, key=lambda nest: math.prod(axis.size for axis in nest.axes))
    first, last = (next_power_of_two(nest.axes[i].size) for i in (0, -1))
    is_heavy = nest.tile_loads > 6 or nest.size > 96
    tile: tuple[int, ...]
    if nest.form == "flat":
        tile = (min(first, 512 if is_heavy or first < _LARGE else 1024),)
    elif nest.form == "transposing":
        tile = min(first, 16 if is_heavy else 32), min(last, 32)
    elif nest.form == "columns":
        height = min(first, max(_COLUMNS, 512 // last))
        tile = height, min(last, (512 if is_heavy else 2048) // height)
    else:
        span = last if last <= (2048 if is_heavy else 4096) else 2048
        tile = min(first, max((512 if is_heavy else 1024) // span, 1)), span
    sizes = [[nest.axes[i].size for nest in nests] for i in range(len(tile))]
    masked = tuple(any(n % edge for n in own) for own, edge in zip(sizes, tile, strict=True))
    looped = nest.form in ("rows", "columns") and max(sizes[-1]) > tile[-1]
    peeled = nest.form == "flat" and first >= _LARGE and any(n % _VECTOR for n in sizes[0])
    return Tiling(tile, masked, looped, peeled, in_place)


def program_count(nest: Nest, tiling: Tiling) -> int:
    counts = [ceil_div(axis.size, edge) for axis, edge in zip(nest.axes, tiling.tile, strict=True)]
    return math.prod(counts) if nest.form == "transposing" else counts[0]


def body(nest: Nest, tiling: Tiling) -> str:
    """The kernel's source, with holes for its sizes. The caller defines `program` before it."""
    write = Writer()
    masks = {
        axis: f"{axis.name}_inside" if masked else None
        for axis, masked in zip(nest.axes, tiling.masked, strict=True)
    }
    out = Expressions(write, masks, nest.wide)
    widen = ".to(tl.int64)" * nest.wide

    def span(position: int, start: str) -> None:
        axis = nest.axes[position]
        for extent in nest.extents if axis.name != INNER else ():
            if extent.axis == axis:
                out.return_past(extent, start.removesuffix(" + "), tiling.tile[position])
        laid = "" if len(nest.axes) == 1 else ("[:, None]", "[None, :]")[position]
        write(f"{axis.name} = {start}tl.arange(0, {tiling.tile[position]}){laid}{widen}")
        if masks[axis]:
            write(f"{masks[axis]} = {axis.name} < {hole(axis.size)}")

    if nest.form == "transposing":
        across = hole(ceil_div(nest.axes[1].size, tiling.tile[1]))
        span(0, f"(program // {across}){widen} * {tiling.tile[0]} + ")
        span(1, f"(program % {across}){widen} * {tiling.tile[1]} + ")
    else:
        span(0, f"program{widen} * {tiling.tile[0]} + ")
    if nest.form in ("rows", "columns"):
        reductions = _Reductions(nest, tiling, out)
        if tiling.looped:
            reductions.in_loops(lambda: span(1, "start + "))
        else:
            span(1, "")
            reductions.in_registers()
    elif tiling.peeled:
        with out.block(f"if program < {hole(nest.axes[0].size // tiling.tile[0])}"):
            out.masks = dict.fromkeys(masks)
            out.store(nest.stores, nest.axes, tiling.in_place)
        with out.block("else"):
            out.masks = dict(masks)
            out.store(nest.stores, nest.axes, tiling.in_place)
    else:
        out.store(nest.stores, nest.axes, tiling.in_place)
    return write.text()


class _Reductions:
    def __init__(self, nest: Nest, tiling: Tiling, out: Expressions) -> None:
        self._stores, self._tiling, self._out = nest.stores, tiling, out
        self._rows, self._terms = nest.axes
        self._extents = [x for x in nest.extents if x.axis == self._terms]

    def _neutral(self, x: Expr, shape: str = "[]") -> str:
        wide = scalars.accumulator_type(x.dtype)
        return scalars.literal(neutral(x.attr, x.dtype).number, wide, shape)

    def _term(self, x: Expr) -> str:
        (term,), out = x.args, self._out
        text = scalars.cast(out.names[term], x.dtype, scalars.accumulator_type(x.dtype))
        if mask := out.masks[self._terms]:
            text = f"tl.where({mask}, {text}, {self._neutral(x)})"
        if self._rows not in term.axes or self._terms not in term.axes:
            text = f"tl.broadcast_to({text}, {list(self._tiling.tile)})"
        return text

    def _total(self, x: Expr, terms: str) -> str:
        text = f"tl.reduce({terms}, 1, {scalars.COMBINERS[x.attr]})[:, None]"
        return scalars.cast(text, scalars.accumulator_type(x.dtype), x.dtype)

    def in_registers(self) -> None:
        self._out.reduce = lambda x: self._total(x, self._term(x))
        self._out.store(self._stores, [self._rows], self._tiling.in_place)

    def in_loops(self, span: Callable[[], None]) -> None:
        out, tiling = self._out, self._tiling
        outermost = (x for x in self._extents if x.unit * x.size == self._terms.size)
        end = next(map(out.extent, outermost), hole(self._terms.size))
        loop = f"for start in range(0, {end}, {tiling.tile[1]})"
        for sums in reduction_rounds(self._stores):
            self._hoist([x.args[0] for x in sums])
            partial = [out.define(self._neutral(x, str(list(tiling.tile))), "sum") for x in sums]
            with out.block(loop):
                span()
                out.compute(x.args[0] for x in sums)
                for x, name in zip(sums, partial, strict=True):
                    out.write(f"{name} = {scalars.COMBINERS[x.attr]}({name}, {self._term(x)})")
            for x, name in zip(sums, partial, strict=True):
                out.names[x] = out.define(self._total(x, name))
        self._hoist(roots_of(self._stores))
        along = [x for x in self._stores if self._terms in x.offset.axes()]
        if along:
            with out.block(loop):
                span()
                out.store(along, [self._rows], tiling.in_place)
        out.store([x for x in self._stores if x not in along], [self._rows], tiling.in_place)

    def _hoist(self, roots: list[Expr]) -> None:
        self._out.compute([x for x in walk(roots, self._out.names) if self._terms not in x.axes])
