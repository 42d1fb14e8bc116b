"""A fast Fourier transform of one line in each lane of a vector, so that no pass shuffles.

The lines are transposed into scratch memory, where point `n` is a vector of real parts and one of
imaginary parts. Stockham's passes go back and forth between two such buffers, and sort as they go.
"""

from __future__ import annotations

import math

from ....ir.types import ceil_div, is_complex, real_dtype, round_up
from ...fusion.index import Axis, of, unflatten, weighted_sum
from ...fusion.kernels import Library
from ..emit.builder import Module, Register
from ..emit.elementwise import register_type
from ..emit.entry import KernelWriter
from ..machine import Machine
from ..products.tiles import Pack, merged
from .butterflies import Complex, butterfly
from .lengths import operand_size, points_of, radices, sign_of

# For a vector of points: in each pass, and to go in and out.
_CYCLES_PER_PASS, _CYCLES_TO_TRANSPOSE = 4, 12


class Fourier(KernelWriter[Library]):
    def __init__(self, module: Module, name: str, kernel: Library, machine: Machine) -> None:
        super().__init__(module, name, kernel, machine)
        attrs, dtype = kernel.node.attrs, real_dtype(kernel.node.dtype)
        self.kind, self.length, self.kept = attrs["kind"], attrs["length"], attrs["kept"]
        self.points, self.sign = points_of(self.kind, self.length), sign_of(self.kind)
        self.base, self.lanes = register_type(dtype), machine.lanes(dtype)
        self.lines = math.prod(kernel.node.shape[:-1])

    def write(self) -> None:
        f, passes, groups = self.f, radices(self.points), ceil_div(self.lines, self.lanes)
        # A half spectrum has one more point, and results are transposed in whole squares.
        nbytes = (2 * self.points + 2 + self.lanes) * self.machine.vector_bytes
        now, spare = self.reserve(nbytes), self.reserve(nbytes)
        cycles = groups * self.points * (len(passes) * _CYCLES_PER_PASS + _CYCLES_TO_TRANSPOSE)
        with f.loop(*self.share_out(groups, self.machine.tasks_for(cycles))) as loop:
            self._load(loop.counter * self.lanes, now)
            if self.kind == "irfft":
                self._join_halves(now, spare)
                now, spare = spare, now
            for number, radix in enumerate(passes):
                self._pass(now, spare, radix, math.prod(passes[:number]))
                now, spare = spare, now
            if self.kind == "rfft":
                self._part_halves(now, spare)
                now, spare = spare, now
            self._store(now, spare, loop.counter * self.lanes)

    def _vector(self, buffer: Register, number: Register | int) -> Register:
        return buffer.at(number * self.lanes, self.base)

    def _point(self, buffer: Register, number: Register | int) -> Register:
        return buffer.at(number * (2 * self.lanes), self.base)

    def _read(self, point: Register) -> Complex:
        return Complex(*(self._vector(point, n).load(self.base, self.lanes) for n in (0, 1)))

    def _write(self, point: Register, value: Complex) -> None:
        point.store(value.real)
        self._vector(point, 1).store(value.imag)

    def _root(self, number: Register) -> Complex:
        table = self.kernel.operands[1]
        row = self.pointers[table.buffer].at(number * table.strides[0] + table.offset, self.base)
        parts = (row.at(n * table.strides[1], self.base).load(self.base) for n in (0, 1))
        return Complex(*(x.spread(self.lanes) for x in parts))

    def _load(self, first: Register, buffer: Register) -> None:
        """Real numbers are read alike, so each two of them become one point."""
        view, node, lanes = self.kernel.operands[0], self.kernel.node, self.lanes
        parts, axis = 1 + is_complex(node.operands[0].dtype), Axis("p", self.lines)
        *strides, step = (x * parts for x in view.strides)
        offset = weighted_sum(unflatten(of(axis), view.shape[:-1]), tuple(strides))
        depth = merged(((view.shape[-1], step, parts * lanes), (parts, 1, lanes)))
        start, stop = node.attrs["start"] * parts, (node.attrs["start"] + view.shape[-1]) * parts
        source = self.pointers[view.buffer].at(view.offset * parts, self.base)
        pack = Pack(self.base, lanes, axis, offset, depth, lanes, 0)
        pack.call(source, first, self.f.constant(lanes), self._vector(buffer, start))
        for low, high in (0, start), (stop, operand_size(self.kind, self.length) * parts):
            if low < high:
                with self.f.loop(low, high) as loop:
                    self._vector(buffer, loop.counter).store(self.f.constant(0, self.base, lanes))

    def _pass(self, source: Register, target: Register, radix: int, done: int) -> None:
        """Splits each of `done` interleaved transforms into `radix` shorter ones."""
        f, apart = self.f, self.points // radix
        is_last, unit = apart == done, self.length // self.points * done
        scale = 1 / self.length if is_last and self.sign > 0 else 1
        with f.loop(0, apart // done) as outer:
            modes = range(1, 1 if is_last else radix)
            twiddles = {mode: self._root(outer.counter * (mode * unit)) for mode in modes}
            with f.loop(0, done) as inner:
                read = self._point(source, outer.counter * done + inner.counter)
                written = self._point(target, outer.counter * (done * radix) + inner.counter)
                points = [self._read(self._point(read, n * apart)) for n in range(radix)]
                for mode, x in enumerate(butterfly(points, self.sign)):
                    x = x * twiddles[mode] if mode in twiddles else x.scaled(scale)
                    self._write(self._point(written, mode * done), x)

    def _mirrored(self, source: Register, mode: Register) -> Complex:
        """Turns the transform of paired real numbers into twice their half spectrum, or back."""
        here = self._read(self._point(source, mode))
        there = self._read(self._point(source, -mode + self.points)).conjugate()
        return here + there + (here - there).turned(self.sign) * self._root(mode)

    def _part_halves(self, source: Register, target: Register) -> None:
        self._write(self._point(source, self.points), self._read(source))
        with self.f.loop(self.kept.start, self.kept.stop) as loop:
            mode = self._mirrored(source, loop.counter).scaled(0.5)
            self._write(self._point(target, loop.counter), mode)

    def _join_halves(self, source: Register, target: Register) -> None:
        for mode in 0, self.points:  # These two are their own mirror images, and so are real.
            self._vector(source, 2 * mode + 1).store(self.f.constant(0, self.base, self.lanes))
        with self.f.loop(0, self.points) as loop:
            self._write(self._point(target, loop.counter), self._mirrored(source, loop.counter))

    def _store(self, buffer: Register, spare: Register, first: Register) -> None:
        """Transposes the kept results back. Ragged ones go through `spare`."""
        f, base, lanes, (view,) = self.f, self.base, self.lanes, self.kernel.results
        parts = 1 + is_complex(self.kernel.node.dtype)
        width = len(self.kept) * parts
        target = self.pointers[view.buffer].at(first * width + view.offset * parts, base)
        axis, stride = Axis("p", width), round_up(width, lanes)
        is_ragged = stride > width or self.lines % lanes > 0
        pack = Pack(base, lanes, axis, of(axis) * lanes, ((lanes, 1, stride),), stride, 0)
        source = self._vector(buffer, self.kept.start * parts)
        pack.call(source, f.constant(0), f.constant(width), spare if is_ragged else target)
        if not is_ragged:
            return
        with f.loop(0, (-first + self.lines).intrinsic("smin", lanes)) as line:
            row, place = (
                spare.at(line.counter * stride, base),
                target.at(line.counter * width, base),
            )
            step = min(lanes, width)
            with f.loop(0, width, step) as loop:
                at = loop.counter.intrinsic("smin", width - step)
                place.at(at, base).store(row.at(at, base).load(base, step))
