"""A plan to one LLVM module."""

from __future__ import annotations

from typing import NamedTuple

from ..fusion.kernels import Kernel, Loops, Plan, Product
from .builder import Module
from .entry import Written
from .loops import write_loops
from .machine import Machine
from .products import write_product
from .scheduler import write_scheduler


class Program(NamedTuple):
    text: str
    kernels: list[tuple[str, int]]
    """For each step, its function and its number of tasks."""
    thread_scratch_bytes: int


def write_program(plan: Plan, machine: Machine) -> Program:
    module = Module(machine.vector_bytes)
    written: dict[Kernel, tuple[str, Written]] = {}
    for kernel in dict.fromkeys(step.kernel for step in plan.steps):
        if isinstance(kernel, Product):
            name = f"product{len(written)}"
            written[kernel] = name, write_product(module, name, kernel, machine)
        else:
            assert isinstance(kernel, Loops)
            name = f"{'reduction' if kernel.inner else 'loops'}{len(written)}"
            written[kernel] = name, write_loops(module, name, kernel, machine)
    write_scheduler(module, max((len(x.parameters) for x in written), default=1), machine.is_x86)
    kernels = [(name, x.tasks) for name, x in (written[step.kernel] for step in plan.steps)]
    return Program(
        str(module), kernels, max((x.scratch_bytes for _, x in written.values()), default=0)
    )
