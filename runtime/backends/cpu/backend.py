"""Generates kernels for a graph. XLA gets the ops that we have none for, or the whole graph."""

from __future__ import annotations

import functools
import importlib.util
import logging

from ....ir import ops
from ....ir.errors import DeviceError
from ....ir.fingerprint import fingerprint
from ....ir.graph import Graph
from ....ir.interpreter import unsupported
from ....ir.passes.partition import Executor, host_calls, whole_graph_call
from ....ir.value import Value
from ...backend import Backend, Executable
from ...cache.versions import host_processor
from . import llvm
from .code import from_bytes, generate, plan_of, prepared
from .executable import GENERATED, CpuExecutable
from .host_calls import host_steps
from .portable import nearest

logger = logging.getLogger("wholestep")


class CpuBackend(Backend):
    is_thread_safe = True

    def __init__(self, name: str) -> None:
        self._name = name

    @functools.cached_property
    def _xla(self) -> Backend:
        from ..xla.backend import XlaBackend

        return XlaBackend(self._name)

    def _compile_with_xla(self, graph: Graph, call: Value) -> Executable:
        target = call.attrs["target"]
        if importlib.util.find_spec("jax") is None:  # A saved program is loaded without it.
            raise DeviceError(
                f"'cpu' has no kernel of its own for this program's {target}, and needs "
                "XLA for it: pip install jax. The slow device 'ndarray' needs nothing."
            )
        logger.info("compiling with XLA, for %s at %s", target, call.source)
        return self._xla.compile(graph)

    def compile(self, graph: Graph) -> Executable:
        for node in ops.foreign_nodes(graph.nodes):
            raise unsupported(node, self._name)
        return self._compile(graph)

    def _compile(self, graph: Graph) -> Executable:
        from ....lowering.cpu.pipeline import plan_for_cpu

        ready = prepared(graph)
        if (whole := whole_graph_call(ready)) is not None:
            # XLA gets the graph itself, so that it can update the state in place.
            return self._compile_with_xla(graph, whole)
        compiled: dict[str, Executable] = {}

        def compile_once(call: Value) -> Executable:
            if (digest := fingerprint(call.attrs["graph"])) not in compiled:
                compiled[digest] = self._compile_with_xla(call.attrs["graph"], call)
            return compiled[digest]

        plan = plan_for_cpu(ready)
        code = generate(plan, llvm.host_machine())
        return CpuExecutable(graph, code, host_steps(plan, code, compile_once))

    def remark(self, graph: Graph) -> str:
        ready = prepared(graph)
        calls = [x for x in host_calls(ready) if x.attrs["executor"] is Executor.XLA]
        for call in calls:
            if call.source:
                op = f"{call.source.describe_op(call.attrs['target'])} at {call.source}"
                is_whole = call is whole_graph_call(ready)
                what = "this graph" if is_whole else f"{len(calls)} of this graph's steps"
                return f"XLA runs {what}, since no kernel is generated for {op}"
        return ""

    def code_version(self) -> str:
        """XLA's code holds its own version, so that generated code fits with any JAX or none."""
        return f"{llvm.version()}, {llvm.host_machine().threads} threads, {host_processor()}"

    def deserialize(self, graph: Graph, code: bytes) -> Executable:
        if code[: len(GENERATED)] != GENERATED:
            return self._xla.deserialize(graph, code)
        found = nearest(from_bytes(code[len(GENERATED) :]))
        if not found.host_calls:
            return CpuExecutable(graph, found)
        stored = iter(found.host_calls)
        steps = host_steps(
            plan_of(graph), found, lambda x: self._xla.deserialize(x.attrs["graph"], next(stored))
        )
        return CpuExecutable(graph, found, steps)


def create(name: str) -> Backend:
    return CpuBackend(name)
