"""Undoes `view_as_real` where its pairs are taken apart again, as after an optimizer's update."""

from __future__ import annotations

from ....ir import ops, traits
from ....ir.graph import Graph
from ....ir.passes.substitute import substitute
from ....ir.source import built_at
from ....ir.value import Value, apply

_Halves = tuple[Value, ...]
"""The elements at the even positions of the last axis, and those at the odd ones."""


def separate_pairs(graph: Graph) -> Graph:
    """Computes every other element of interleaved values from one of the two alone."""
    known: dict[Value, _Halves] = {}
    replacements = {}
    for node in graph.nodes:
        with built_at(node.source):
            if node.op == "slice" and (x := node.operands[0]) in known:
                *others, (start, count, step) = node.attrs["region"]
                if count == 1 or step % 2 == 0:
                    region = *others, (start // 2, count, step // 2)
                    replacements[node] = ops.slice_region(known[x][start % 2], region)
            elif node.ndim and node.shape[-1] % 2 == 0 and (halves := _halves(node, known)):
                known[node] = halves
    return substitute(graph, replacements)


def _halves(node: Value, known: dict[Value, _Halves]) -> _Halves | None:
    shape = *node.shape[:-1], node.shape[-1] // 2
    if node.op == "concat":
        return node.operands if [x.shape[-1] for x in node.operands] == [1, 1] else None
    if not any(x in known for x in node.operands):
        return None
    if node.op == "reshape":
        return tuple(ops.reshape(x, shape) for x in known[node.operands[0]])
    if node.op not in traits.ELEMENTWISE:
        return None
    operands = []
    for x in node.operands:
        if x in known:
            operands.append(known[x])
        elif x.op == "broadcast" and x.operands[0].shape[-1:] in ((), (1,)):
            operands.append((ops.broadcast(x.operands[0], shape),) * 2)
        else:
            return None
    return tuple(apply(node.op, *side, **node.attrs) for side in zip(*operands, strict=True))
