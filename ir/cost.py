"""What a graph costs as written, before any back end has fused or rearranged it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

from . import traits
from .graph import Graph
from .patterns import inner_graphs, under_views
from .registry import OPS
from .sizes import example_of
from .value import Value

_totals: weakref.WeakKeyDictionary[Graph, int] = weakref.WeakKeyDictionary()


def is_alias(node: Value) -> bool:
    """Whether it shares its operand's memory, so that a back end emits no code for it."""
    return node.op in traits.VIEW or node.op == "result"


def _is_free(node: Value) -> bool:
    return is_alias(node) or node.op in traits.LITERAL


def flops(node: Value) -> int:
    """A multiply-add counts as two, and any other op as one for each element that it handles."""
    if _is_free(node) or node.op in traits.MOVEMENT or node.op in ("strided_read", "strided_write"):
        return 0
    if count := OPS[node.op].flops:
        return count(node.type, *[x.type for x in node.operands], **node.attrs)
    if node.op in traits.ELEMENTWISE:
        return node.size
    if inner := inner_graphs(node).values():
        return max(map(total_flops, inner), key=example_of)  # One branch, or one trip.
    return max((x.size for x in (node, *node.operands)), key=example_of)


def total_flops(graph: Graph) -> int:
    """With named dimensions, it is a size."""
    if graph not in _totals:
        _totals[graph] = sum(map(flops, graph.nodes))
    return _totals[graph]


def result_bytes(node: Value) -> int:
    return sum(part.nbytes for part in node.parts or [node.type])


def bytes_moved(node: Value) -> int:
    """What the op reads and writes if it runs alone."""
    if _is_free(node):
        return 0
    if node.op == "gather":
        return 2 * node.type.nbytes + sum(map(_stored_bytes, node.operands[1:]))
    return result_bytes(node) + sum(map(_stored_bytes, node.operands))


def fused_bytes(nodes: Sequence[Value]) -> int:
    """What one kernel for all of `nodes`, which are in order, reads and writes."""
    computed = {node for node in nodes if not is_alias(node)}
    read = {
        x: min(_stored_bytes(x), node.type.nbytes) if node.op == "gather" else _stored_bytes(x)
        for node in computed or nodes[-1:]
        for x in node.operands
        if under_views(x) not in computed and under_views(x).op != "constant"
    }
    return sum(read.values()) + sum(map(result_bytes, nodes[-1:]))


def _stored_bytes(value: Value) -> int:
    return min(value.type.nbytes, under_views(value).type.nbytes)


def peak_temporary_bytes(graph: Graph) -> int:
    """Peak memory for intermediate values, if each op runs alone and updates are in place."""
    owner: dict[Value, Value] = {}
    last_use: dict[Value, int] = {}
    for step, node in enumerate(graph.nodes):
        owner[node] = owner.get(node.operands[0], node.operands[0]) if is_alias(node) else node
        last_use |= {owner[x]: step for x in node.operands if x in owner}
    in_place = {owner.get(x) for x in graph.updates.values()}
    last_use |= {owner[x]: len(graph.nodes) for x in graph.outputs if x in owner}
    change = [0] * (len(graph.nodes) + 2)
    for step, node in enumerate(graph.nodes):
        if not _is_free(node) and node not in in_place:
            change[step] += result_bytes(node)
            change[last_use.get(node, step) + 1] -= result_bytes(node)
    return max(itertools.accumulate(change))
