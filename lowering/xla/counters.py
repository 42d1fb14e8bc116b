"""Computes an optimizer's per-parameter scalars as vectors.

Every parameter has a step counter of its own, and the same few ops on it. XLA would compile and
launch a kernel for each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from ...ir import ops, traits
from ...ir.fingerprint import attr_key
from ...ir.graph import Graph, Role
from ...ir.passes.substitute import substitute
from ...ir.source import built_at
from ...ir.types import DType
from ...ir.value import Value, apply
from .primitives import barrier

_MIN_COUNTERS = 2


def vectorize_counters(graph: Graph) -> Graph:
    counters: defaultdict[DType, list[Value]] = defaultdict(list)
    for state in graph.inputs_of(Role.STATE):
        if state.ndim == 0:
            counters[state.dtype].append(state)
    # For a function of one counter: that counter's index, and the same function of all of them.
    lanes: dict[Value, tuple[int, Value]] = {}
    for group in (group for group in counters.values() if len(group) >= _MIN_COUNTERS):
        stacked = ops.stack(group, 0)
        lanes |= {counter: (index, stacked) for index, counter in enumerate(group)}
    counter_of = {counter: counter for counter in lanes}
    shared = set(graph.inputs_of(Role.NUMBER))
    vectors: dict[Hashable, Value] = {}
    for node in graph.nodes:
        if node.ndim or not (node.op in traits.ELEMENTWISE or node.op == "constant"):
            continue
        varying = [x for x in node.operands if x not in shared]
        if not varying:
            shared.add(node)
        elif len({counter_of.get(x) for x in varying}) == 1 and varying[0] in lanes:
            index, vector = lanes[varying[0]]
            operands = tuple(x if x in shared else lanes[x][1] for x in node.operands)
            key = node.op, attr_key(node), operands
            if key not in vectors:
                with built_at(node.source):
                    spread = (ops.broadcast(x, vector.shape) for x in operands)
                    vectors[key] = apply(node.op, *spread, **node.attrs)
            lanes[node], counter_of[node] = (index, vectors[key]), counter_of[varying[0]]

    # Behind a barrier, or XLA would compute a power again inside each loop that uses it.
    finished = {vector: barrier(vector)[0] for vector in vectors.values()}
    elements = {
        node: ops.reshape(ops.narrow(finished[vector], 0, index, 1), ())
        for node, (index, vector) in lanes.items()
        if node.op != "input"
    }
    return substitute(graph, elements)
