"""Parts of a graph that are graphs themselves."""

from __future__ import annotations

from .graph import Graph, Input, Role
from .ops import placeholder
from .value import Value, results


def _whole(node: Value) -> tuple[Value, ...]:
    return results(node) if node.parts else (node,)


def prefix(graph: Graph, count: int) -> Graph:
    """The first `count` nodes. It returns those that the rest would need, and updates nothing."""
    needed = {*graph.roots, *(x for node in graph.nodes[count:] for x in node.operands)}
    outputs = [x for node in graph.nodes[:count] if node in needed for x in _whole(node)]
    return Graph(graph.inputs, outputs)


def neighbourhood(node: Value, depth: int) -> tuple[Graph, list[Value]]:
    """`node` and what it is computed from, `depth` ops back; and the values of its arguments."""
    inside: set[Value] = set()
    level = [node]
    while level:
        inside.update(level)
        depth -= 1
        operands = dict.fromkeys(x for user in level for x in user.operands)
        level = [x for x in operands if x not in inside and _belongs(x, depth)]
    nodes = sorted(inside, key=lambda value: value.serial)
    outside = list(dict.fromkeys(x for user in nodes for x in user.operands if x not in inside))
    copies = {value: placeholder(value.dtype, value.shape) for value in outside}
    inputs = [Input(copies[x], Role.ARGUMENT, f"x{index}") for index, x in enumerate(outside)]
    for user in nodes:
        copies[user] = user.with_operands(tuple(copies[x] for x in user.operands))
    return Graph(inputs, _whole(copies[node])), outside


def _belongs(value: Value, depth_left: int) -> bool:
    """Constants stay constants, since passes look at them. Several results cannot be an input."""
    is_literal = (value.operands[0] if value.op == "broadcast" else value).op == "constant"
    return value.op != "input" and (depth_left > 0 or is_literal or bool(value.parts))
