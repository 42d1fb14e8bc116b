"""A plan to one LLVM module."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from ...ir.fingerprint import attr_key, fingerprint
from ..fusion.kernels import HostCall, Kernel, Library, Plan, Product
from .attention.backward import Backward
from .attention.forward import Forward
from .emit.builder import Module
from .emit.entry import KernelWriter
from .emit.loops import LoopWriter
from .emit.scans import Scan
from .emit.scheduler import write_scheduler
from .emit.sorting import Sort
from .machine import Machine
from .products.kernel import ProductWriter

_WRITERS: dict[str, type[KernelWriter[Any]]] = {
    "loops": LoopWriter,
    "reduction": LoopWriter,
    "product": ProductWriter,
    "host_call": KernelWriter,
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
    writers: dict[Hashable, KernelWriter[Any]] = {}
    kernels = []
    for kernel in (step.kernel for step in plan.steps):
        if (key := _identity(kernel)) not in writers:
            kind = _kind(kernel)
            writers[key] = _WRITERS[kind](module, f"{kind}{len(writers)}", kernel, machine)
            writers[key].write()
        kernels.append((writers[key].f.name, writers[key].tasks))
    most_parameters = max((len(step.places) for step in plan.steps), default=1)
    write_scheduler(module, most_parameters, machine.is_x86)
    scratch_bytes = max((x.scratch_bytes for x in writers.values()), default=0)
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
