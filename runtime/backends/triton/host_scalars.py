"""Step counts and other single numbers that the host works out, so that it waits for no GPU."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ....ir import traits
from ....ir.graph import Graph
from ....ir.interpreter import Interpreter
from ....ir.types import BOOL, FLOAT64, INT64, Array
from ....ir.value import ancestors
from ....lowering.fusion.kernels import Slot, Space, slot_values

_NUMBER_TYPES = BOOL, INT64, FLOAT64
"""Those of the outputs that stand for Python's numbers."""


class HostScalars:
    """The updates of host state, and the numbers among the outputs, that need nothing on the GPU.

    Kernels compute them too, for their own use.
    """

    def __init__(self, graph: Graph, on_host: Collection[Slot]) -> None:
        """`on_host` has the numbers, and the state that lies in the host's memory."""
        values = slot_values(graph)
        slots = {values[slot]: slot for slot in on_host if values[slot].size == 1}
        varies = dict.fromkeys(slots, True)
        """For each value that the host can compute, whether it depends on an input."""
        for node in graph.nodes:
            is_simple = node.op in traits.ELEMENTWISE or node.op in traits.VIEW
            is_simple = (is_simple or node.op == "constant") and node.size == 1
            if is_simple and all(x in varies for x in node.operands):
                varies[node] = any(varies[x] for x in node.operands)
        roots = {slots[x]: new for x, new in graph.updates.items() if x in slots and new in varies}
        for number, x in enumerate(graph.outputs):
            if varies.get(x) and not x.shape and x.dtype in _NUMBER_TYPES:
                roots[Space.OUTPUT, number] = x
        self.slots = list(roots)
        inputs = [x for x in ancestors(roots.values()) if x.op == "input"]
        self._inputs = [slots[x] for x in inputs]
        self._evaluate = Interpreter(inputs, list(roots.values()))

    def compute(self, given: Mapping[Slot, Array]) -> list[Array]:
        """The new contents of `slots`."""
        return self._evaluate([*map(given.__getitem__, self._inputs)]) if self.slots else []
