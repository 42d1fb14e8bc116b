"""Generates kernels for a graph. XLA gets the ops that we have none for, or the whole graph."""

from __future__ import annotations

import functools
import importlib.util
import logging

from ....ir import cost
from ....ir.errors import DeviceError
from ....ir.fingerprint import fingerprint
from ....ir.graph import Graph
from ....ir.registry import OPS
from ....ir.value import Value
from ...backend import Backend, Executable
from ...cache.versions import host_processor
from . import llvm
from .code import Code, generate, plan_of
from .executable import GENERATED, CpuExecutable
from .islands import Island, island_kernels

logger = logging.getLogger("wholestep")


class CpuBackend(Backend):
    def __init__(self, name: str) -> None:
        self._name = name

    @functools.cached_property
    def _xla(self) -> Backend:
        from ..xla.backend import XlaBackend

        return XlaBackend(self._name)

    def _xla_for(self, node: Value) -> Backend:
        if importlib.util.find_spec("jax") is None:  # A saved program is loaded without it.
            raise DeviceError(
                f"'cpu' has no kernel of its own for this program's {node.op}, and needs "
                "XLA for it: pip install jax. The slow device 'ndarray' needs nothing."
            )
        logger.info("compiling with XLA, for %s at %s", node, node.source)
        return self._xla

    def compile(self, graph: Graph) -> Executable:
        from ....lowering.cpu.pipeline import plan_for_cpu, prepare, uncovered

        prepared, machine = prepare(graph), llvm.host_machine()
        if missing := uncovered(prepared, machine):
            return self._xla_for(missing[0]).compile(graph)
        plan, islands = plan_for_cpu(prepared), {}
        compiled: dict[str, Executable] = {}
        for step, kernel in island_kernels(plan).items():
            inner = kernel.node.attrs["graph"]
            if (digest := fingerprint(inner)) not in compiled:
                compiled[digest] = self._xla_for(_costliest(inner)).compile(inner)
            islands[step] = Island(kernel, compiled[digest])
        return CpuExecutable(graph, generate(plan, machine), islands)

    def remark(self, graph: Graph) -> str:
        from ....lowering.cpu.pipeline import prepare, uncovered

        prepared = prepare(graph)
        whole = uncovered(prepared, llvm.host_machine())
        parts = [_costliest(x.attrs["graph"]) for x in prepared.nodes if x.op == "island"]
        for node in whole or parts:
            if node.source and node.op not in ("foreign", "result"):
                op = f"{node.source.describe_op(node.op)} at {node.source}"
                what = "this graph" if whole else f"{len(parts)} of this graph's steps"
                return f"XLA runs {what}, since no kernel is generated for {op}"
        return ""

    def code_version(self) -> str:
        """XLA's code holds its own version, so that generated code fits with any JAX or none."""
        return f"{llvm.version()}, {llvm.host_machine().threads} threads, {host_processor()}"

    def deserialize(self, graph: Graph, code: bytes) -> Executable:
        if code[: len(GENERATED)] != GENERATED:
            return self._xla.deserialize(graph, code)
        found = Code.from_bytes(code[len(GENERATED) :])
        kernels = island_kernels(plan_of(graph)) if found.islands else {}
        islands = {
            step: Island(kernel, self._xla.deserialize(kernel.node.attrs["graph"], stored))
            for (step, kernel), stored in zip(kernels.items(), found.islands, strict=True)
        }
        return CpuExecutable(graph, found, islands)


def _costliest(graph: Graph) -> Value:
    return max(graph.nodes, key=lambda node: (not OPS[node.op].elementwise, cost.flops(node)))


def create(name: str) -> Backend:
    return CpuBackend(name)
