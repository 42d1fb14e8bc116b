"""Makes the optimizer wait for the whole backward pass.

A weight's update needs only its own gradient, so XLA cannot tell that the backward pass has
finished reading the weight, and protects it with a copy on every step.
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import traits
from ...ir.graph import Graph
from ...ir.value import Value
from .packing import is_small
from .primitives import barrier


def _fuses(node: Value) -> bool:
    return node.op in traits.ELEMENTWISE or node.op in ("broadcast", "constant")


def order_updates_last(graph: Graph) -> Graph:
    # The optimizer is the elementwise ops that lead to nothing but updates.
    earlier = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node in earlier or not _fuses(node):
            earlier.update((node, *node.operands))
    optimizer = [node for node in graph.nodes if node not in earlier]
    used = dict.fromkeys(x for node in optimizer for x in node.operands)
    gradients = [x for x in used if x in earlier and x.ndim and x.operands and x.op != "broadcast"]
    if not gradients or not any(x in earlier and not is_small(x) for x in graph.updates):
        return graph
    new = dict(zip(gradients, barrier(*gradients), strict=True))
    for node in optimizer:
        new[node] = node.with_operands(tuple(new.get(x, x) for x in node.operands))
    return replace(graph, updates={x: new.get(y, y) for x, y in graph.updates.items()})
