"""A device that computes nothing, so that a call takes only the time of our own work around it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

import wholestep as ws
from wholestep.capture.dtypes import torch_dtype
from wholestep.ir.graph import Graph, Role
from wholestep.ir.passes.checks import ALL_PASSED
from wholestep.ir.types import INT32, Shape
from wholestep.runtime.backend import Backend, BoundExecutable, Executable


class IdleExecutable(Executable, BoundExecutable):
    def __init__(self, graph: Graph) -> None:
        self.state_count = len(graph.inputs_of(Role.STATE))
        self._outputs = [torch.zeros(x.shape, dtype=torch_dtype(x.dtype)) for x in graph.outputs]
        # The last output of a graph with checks tells which of them failed.
        self._has_status = any(x.dtype == INT32 and not x.shape for x in graph.outputs[-1:])

    def bind(self, state: Sequence[Tensor], orders: Sequence[Shape | None]) -> BoundExecutable:
        return self

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        outputs = list(map(torch.empty_like, self._outputs))
        if self._has_status:
            outputs[-1].fill_(ALL_PASSED)
        return outputs


class IdleBackend(Backend):
    executable: IdleExecutable

    def compile(self, graph: Graph) -> Executable:
        self.executable = IdleExecutable(graph)
        return self.executable


class IdleDevice(ws.Device):
    def __init__(self) -> None:
        super().__init__("ndarray")
        self.backend = IdleBackend()
