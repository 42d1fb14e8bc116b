"""The two inner routines of a matrix product: multiplying one tile, and packing panels."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ....ir.types import FLOAT32, Shape
from ...fusion.index import Axis, Index, split_axis
from ..emit.builder import Function, Register
from ..emit.scope import Scope, masked_load
from ..emit.spans import Span
from .multipliers import Multiplier

Depth = tuple[tuple[int, int, int], ...]
"""For each summed axis, the outermost first: its size, and a stride for each of two arrays."""
_CallDepth = Sequence[tuple[Register | int, int, int]]
PER_CALL = 0
"""In place of a size: each call of the routine passes it."""
_MAX_UNROLLED = 9
_UNROLL = 4
# Rows this far apart defeat the hardware prefetcher, so the code prefetches this many ahead.
ROWS_AHEAD = 8
_FAR_ELEMENTS = 256
_SHUFFLE_BYTES = 16
"""A shuffle is fast if it moves elements only within pieces of a vector of this size."""


def merged(depth: Iterable[tuple[int, int, int]]) -> Depth:
    """Drops axes of size 1, and joins neighbours that both arrays step through as one."""
    joined: list[tuple[int, int, int]] = []
    for size, a, b in (axis for axis in depth if axis[0] != 1):
        if size and joined and joined[-1][0] and joined[-1][1:] == (a * size, b * size):
            size *= joined.pop()[0]
        joined.append((size, a, b))
    return tuple(joined)


class Tile(NamedTuple):
    """The micro-kernel: `c = a b` or `c += a b` in registers, for a few rows and vectors."""

    base: str
    rows: int
    row_stride: int | None
    """Between the rows of `a`. If None, a call passes a pointer for each row."""
    vectors: int
    lanes: int
    depth: Depth
    """With the strides of `a` and `b`. The outermost size may be `PER_CALL`."""
    c_stride: int
    unroll: int = _UNROLL
    multiplier: Multiplier | None = None
    """If `a` and `b` are not floats of the type `base`, but words of that size."""

    def call(
        self, a: Sequence[Register], b: Register, c: Register, accumulate: Register, *size: Register
    ) -> None:
        b.function.call_shared(self, self._write, *size, *a, b, c, accumulate)

    def _write(self, f: Function) -> None:
        *a, b, c, accumulate = f.parameters
        base, lanes = self.base, self.lanes
        add = (self.multiplier or Multiplier.plain(FLOAT32)).add
        columns = range(0, self.vectors * lanes, lanes)
        size = a.pop(0) if self.depth and not self.depth[0][0] else None
        is_far = len(self.depth) > 1 and abs(self.depth[0][1]) > _FAR_ELEMENTS
        is_short = math.prod(x[0] for x in self.depth[1:]) <= _MAX_UNROLLED
        ahead = self.depth[0][1] * ROWS_AHEAD if is_far and is_short else 0
        if self.row_stride is None:
            rows = [(x, 0) for x in a]
        else:
            rows = [(a[0], row * self.row_stride) for row in range(self.rows)]

        def multiply(
            at_a: Register, at_b: Register, steps: Sequence[Shape], totals: list[Register]
        ) -> list[Register]:
            starts = {pointer: pointer.at(at_a, base) for pointer in a}
            start_b = b.at(at_b, base)
            for pointer, offset in (rows[0], rows[-1]) if ahead else ():
                prefetch(starts[pointer].at(offset + ahead, base))
            for step_a, step_b in steps:
                vectors = [start_b.at(step_b + x, base).load(base, lanes) for x in columns]
                remaining, totals = iter(totals), []
                for pointer, offset in rows:
                    factor = starts[pointer].at(offset + step_a, base).load(base).spread(lanes)
                    totals += [add(next(remaining), factor, x) for x in vectors]
            return totals

        zero, totals = f.constant(0), [f.constant(0, base, lanes)] * (self.rows * self.vectors)
        if size is None:
            totals = _sum_over(self.depth, zero, zero, multiply, totals, self.unroll)
        else:
            with f.loop(0, size, carried=totals) as loop:
                at_a, at_b = (loop.counter * stride for stride in self.depth[0][1:])
                loop.carried = _sum_over(self.depth[1:], at_a, at_b, multiply, loop.carried)
            totals = loop.carried
        places = [c.at(row * self.c_stride + x, base) for row in range(self.rows) for x in columns]
        store_sums(places, totals, accumulate)


def store_sums(
    places: Sequence[Register], totals: Sequence[Register], accumulate: Register
) -> None:
    with accumulate.function.when(accumulate):
        for place, total in zip(places, totals, strict=True):
            place.store(place.load(total.base, total.lanes) + total)
    with accumulate.function.when(accumulate ^ 1):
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
    unroll: int = _UNROLL,
) -> list[Register]:
    if math.prod(size for size, _, _ in depth) <= _MAX_UNROLLED:
        return multiply(at_a, at_b, _offsets(depth), totals)
    (size, a, b), inner = depth[0], depth[1:]
    step = max(1, unroll // math.prod(size for size, _, _ in inner))
    whole = size - size % step
    with at_a.function.loop(0, whole, step, totals) as loop:
        here = at_a + loop.counter * a, at_b + loop.counter * b
        unrolled = ((step, a, b), *inner) if step > 1 else inner
        loop.carried = _sum_over(unrolled, *here, multiply, loop.carried, unroll)
    if whole == size:
        return loop.carried
    rest = _offsets(((size - whole, a, b), *inner))
    return multiply(at_a + whole * a, at_b + whole * b, rest, loop.carried)


def contiguous_run(axis: Axis, offset: Index, word: int = 1) -> int:
    """The length of the equal runs that `axis` falls into, of adjacent elements or words."""
    parts, whole = split_axis(axis, [offset])
    split = offset.replace(lambda _: whole)
    return parts[-1].size if parts and split.stride(parts[-1]) in (1, word) else 1


def has_contiguous_vectors(axis: Axis, offset: Index, lanes: int, word: int = 1) -> bool:
    """Whether each aligned group of `lanes` positions along `axis` can be loaded as one vector."""
    run = contiguous_run(axis, offset, word)
    return run == axis.size or run % lanes == 0


class Pack(NamedTuple):
    """Copies part of an operand into panels that are `width` wide, with the depth outermost."""

    base: str
    lanes: int
    axis: Axis
    offset: Index
    """Where each position along `axis` lies in the operand."""
    depth: Depth
    """The summed axes, with the strides of the operand and of a panel. One may be `PER_CALL`."""
    width: int
    panel_stride: int
    periods: Shape = ()
    """Those of the `Span` that each call passes, if `axis` has extents."""

    def call(
        self, source: Register, first: Register, count: Register, panels: Register, *sizes: Register
    ) -> None:
        """`sizes` are the span's runs, and then the size that is `PER_CALL`."""
        source.function.call_shared(self, self._write, source, first, count, panels, *sizes)

    def _write(self, f: Function) -> None:
        sizes, count = f.parameters[4:], len(self.periods)
        span = Span(self.periods, sizes[:count]) if count else Span.whole(self.axis)
        depth = [(size or sizes[-1], a, b) for size, a, b in self.depth]
        if not span.is_ragged and has_contiguous_vectors(self.axis, self.offset, self.lanes):
            self._copy(f, span, depth)
        else:
            self._transpose(f, span, depth)

    def _start(self, source: Register, position: Register) -> Register:
        offset = Scope(source.function).inside({self.axis: position}).index(self.offset)
        return source.at(offset, self.base)

    def _copy(self, f: Function, span: Span, depth: _CallDepth) -> None:
        (source, first, count, panels), base, lanes = f.parameters[:4], self.base, self.lanes
        end = span.count()
        is_ragged = not isinstance(end, int) or end % self.width > 0
        ahead = depth[-1][1] * ROWS_AHEAD if depth else 0
        with (
            _loop_over(f, depth) as (read, written),
            f.loop(0, (count + (self.width - 1)) // self.width) as panel,
        ):
            target = panels.at(panel.counter * self.panel_stride + written, base)
            start = first + panel.counter * self.width
            is_whole = start < end - (self.width - 1)
            for masked in (False, True)[: 1 + is_ragged]:
                with f.when(is_whole ^ masked if is_ragged else None):
                    for lane in range(0, self.width, lanes):
                        place = self._start(source.at(read, base), start + lane)
                        if ahead and not lane:
                            prefetch(place.at(ahead, base))
                        if masked:
                            left = f.register(end - lane) - start
                            vector = masked_load(place, first_lanes(left, lanes), base)
                        else:
                            vector = place.load(base, lanes)
                        target.at(lane, base).store(vector)

    def _transpose(self, f: Function, span: Span, depth: _CallDepth) -> None:
        """Packs an operand that is strided along the axis. Lanes past its end repeat the last."""
        (source, first, count, panels), base, lanes = f.parameters[:4], self.base, self.lanes
        *outer, (size, stride, spacing) = depth or ((1, 0, 0),)
        side = _SHUFFLE_BYTES // (8 if base == "double" else 4)
        squares: Any = size // side * side if stride == 1 else 0
        last = span.count() - 1
        with f.loop(0, count, lanes) as chunk:
            numbers = [(first + chunk.counter + n).intrinsic("smin", last) for n in range(lanes)]
            starts = [self._start(source, span.position(number)) for number in numbers]
            column = chunk.counter // self.width * self.panel_stride + chunk.counter % self.width
            with _loop_over(f, outer) as (read, written):
                target = panels.at(column + written, base)
                if (has_squares := squares > 0) is not False:
                    with f.when(_at_run_time(has_squares)), f.loop(0, squares, side) as loop:
                        runs = [x.at(read + loop.counter, base).load(base, side) for x in starts]
                        for number, vector in enumerate(_transposed(runs, side)):
                            target.at((loop.counter + number) * spacing, base).store(vector)
                if (has_rest := size > squares) is not False:
                    with f.when(_at_run_time(has_rest)), f.loop(squares, size) as loop:
                        at = read + loop.counter * stride
                        vector = f.join([x.at(at, base).load(base) for x in starts])
                        target.at(loop.counter * spacing, base).store(vector)


def _at_run_time(condition: Register | bool) -> Register | None:
    return condition if isinstance(condition, Register) else None


def first_lanes(count: Register, lanes: int) -> Register:
    """A mask that is true in the first `count` of `lanes` lanes."""
    count = count.convert("trunc", "i32")
    return count.function.counting(lanes).convert("trunc", "i32") < count


def prefetch(place: Register) -> None:
    """A prefetch never faults, so `place` may lie outside the operand."""
    for_reading, nearest, of_data = (place.function.constant(n, "i32") for n in (0, 3, 1))
    place.function.call("llvm.prefetch.p0", [place, for_reading, nearest, of_data])


@contextlib.contextmanager
def _loop_over(f: Function, depth: _CallDepth) -> Iterator[tuple[Register, Register]]:
    with contextlib.ExitStack() as loops:
        first = second = f.constant(0)
        for size, a, b in depth:
            counter = loops.enter_context(f.loop(0, size)).counter
            first, second = first + counter * a, second + counter * b
        yield first, second


def _transposed(runs: Sequence[Register], side: int) -> list[Register]:
    """Transposes `runs`: vector `n` has element `n` of each. Only joins cross 16-byte pieces."""
    vectors = []
    for row in range(side):
        parts = list(runs[row::side])
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [a.shuffle(b, range(2 * a.lanes)) for a, b in pairs]
        vectors += parts
    lanes, half = len(runs), side // 2
    # These interleave the low halves, and the high halves, of each piece of two vectors.
    low = [at + n // 2 + lanes * (n % 2) for at in range(0, lanes, side) for n in range(side)]
    zips = low, [pick + half for pick in low]
    for _ in range(side.bit_length() - 1):
        vectors = [vectors[n].shuffle(vectors[n + half], x) for n in range(half) for x in zips]
    return vectors
