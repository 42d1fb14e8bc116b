"""How the scheduler calls a kernel: `kernel(pointers, task, scratch)`, once for each task."""

from __future__ import annotations

from typing import NamedTuple

from ....ir.types import round_up
from ...fusion.kernels import Kernel
from ..machine import Machine
from .builder import Module, Register

_CACHE_LINE_BYTES = 64


class Written(NamedTuple):
    tasks: int
    scratch_bytes: int = 0
    """For each thread."""


class KernelWriter:
    """The base of the classes that each write one kind of kernel into the function `f`."""

    def __init__(self, module: Module, name: str, kernel: Kernel, machine: Machine) -> None:
        self.f = module.function(name, ["ptr", "i64", "ptr"])
        table, self.task, self.scratch = self.f.parameters
        self.pointers = [table.at(n, "ptr").load("ptr") for n in range(len(kernel.parameters))]
        self.machine, self.scratch_bytes = machine, 0

    def reserve(self, nbytes: int) -> Register:
        """Takes whole cache lines of the thread's scratch memory, since a stack may be small."""
        start = self.scratch.at(self.scratch_bytes, "i8")
        self.scratch_bytes += round_up(nbytes, _CACHE_LINE_BYTES)
        return start

    def own_units(self, units: int, tasks: int) -> tuple[Register, Register]:
        """The start and the stop of this task's even share of `units` pieces of work."""
        return (self.task * units) // tasks, ((self.task + 1) * units) // tasks
