"""The passes that make a graph ready, and fast, for XLA."""

from __future__ import annotations

from ...ir.graph import Graph
from ...ir.interpreter import unsupported
from ...ir.passes import expand_composites
from .composites import is_claimed
from .function import is_lowered


def prepare(graph: Graph, device: str) -> Graph:
    """`device` is the user's name for the back end, for the error about an op with no lowering."""
    graph = expand_composites(graph, is_claimed)
    for node in graph.nodes:
        if not is_lowered(node):
            raise unsupported(node, device)
    return graph
