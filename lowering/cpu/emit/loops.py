"""Elementwise, reducing and scattering kernels: vectors along one axis, tasks along the first."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ....ir.types import is_float
from ...fusion.expr import Expr, Store, expressions, neutral, roots_of, walk
from ...fusion.index import Axis, Index, of
from ...fusion.kernels import Loops
from ...fusion.storage import cost_of
from ..machine import Machine
from .builder import Module, Register, digits, product
from .elementwise import combine, memory_type, register_type
from .entry import KernelWriter
from .scope import Scope

# A costly value that two passes over a row both need is kept in scratch memory between them.
_MAX_KEPT_ROW = 16384
_MIN_KEPT_COST = 4
_CYCLES_PER_ACCESS = 2
# A float sum of over twice this many steps starts afresh after each run of them, to round less.
_RUN = 32
_Body = Callable[[Scope, list[Register]], list[Register]]
"""Emits a loop's body: takes the loop-carried values, and returns the next ones."""


class LoopWriter(KernelWriter[Loops]):
    def __init__(self, module: Module, name: str, kernel: Loops, machine: Machine) -> None:
        super().__init__(module, name, kernel, machine)
        self.scope = Scope(self.f, self.pointers)
        self.roots, self.exprs = roots_of(kernel.stores), expressions(kernel.stores)
        offsets = [x.attr.offset for x in self.exprs if x.op == "load"]
        self.vector = _vector_axis(kernel, [*offsets, *(store.offset for store in kernel.stores)])
        varying = [x for x in self.exprs if self.vector in x.axes or x.op == "reduce"]
        cost = sum(
            _CYCLES_PER_ACCESS if x.op == "load" else cost_of(x.op) / 2 if x.args else 0
            for x in varying
        ) + _CYCLES_PER_ACCESS * len(kernel.stores)
        lanes = min((machine.lanes(x.dtype) for x in varying if x.op == "load"), default=8)
        # Several vectors at once hide the latency of a sum, or of a long chain of arithmetic.
        self.width = lanes * (4 if kernel.inner and cost < 16 else 2 if cost < 48 else 1)
        elements = math.prod(axis.size for axis in kernel.outer + kernel.inner)
        cycles = elements * cost / (min(lanes, self.vector.size) if self.vector else 1)
        is_serial = not kernel.outer or any(store.combine for store in kernel.stores)
        self.most_tasks = 1 if is_serial else machine.tasks_for(cycles)
        self.stops = {x.axis: stop for x, stop in self.extent_values(kernel.extents).items()}

    def write(self) -> None:
        """Emits the loops, with the outermost shared among tasks."""
        self.scope.evaluate(self.roots)
        outer, tasks = self.kernel.outer, self.most_tasks
        if tasks == 1:
            self._nest(self.scope, outer, self.roots, self._row)
            return
        shared = outer[: self._shared_axes()]
        if shared[-1] == self.vector:
            self._share_vector_axis()
            return
        sizes = [self.stops.get(axis, axis.size) for axis in shared]
        most = math.prod(axis.size for axis in shared)
        with self.own_share(product(sizes), most, tasks) as share, self.f.loop(*share) as loop:
            scope = self.scope.inside(dict(zip(shared, digits(loop.counter, sizes), strict=True)))
            scope.evaluate(self.roots)
            self._nest(scope, outer[len(shared) :], self.roots, self._row)

    def _shared_axes(self) -> int:
        """How many of the outer axes it takes to give each task about the same work."""
        outer, tasks, units = self.kernel.outer, self.most_tasks, 1
        for count, axis in enumerate(outer, 1):
            units *= axis.size
            if self.stops.keys().isdisjoint(outer[:count]):
                is_even = units % tasks == 0 or units >= 8 * tasks
            else:  # A call may have several times fewer.
                is_even = units >= tasks * (4 if outer[count:] == (self.vector,) else 64)
            if is_even:
                return count
        return len(outer)

    def _share_vector_axis(self) -> None:
        *others, axis = self.kernel.outer
        most = axis.size // self.width
        vectors: Register | int = most
        if axis in self.stops:
            vectors = ((self.stops[axis] + (self.width - 1)) // self.width).intrinsic("smin", most)

        def along(scope: Scope, _: list[Register]) -> list[Register]:
            if most:
                with self.own_share(vectors, most, self.most_tasks) as share:
                    start, stop = (x * self.width for x in share)
                    with self.f.loop(start, stop, self.width) as loop:
                        self._row(scope.inside({axis: loop.counter}, self.width), [])
            if rest := axis.size % self.width:
                with self.f.when(self.task.compare("eq", self.tasks - 1)):
                    self._row(scope.inside({axis: self.f.constant(axis.size - rest)}, rest), [])
            return []

        self._nest(self.scope, others, self.roots, along)

    def _nest(
        self,
        scope: Scope,
        axes: Sequence[Axis],
        roots: Sequence[Expr],
        body: _Body,
        carried: Sequence[Register] = (),
        reductions: Sequence[Expr] = (),
    ) -> list[Register]:
        """Emits a loop for each axis. `carried` are the totals of `reductions`."""
        if not axes:
            return body(scope, list(carried))
        axis, step = axes[0], self._step(axes[0])
        whole = axis.size - axis.size % step
        # A vector may run past the stop. Guards keep that from changing a result.
        end = self.stops[axis].intrinsic("smin", whole) if axis in self.stops else whole

        def run(counter: Register, lanes: int, carried: Sequence[Register]) -> list[Register]:
            inner = scope.inside({axis: counter}, lanes)
            if len(axes) > 1:
                inner.evaluate(roots)
            return self._nest(inner, axes[1:], roots, body, carried, reductions)

        if (span := self._run_span(axes, reductions)) is None:
            with self.f.loop(0, end, step, carried) as loop:
                loop.carried = run(loop.counter, step, loop.carried)
        else:
            starts = _neutrals(scope, reductions, carried[0].lanes)
            with self.f.loop(0, end, span, carried) as loop:
                stop = (loop.counter + span).intrinsic("smin", end)
                with self.f.loop(loop.counter, stop, step, starts) as part:
                    part.carried = run(part.counter, step, part.carried)
                loop.carried = _combined(reductions, loop.carried, part.carried)
        if whole < axis.size:
            return run(self.f.constant(whole), axis.size - whole, loop.carried)
        return loop.carried

    def _run_span(self, axes: Sequence[Axis], reductions: Sequence[Expr]) -> int | None:
        """How much of `axes[0]` one run of a sum covers. None if the sum needs no runs."""
        own, *deeper = (axis.size // self._step(axis) for axis in axes)
        rounds = any(x.attr == "sum" and is_float(x.dtype) for x in reductions)
        if not rounds or own * math.prod(deeper) <= 2 * _RUN:
            return None
        return max(_RUN // math.prod(deeper), 1) * self._step(axes[0])

    def _step(self, axis: Axis) -> int:
        return min(self.width, axis.size) if axis == self.vector else 1

    def _row(self, scope: Scope, _: list[Register]) -> list[Register]:
        """Emits one row: a pass over the inner axes per stage of reductions, then the stores."""
        inner = set(self.kernel.inner)
        along = [store for store in self.kernel.stores if store.offset.axes() & inner]
        pending = [x for x in self.exprs if x.op == "reduce"]
        kept: dict[Expr, Register] = {}
        while pending or along:
            scope.evaluate(self.roots)
            ready = [x for x in pending if not _needs_a_reduction(x.args, scope)]
            pending = [x for x in pending if x not in ready]
            stores = [] if pending or _needs_a_reduction(roots_of(along), scope) else along
            along = [] if stores else along
            self._pass(scope, ready, stores, kept, [*pending, *roots_of(along)])
        scope.run([store for store in self.kernel.stores if not store.offset.axes() & inner])
        return []

    def _pass(
        self,
        scope: Scope,
        reductions: Sequence[Expr],
        stores: Sequence[Store],
        kept: dict[Expr, Register],
        later: Sequence[Expr],
    ) -> None:
        """One sweep of a row. It reloads what is `kept`, and keeps what `later` ones need."""
        roots = [*(x.args[0] for x in reductions), *roots_of(stores)]
        axis, known = self.kernel.inner[-1], {*scope.values, *kept}
        reloaded, saved = dict(kept), {}
        if self.kernel.inner == (self.vector,) and axis.size <= _MAX_KEPT_ROW:
            now = {x for x in walk(roots, known) if _is_worth_keeping(x, axis)}
            again = {arg for x in walk(later, known | now) for arg in x.args} | set(later)
            shared = (x for x in self.exprs if x in now and x in again)
            saved = {x: self.reserve(axis.size * x.dtype.itemsize) for x in shared}
            kept |= saved
        lanes = self._step(axis) if axis == self.vector else scope.lanes
        starts = _neutrals(scope, reductions, lanes)

        def body(inner: Scope, totals: list[Register]) -> list[Register]:
            def place(x: Expr, row: Register) -> Register:
                return row.at(inner.index(of(axis), first_lane=True), register_type(x.dtype))

            for x, row in reloaded.items():
                inner.values[x] = place(x, row).load(register_type(x.dtype), inner.lanes)
            inner.evaluate(roots)
            for x, row in saved.items():
                place(x, row).store(inner.values[x].spread(inner.lanes))
            for store in stores:
                inner.store(store)
            terms = [
                _padded(inner.values[x.args[0]].spread(inner.lanes), start)
                for x, start in zip(reductions, starts, strict=True)
            ]
            return _combined(reductions, totals, terms)

        totals = self._nest(scope, self.kernel.inner, roots, body, starts, reductions)
        for x, total, start in zip(reductions, totals, starts, strict=True):
            scope.values[x] = _reduce_lanes(x, total, start) if axis == self.vector else total


def _neutrals(scope: Scope, reductions: Sequence[Expr], lanes: int) -> list[Register]:
    neutrals = [neutral(x.attr, x.dtype) for x in reductions]
    scope.evaluate(neutrals)
    return [scope.values[x].spread(lanes) for x in neutrals]


def _combined(reductions: Sequence[Expr], *sides: Sequence[Register]) -> list[Register]:
    return [combine(x.attr, x.dtype, *pair) for x, *pair in zip(reductions, *sides, strict=True)]


def _needs_a_reduction(roots: Sequence[Expr], scope: Scope) -> bool:
    return any(x.op == "reduce" for x in walk(roots, scope.values))


def _is_worth_keeping(x: Expr, axis: Axis) -> bool:
    is_computed = bool(x.args) and x.op != "load" and axis in x.axes
    is_plain = register_type(x.dtype) == memory_type(x.dtype)
    return is_computed and is_plain and cost_of(x.op) >= _MIN_KEPT_COST


def _vector_axis(kernel: Loops, offsets: Sequence[Index]) -> Axis | None:
    """The axis to vectorize: the last inner or last outer one, whichever takes fewer loads."""
    candidates = [*kernel.inner[-1:], *kernel.outer[-1:]]
    if not candidates:
        return None
    if any(x.combine and x.offset.stride(candidates[0]) != 1 for x in kernel.stores):
        return None
    repeated = [x for x in offsets if not kernel.inner or x.axes() & set(kernel.inner)]

    def loads_per_element(axis: Axis) -> float:
        strided = sum(offset.stride(axis) not in (0, 1) for offset in repeated)
        return strided + (len(repeated) - strided + 1) / min(axis.size, 8)

    return min(candidates, key=loads_per_element)


def _padded(short: Register, neutrals: Register) -> Register:
    """Pads `short` with neutral elements to as many lanes as `neutrals` has."""
    if short.lanes == neutrals.lanes:
        return short
    lanes = neutrals.lanes
    picks = [min(lane, short.lanes - 1) for lane in range(lanes)]
    wide = short.spread(lanes) if short.lanes == 1 else short.shuffle(short, picks)
    return wide.shuffle(neutrals, [n + lanes * (n >= short.lanes) for n in range(lanes)])


def _reduce_lanes(reduction: Expr, total: Register, neutrals: Register) -> Register:
    power = 1 << (total.lanes - 1).bit_length()
    if power > total.lanes:
        total = _padded(total, neutrals.shuffle(neutrals, [0] * power))
    while (half := total.lanes // 2) > 1:
        halves = (total.shuffle(total, range(start, start + half)) for start in (0, half))
        total = combine(reduction.attr, reduction.dtype, *halves)
    return combine(reduction.attr, reduction.dtype, total.lane(0), total.lane(1))
