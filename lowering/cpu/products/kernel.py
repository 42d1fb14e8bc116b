"""Matrix products, convolutions among them. The epilogue runs on a strip while it is in cache."""

from __future__ import annotations

import itertools
import math

from ....ir.types import Shape, ceil_div, strides_of
from ...fusion.expr import make, roots_of
from ...fusion.index import Axis, of
from ...fusion.kernels import Product
from ..emit.builder import Module, Register, digits, product
from ..emit.elementwise import memory_type, register_type
from ..emit.entry import KernelWriter
from ..emit.scope import Scope
from ..emit.spans import Span
from ..machine import Machine
from .blocking import SKEW, STRIP_ROWS, TILE_ROWS, Side, Summed, block_length, choose_blocking
from .converting import Converter, Run, with_strides
from .padding import leave_out_padding
from .tiles import PER_CALL, Depth, Pack, Tile, merged, store_sums


class ProductWriter(KernelWriter[Product]):
    def __init__(self, module: Module, name: str, kernel: Product, machine: Machine) -> None:
        super().__init__(module, name, kernel, machine)
        self.plan = plan = choose_blocking(kernel, machine)
        self.dtype = plan.factors.multiplier.total
        self.base, self.lanes = register_type(self.dtype), machine.lanes(self.dtype)
        self.passes = ceil_div(plan.depth[0][0], plan.depth_block)
        self.terms = terms = plan.depth_block * math.prod(size for size, _, _ in plan.depth[1:])
        self.panel_stride = terms * plan.panel_width + SKEW
        self.sums_stride = plan.columns + SKEW
        strips = ceil_div(plan.rows, STRIP_ROWS) if self.passes > 1 else 1
        self.row_stride = terms + SKEW
        """Between the rows that a converter writes."""
        sizes = [
            plan.columns // plan.panel_width * self.panel_stride * plan.packs_vectors,
            self.row_stride * STRIP_ROWS * plan.packs_scalars,
            self.row_stride * self.lanes * (plan.vectors.element is not None),
            strips * STRIP_ROWS * self.sums_stride,
            plan.columns * STRIP_ROWS * plan.is_transposed,
        ]
        starts = (self.scratch.at(sum(sizes[:number]), self.base) for number in range(len(sizes)))
        self.panels, self.strip, self.staged, self.sums, self.transposed = starts
        self.scratch_bytes = sum(sizes) * self.dtype.itemsize
        self.step = min(2 * self.lanes, 16)
        """How many columns the epilogue takes at once."""
        self.extents = self.extent_values(kernel.extents)
        self.spans = {side.axis: self._span(side) for side in (plan.scalars, plan.vectors)}

    def _span(self, side: Side) -> Span:
        span = Span.of(side.axis, side.extents, self.extents)
        if isinstance(count := span.runs[0], Register) and side.axis == self.kernel.columns:
            whole = block_length(count, 1, self.step).intrinsic("smin", side.axis.size)
            return span._replace(runs=[whole])
        return span

    def write(self) -> None:
        f, plan, batch = self.f, self.plan, self.kernel.batch
        batches = self.span(batch, self.kernel.extents)
        height, rows, down = self._cut(plan.scalars, plan.rows, plan.row_unit)
        width, columns, across = self._cut(plan.vectors, plan.columns, plan.panel_width)
        # The result's rows vary slowest, so a thread keeps its rows from kernel to kernel.
        grid = [batches.count(), *((across, down) if plan.is_transposed else (down, across))]
        most = batch.size * ceil_div(plan.scalars.axis.size, plan.rows)
        most *= ceil_div(plan.vectors.axis.size, plan.columns)
        self.outermost = product([self._length(x) for x in plan.leading] or [plan.depth[0][0]])
        passes = (self.outermost + (plan.depth_block - 1)) // plan.depth_block
        scope = Scope(f, self.pointers)
        scope.evaluate(roots_of(self.kernel.stores))
        with self.own_share(product(grid), most, plan.tasks) as share, f.loop(*share) as block:
            number, *place = digits(block.counter, grid)
            scope = scope.inside({batch: batches.position(number)})
            row, column = place[::-1] if plan.is_transposed else place
            self.row, self.column = row * rows, column * columns
            self.rows = (f.register(height) - self.row).intrinsic("smin", rows)
            self.columns = (f.register(width) - self.column).intrinsic("smin", columns)
            with f.loop(0, passes) as depth_pass:
                self._pass(scope, depth_pass.counter, passes - 1)

    def _cut(self, side: Side, block: int, unit: int) -> tuple[Register | int, ...]:
        """How long a side is in this call, how long each of its blocks, and how many those are."""
        count, blocks = self.spans[side.axis].count(), ceil_div(side.axis.size, block)
        if isinstance(count, int):
            return count, block, blocks
        length = block_length(count, blocks, unit)
        return count, length, (count + length - 1) // length

    def _length(self, axis: Summed) -> Register | int:
        return axis.size if axis.extent is None else self.extents[axis.extent]

    def _variants(self, number: Register) -> list[tuple[Register | None, Depth]]:
        """The summed axes of pass `number`, as (condition, axes): the last may be shorter."""
        (size, a, b), inner, block = self.plan.depth[0], self.plan.depth[1:], self.plan.depth_block
        if self.plan.leading or size % block == 0:
            return [(None, ((PER_CALL if self.plan.leading else block, a, b), *inner))]
        is_last = number.compare("eq", self.passes - 1)
        return [(is_last ^ 1, ((block, a, b), *inner)), (is_last, ((size % block, a, b), *inner))]

    def _pass(self, scope: Scope, number: Register, last: Register | int) -> None:
        f, plan, base = self.f, self.plan, self.base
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
        variants = self._variants(number)
        for condition, depth in variants if plan.packs_vectors else ():
            with f.when(condition):
                self._pack_vectors(depth)
        with f.loop(0, self.rows, STRIP_ROWS) as strip:
            first = self.row + strip.counter
            count = (self.rows - strip.counter).intrinsic("smin", STRIP_ROWS)
            # With one pass a strip is finished at once, so all strips use the same memory.
            sums = self.sums.at(strip.counter * self.sums_stride if self.passes > 1 else 0, base)
            for condition, depth in variants:
                with f.when(condition):
                    if plan.packs_scalars:
                        self._pack_scalars(depth, first, count)
                    self._multiply(depth, first, count, sums, number > 0)
            with f.when(number.compare("eq", last)):
                self._epilogue(scope, sums, first, count)

    def _start(self, side: Side) -> Register:
        held = memory_type(self.kernel.parameters[side.buffer].dtype)
        return self.pointers[side.buffer].at(self.scope.index(side.batch_offset), held)

    def _pack_vectors(self, depth: Depth) -> None:
        f, side, width, lanes = self.f, self.plan.vectors, self.plan.panel_width, self.lanes
        if side.element is None:
            pack = self._pack(side, depth, 2, width, self.panel_stride)
            return self._call(pack, 2, self.column, self.columns, self.panels)
        converter, order, in_panel = self._converter(side), _order(depth, 2), _dense(depth, width)
        if side.is_across:
            runs = with_strides(self._runs(depth), in_panel, order)
            into = self.panels, width, self.panel_stride
            return converter.to_panels(self.column, self.columns, runs, *into)
        # A vector's worth of rows is converted, and then transposed like any words.
        in_row, axis = self._in_row(depth, 2), Axis("p", lanes)
        runs = with_strides(self._runs(depth), in_row, order)
        strides = merged((depth[n][0], in_row[n], in_panel[n]) for n in order)
        pack = Pack(self.base, lanes, axis, of(axis) * self.row_stride, strides, width, 0)
        with f.loop(0, self.columns, lanes) as loop:
            first, count = self.column + loop.counter, self.columns - loop.counter
            span, count = self.spans[side.axis], count.intrinsic("smin", lanes)
            converter.to_rows(span, first, count, runs, self.staged, self.row_stride)
            target = self._panel(loop.counter).at(loop.counter % width, self.base)
            pack.call(self.staged, f.constant(0), count, target, *self.per_call)
        return None

    def _pack_scalars(self, depth: Depth, first: Register, count: Register) -> None:
        side, width = self.plan.scalars, self.plan.strip_width
        if side.element is None:
            pack = self._pack(side, depth, 1, width, self.terms * width)
            return self._call(pack, 1, first, count, self.strip)
        runs = with_strides(self._runs(depth), self._scalar_strides(depth), _order(depth, 1))
        if side.is_across:
            return self._converter(side).to_panels(first, count, runs, self.strip, width, 0)
        span = self.spans[side.axis]
        return self._converter(side).to_rows(span, first, count, runs, self.strip, self.row_stride)

    def _converter(self, side: Side) -> Converter:
        width = self.plan.panel_width if side is self.plan.vectors else STRIP_ROWS
        return Converter(self.scope, side, self.plan.factors, self.lanes, width)

    def _runs(self, depth: Depth) -> list[Run]:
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

    def _scalar_strides(self, depth: Depth) -> Shape:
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

    def _multiply(
        self, depth: Depth, first: Register, count: Register, sums: Register, accumulate: Register
    ) -> None:
        f, plan, base, side = self.f, self.plan, self.base, self.plan.scalars
        if plan.vectors.element is not None and not plan.packs_vectors:
            return self._multiply_as_converted(depth, first, sums, accumulate)
        of_vectors = (
            _dense(depth, plan.panel_width) if plan.packs_vectors else [x[2] for x in depth]
        )
        strides = zip(depth, self._scalar_strides(depth), of_vectors, strict=True)
        depth, row_stride = merged((x[0], a, b) for x, a, b in strides), self._row_stride()
        lanes, multiplier = self.lanes, plan.factors.multiplier
        per_panel, all_vectors = plan.panel_width // lanes, ceil_div(plan.vectors.axis.size, lanes)
        with f.loop(0, count, TILE_ROWS) as tile:
            rows = self._tile_rows(first, tile.counter)
            heights = _cases(count - tile.counter, side.axis.size, TILE_ROWS, bool(side.extents))
            with f.loop(0, self.columns, plan.panel_width) as panel:
                source = self._panel(panel.counter)
                target = sums.at(tile.counter * self.sums_stride + panel.counter, base)
                left = (self.columns - panel.counter + (lanes - 1)) // lanes
                widths = _cases(left, all_vectors, per_panel, bool(plan.vectors.extents))
                for (is_height, height), (is_width, width) in itertools.product(heights, widths):
                    with f.when(is_height), f.when(is_width):
                        code = Tile(base, height, row_stride, width, lanes, depth, self.sums_stride)
                        code = code._replace(multiplier=multiplier)
                        # The last rows' tile runs once, so it is kept short.
                        if height < min(TILE_ROWS, side.axis.size) or not multiplier.unrolls:
                            code = code._replace(unroll=1)
                        code.call(rows[:height], source, target, accumulate, *self.per_call)
        return None

    def _multiply_as_converted(
        self, depth: Depth, first: Register, sums: Register, accumulate: Register
    ) -> None:
        plan, base, stride = self.plan, self.base, self._row_stride()
        height, rows = plan.scalars.axis.size, self._tile_rows(first, self.f.constant(0))
        rows = (
            rows[:height]
            if stride is None
            else [rows[0].at(n * stride, base) for n in range(height)]
        )
        runs = with_strides(self._runs(depth), self._scalar_strides(depth), range(len(depth)))
        across = range(0, plan.panel_width, self.lanes)
        with self.f.loop(0, self.columns, plan.panel_width) as panel:
            column = self.column + panel.counter
            totals = self._converter(plan.vectors).multiply(column, plan.panel_width, runs, rows)
            offsets = (n * self.sums_stride + x for n in range(height) for x in across)
            store_sums([sums.at(panel.counter + x, base) for x in offsets], totals, accumulate)

    def _panel(self, column: Register) -> Register:
        plan = self.plan
        if plan.packs_vectors:
            return self.panels.at(column // plan.panel_width * self.panel_stride, self.base)
        at = Scope(self.f).inside({plan.vectors.axis: self.column + column})
        return self.vectors.at(at.index(plan.vectors.offset), self.base)

    def _row_stride(self) -> int | None:
        side = self.plan.scalars
        if self.plan.packs_scalars:
            return self.row_stride if self.plan.has_scalar_rows else 1
        return None if self.spans[side.axis].is_ragged else side.offset.stride(side.axis)

    def _tile_rows(self, first: Register, tile: Register) -> list[Register]:
        """A pointer for each row, or only for the first if they are evenly spaced."""
        plan, side = self.plan, self.plan.scalars
        if plan.packs_scalars:
            spacing = self.terms if plan.strip_width == TILE_ROWS else self._row_stride() or 1
            return [self.strip.at(tile * spacing, self.base)]
        is_even, span = self._row_stride() is not None, self.spans[side.axis]
        scopes = (
            Scope(self.f).inside({side.axis: span.position(first + tile + n)})
            for n in range(1 if is_even else TILE_ROWS)
        )
        return [self.scalars.at(scope.index(side.offset), self.base) for scope in scopes]

    def _epilogue(self, scope: Scope, sums: Register, first: Register, count: Register) -> None:
        f, kernel, base = self.f, self.kernel, self.base
        spans, stride = [(first, count), (self.column, self.columns)], self.sums_stride
        if self.plan.is_transposed:
            axis, depth = Axis("p", STRIP_ROWS), ((self.plan.columns, 1, STRIP_ROWS),)
            transpose = Pack(base, self.lanes, axis, of(axis) * stride, depth, STRIP_ROWS, 0)
            transpose.call(sums, f.constant(0), count, self.transposed)
            spans, sums, stride = spans[::-1], self.transposed, STRIP_ROWS
        all_rows = self.spans[kernel.rows]
        if kernel.skips_padding:
            leave_out_padding(kernel, scope, spans, sums, stride, all_rows)
        (top, height), (left, width) = spans
        step, rest = self.step, kernel.columns.size % self.step

        def run(row: Scope, line: Register, column: Register, lanes: int) -> None:
            inner = row.inside({kernel.columns: left + column}, lanes)
            inner.values[make("product", self.dtype)] = line.at(column, base).load(base, lanes)
            inner.run(kernel.stores)

        whole = width - width % step if rest else width
        with f.loop(0, height) as loop:
            row = scope.inside({kernel.rows: all_rows.position(top + loop.counter)})
            line = sums.at(loop.counter * stride, base)
            row.evaluate(roots_of(kernel.stores))
            if kernel.columns.size >= step:
                with f.when(whole > 0 if rest else None), f.loop(0, whole, step) as across:
                    run(row, line, across.counter, step)
            if rest:
                with f.when(whole < width):
                    run(row, line, whole, rest)


def _dense(depth: Depth, width: int) -> Shape:
    """The strides in a panel."""
    return tuple(x * width for x in strides_of(tuple(axis[0] for axis in depth)))


def _order(depth: Depth, which: int) -> list[int]:
    """The axes as they lie in the memory of operand 1 or 2, the outermost first."""
    return sorted(range(len(depth)), key=lambda number: -abs(depth[number][which]))


def _cases(
    left: Register, total: int, full: int, has_extents: bool
) -> list[tuple[Register | None, int]]:
    """(condition, size) for a piece of `total` cut into `full`s, where `left` is still to do."""
    if has_extents:
        most = min(total, full)
        return [(left > most - 1, most), *((left.compare("eq", n), n) for n in range(1, most))]
    if total % full == 0 or total < full:
        return [(None, min(total, full))]
    return [(left > full - 1, full), (left < full, total % full)]
