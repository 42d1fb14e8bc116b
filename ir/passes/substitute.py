"""Replaces many nodes at once, for rewrites that cannot be written as local rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from ..graph import Graph
from ..value import Value


def use_counts(graph: Graph) -> Counter[Value]:
    return Counter([*graph.roots, *(x for node in graph.nodes for x in node.operands)])


def substitute(graph: Graph, replacements: Mapping[Value, Value]) -> Graph:
    """Puts each replacement in its node's place.

    A replacement may use any nodes of the graph that do not depend on the one it replaces.
    """
    if not replacements:
        return graph
    done: dict[Value, Value] = {entry.value: entry.value for entry in graph.inputs}
    for start in graph.nodes:
        stack = [start]
        while stack:
            node = stack[-1]
            needs = (replacements[node],) if node in replacements else node.operands
            if node in done:
                stack.pop()
            elif waiting := [x for x in needs if x not in done]:
                stack += reversed(waiting)
            elif node in replacements:
                done[node] = done[replacements[node]]
            else:
                done[node] = node.with_operands(tuple([done[x] for x in needs]))
    return graph.map_roots(done.__getitem__)
