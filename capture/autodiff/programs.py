"""The backward pass of one capture, compiled for each set of results that is used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from ...ir import ops
from ...ir.graph import Graph
from ...ir.passes import simplify
from ...ir.program.environment import Executable
from ...ir.types import Order
from ...ir.value import ancestors
from .captured import BackwardPass

_PROGRAMS_KEPT = 32


class Specialized(NamedTuple):
    graph: Graph
    arguments: Sequence[tuple[int, Order]]
    """Each one's position among the tangents and the saved tensors."""
    results: Sequence[tuple[int, Order]]
    """Each one's position among the outputs of the whole backward graph."""


class BackwardPrograms:
    """Any thread may run what is `compiled`. Only one at a time may call `for_roots`."""

    def __init__(
        self,
        backward: BackwardPass,
        saved_orders: Sequence[Order],
        compile: Callable[[Graph], Executable],
        graphs: dict[int, Specialized],
    ) -> None:
        """`graphs` are by the roots that have a gradient. All sizes of a capture share them."""
        self.backward, self._compile, self._graphs = backward, compile, graphs
        roots = [root.order for root in backward.roots]
        self._orders = [*roots, *saved_orders]
        self.compiled: dict[int, BackwardProgram] = {}
        """By the roots that have a gradient, the most recently compiled last."""

    def for_inflows(self, roots: int) -> int:
        """What to ask `for_roots` for, to get the inflows from these roots and nothing else."""
        return self.backward.stopping(roots | 1 << len(self.backward.roots))

    def for_roots(self, present: int) -> BackwardProgram:
        """`present` has either the low or the high bits of the roots that have a gradient."""
        program = self.compiled.get(present)
        if program is None:
            for kept in (self.compiled, self._graphs):
                if len(kept) >= _PROGRAMS_KEPT + 2 * len(self.backward.roots):
                    del kept[next(iter(kept))]
            if present not in self._graphs:
                self._graphs[present] = self._specialized(present)
            graph, arguments, results = self._graphs[present]
            program = BackwardProgram(self._compile(graph), arguments, results)
            self.compiled[present] = program
        return program

    def _specialized(self, present: int) -> Specialized:
        """Closed gates cut off the work that only the unused results need."""
        backward, whole = self.backward, self.backward.ir
        count = len(backward.roots)
        tangents, gates = whole.inputs[:count], whole.inputs[count : count + len(backward.gates)]
        targets = dict(enumerate(backward.targets))
        if present >> 2 * count:
            targets = dict(enumerate(backward.inflows, len(targets)))
            present ^= 1 << 2 * count
        given = backward.roots_in(present)
        fixed = {
            x.value: ops.full_like(x.value, 0) for i, x in enumerate(tangents) if ~given >> i & 1
        }
        for entry, roots in zip(gates, backward.gates, strict=True):
            fixed[entry.value] = ops.constant(bool(roots & present))
        reached = [i for i, target in targets.items() if target.reach & present]
        inputs = [entry for entry in whole.inputs if entry.value not in fixed]
        outputs = [whole.outputs[index] for index in reached]
        graph = simplify(replace(whole, inputs=inputs, outputs=outputs), fixed)

        used = set(ancestors(graph.roots))
        offered = [*tangents, *whole.inputs[count + len(gates) :]]
        positions = [i for i, entry in enumerate(offered) if entry.value in used]
        graph = replace(graph, inputs=[offered[position] for position in positions])
        return Specialized(
            graph,
            [(position, self._orders[position]) for position in positions],
            [(index, targets[index].order) for index in reached],
        )


class BackwardProgram:
    def __init__(
        self,
        executable: Executable,
        arguments: Sequence[tuple[int, Order]],
        results: Sequence[tuple[int, Order]],
    ) -> None:
        self.executable, self._bound = executable, executable.bind([], [])
        self._arguments, self._results = arguments, results

    def run(self, offered: Sequence[Any]) -> dict[int | None, Tensor]:
        """From the tangents and then the saved tensors, gives the gradients that are reached."""
        arguments = [
            offered[position] if order is None else offered[position].permute(order)
            for position, order in self._arguments
        ]
        found = zip(self._results, self._bound.run(arguments, []), strict=True)
        return {index: x if order is None else x.permute(order) for (index, order), x in found}
