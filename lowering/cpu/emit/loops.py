"""Elementwise, reducing and scattering kernels: vectors along one axis, tasks along the first."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...fusion.closing import expressions
from ...fusion.expr import Expr, neutral, roots_of, walk
from ...fusion.index import Axis, Index, of, unflatten
from ...fusion.kernels import Loops, Store
from ...fusion.storage import cost_of
from ..machine import Machine
from .builder import Module, Register
from .elementwise import combine, memory_type, register_type
from .entry import Written, begin_kernel, share_of
from .scope import Scope

_MAX_KEPT_ROW = 16384
_MIN_KEPT_COST = 4
_CYCLES_PER_ACCESS = 2
_Body = Callable[[Scope, list[Register]], list[Register]]
"""Takes the values that the loops carry, and gives them anew."""


def write_loops(module: Module, name: str, kernel: Loops, machine: Machine) -> Written:
    return _Writer(module, name, kernel, machine).write()


class _Writer:
    def __init__(self, module: Module, name: str, kernel: Loops, machine: Machine) -> None:
        self.f, pointers, self.task, self._scratch = begin_kernel(
            module, name, len(kernel.parameters)
        )
        self._scratch_bytes = 0
        self.kernel, self.scope = kernel, Scope(self.f, pointers)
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
        self.tasks = 1 if is_serial else machine.tasks_for(cycles)

    def write(self) -> Written:
        tasks = self._write_tasks()
        return Written(tasks, self._scratch_bytes)

    def _reserve(self, nbytes: int) -> Register:
        """Not on the stack, which may be small."""
        start = self._scratch.at(self._scratch_bytes, "i8")
        self._scratch_bytes += -(-nbytes // 64) * 64
        return start

    def _write_tasks(self) -> int:
        self.scope.evaluate(self.roots)
        outer = self.kernel.outer
        if self.tasks == 1:
            self._nest(self.scope, outer, self.roots, self._row)
            return 1
        count, units = 0, 1
        while count < len(outer) and units % self.tasks and units < 8 * self.tasks:
            units *= outer[count].size
            count += 1
        if outer[count - 1] == self.vector:
            return self._share_vector_axis()
        tasks, shared = min(self.tasks, units), Axis("unit", units)
        start, stop = share_of(self.task, units, tasks)
        with self.f.loop(start, stop) as loop:
            flat = self.scope.inside({shared: loop.counter})
            at = unflatten(of(shared), tuple(axis.size for axis in outer[:count]))
            scope = self.scope.inside(dict(zip(outer, map(flat.index, at), strict=False)))
            scope.evaluate(self.roots)
            self._nest(scope, outer[count:], self.roots, self._row)
        return tasks

    def _share_vector_axis(self) -> int:
        *others, axis = self.kernel.outer
        vectors = axis.size // self.width
        tasks = max(1, min(self.tasks, vectors))

        def along(scope: Scope, _: list[Register]) -> list[Register]:
            if vectors:
                start, stop = (x * self.width for x in share_of(self.task, vectors, tasks))
                with self.f.loop(start, stop, self.width) as loop:
                    self._row(scope.inside({axis: loop.counter}, self.width), [])
            if rest := axis.size % self.width:
                with self.f.when(self.task.compare("eq", tasks - 1)):
                    self._row(scope.inside({axis: self.f.constant(axis.size - rest)}, rest), [])
            return []

        self._nest(self.scope, others, self.roots, along)
        return tasks

    def _nest(
        self,
        scope: Scope,
        axes: Sequence[Axis],
        roots: Sequence[Expr],
        body: _Body,
        carried: Sequence[Register] = (),
    ) -> list[Register]:
        if not axes:
            return body(scope, list(carried))
        axis, step = axes[0], self._step(axes[0])
        whole = axis.size - axis.size % step

        def run(counter: Register, lanes: int, carried: Sequence[Register]) -> list[Register]:
            inner = scope.inside({axis: counter}, lanes)
            if len(axes) > 1:
                inner.evaluate(roots)
            return self._nest(inner, axes[1:], roots, body, carried)

        with self.f.loop(0, whole, step, carried) as loop:
            loop.carried = run(loop.counter, step, loop.carried)
        if whole < axis.size:
            return run(self.f.constant(whole), axis.size - whole, loop.carried)
        return loop.carried

    def _step(self, axis: Axis) -> int:
        return min(self.width, axis.size) if axis == self.vector else 1

    def _row(self, scope: Scope, _: list[Register]) -> list[Register]:
        """A pass over the inner axes for each stage of reductions. The last one stores."""
        inner = set(self.kernel.inner)
        along = [store for store in self.kernel.stores if store.offset.axes() & inner]
        pending = [x for x in self.exprs if x.op == "reduce"]
        kept: dict[Expr, Register] = {}
        while pending or along:
            scope.evaluate(self.roots)
            ready = [x for x in pending if not _waits(x.args, scope)]
            pending = [x for x in pending if x not in ready]
            stores = [] if pending or _waits(roots_of(along), scope) else along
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
        roots = [*(x.args[0] for x in reductions), *roots_of(stores)]
        axis, known = self.kernel.inner[-1], {*scope.values, *kept}
        reloaded, saved = dict(kept), {}
        if self.kernel.inner == (self.vector,) and axis.size <= _MAX_KEPT_ROW:
            now = {x for x in walk(roots, known) if _is_worth_keeping(x, axis)}
            again = {arg for x in walk(later, known | now) for arg in x.args} | set(later)
            saved = {
                x: self._reserve(axis.size * x.dtype.itemsize)
                for x in self.exprs
                if x in now & again
            }
            kept |= saved
        lanes = self._step(axis) if axis == self.vector else scope.lanes
        neutrals = [neutral(x.attr, x.dtype) for x in reductions]
        scope.evaluate(neutrals)
        starts = [scope.values[x].spread(lanes) for x in neutrals]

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
                _filled(inner.values[x.args[0]].spread(inner.lanes), start)
                for x, start in zip(reductions, starts, strict=True)
            ]
            return [
                combine(x.attr, x.dtype, *pair)
                for x, *pair in zip(reductions, totals, terms, strict=True)
            ]

        totals = self._nest(scope, self.kernel.inner, roots, body, starts)
        for x, total, start in zip(reductions, totals, starts, strict=True):
            scope.values[x] = _across_lanes(x, total, start) if axis == self.vector else total


def _waits(roots: Sequence[Expr], scope: Scope) -> bool:
    return any(x.op == "reduce" for x in walk(roots, scope.values))


def _is_worth_keeping(x: Expr, axis: Axis) -> bool:
    is_computed = bool(x.args) and x.op != "load" and axis in x.axes
    is_plain = register_type(x.dtype) == memory_type(x.dtype)
    return is_computed and is_plain and cost_of(x.op) >= _MIN_KEPT_COST


def _vector_axis(kernel: Loops, offsets: Sequence[Index]) -> Axis | None:
    """The innermost outer or inner axis, whichever more of the memory is contiguous along."""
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


def _filled(short: Register, neutrals: Register) -> Register:
    """`short`, with neutral elements after it."""
    if short.lanes == neutrals.lanes:
        return short
    wide = (
        short.spread(neutrals.lanes)
        if short.lanes == 1
        else short.shuffle(short, [min(lane, short.lanes - 1) for lane in range(neutrals.lanes)])
    )
    return wide.shuffle(
        neutrals, [n + neutrals.lanes * (n >= short.lanes) for n in range(neutrals.lanes)]
    )


def _across_lanes(reduction: Expr, total: Register, neutrals: Register) -> Register:
    power = 1 << (total.lanes - 1).bit_length()
    total = (
        _filled(total, neutrals.shuffle(neutrals, [0] * power)) if power > total.lanes else total
    )
    while (half := total.lanes // 2) > 1:
        halves = (total.shuffle(total, range(start, start + half)) for start in (0, half))
        total = combine(reduction.attr, reduction.dtype, *halves)
    return combine(reduction.attr, reduction.dtype, total.lane(0), total.lane(1))
