"""Cuts a graph into compiled segments, with the nodes that PyTorch has to run between them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..graph import Graph, Role
from ..slicing import Cut
from ..value import Value


class Segment(NamedTuple):
    graph: Graph
    arguments: list[Value]
    """The values of the whole graph that its arguments stand for."""
    outputs: list[Value]
    """Likewise for its outputs."""


def partition(graph: Graph, outside: Collection[Value]) -> tuple[list[Segment | Value], Segment]:
    """The steps that write no state, in order, and the last segment.

    Each step is a segment or one of the `outside` nodes. The last segment has the graph's own
    state, numbers, outputs and updates. The others take all that they read as arguments.
    """
    stage, last = _stages(graph, outside)
    inside: list[list[Value]] = [[] for _ in range(last + 1)]
    after: list[list[Value]] = [[] for _ in range(last + 1)]
    leaving = {root for root in graph.roots if stage.get(root) != last}
    for node, number in stage.items():
        (after if node in outside else inside)[number].append(node)
        crossing = (x for x in node.operands if node in outside or stage.get(x) != number)
        leaving.update(crossing)

    steps: list[Segment | Value] = []
    for nodes, outsiders in zip(inside[:-1], after, strict=False):
        if outputs := [node for node in nodes if node in leaving]:
            steps.append(_segment(nodes, Graph([], outputs)))
        steps += outsiders
    kept = [entry for entry in graph.inputs if entry.role is not Role.ARGUMENT]
    return steps, _segment(inside[-1], Graph(kept, graph.outputs, graph.updates))


def is_literal(value: Value) -> bool:
    """These belong to no segment: each step makes its own, so that XLA can see and fold them."""
    return (value.operands[0] if value.op == "broadcast" else value).op in ("constant", "iota")


def _stages(graph: Graph, outside: Collection[Value]) -> tuple[dict[Value, int], int]:
    """Outside nodes run as early as they can, and the others in the first segment to need them."""
    ready = {entry.value: 0 for entry in graph.inputs}
    for node in graph.nodes:
        ready[node] = max((ready[x] for x in node.operands), default=0) + (node in outside)
    last = max(ready[node] for node in outside)
    needed = dict.fromkeys(graph.roots, last)
    for node in reversed(graph.nodes):
        if node in outside:
            needed[node] = ready[node] - 1
        for operand in node.operands:
            needed[operand] = min(needed.get(operand, last), needed[node])
    stage = {}
    for node in graph.nodes:
        whole = node.operands[0] if node.op == "result" else node
        if not is_literal(node) and (whole is node or whole not in outside):
            stage[node] = needed[whole]
    return stage, last


def _segment(nodes: Iterable[Value], ends: Graph) -> Segment:
    """`ends` has the inputs that the segment keeps as they are, and its roots."""
    kept = {entry.value for entry in ends.inputs}
    cut = Cut(nodes, stays=lambda value: value in kept or is_literal(value))
    copied = ends.map_roots(cut.copy_of)
    graph = Graph([*cut.inputs("value"), *ends.inputs], copied.outputs, copied.updates)
    return Segment(graph, cut.arguments, list(ends.outputs))
