"""Reads an operand that memory does not hold as words, such as a narrow or a quantized weight.

It is converted a block at a time, on its way into panels or into registers, and never as a whole.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....ir.types import Shape, is_float
from ...fusion.expr import walk
from ...fusion.index import Axis, of
from ..emit.builder import Register, digits
from ..emit.elementwise import memory_type, register_type
from ..emit.scope import Scope
from ..emit.spans import Span
from .blocking import Side
from .scales import Scaled, find_scaled
from .tiles import ROWS_AHEAD, contiguous_run, prefetch
from .words import Factors, Words

_MAX_UNROLLED = 8
# Converting fills the processor's window, so its own loads do not reach far enough ahead.
_BYTES_AHEAD, _LINE_BYTES = 2048, 64
# So many sums keep the multipliers busy, although each has to wait for its last term.
_INDEPENDENT_SUMS = 8
_Body = Callable[[Scope, Register, list[Register]], list[Register]]
"""Emits a loop's body: takes an offset and the loop-carried values, and returns the next ones."""


class Run(NamedTuple):
    """One pass's loop over the words of a summed axis, or of several that have extents."""

    axes: Sequence[Axis]
    lengths: Sequence[Register | int]
    first: Register | int
    words: Register | int
    stride: int = 0
    """That of the other array in the loop: the one that is written, or the scalars."""

    def inside(self, scope: Scope, number: Register) -> Scope:
        counters = digits(number + self.first, self.lengths)
        return scope.inside(dict(zip(self.axes, counters, strict=True)))


class Converter:
    def __init__(self, scope: Scope, side: Side, factors: Factors, lanes: int, panel: int) -> None:
        """`scope` has the batch's counter."""
        assert side.element is not None
        self._f, self._side, self._factors, self._element = scope.f, side, factors, side.element
        is_one_word = factors.words_along(factors.grouped) == 1
        self._scope = scope.inside({factors.grouped: scope.f.constant(0)} if is_one_word else {})
        self._lanes, self._base = lanes, register_type(factors.multiplier.total)
        self._is_paneled = contiguous_run(side.axis, side.offset, factors.multiplier.terms) == panel

    def to_panels(
        self,
        first: Register,
        count: Register,
        runs: Sequence[Run],
        panels: Register,
        width: int,
        panel_stride: int,
    ) -> None:
        """For a side that is contiguous along its own axis. `runs` are in the order of memory."""
        f, size, is_paneled = self._f, self._side.axis.size, self._is_paneled
        step = width if is_paneled else self._lanes
        whole, rest = size - size % step, size % step

        def chunk(scope: Scope, target: Register, number: Register, inner: Sequence[Run]) -> None:
            target = target.at(number // width * panel_stride + number % width, self._base)
            for lanes, test in ((step * bool(whole), "slt"), (rest, "eq")):
                if lanes:
                    with f.when((first + number).compare(test, whole) if rest else None):
                        words, entered = self._across(scope, first + number, lanes, step)
                        if not is_paneled:
                            self._prefetch(entered, words, runs[-1])
                        self._nest(entered, inner, words, self._storing(words, target))

        def across(scope: Scope, at: Register, _: list[Register]) -> list[Register]:
            with f.loop(0, count, step) as loop:
                chunk(scope, panels.at(at, self._base), loop.counter, runs if is_paneled else ())
            return []

        self._nest(self._scope, () if is_paneled else runs, None, across)

    def to_rows(
        self,
        span: Span,
        first: Register,
        count: Register,
        runs: Sequence[Run],
        rows: Register,
        row_stride: int,
    ) -> None:
        """Gives each position a row of words. `runs` are in the order of memory."""
        f, (*outer, last) = self._f, runs
        axis, length = last.axes[-1], last.words
        lanes = 1 if len(last.axes) > 1 else self._lanes

        def along(scope: Scope, at: Register, _: list[Register]) -> list[Register]:
            whole = length // lanes * lanes
            rest = length % lanes if isinstance(length, int) else 1
            for start, stop, step in ((0, whole, lanes), (whole, length, rest)):
                if (is_run := stop > start) is False:
                    continue
                words = Words.of(self._element, self._factors, step, lambda x: {axis: of(axis) + x})
                scope.evaluate(words.parts)
                with f.when(None if is_run is True else is_run), f.loop(start, stop, step) as loop:
                    vector = words.read(words.enter(last.inside(scope, loop.counter)))
                    row.at(at + loop.counter, self._base).store(vector)
            return []

        with f.loop(0, count) as loop:
            scope = self._scope.inside({self._side.axis: span.position(first + loop.counter)})
            row = rows.at(loop.counter * row_stride, self._base)
            self._nest(scope, outer, None, along)

    def multiply(
        self,
        column: Register,
        width: int,
        runs: Sequence[Run],
        rows: Sequence[Register],
        finish: Callable[[list[Register]], None],
    ) -> None:
        """Sums one panel with a few `rows` of scalars, too few to repay packing it."""
        f, (words, scope) = self._f, self._across(self._scope, column, width, width)
        is_left = None
        if scaled := find_scaled(words.parts[0], [run.axes for run in runs]):
            flag = f.allocate("i1", 1)
            flag.store(f.constant(1, "i1"))
            with f.when(self._has_no_zero_points(scope, runs, scaled)):
                totals = self._sums_by_group(scope, runs, words, rows, scaled)
                # A group's sum may overflow before it is scaled, where its terms would not.
                checked = [(x - x).compare("oeq", 0).reduce("and") for x in totals]
                with f.when(functools.reduce(operator.and_, checked)):
                    finish(totals)
                    flag.store(f.constant(0, "i1"))
            is_left = flag.load("i1")
        with f.when(is_left):
            finish(self._sums(scope.inside({}), runs, words, rows))

    def _sums(
        self,
        scope: Scope,
        runs: Sequence[Run],
        words: Words,
        rows: Sequence[Register],
        start: Register | None = None,
    ) -> list[Register]:
        lanes, base, multiplier = self._lanes, self._base, self._factors.multiplier
        count = len(rows) * words.length // lanes
        sets = 2 if 2 * count <= _INDEPENDENT_SUMS else 1

        def body(scope: Scope, at: Register, totals: list[Register]) -> list[Register]:
            vectors, own = self._vectors(words, scope), iter(totals)
            scalars = [row.at(at, base).load(base).spread(lanes) for row in rows]
            added = [multiplier.add(next(own), a, b) for a in scalars for b in vectors]
            return [*own, *added]  # The sets take turns.

        zeros = [self._f.constant(0, base, lanes)] * count * sets
        totals = self._nest(scope, runs, words, body, zeros, start)
        return [sum(totals[n + count :: count], totals[n]) for n in range(count)]

    def _sums_by_group(
        self,
        scope: Scope,
        runs: Sequence[Run],
        words: Words,
        rows: Sequence[Register],
        scaled: Scaled,
    ) -> list[Register]:
        """Scales each group's sum, in place of each of its terms."""
        levels, scales = (words._replace(parts=(x,)) for x in (scaled.levels, scaled.scale))

        def group(scope: Scope, at: Register, totals: list[Register]) -> list[Register]:
            self._evaluate(scope, scales)
            sums = self._sums(scope, runs[scaled.outer :], levels, rows, at)
            sums = sums if scaled.unit == 1 else [x * scaled.unit for x in sums]
            factors = self._vectors(scales, scope) * len(rows)
            return [*map(self._factors.multiplier.add, totals, sums, factors)]

        zeros = [self._f.constant(0, self._base, self._lanes)] * (words.length // self._lanes)
        return self._nest(scope.inside({}), runs[: scaled.outer], None, group, zeros * len(rows))

    def _has_no_zero_points(
        self, scope: Scope, runs: Sequence[Run], scaled: Scaled
    ) -> Register | None:
        if (zero := scaled.zero) is None:
            return None

        def group(scope: Scope, _: Register, so_far: list[Register]) -> list[Register]:
            scope.evaluate([zero])
            found = scope.values[zero].compare("oeq" if is_float(zero.dtype) else "eq", 0)
            return [so_far[0] & found]

        start = [self._f.constant(1, "i1", scope.lanes)]
        (lanes,) = self._nest(scope.inside({}), runs[: scaled.outer], None, group, start)
        return lanes.reduce("and")

    def _vectors(self, words: Words, scope: Scope) -> list[Register]:
        panel, lanes = words.read(scope), self._lanes
        return [panel.shuffle(panel, range(x, x + lanes)) for x in range(0, words.length, lanes)]

    def _across(
        self, scope: Scope, position: Register, count: int, period: int
    ) -> tuple[Words, Scope]:
        """Words along the side's own axis, from a `position` that is a multiple of `period`."""
        own, start = self._side.axis, Axis("start", -(-self._side.axis.size // period))
        words = Words.of(
            self._element, self._factors, count, lambda x: {own: of(start) * period + x}
        )
        return words, words.enter(scope.inside({start: position // period}))

    def _storing(self, words: Words, target: Register) -> _Body:
        def store(scope: Scope, at: Register, _: list[Register]) -> list[Register]:
            target.at(at, self._base).store(words.read(scope))
            return []

        return store

    def _prefetch(self, scope: Scope, words: Words, innermost: Run) -> None:
        for x in walk(words.parts):
            if x.op == "load" and (stride := x.attr.offset.stride(innermost.axes[-1])):
                at = scope.index(x.attr.offset, first_lane=True) + stride * ROWS_AHEAD
                if at.lanes == 1:
                    prefetch(scope.pointers[x.attr.buffer].at(at, memory_type(x.dtype)))

    def _evaluate(self, scope: Scope, words: Words) -> None:
        """Emits the parts that this scope has the counters for. Panels are fetched ahead."""
        loads = [x for x in walk(words.parts, scope.values) if x.op == "load"]
        scope.evaluate(words.parts)
        for x in loads if self._is_paneled else ():
            if x in scope.values and x.attr.offset.stride(words.lane) == 1:
                at = scope.index(x.attr.offset, first_lane=True)
                start = scope.pointers[x.attr.buffer].at(at, memory_type(x.dtype))
                for line in range(0, words.lane.size * x.dtype.itemsize, _LINE_BYTES):
                    prefetch(start.at(_BYTES_AHEAD + line, "i8"))

    def _nest(
        self,
        scope: Scope,
        runs: Sequence[Run],
        words: Words | None,
        body: _Body,
        carried: Sequence[Register] = (),
        at: Register | None = None,
    ) -> list[Register]:
        """Emits a loop for each run, with each part of `words` as far out as it can be."""
        f, at = self._f, at or self._f.constant(0)
        if words is not None:
            self._evaluate(scope, words)
        if not runs:
            return body(scope, at, [*carried])
        run, *inner = runs
        step = 1 if inner or words is None else _unrolled(run.words)
        with f.loop(0, run.words, step, carried) as loop:
            for number in (loop.counter + n for n in range(step)):
                here = run.inside(scope, number), inner, words, body
                loop.carried = self._nest(*here, loop.carried, at + number * run.stride)
        return loop.carried


def _unrolled(count: Register | int) -> int:
    """A short loop is unrolled whole, so that what depends on its counter alone is a constant."""
    if not isinstance(count, int):
        return 1
    return count if count <= _MAX_UNROLLED else 2 - count % 2


def with_strides(runs: Sequence[Run], strides: Shape, order: Sequence[int]) -> list[Run]:
    return [runs[number]._replace(stride=strides[number]) for number in order]
