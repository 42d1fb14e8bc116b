"""Gets one pass's share of a product's operands to where its tiles read them."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ....ir.types import Shape, strides_of
from ...fusion.index import Axis, of
from ...fusion.kernels import Extent, Product
from ..emit.builder import Register, digits, product
from ..emit.elementwise import memory_type, register_type
from ..emit.entry import KernelWriter
from ..emit.scope import Scope
from ..emit.spans import Span
from .blocking import SKEW, STRIP_ROWS, TILE_ROWS, Blocking, Side, Summed
from .converting import Converter, Run, with_strides
from .tiles import Depth, Pack, merged


class Packer:
    def __init__(
        self,
        writer: KernelWriter[Product],
        plan: Blocking,
        spans: Mapping[Axis, Span],
        extents: Mapping[Extent, Register],
    ) -> None:
        self.f, self.kernel, self.pointers = writer.f, writer.kernel, writer.pointers
        self.plan, self.spans, self.extents = plan, spans, extents
        dtype = plan.factors.multiplier.total
        self.base, self.lanes = register_type(dtype), writer.machine.lanes(dtype)
        self.terms = plan.depth_block * math.prod(size for size, _, _ in plan.depth[1:])
        self.panel_stride = self.terms * plan.panel_width + SKEW
        self.row_stride = self.terms + SKEW
        """Between the rows that a converter writes."""
        sizes = (
            plan.columns // plan.panel_width * self.panel_stride * plan.packs_vectors,
            self.row_stride * STRIP_ROWS * plan.packs_scalars,
            self.row_stride * self.lanes * (plan.vectors.element is not None),
        )
        self.panels, self.strip, self.staged = (writer.reserve(x * dtype.itemsize) for x in sizes)
        self.outermost = product([*map(self._length, plan.leading)] or [plan.depth[0][0]])
        """The length of the axis that passes divide."""

    def _length(self, axis: Summed) -> Register | int:
        return axis.size if axis.extent is None else self.extents[axis.extent]

    def begin_pass(
        self, scope: Scope, number: Register, column: Register, columns: Register
    ) -> None:
        f, plan, base = self.f, self.plan, self.base
        self.column, self.columns = column, columns
        self.first_term, self.per_call = number * plan.depth_block, []
        if plan.leading:
            left = f.register(self.outermost) - self.first_term
            self.per_call = [left.intrinsic("smin", plan.depth_block)]
        skipped = f.constant(0) if len(plan.leading) > 1 else self.first_term
        self.scope = scope
        self.scalars, self.vectors = (
            self._start(side).at(skipped * stride, base)
            for side, stride in zip((plan.scalars, plan.vectors), plan.depth[0][1:], strict=True)
        )

    def as_tiles_read(self, depth: Depth) -> Depth:
        plan = self.plan
        of_vectors = (
            _dense(depth, plan.panel_width) if plan.packs_vectors else [x[2] for x in depth]
        )
        strides = zip(depth, self.scalar_strides(depth), of_vectors, strict=True)
        return merged((x[0], a, b) for x, a, b in strides)

    def _start(self, side: Side) -> Register:
        held = memory_type(self.kernel.parameters[side.buffer].dtype)
        return self.pointers[side.buffer].at(self.scope.index(side.batch_offset), held)

    def pack_vectors(self, depth: Depth) -> None:
        f, side, width, lanes = self.f, self.plan.vectors, self.plan.panel_width, self.lanes
        if side.element is None:
            pack = self._pack(side, depth, 2, width, self.panel_stride)
            return self._call(pack, 2, self.column, self.columns, self.panels)
        converter, order, in_panel = self.converter(side), _order(depth, 2), _dense(depth, width)
        if side.is_across:
            runs = with_strides(self.runs(depth), in_panel, order)
            into = self.panels, width, self.panel_stride
            return converter.to_panels(self.column, self.columns, runs, *into)
        # A vector's worth of rows is converted, and then transposed like any words.
        in_row, axis = self._in_row(depth, 2), Axis("p", lanes)
        runs = with_strides(self.runs(depth), in_row, order)
        strides = merged((depth[n][0], in_row[n], in_panel[n]) for n in order)
        pack = Pack(self.base, lanes, axis, of(axis) * self.row_stride, strides, width, 0)
        with f.loop(0, self.columns, lanes) as loop:
            first, count = self.column + loop.counter, self.columns - loop.counter
            span, count = self.spans[side.axis], count.intrinsic("smin", lanes)
            converter.to_rows(span, first, count, runs, self.staged, self.row_stride)
            target = self.panel(loop.counter).at(loop.counter % width, self.base)
            pack.call(self.staged, f.constant(0), count, target, *self.per_call)
        return None

    def pack_scalars(self, depth: Depth, first: Register, count: Register) -> None:
        side, width = self.plan.scalars, self.plan.strip_width
        if side.element is None:
            pack = self._pack(side, depth, 1, width, self.terms * width)
            return self._call(pack, 1, first, count, self.strip)
        runs = with_strides(self.runs(depth), self.scalar_strides(depth), _order(depth, 1))
        if side.is_across:
            return self.converter(side).to_panels(first, count, runs, self.strip, width, 0)
        span = self.spans[side.axis]
        return self.converter(side).to_rows(span, first, count, runs, self.strip, self.row_stride)

    def converter(self, side: Side) -> Converter:
        width = self.plan.panel_width if side is self.plan.vectors else STRIP_ROWS
        return Converter(self.scope, side, self.plan.factors, self.lanes, width)

    def runs(self, depth: Depth) -> list[Run]:
        """The loops of this pass, for a converter: one for each axis of `depth`."""
        plan = self.plan
        outermost, *inner = [plan.leading] * bool(plan.leading) + [(x,) for x in plan.trailing]
        axes, lengths = [x.axis for x in outermost], [*map(self._length, outermost)]
        first = Run(axes, lengths, self.first_term, depth[0][0] or self.per_call[0])
        return [first, *(Run([x.axis], [x.size], 0, x.size) for (x,) in inner)]

    def _in_row(self, depth: Depth, which: int) -> Shape:
        """The strides in a row of converted words, which keeps the operand's order."""
        sizes = self.plan.depth_block, *(size for size, _, _ in depth[1:])
        return strides_of(sizes, _order(depth, which))

    def scalar_strides(self, depth: Depth) -> Shape:
        """Those that a tile reads the scalars with."""
        if self.plan.has_scalar_rows:
            return self._in_row(depth, 1)
        is_packed = self.plan.packs_scalars
        return _dense(depth, self.plan.strip_width) if is_packed else tuple(x[1] for x in depth)

    def _pack(self, side: Side, depth: Depth, which: int, width: int, panel_stride: int) -> Pack:
        dense = _dense(depth, width)
        strides = [(depth[n][0], depth[n][which], dense[n]) for n in _order(depth, which)]
        axis = Axis("p", side.axis.size)
        offset = side.offset.replace(lambda _: of(axis))
        lanes = width if width == TILE_ROWS else self.lanes
        periods = self.spans[side.axis].periods if side.extents else ()
        return Pack(self.base, lanes, axis, offset, merged(strides), width, panel_stride, periods)

    def _call(
        self, pack: Pack, which: int, first: Register, count: Register, panels: Register
    ) -> None:
        """Packs this pass's terms of the scalars, which are operand 1, or of the vectors."""
        f, plan = self.f, self.plan
        side, source = ((plan.scalars, self.scalars), (plan.vectors, self.vectors))[which - 1]
        runs = [*map(f.register, self.spans[side.axis].runs)] if side.extents else []
        if len(plan.leading) < 2:
            pack.call(source, first, count, panels, *runs, *self.per_call)
            return
        # The terms lie in runs with padding between, and each call packs what is left of one.
        (total,), lengths = self.per_call, [*map(self._length, plan.leading)]
        spacing = self.terms // plan.depth_block * pack.width
        with f.loop(0, lambda: loop.carried[0] < total, carried=[f.constant(0)]) as loop:
            (done,) = loop.carried
            at, start = digits(self.first_term + done, lengths), source
            for index, axis in zip(at, plan.leading, strict=True):
                start = start.at(index * axis[:3][which], self.base)
            run = (f.register(lengths[-1]) - at[-1]).intrinsic("smin", total - done)
            pack.call(start, first, count, panels.at(done * spacing, self.base), *runs, run)
            loop.carried = [done + run]

    def panel(self, column: Register) -> Register:
        plan = self.plan
        if plan.packs_vectors:
            return self.panels.at(column // plan.panel_width * self.panel_stride, self.base)
        at = Scope(self.f).inside({plan.vectors.axis: self.column + column})
        return self.vectors.at(at.index(plan.vectors.offset), self.base)

    def scalar_row_stride(self) -> int | None:
        side = self.plan.scalars
        if self.plan.packs_scalars:
            return self.row_stride if self.plan.has_scalar_rows else 1
        return None if self.spans[side.axis].is_ragged else side.offset.stride(side.axis)

    def tile_rows(self, first: Register, tile: Register) -> list[Register]:
        """A pointer for each row, or only for the first if they are evenly spaced."""
        plan, side = self.plan, self.plan.scalars
        if plan.packs_scalars:
            spacing = self.terms if plan.strip_width == TILE_ROWS else self.scalar_row_stride() or 1
            return [self.strip.at(tile * spacing, self.base)]
        is_even, span = self.scalar_row_stride() is not None, self.spans[side.axis]
        scopes = (
            Scope(self.f).inside({side.axis: span.position(first + tile + n)})
            for n in range(1 if is_even else TILE_ROWS)
        )
        return [self.scalars.at(scope.index(side.offset), self.base) for scope in scopes]


def _dense(depth: Depth, width: int) -> Shape:
    """The strides in a panel."""
    return tuple(x * width for x in strides_of(tuple(axis[0] for axis in depth)))


def _order(depth: Depth, which: int) -> list[int]:
    """The axes as they lie in the memory of operand 1 or 2, the outermost first."""
    return sorted(range(len(depth)), key=lambda number: -abs(depth[number][which]))
