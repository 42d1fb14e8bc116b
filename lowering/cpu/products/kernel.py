"""Matrix products, convolutions among them. The epilogue runs on a strip while it is in cache."""

from __future__ import annotations

import itertools
import math

from ....ir.types import ceil_div, strides_of
from ...fusion.expr import make, roots_of
from ...fusion.index import Axis, of
from ...fusion.kernels import Product
from ..emit.builder import Module, Register, digits, product
from ..emit.elementwise import register_type
from ..emit.entry import KernelWriter
from ..emit.scope import Scope
from ..emit.spans import Span
from ..machine import Machine
from .blocking import SKEW, STRIP_ROWS, TILE_ROWS, Side, Summed, block_length, choose_blocking
from .padding import leave_out_padding
from .tiles import PER_CALL, Depth, Pack, Tile, merged


class ProductWriter(KernelWriter[Product]):
    def __init__(self, module: Module, name: str, kernel: Product, machine: Machine) -> None:
        super().__init__(module, name, kernel, machine)
        self.plan = plan = choose_blocking(kernel, machine)
        self.dtype = kernel.parameters[plan.scalars.buffer].dtype
        self.base, self.lanes = register_type(self.dtype), machine.lanes(self.dtype)
        self.passes = ceil_div(plan.depth[0][0], plan.depth_block)
        self.terms = terms = plan.depth_block * math.prod(size for size, _, _ in plan.depth[1:])
        self.panel_stride = terms * plan.panel_width + SKEW
        self.sums_stride = plan.columns + SKEW
        strips = ceil_div(plan.rows, STRIP_ROWS) if self.passes > 1 else 1
        sizes = [
            plan.columns // plan.panel_width * self.panel_stride * plan.packs_vectors,
            terms * STRIP_ROWS * plan.packs_scalars,
            strips * STRIP_ROWS * self.sums_stride,
            plan.columns * STRIP_ROWS * plan.is_transposed,
        ]
        starts = (self.scratch.at(sum(sizes[:number]), self.base) for number in range(len(sizes)))
        self.panels, self.strip, self.sums, self.transposed = starts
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
        self.scalars, self.vectors = (
            self.pointers[side.buffer].at(scope.index(side.batch_offset) + skipped * stride, base)
            for side, stride in zip((plan.scalars, plan.vectors), plan.depth[0][1:], strict=True)
        )
        variants = self._variants(number)
        for condition, depth in variants if plan.packs_vectors else ():
            with f.when(condition):
                pack = self._pack(plan.vectors, depth, 2, plan.panel_width, self.panel_stride)
                self._call(pack, 2, self.column, self.columns, self.panels)
        with f.loop(0, self.rows, STRIP_ROWS) as strip:
            first = self.row + strip.counter
            count = (self.rows - strip.counter).intrinsic("smin", STRIP_ROWS)
            # With one pass a strip is finished at once, so all strips use the same memory.
            sums = self.sums.at(strip.counter * self.sums_stride if self.passes > 1 else 0, base)
            for condition, depth in variants:
                with f.when(condition):
                    if plan.packs_scalars:
                        width = plan.strip_width
                        pack = self._pack(plan.scalars, depth, 1, width, self.terms * width)
                        self._call(pack, 1, first, count, self.strip)
                    self._multiply(depth, first, count, sums, number > 0)
            with f.when(number.compare("eq", last)):
                self._epilogue(scope, sums, first, count)

    def _pack(self, side: Side, depth: Depth, which: int, width: int, panel_stride: int) -> Pack:
        dense = strides_of(tuple(axis[0] for axis in depth))
        strides = [(x[0], x[which], unit * width) for x, unit in zip(depth, dense, strict=True)]
        strides.sort(key=lambda axis: -abs(axis[1]))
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
        dense = strides_of(tuple(axis[0] for axis in depth))
        depth = merged(
            (
                size,
                unit * plan.strip_width if plan.packs_scalars else a,
                unit * plan.panel_width if plan.packs_vectors else b,
            )
            for (size, a, b), unit in zip(depth, dense, strict=True)
        )
        row_stride = 1 if plan.packs_scalars else self._row_stride()
        lanes = self.lanes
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
                        if side.extents and height < TILE_ROWS:  # It runs once, so keep it short.
                            code = code._replace(unroll=1)
                        code.call(rows[:height], source, target, accumulate, *self.per_call)

    def _panel(self, column: Register) -> Register:
        plan = self.plan
        if plan.packs_vectors:
            return self.panels.at(column // plan.panel_width * self.panel_stride, self.base)
        at = Scope(self.f).inside({plan.vectors.axis: self.column + column})
        return self.vectors.at(at.index(plan.vectors.offset), self.base)

    def _row_stride(self) -> int | None:
        side = self.plan.scalars
        return None if self.spans[side.axis].is_ragged else side.offset.stride(side.axis)

    def _tile_rows(self, first: Register, tile: Register) -> list[Register]:
        """A pointer for each row, or only for the first if they are evenly spaced."""
        plan, side = self.plan, self.plan.scalars
        if plan.packs_scalars:
            spacing = self.terms if plan.strip_width == TILE_ROWS else 1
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
            leave_out_padding(kernel, scope, self.pointers, spans, sums, stride, all_rows)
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
