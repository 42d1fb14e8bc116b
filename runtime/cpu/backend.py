"""Generates kernels for a graph, or gives it to XLA if it has an op that we have none for."""

from __future__ import annotations

import functools
import importlib.util
import logging

from ...ir.errors import DeviceError
from ...ir.graph import Graph
from ..backend import Backend, Executable
from ..versions import host_processor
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
            if importlib.util.find_spec("jax") is None:  # A saved program is loaded without it.
                raise DeviceError(
                    f"'cpu' has no kernel of its own for this program's {missing[0].op}, and needs "
                    "XLA for it: pip install jax. The slow device 'ndarray' needs nothing."
                )
            logger.info("compiling with XLA, for %s at %s", missing[0], missing[0].source)
            return self._xla.compile(graph)
        return CpuExecutable(graph, generate(plan_for_cpu(prepared), machine))

    def remark(self, graph: Graph) -> str:
        from ...lowering.cpu.pipeline import prepare, uncovered

        for node in uncovered(prepare(graph), llvm.host_machine()):
            if node.source and node.op not in ("foreign", "result"):
                op = f"{node.source.describe_op(node.op)} at {node.source}"
                return f"XLA runs this graph, since no kernel is generated for {op}"
        return ""

    def code_version(self) -> str:
        """XLA's code holds its own version, so that generated code fits with any JAX or none."""
        return f"{llvm.version()}, {llvm.host_machine().threads} threads, {host_processor()}"

    def deserialize(self, graph: Graph, code: bytes) -> Executable:
        if code[: len(GENERATED)] == GENERATED:
            return CpuExecutable(graph, Code.from_bytes(code[len(GENERATED) :]))
        return self._xla.deserialize(graph, code)


def create(name: str) -> Backend:
    return CpuBackend(name)
