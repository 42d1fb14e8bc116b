"""Generates kernels for a graph, or gives it to XLA if it has an op that we have none for."""

from __future__ import annotations

import functools
import logging

from ...ir.graph import Graph
from ..backend import Backend, Executable
from ..xla.version import host_code_version
from . import llvm
from .code import Code, generate
from .executable import GENERATED, CpuExecutable

logger = logging.getLogger("wholestep")


class CpuBackend(Backend):
    def __init__(self, name: str) -> None:
        self._name = name

    @functools.cached_property
    def _xla(self) -> Backend:
        from ..xla.backend import XlaBackend

        return XlaBackend(self._name)

    def compile(self, graph: Graph) -> Executable:
        from ...lowering.cpu.pipeline import plan_for_cpu, prepare, uncovered

        prepared, machine = prepare(graph), llvm.host_machine()
        if missing := uncovered(prepared, machine):
            logger.info("compiling with XLA, for %s at %s", missing[0], missing[0].source)
            return self._xla.compile(graph)
        return CpuExecutable(graph, generate(plan_for_cpu(prepared), machine))

    def code_version(self) -> str:
        return f"{llvm.version()}, {llvm.host_machine().threads} threads, {host_code_version()}"

    def deserialize(self, graph: Graph, code: bytes) -> Executable:
        if code[: len(GENERATED)] == GENERATED:
            return CpuExecutable(graph, Code.from_bytes(code[len(GENERATED) :]))
        return self._xla.deserialize(graph, code)


def create(name: str) -> Backend:
    return CpuBackend(name)
