"""A plan to LLVM IR."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ...ir.fingerprint import attr_key, fingerprint
from ..fusion.kernels import HostCall, Kernel, Library, Nested, Plan, Product
from .attention.backward import Backward
from .attention.decoding import Decoding
from .attention.forward import Forward
from .emit.builder import Module
from .emit.entry import KernelWriter
from .emit.loops import LoopWriter
from .emit.nested import NestedWriter
from .emit.scans import Scan
from .emit.scheduler import write_scheduler
from .emit.sorting import Sort
from .fourier.kernel import Fourier
from .machine import Machine
from .passes.attention import is_decoding
from .products.kernel import ProductWriter

# LLVM takes about a twentieth of a second for this many lines. Units are cut alike on any machine.
_UNIT_LINES = 1500
_WRITERS: dict[str, type[KernelWriter[Any]]] = {
    "loops": LoopWriter,
    "reduction": LoopWriter,
    "product": ProductWriter,
    "host_call": KernelWriter,
    "attention": Forward,
    "decoding": Decoding,
    "attention_grad": Backward,
    "dropout_attention": Forward,
    "dropout_attention_grad": Backward,
    "argsort": Sort,
    "scan": Scan,
    "fourier_lines": Fourier,
}


class Program(NamedTuple):
    units: list[str]
    """Modules that can be compiled side by side. The first has the scheduler."""
    kernels: list[tuple[str, int]]
    """For each step, and then each of the set-up, its function and its number of tasks."""
    thread_scratch_bytes: int
    most_tasks: int
    """Of any step, those in branches and loops included."""

    @property
    def text(self) -> str:
        return "\n".join(self.units)


def write_program(
    plan: Plan, machine: Machine, on_unit: Callable[[str], object] = lambda _: None
) -> Program:
    """`on_unit` is given each unit as soon as it is written."""
    module, units = Module(machine.vector_bytes), list[str]()
    writers: dict[Hashable, KernelWriter[Any]] = {}
    steps = *plan.steps, *plan.setup
    most_parameters = max((len(step.places) for step in steps), default=1)
    write_scheduler(module, most_parameters, machine.is_x86)

    def writer_for(kernel: Kernel) -> KernelWriter[Any]:
        if (key := _identity(kernel)) not in writers:
            name = f"{_kind(kernel)}{len(writers)}"
            if isinstance(kernel, Nested):
                writers[key] = NestedWriter(module, name, kernel, machine, writer_for)
            else:
                writers[key] = _WRITERS[_kind(kernel)](module, name, kernel, machine)
            writers[key].write()
        return writers[key]

    def end_unit(least_lines: int) -> None:
        if module.line_count >= least_lines:
            units.append(module.take_unit())
            on_unit(units[-1])

    kernels = []
    for step in steps:
        writer = writer_for(step.kernel)
        kernels.append((writer.f.name, writer.tasks))
        end_unit(_UNIT_LINES)
    end_unit(1)
    scratch_bytes = max((x.scratch_bytes for x in writers.values()), default=0)
    most_tasks = max([1, *(x.tasks for x in writers.values())])
    return Program(units, kernels, scratch_bytes, most_tasks)


def _identity(kernel: Kernel) -> Hashable:
    if isinstance(kernel, HostCall):
        return kernel.executor, kernel.target, fingerprint(kernel.graph)
    if isinstance(kernel, Nested):
        return kernel.node.op, attr_key(kernel.node), kernel.parameters, *kernel[3:]
    if isinstance(kernel, Library):
        return kernel.node.op, attr_key(kernel.node), kernel.parameters, *kernel[2:]
    return kernel


def _kind(kernel: Kernel) -> str:
    if isinstance(kernel, Library) and is_decoding(kernel.node):
        return "decoding"
    if isinstance(kernel, HostCall):
        return "host_call"
    if isinstance(kernel, Library | Nested):
        return kernel.node.op
    return "product" if isinstance(kernel, Product) else "reduction" if kernel.inner else "loops"
