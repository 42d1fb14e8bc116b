"""Prepares the graphs that branches and loops hold, for a back end that runs them itself."""

from __future__ import annotations

from collections.abc import Callable

from ...ir import traits
from ...ir.graph import Graph
from ...ir.passes.loops import hoist_invariants
from ...ir.passes.partition import host_calls
from ...ir.passes.rewrite import merge_common_subexpressions
from ...ir.passes.substitute import substitute
from ...ir.patterns import inner_graphs
from ...ir.source import built_at
from ...ir.value import Value, apply


class Bodies:
    def __init__(
        self, prepare: Callable[[Graph], Graph], for_loop: Callable[[Value], Value] = lambda x: x
    ) -> None:
        """`for_loop` rewrites a loop whose body is prepared, before its invariants move out."""
        self._prepare, self._for_loop = prepare, for_loop
        self._known: dict[Graph, Graph] = {}

    def _prepared(self, node: Value) -> dict[str, Graph]:
        for graph in inner_graphs(node).values():
            if graph not in self._known:
                self._known[graph] = self._prepare(graph)
        return {name: self._known[graph] for name, graph in inner_graphs(node).items()}

    def have_kernels(self, node: Value) -> bool:
        """Whether none of its graphs needs a host call, which a nested plan cannot make."""
        return not any(map(host_calls, self._prepared(node).values()))

    def put_in_place(self, graph: Graph) -> Graph:
        """Gives each branch and loop of a partitioned graph its prepared graphs."""
        replacements = {}
        for node in (x for x in graph.nodes if x.op in traits.CONTROL_FLOW):
            with built_at(node.source):
                new = apply(node.op, *node.operands, **node.attrs | self._prepared(node))
                replacements[node] = (
                    new if node.op == "cond" else hoist_invariants(self._for_loop(new))
                )
        return (
            merge_common_subexpressions(substitute(graph, replacements)) if replacements else graph
        )
