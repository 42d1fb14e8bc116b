"""Takes float64 arithmetic on single numbers out of a graph, for the host to do before each call.

An optimizer's bias corrections are such arithmetic. No adapter has `pow` for float64, and many have
no float64 at all. As host calls, these would interrupt the step's one command buffer.
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import ops, traits
from ...ir.graph import Graph, Input, Role
from ...ir.passes.substitute import substitute
from ...ir.types import FLOAT64
from ...ir.value import ancestors


def split_host_scalars(graph: Graph) -> tuple[Graph, Graph]:
    """The host's graph, and the rest, which takes the host's outputs as its last arguments."""
    known, stand_ins = {x.value for x in graph.inputs if x.value.size == 1}, {}
    for node in graph.nodes:
        is_arithmetic = node.op in traits.ELEMENTWISE
        is_simple = is_arithmetic or node.op in ("constant", "reshape", "broadcast")
        if is_simple and node.size == 1 and known.issuperset(node.operands):
            known.add(node)
            if is_arithmetic and any(x.dtype == FLOAT64 for x in (node, *node.operands)):
                stand_ins[node] = ops.placeholder(node.dtype, node.shape)

    def with_arguments(rest: Graph) -> Graph:
        added = (Input(x, Role.ARGUMENT, f"scalar{n}") for n, x in enumerate(stand_ins.values()))
        return replace(rest, inputs=[*graph.inputs, *added])

    rest = substitute(with_arguments(graph), stand_ins)
    used = set(ancestors(rest.roots))
    stand_ins = {node: x for node, x in stand_ins.items() if x in used}
    return Graph(graph.inputs, list(stand_ins)), with_arguments(rest)
