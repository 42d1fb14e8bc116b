"""How the scheduler calls a kernel: `kernel(pointers, task, scratch)`, once for each task."""

from __future__ import annotations

from typing import NamedTuple

from ....ir.types import round_up
from ...fusion.kernels import Kernel
from ..machine import Machine
from .builder import Function, Module, Register

CACHE_LINE_BYTES = 64


class Written(NamedTuple):
    tasks: int
    scratch_bytes: int = 0
    """For each thread."""


def begin_kernel(
    module: Module, name: str, parameter_count: int
) -> tuple[Function, list[Register]]:
    """Adds a kernel's function to `module`, and loads the pointer to each of its parameters."""
    f = module.function(name, ["ptr", "i64", "ptr"])
    return f, [f.parameters[0].at(n, "ptr").load("ptr") for n in range(parameter_count)]


class KernelWriter:
    """The base of the classes that each write one kind of kernel into the function `f`."""

    def __init__(self, module: Module, name: str, kernel: Kernel, machine: Machine) -> None:
        self.f, self.pointers = begin_kernel(module, name, len(kernel.parameters))
        _, self.task, self.scratch = self.f.parameters
        self.machine, self.scratch_bytes = machine, 0

    def reserve(self, nbytes: int) -> Register:
        """Takes whole cache lines of the thread's scratch memory, since a stack may be small."""
        start = self.scratch.at(self.scratch_bytes, "i8")
        self.scratch_bytes += round_up(nbytes, CACHE_LINE_BYTES)
        return start

    def own_units(self, units: int, tasks: int) -> tuple[Register, Register]:
        """The start and the stop of this task's even share of `units` pieces of work."""
        return (self.task * units) // tasks, ((self.task + 1) * units) // tasks
