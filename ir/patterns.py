"""Questions about how a value is built, which many passes ask."""

from __future__ import annotations

from collections.abc import Iterator

from . import traits
from .graph import Graph
from .value import Value


def producer(value: Value) -> Value:
    """The node that computes `value`: for a `result` the op with several, and otherwise itself."""
    return value.operands[0] if value.op == "result" else value


def under_broadcast(value: Value) -> Value:
    """The value that a broadcast repeats. Any other value is returned as it is."""
    return value.operands[0] if value.op == "broadcast" else value


def under_views(value: Value) -> Value:
    """The value at the start of a chain of views, whose memory they all share."""
    while value.op in traits.VIEW:
        value = value.operands[0]
    return value


def is_literal(value: Value) -> bool:
    """Whether it is a constant or an `iota`, or a broadcast of either."""
    return under_broadcast(value).op in traits.LITERAL


def is_constant(value: Value) -> bool:
    """Whether it is a constant, or a broadcast of one."""
    return under_broadcast(value).op == "constant"


def is_matrix_product(node: Value) -> bool:
    """Whether it multiplies two matrices into a third. Either may be read transposed."""
    is_unbatched = node.op == "dot" and not node.attrs["batch"][0]
    return is_unbatched and all(x.ndim == 2 for x in (node, *node.operands))


def inner_graphs(node: Value) -> dict[str, Graph]:
    """The graphs that the node holds, such as a loop's body, by the name of their attribute."""
    return {name: attr for name, attr in node.attrs.items() if isinstance(attr, Graph)}


def nested_nodes(graph: Graph) -> Iterator[Value]:
    """The graph's nodes, and those of the graphs that they hold."""
    for node in graph.nodes:
        yield node
        for inner in inner_graphs(node).values() if node.parts else ():
            yield from nested_nodes(inner)
