"""Branches and loops. The leading thread runs one, and shares out each step of its plans."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ....ir.cost import total_flops
from ...fusion.kernels import Kernel, Nested, Plan, Slot, View, carried_count
from ..machine import Machine
from .builder import Module, Register
from .entry import KernelWriter
from .scheduler import LEADS, Call, is_running, word

_WORK_PER_TRIP = 1000
_WORK_BETWEEN_POLLS = 100_000_000
"""In FLOPs. It takes some hundredths of a second at most."""
WriterFor = Callable[[Kernel], KernelWriter[Kernel]]


class NestedWriter(KernelWriter[Nested]):
    def __init__(
        self, module: Module, name: str, kernel: Nested, machine: Machine, writer_for: WriterFor
    ) -> None:
        super().__init__(module, name, kernel, machine)
        self.tasks, self.call, self._writer_for = LEADS, self.scratch, writer_for
        counts = (len(step.places) for plan in kernel.plans for step in plan.steps)
        self._table = self.f.allocate("ptr", max(counts, default=1))

    def write(self) -> None:
        node, count = self.kernel.node, carried_count(self.kernel.node)
        firsts = self.kernel.operands[node.op == "loop" :][:count]
        for first, result, part in zip(firsts, self.kernel.results, node.parts, strict=False):
            sides = self._address(result), self._address(first)
            not_volatile = self.f.constant(False, "i1")
            self.f.call(
                "llvm.memcpy.p0.p0.i64", [*sides, self.f.constant(part.nbytes), not_volatile]
            )
        {"cond": self._branch, "loop": self._loop, "while": self._while}[node.op]()

    def _address(self, view: View) -> Register:
        width = self.kernel.parameters[view.buffer].dtype.itemsize
        return self.pointers[view.buffer].at(view.offset * width, "i8")

    def _flag(self, view: View) -> Register:
        return self._address(view).load("i8").compare("ne", 0)

    def _branch(self) -> None:
        flag = self._flag(self.kernel.operands[0])
        for number, name in enumerate(self.kernel.graph_names):
            with self.f.when(flag if name == "if_true" else flag ^ 1):
                self._run(number)

    def _loop(self) -> None:
        f, attrs = self.f, self.kernel.node.attrs
        trips = self._address(self.kernel.operands[0]).load("i64")
        trips = trips.intrinsic("smin", attrs["length"])
        with f.when(trips > 0), f.loop(0, trips) as trip:
            self._run(0, trips - 1 - trip.counter if attrs["reverse"] else trip.counter)

    def _while(self) -> None:
        f, call = self.f, self.call

        def goes_on() -> Register:
            return self._flag(self.kernel.results[0]) & is_running(call)

        with f.when(goes_on()), f.loop(0, goes_on):
            self._run(0)
            # It may never end, so now and then the runtime gets to run signal handlers.
            cost = _WORK_PER_TRIP + total_flops(self.kernel.node.attrs["body"])
            work = word(call, Call.WORK) + min(cost, _WORK_BETWEEN_POLLS)
            is_due = work > _WORK_BETWEEN_POLLS
            call.at(Call.WORK, "i64").store(is_due.choose(0, work))
            with f.when(is_due):
                f.call(word(call, Call.POLL, "ptr").name, [])

    def _run(self, number: int, row: Register | None = None) -> None:
        starts: dict[Slot, Register] = {}
        for slot, (view, row_bytes) in self.kernel.slots(number).items():
            start = self._address(view)
            starts[slot] = start.at(row * row_bytes, "i8") if row is not None else start
        self._steps(self.kernel.plans[number], starts)

    def _steps(self, plan: Plan, starts: Mapping[Slot, Register]) -> None:
        f = self.f
        for step in plan.steps:
            writer = self._writer_for(step.kernel)
            for position, (space, number, offset) in enumerate(step.places):
                self._table.at(position, "ptr").store(starts[space, number].at(offset, "i8"))
            f.module.declare(writer.f.name, "void", [x.type for x in writer.f.parameters])
            function = Register(f, f"@{writer.f.name}", "ptr")
            f.call("dispatch", [self.call, function, f.constant(writer.tasks), self._table])
