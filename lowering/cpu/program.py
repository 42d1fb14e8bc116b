"""A plan to one LLVM module."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from ...ir.fingerprint import attr_key, fingerprint
from ..fusion.kernels import HostCall, Kernel, Library, Plan, Product
from .attention.backward import Backward
from .attention.forward import Forward
from .emit.builder import Module
from .emit.entry import KernelWriter, Written
from .emit.loops import write_loops
from .emit.scans import Scan
from .emit.scheduler import write_scheduler
from .emit.sorting import Sort
from .machine import Machine
from .products.kernel import write_product

_WHOLE_OPS: dict[str, type[Forward | Backward | Scan | Sort]] = {
    "attention": Forward,
    "attention_grad": Backward,
    "argsort": Sort,
    "scan": Scan,
}


class Program(NamedTuple):
    text: str
    kernels: list[tuple[str, int]]
    """For each step, its function and its number of tasks."""
    thread_scratch_bytes: int


def write_program(plan: Plan, machine: Machine) -> Program:
    module = Module(machine.vector_bytes)
    written: dict[Hashable, tuple[str, Written]] = {}
    kernels = []
    for kernel in (step.kernel for step in plan.steps):
        if (key := _identity(kernel)) not in written:
            name = f"{_kind(kernel)}{len(written)}"
            written[key] = name, _write(module, name, kernel, machine)
        name, found = written[key]
        kernels.append((name, found.tasks))
    most_parameters = max((len(step.places) for step in plan.steps), default=1)
    write_scheduler(module, most_parameters, machine.is_x86)
    scratch_bytes = max((x.scratch_bytes for _, x in written.values()), default=0)
    return Program(str(module), kernels, scratch_bytes)


def _identity(kernel: Kernel) -> Hashable:
    if isinstance(kernel, HostCall):
        return kernel.executor, kernel.target, fingerprint(kernel.graph)
    if isinstance(kernel, Library):
        return kernel.node.op, attr_key(kernel.node), kernel.parameters, *kernel[2:]
    return kernel


def _kind(kernel: Kernel) -> str:
    if isinstance(kernel, HostCall):
        return "host_call"
    if isinstance(kernel, Library):
        return kernel.node.op
    return "product" if isinstance(kernel, Product) else "reduction" if kernel.inner else "loops"


def _write(module: Module, name: str, kernel: Kernel, machine: Machine) -> Written:
    if isinstance(kernel, HostCall):
        KernelWriter(module, name, kernel, machine)  # Empty: the runtime stops after this step.
        return Written(1)
    if isinstance(kernel, Library):
        return _WHOLE_OPS[kernel.node.op](module, name, kernel, machine).write()
    if isinstance(kernel, Product):
        return write_product(module, name, kernel, machine)
    return write_loops(module, name, kernel, machine)
