"""What a graph costs as written, before any back end has fused or rearranged it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from .graph import Graph
from .ops.convolution import CONVOLUTION_OPS
from .registry import OPS
from .value import Value

VIEW_OPS = frozenset(("reshape", "transpose", "broadcast", "slice", "reverse", "result"))
"""A back end turns these into index arithmetic, or into nothing."""
_FREE_OPS = VIEW_OPS | {"constant", "iota"}
_COPYING_OPS = ("concat", "pad", "update_slice", "gather", "cast", "bitcast")


def flops(node: Value) -> int:
    """A multiply-add counts as two, and any other op as one for each element that it handles."""
    operands = node.operands
    if node.op in _FREE_OPS or node.op in _COPYING_OPS:
        return 0
    if node.op == "dot":
        return 2 * node.size * math.prod(operands[0].shape[i] for i in node.attrs["contract"][0])
    if node.op in CONVOLUTION_OPS:
        image = node if node.op == "conv" else operands[0]
        weight = node if node.op == "conv_weight_grad" else operands[1]
        return 2 * image.size * math.prod(weight.shape[1:])
    if node.op.startswith("dropout_attention"):
        operands = operands[1:]  # The seed.
    if node.op in ("attention", "dropout_attention"):
        return _attention_flops(*operands[:3])
    if node.op in ("attention_grad", "dropout_attention_grad"):
        return 2 * _attention_flops(*operands[3:6])
    if node.op == "scatter":
        return operands[1].size
    if inner := [attr for attr in node.attrs.values() if isinstance(attr, Graph)]:
        return max(sum(map(flops, graph.nodes)) for graph in inner)  # One branch, or one trip.
    return node.size if OPS[node.op].elementwise else max(x.size for x in (node, *operands))


def _attention_flops(query: Value, key: Value, value: Value) -> int:
    return 2 * math.prod(query.shape[:3]) * key.shape[2] * (query.shape[3] + value.shape[3])


def result_bytes(node: Value) -> int:
    return sum(part.nbytes for part in node.parts or [node.type])


def bytes_moved(node: Value) -> int:
    """What the op reads and writes if it runs alone."""
    if node.op in _FREE_OPS:
        return 0
    if node.op == "gather":
        return 2 * node.type.nbytes + sum(map(_stored_bytes, node.operands[1:]))
    return result_bytes(node) + sum(map(_stored_bytes, node.operands))


def fused_bytes(nodes: Sequence[Value]) -> int:
    """What one kernel for all of `nodes`, which are in order, reads and writes."""
    computed = {node for node in nodes if node.op not in VIEW_OPS}
    read = {
        x: min(_stored_bytes(x), node.type.nbytes) if node.op == "gather" else _stored_bytes(x)
        for node in computed or nodes[-1:]
        for x in node.operands
        if _viewed(x) not in computed and _viewed(x).op != "constant"
    }
    return sum(read.values()) + sum(map(result_bytes, nodes[-1:]))


def _viewed(value: Value) -> Value:
    while value.op in VIEW_OPS and value.op != "result":
        value = value.operands[0]
    return value


def _stored_bytes(value: Value) -> int:
    return min(value.type.nbytes, _viewed(value).type.nbytes)


def peak_temporary_bytes(graph: Graph) -> int:
    """The most that is alive at once if each op runs alone, in order, and updates are in place."""
    owner: dict[Value, Value] = {}
    last_use: dict[Value, int] = {}
    for step, node in enumerate(graph.nodes):
        owner[node] = owner.get(node.operands[0], node.operands[0]) if node.op in VIEW_OPS else node
        last_use |= {owner[x]: step for x in node.operands if x in owner}
    in_place = {owner.get(x) for x in graph.updates.values()}
    last_use |= {owner[x]: len(graph.nodes) for x in graph.outputs if x in owner}
    change = [0] * (len(graph.nodes) + 2)
    for step, node in enumerate(graph.nodes):
        if node.op not in _FREE_OPS and node not in in_place:
            change[step] += result_bytes(node)
            change[last_use.get(node, step) + 1] -= result_bytes(node)
    return max(itertools.accumulate(change))
