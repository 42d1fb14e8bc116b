"""How the scheduler calls a kernel: `kernel(pointers, task, scratch)`, once for each task."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from ....ir.types import round_up
from ...fusion.index import Axis
from ...fusion.kernels import Extent, Kernel
from ..machine import Machine
from .builder import Module, Register
from .scope import Scope
from .spans import Span, nested

_CACHE_LINE_BYTES = 64
K = TypeVar("K", bound=Kernel)


class KernelWriter(Generic[K]):
    """Writes one kernel into the function `f`. Each kind of kernel has a subclass."""

    def __init__(self, module: Module, name: str, kernel: K, machine: Machine) -> None:
        self.f = module.function(name, ["ptr", "i64", "ptr"])
        self.kernel, self.machine = kernel, machine
        table, self.task, self.scratch = self.f.parameters
        self.pointers = [table.at(n, "ptr").load("ptr") for n in range(len(kernel.parameters))]
        # Writing sets these: how many tasks there are, and each thread's scratch memory.
        self.tasks, self.scratch_bytes = 1, 0

    def write(self) -> None:
        """Emits the body. That of a host call is empty, since the runtime stops after its step."""

    def reserve(self, nbytes: int) -> Register:
        """Takes whole cache lines of the thread's scratch memory, since a stack may be small."""
        start = self.scratch.at(self.scratch_bytes, "i8")
        self.scratch_bytes += round_up(nbytes, _CACHE_LINE_BYTES)
        return start

    def share_out(self, units: int, most_tasks: int) -> tuple[Register, Register]:
        """Divides `units` of work evenly among tasks. Gives the start and the stop of this one."""
        self.tasks = tasks = min(units, most_tasks)
        return (self.task * units) // tasks, ((self.task + 1) * units) // tasks

    @contextlib.contextmanager
    def own_share(
        self, units: Register | int, most_units: int, most_tasks: int
    ) -> Iterator[tuple[Register, Register]]:
        """`share_out` for a number of units that a call may lower. An idle task skips the body."""
        if isinstance(units, int):
            yield self.share_out(units, most_tasks)
            return
        self.tasks = tasks = min(most_units, most_tasks)
        start, stop = (self.task * units) // tasks, ((self.task + 1) * units) // tasks
        with self.f.when(start < stop):
            yield start, stop

    def span(self, axis: Axis, extents: Sequence[Extent], has_gaps: bool = True) -> Span:
        """The positions of `axis` that a call needs."""
        own = nested(extents, axis, has_gaps)
        return Span.of(axis, own, self.extent_values(own))

    def extent_values(self, extents: Sequence[Extent]) -> dict[Extent, Register]:
        """Each is at least 1, since a loop's body always runs."""
        scope = Scope(self.f, self.pointers)
        scope.evaluate(x.value for x in extents)
        return {
            x: scope.values[x.value].intrinsic("smax", 1).intrinsic("smin", x.size) for x in extents
        }
