"""The two inner routines of a matrix product: multiplying one tile, and packing panels."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ....ir.types import Shape
from ...fusion.axes import split_axis
from ...fusion.index import Axis, Index
from ..emit.builder import Function, Module, Register
from ..emit.scope import Scope, masked_load

Depth = tuple[tuple[int, int, int], ...]
"""For each summed axis, the outermost first: its size, and a stride for each of two arrays."""
_MAX_UNROLLED = 9
_UNROLL = 4
# Rows of an operand lie too far apart for the processor to fetch them ahead by itself.
_ROWS_AHEAD = 8
_FAR_ELEMENTS = 256
_SHUFFLE_BYTES = 16
"""Shuffles are fast within this much of a vector."""


def merged(depth: Depth) -> Depth:
    joined: list[tuple[int, int, int]] = []
    for size, a, b in (axis for axis in depth if axis[0] > 1):
        if joined and joined[-1][1:] == (a * size, b * size):
            size *= joined.pop()[0]
        joined.append((size, a, b))
    return tuple(joined)


class Tile(NamedTuple):
    """`c (+)= a b` for a few rows, each with its own pointer, and a few vectors of columns."""

    base: str
    rows: int
    row_stride: int | None
    """If there is one, only the first row has a pointer."""
    vectors: int
    lanes: int
    depth: Depth
    """If the outermost size is 0, each call gives it."""
    c_stride: int

    def call(
        self, a: Sequence[Register], b: Register, c: Register, accumulate: Register, *size: Register
    ) -> None:
        arguments = [*size, *a, b, c, accumulate]
        name = b.function.module.shared(self, [x.base for x in arguments], self._write)
        b.function.call(name, arguments)

    def _write(self, f: Function) -> None:
        *a, b, c, accumulate = f.parameters
        base, lanes = self.base, self.lanes
        size = a.pop(0) if self.depth and not self.depth[0][0] else None
        is_far = len(self.depth) > 1 and abs(self.depth[0][1]) > _FAR_ELEMENTS
        is_short = math.prod(x[0] for x in self.depth[1:]) <= _MAX_UNROLLED
        ahead = self.depth[0][1] * _ROWS_AHEAD if is_far and is_short else 0
        rows = (
            [(x, 0) for x in a]
            if self.row_stride is None
            else [(a[0], row * self.row_stride) for row in range(self.rows)]
        )

        def multiply(
            at_a: Register, at_b: Register, steps: Sequence[Shape], totals: list[Register]
        ) -> list[Register]:
            starts = {pointer: pointer.at(at_a, base) for pointer in a}
            start_b = b.at(at_b, base)
            for pointer, offset in (rows[0], rows[-1]) if ahead else ():
                prefetch(starts[pointer].at(offset + ahead, base))
            for step_a, step_b in steps:
                vectors = [
                    start_b.at(step_b + n * lanes, base).load(base, lanes)
                    for n in range(self.vectors)
                ]
                remaining, totals = iter(totals), []
                for pointer, offset in rows:
                    factor = starts[pointer].at(offset + step_a, base).load(base).spread(lanes)
                    totals += [factor.intrinsic("fmuladd", x, next(remaining)) for x in vectors]
            return totals

        zero, totals = f.constant(0), [f.constant(0, base, lanes)] * (self.rows * self.vectors)
        if size is None:
            totals = _sum_over(self.depth, zero, zero, multiply, totals)
        else:
            with f.loop(0, size, carried=totals) as loop:
                at_a, at_b = (loop.counter * stride for stride in self.depth[0][1:])
                loop.carried = _sum_over(self.depth[1:], at_a, at_b, multiply, loop.carried)
            totals = loop.carried
        places = [
            c.at(row * self.c_stride + n * lanes, base)
            for row in range(self.rows)
            for n in range(self.vectors)
        ]
        with f.when(accumulate):
            for place, total in zip(places, totals, strict=True):
                place.store(place.load(base, lanes) + total)
        with f.when(accumulate ^ 1):
            for place, total in zip(places, totals, strict=True):
                place.store(total)


def _offsets(depth: Depth) -> list[Shape]:
    steps = itertools.product(*([(n * a, n * b) for n in range(size)] for size, a, b in depth))
    return [(sum(a for a, _ in step), sum(b for _, b in step)) for step in steps]


def _sum_over(
    depth: Depth,
    at_a: Register,
    at_b: Register,
    multiply: Callable[[Register, Register, Sequence[Shape], list[Register]], list[Register]],
    totals: list[Register],
) -> list[Register]:
    if math.prod(size for size, _, _ in depth) <= _MAX_UNROLLED:
        return multiply(at_a, at_b, _offsets(depth), totals)
    (size, a, b), inner = depth[0], depth[1:]
    step = max(1, _UNROLL // math.prod(size for size, _, _ in inner))
    whole = size - size % step
    with at_a.function.loop(0, whole, step, totals) as loop:
        here = at_a + loop.counter * a, at_b + loop.counter * b
        loop.carried = _sum_over(
            ((step, a, b), *inner) if step > 1 else inner, *here, multiply, loop.carried
        )
    if whole == size:
        return loop.carried
    return multiply(
        at_a + whole * a, at_b + whole * b, _offsets(((size - whole, a, b), *inner)), loop.carried
    )


def contiguous_run(axis: Axis, offset: Index) -> int:
    """How many neighbours along `axis`, from any multiple of that on, are neighbours in memory."""
    parts, whole = split_axis(axis, [offset])
    split = offset.replace(lambda _: whole)
    return parts[-1].size if parts and split.stride(parts[-1]) == 1 else 1


class Pack(NamedTuple):
    """Copies part of an operand into panels that are `width` wide, with the depth outermost."""

    base: str
    lanes: int
    axis: Axis
    offset: Index
    """Of each position along `axis`."""
    depth: Depth
    """With the strides of the operand and of a panel."""
    width: int
    panel_stride: int

    def call(self, source: Register, first: Register, count: Register, panels: Register) -> None:
        module: Module = source.function.module
        name = module.shared(self, ["ptr", "i64", "i64", "ptr"], self._write)
        source.function.call(name, [source, first, count, panels])

    def _write(self, f: Function) -> None:
        run = contiguous_run(self.axis, self.offset)
        if run == self.axis.size or run % self.lanes == 0:
            self._copy(f)
        else:
            self._transpose(f)

    def _start(self, source: Register, position: Register) -> Register:
        offset = Scope(source.function).inside({self.axis: position}).index(self.offset)
        return source.at(offset, self.base)

    def _copy(self, f: Function) -> None:
        (source, first, count, panels), base, lanes = f.parameters, self.base, self.lanes
        is_ragged = self.axis.size % self.width > 0
        ahead = self.depth[-1][1] * _ROWS_AHEAD if self.depth else 0
        with (
            _each(f, self.depth) as (read, written),
            f.loop(0, (count + (self.width - 1)) // self.width) as panel,
        ):
            target = panels.at(panel.counter * self.panel_stride + written, base)
            start = first + panel.counter * self.width
            is_whole = start < self.axis.size - self.width + 1
            for masked in (False, True)[: 1 + is_ragged]:
                with f.when(is_whole ^ masked) if is_ragged else contextlib.nullcontext():
                    for lane in range(0, self.width, lanes):
                        place = self._start(source.at(read, base), start + lane)
                        if ahead and not lane:
                            prefetch(place.at(ahead, base))
                        if masked:
                            left = (f.constant(self.axis.size - lane) - start).convert(
                                "trunc", "i32"
                            )
                            vector = masked_load(
                                place, f.counting(lanes).convert("trunc", "i32") < left, base
                            )
                        else:
                            vector = place.load(base, lanes)
                        target.at(lane, base).store(vector)

    def _transpose(self, f: Function) -> None:
        """Past the end of the axis, lanes repeat its last position."""
        (source, first, count, panels), base, lanes = f.parameters, self.base, self.lanes
        *outer, (size, stride, spacing) = self.depth or ((1, 0, 0),)
        side = _SHUFFLE_BYTES // (8 if base == "double" else 4)
        squares = size - size % side if stride == 1 else 0
        with f.loop(0, count, lanes) as chunk:
            positions = [
                (first + chunk.counter + n).intrinsic("smin", self.axis.size - 1)
                for n in range(lanes)
            ]
            starts = [self._start(source, position) for position in positions]
            column = chunk.counter // self.width * self.panel_stride + chunk.counter % self.width
            with _each(f, tuple(outer)) as (read, written):
                target = panels.at(column + written, base)
                if squares:
                    with f.loop(0, squares, side) as loop:
                        runs = [x.at(read + loop.counter, base).load(base, side) for x in starts]
                        for number, vector in enumerate(_transposed(runs, side)):
                            target.at((loop.counter + number) * spacing, base).store(vector)
                if squares < size:
                    with f.loop(squares, size) as loop:
                        at = read + loop.counter * stride
                        vector = f.join([x.at(at, base).load(base) for x in starts])
                        target.at(loop.counter * spacing, base).store(vector)


def prefetch(place: Register) -> None:
    """Never faults."""
    for_reading, nearest, of_data = (place.function.constant(n, "i32") for n in (0, 3, 1))
    place.function.call("llvm.prefetch.p0", [place, for_reading, nearest, of_data])


@contextlib.contextmanager
def _each(f: Function, depth: Depth) -> Iterator[tuple[Register, Register]]:
    with contextlib.ExitStack() as loops:
        first = second = f.constant(0)
        for size, a, b in depth:
            counter = loops.enter_context(f.loop(0, size)).counter
            first, second = first + counter * a, second + counter * b
        yield first, second


def _transposed(runs: Sequence[Register], side: int) -> list[Register]:
    """Vector `n` has element `n` of each run. Only the joining of runs crosses 16-byte lanes."""
    vectors = []
    for row in range(side):
        parts = list(runs[row::side])
        while len(parts) > 1:
            parts = [
                a.shuffle(b, range(2 * a.lanes))
                for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
        vectors += parts
    lanes, half = len(runs), side // 2
    zips = [
        [
            start + skip + n // 2 + lanes * (n % 2)
            for start in range(0, lanes, side)
            for n in range(side)
        ]
        for skip in (0, half)
    ]
    for _ in range(side.bit_length() - 1):
        vectors = [
            vectors[n].shuffle(vectors[n + half], picks) for n in range(half) for picks in zips
        ]
    return vectors
