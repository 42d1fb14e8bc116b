"""Stores the steps of an unrolled stencil, so that XLA does not fuse them into one loop.

A value that is read at several offsets is computed once for each inside a fused loop. Over a chain
of such values the work, and the time to compile it, grows exponentially.
"""

from __future__ import annotations

from ...ir.graph import Graph
from ...ir.passes.substitute import substitute, use_counts
from ...ir.value import Value
from .primitives import barrier

_SHIFTS = ("slice", "pad", "reverse")
_NEVER_FUSED = ("dot", "conv", "barrier")
_MAX_FUSED_STAGES = 2


def store_stencil_stages(graph: Graph) -> Graph:
    uses = use_counts(graph)
    shifted = {node.operands[0] for node in graph.nodes if node.op in _SHIFTS}
    stages: dict[Value, int] = {}
    stored = {}
    for node in (node for node in graph.nodes if node.op not in _NEVER_FUSED):
        count = max((stages.get(operand, 0) for operand in node.operands), default=0)
        count += node in shifted and uses[node] > 1
        if count > _MAX_FUSED_STAGES:
            stored[node], count = barrier(node.with_operands(node.operands))[0], 0
        stages[node] = count
    return substitute(graph, stored)
