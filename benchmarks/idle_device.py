"""A device that computes nothing, so that a call takes only the time of our own work around it."""

from __future__ import annotations

import wholestep as ws
from wholestep.ir import ops
from wholestep.ir.graph import Graph, Role
from wholestep.ir.passes.checks import ALL_PASSED
from wholestep.ir.types import INT32
from wholestep.runtime.backend import Backend, Executable


class IdleBackend(Backend):
    """Runs on `cpu` a graph with the same inputs, and constants in place of its outputs."""

    state_count = 0

    def compile(self, graph: Graph) -> Executable:
        self.state_count = len(graph.inputs_of(Role.STATE))
        # In a graph with checks, an int32 output tells which of them failed.
        outputs = [ops.full_like(x, ALL_PASSED if x.dtype == INT32 else 0) for x in graph.outputs]
        return ws.Device("cpu").backend.compile(Graph(graph.inputs, outputs))


class IdleDevice(ws.Device):
    def __init__(self) -> None:
        super().__init__("cpu")
        self.backend = IdleBackend()
