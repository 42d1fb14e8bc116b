"""Matrix products, convolutions among them. The epilogue runs on a strip while it is in cache."""

from __future__ import annotations

import itertools
import math

from ....ir.types import ceil_div, strides_of
from ...fusion.expr import make, roots_of
from ...fusion.index import Axis, of
from ...fusion.kernels import Product
from ..emit.builder import Module, Register
from ..emit.elementwise import register_type
from ..emit.entry import KernelWriter
from ..emit.scope import Scope
from ..machine import Machine
from .blocking import SKEW, STRIP_ROWS, TILE_ROWS, Side, choose_blocking
from .padding import leave_out_padding
from .tiles import Depth, Pack, Tile, merged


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

    def write(self) -> None:
        f, plan, batch = self.f, self.plan, self.kernel.batch
        height, width = plan.scalars.axis.size, plan.vectors.axis.size
        down, across = ceil_div(height, plan.rows), ceil_div(width, plan.columns)
        blocks = batch.size * down * across
        scope = Scope(f, self.pointers)
        scope.evaluate(roots_of(self.kernel.stores))
        with f.loop(*self.share_out(blocks, plan.tasks)) as block:
            scope = scope.inside({batch: block.counter // (down * across)})
            # The result's rows vary slowest, so a thread keeps its rows from kernel to kernel.
            if plan.is_transposed:
                row, column = block.counter % down, block.counter // down % across
            else:
                row, column = block.counter // across % down, block.counter % across
            self.row, self.column = row * plan.rows, column * plan.columns
            self.rows = (f.constant(height) - self.row).intrinsic("smin", plan.rows)
            self.columns = (f.constant(width) - self.column).intrinsic("smin", plan.columns)
            with f.loop(0, self.passes) as depth_pass:
                self._pass(scope, depth_pass.counter)

    def _variants(self, number: Register) -> list[tuple[Register | None, Depth]]:
        """The summed axes of pass `number`, as (condition, axes): the last may be shorter."""
        (size, a, b), inner, block = self.plan.depth[0], self.plan.depth[1:], self.plan.depth_block
        if size % block == 0:
            return [(None, ((block, a, b), *inner))]
        is_last = number.compare("eq", self.passes - 1)
        return [(is_last ^ 1, ((block, a, b), *inner)), (is_last, ((size % block, a, b), *inner))]

    def _pass(self, scope: Scope, number: Register) -> None:
        f, plan, base = self.f, self.plan, self.base
        self.scalars, self.vectors = (
            self.pointers[side.buffer].at(
                scope.index(side.batch_offset) + number * (plan.depth_block * stride), base
            )
            for side, stride in zip((plan.scalars, plan.vectors), plan.depth[0][1:], strict=True)
        )
        variants = self._variants(number)
        for condition, depth in variants if plan.packs_vectors else ():
            with f.when(condition):
                pack = self._pack(plan.vectors, depth, 2, plan.panel_width, self.panel_stride)
                pack.call(self.vectors, self.column, self.columns, self.panels)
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
                        pack.call(self.scalars, first, count, self.strip)
                    self._multiply(depth, first, count, sums, number > 0)
            with f.when(number.compare("eq", self.passes - 1)):
                self._epilogue(scope, sums, first, count)

    def _pack(self, side: Side, depth: Depth, which: int, width: int, panel_stride: int) -> Pack:
        dense = strides_of(tuple(axis[0] for axis in depth))
        strides = [(x[0], x[which], unit * width) for x, unit in zip(depth, dense, strict=True)]
        strides.sort(key=lambda axis: -abs(axis[1]))
        axis = Axis("p", side.axis.size)
        offset = side.offset.replace(lambda _: of(axis))
        lanes = width if width == TILE_ROWS else self.lanes
        return Pack(self.base, lanes, axis, offset, merged(strides), width, panel_stride)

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
        row_stride = 1 if plan.packs_scalars else side.offset.stride(side.axis)
        lanes = self.lanes
        per_panel, all_vectors = plan.panel_width // lanes, ceil_div(plan.vectors.axis.size, lanes)
        with f.loop(0, count, TILE_ROWS) as tile:
            rows = self._tile_rows(first, tile.counter)
            heights = _cases(count - tile.counter, side.axis.size, TILE_ROWS)
            with f.loop(0, self.columns, plan.panel_width) as panel:
                source = self._panel(panel.counter)
                target = sums.at(tile.counter * self.sums_stride + panel.counter, base)
                left = (self.columns - panel.counter + (lanes - 1)) // lanes
                widths = _cases(left, all_vectors, per_panel)
                for (is_height, height), (is_width, width) in itertools.product(heights, widths):
                    with f.when(is_height), f.when(is_width):
                        code = Tile(base, height, row_stride, width, lanes, depth, self.sums_stride)
                        code.call(rows[:height], source, target, accumulate)

    def _panel(self, column: Register) -> Register:
        plan = self.plan
        if plan.packs_vectors:
            return self.panels.at(column // plan.panel_width * self.panel_stride, self.base)
        at = Scope(self.f).inside({plan.vectors.axis: self.column + column})
        return self.vectors.at(at.index(plan.vectors.offset), self.base)

    def _tile_rows(self, first: Register, tile: Register) -> list[Register]:
        """A pointer for each row, or only for the first if they are evenly spaced."""
        plan, side = self.plan, self.plan.scalars
        if plan.packs_scalars:
            spacing = self.terms if plan.strip_width == TILE_ROWS else 1
            return [self.strip.at(tile * spacing, self.base)]
        is_even = side.offset.stride(side.axis) is not None
        scopes = (
            Scope(self.f).inside({side.axis: first + tile + n})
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
        if kernel.skips_padding:
            leave_out_padding(kernel, scope, self.pointers, spans, sums, stride)
        (top, height), (left, width) = spans
        step = min(2 * self.lanes, 16)
        rest = kernel.columns.size % step

        def run(row: Scope, line: Register, column: Register, lanes: int) -> None:
            inner = row.inside({kernel.columns: left + column}, lanes)
            inner.values[make("product", self.dtype)] = line.at(column, base).load(base, lanes)
            inner.run(kernel.stores)

        whole = width - width % step if rest else width
        with f.loop(0, height) as loop:
            row = scope.inside({kernel.rows: top + loop.counter})
            line = sums.at(loop.counter * stride, base)
            row.evaluate(roots_of(kernel.stores))
            if kernel.columns.size >= step:
                with f.when(whole > 0 if rest else None), f.loop(0, whole, step) as across:
                    run(row, line, across.counter, step)
            if rest:
                with f.when(whole < width):
                    run(row, line, whole, rest)


def _cases(left: Register, total: int, full: int) -> list[tuple[Register | None, int]]:
    """(condition, size) for a piece of `total` cut into `full`s, where `left` is still to do."""
    if total % full == 0 or total < full:
        return [(None, min(total, full))]
    return [(left > full - 1, full), (left < full, total % full)]
