"""Matrix products, convolutions among them. The epilogue runs on a strip while it is in cache."""

from __future__ import annotations

import functools
import itertools

from ....ir.types import ceil_div
from ...fusion.expr import make, roots_of
from ...fusion.index import Axis, of
from ...fusion.kernels import Product
from ..emit.builder import Module, Register, digits, product
from ..emit.elementwise import register_type
from ..emit.entry import KernelWriter
from ..emit.scope import Scope
from ..emit.spans import Span
from ..machine import Machine
from .blocking import SKEW, STRIP_ROWS, TILE_ROWS, Side, block_length, choose_blocking
from .converting import with_strides
from .packing import Packer
from .padding import leave_out_padding
from .tiles import PER_CALL, Depth, Pack, Tile, store_sums


class ProductWriter(KernelWriter[Product]):
    def __init__(self, module: Module, name: str, kernel: Product, machine: Machine) -> None:
        super().__init__(module, name, kernel, machine)
        self.plan = plan = choose_blocking(kernel, machine)
        self.dtype = plan.factors.multiplier.total
        self.base, self.lanes = register_type(self.dtype), machine.lanes(self.dtype)
        self.passes = ceil_div(plan.depth[0][0], plan.depth_block)
        self.sums_stride = plan.columns + SKEW
        strips = ceil_div(plan.rows, STRIP_ROWS) if self.passes > 1 else 1
        self.sums = self.reserve(strips * STRIP_ROWS * self.sums_stride * self.dtype.itemsize)
        self.transposed = self.reserve(
            plan.columns * STRIP_ROWS * plan.is_transposed * self.dtype.itemsize
        )
        self.step = min(2 * self.lanes, 16)
        """How many columns the epilogue takes at once."""
        self.extents = self.extent_values(kernel.extents)
        self.spans = {side.axis: self._span(side) for side in (plan.scalars, plan.vectors)}
        self.packer = Packer(self, plan, self.spans, self.extents)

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
        passes = (self.packer.outermost + (plan.depth_block - 1)) // plan.depth_block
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

    def _variants(self, number: Register) -> list[tuple[Register | None, Depth]]:
        """The summed axes of pass `number`, as (condition, axes): the last may be shorter."""
        (size, a, b), inner, block = self.plan.depth[0], self.plan.depth[1:], self.plan.depth_block
        if self.plan.leading or size % block == 0:
            return [(None, ((PER_CALL if self.plan.leading else block, a, b), *inner))]
        is_last = number.compare("eq", self.passes - 1)
        return [(is_last ^ 1, ((block, a, b), *inner)), (is_last, ((size % block, a, b), *inner))]

    def _pass(self, scope: Scope, number: Register, last: Register | int) -> None:
        f, plan, base = self.f, self.plan, self.base
        self.packer.begin_pass(scope, number, self.column, self.columns)
        variants = self._variants(number)
        for condition, depth in variants if plan.packs_vectors else ():
            with f.when(condition):
                self.packer.pack_vectors(depth)
        with f.loop(0, self.rows, STRIP_ROWS) as strip:
            first = self.row + strip.counter
            count = (self.rows - strip.counter).intrinsic("smin", STRIP_ROWS)
            # With one pass a strip is finished at once, so all strips use the same memory.
            sums = self.sums.at(strip.counter * self.sums_stride if self.passes > 1 else 0, base)
            for condition, depth in variants:
                with f.when(condition):
                    if plan.packs_scalars:
                        self.packer.pack_scalars(depth, first, count)
                    self._multiply(depth, first, count, sums, number > 0)
            with f.when(number.compare("eq", last)):
                self._epilogue(scope, sums, first, count)

    def _multiply(
        self, depth: Depth, first: Register, count: Register, sums: Register, accumulate: Register
    ) -> None:
        f, plan, base, side = self.f, self.plan, self.base, self.plan.scalars
        if plan.vectors.element is not None and not plan.packs_vectors:
            return self._multiply_as_converted(depth, first, sums, accumulate)
        depth, row_stride = self.packer.as_tiles_read(depth), self.packer.scalar_row_stride()
        lanes, multiplier = self.lanes, plan.factors.multiplier
        per_panel, all_vectors = plan.panel_width // lanes, ceil_div(plan.vectors.axis.size, lanes)
        with f.loop(0, count, TILE_ROWS) as tile:
            rows = self.packer.tile_rows(first, tile.counter)
            heights = _cases(count - tile.counter, side.axis.size, TILE_ROWS, bool(side.extents))
            with f.loop(0, self.columns, plan.panel_width) as panel:
                source = self.packer.panel(panel.counter)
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
                        code.call(rows[:height], source, target, accumulate, *self.packer.per_call)
        return None

    def _multiply_as_converted(
        self, depth: Depth, first: Register, sums: Register, accumulate: Register
    ) -> None:
        plan, base, stride = self.plan, self.base, self.packer.scalar_row_stride()
        height, rows = plan.scalars.axis.size, self.packer.tile_rows(first, self.f.constant(0))
        rows = (
            rows[:height]
            if stride is None
            else [rows[0].at(n * stride, base) for n in range(height)]
        )
        runs = with_strides(
            self.packer.runs(depth), self.packer.scalar_strides(depth), range(len(depth))
        )
        across = range(0, plan.panel_width, self.lanes)
        with self.f.loop(0, self.columns, plan.panel_width) as panel:
            offsets = (n * self.sums_stride + x for n in range(height) for x in across)
            places = [sums.at(panel.counter + x, base) for x in offsets]
            finish = functools.partial(store_sums, places, accumulate=accumulate)
            converter = self.packer.converter(plan.vectors)
            converter.multiply(self.column + panel.counter, plan.panel_width, runs, rows, finish)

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
