"""The pass behind `Options(winograd=False)`.

The choice is part of the graph, so cache keys, saved files and remote devices all have it.
"""

from __future__ import annotations

from .. import traits
from ..graph import Graph
from ..patterns import inner_graphs
from ..value import Value
from .rewrite import Rules, rewrite


def direct_convolutions(graph: Graph) -> Graph:
    """Marks every convolution as `direct`, also in branches and loops."""
    if not _has_unmarked(graph):
        return graph
    rules = Rules()

    @rules(*{node.op for node in graph.nodes if _is_or_holds_unmarked(node)})
    def mark(node: Value) -> Value | None:
        if not _is_or_holds_unmarked(node):
            return None
        inner = {name: direct_convolutions(x) for name, x in inner_graphs(node).items()}
        attrs = {**node.attrs, **inner} if inner else {**node.attrs, "direct": True}
        return Value(node.op, node.operands, attrs, node.type, node.parts, node.source)

    return rewrite(graph, rules)


def _has_unmarked(graph: Graph) -> bool:
    return any(map(_is_or_holds_unmarked, graph.nodes))


def _is_or_holds_unmarked(node: Value) -> bool:
    if node.op in traits.CONVOLUTION:
        return not node.attrs.get("direct")
    return any(map(_has_unmarked, inner_graphs(node).values()))
