"""Merges small matrix products, of which an unrolled recurrence is full, into large ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import reduce

from .. import ops
from ..fingerprint import attr_key
from ..graph import Graph
from ..patterns import is_matrix_product
from ..source import built_at
from ..value import Value, apply
from .substitute import substitute, use_counts

# With more rows than this a product is already efficient, and joining would only add copies.
_MAX_ROWS = 64
_MIN_SUMMED_TERMS = 4


def merge_sibling_products(graph: Graph) -> Graph:
    """x1 W, x2 W, ... become slices of one product, as for a cell's inputs at all time steps."""
    # Depth counts the products on the longest path to a node. At equal depth they are independent.
    depth: dict[Value, int] = {}
    siblings: defaultdict[Hashable, list[Value]] = defaultdict(list)
    for node in graph.nodes:
        depth[node] = max((depth.get(x, 0) for x in node.operands), default=0) + (node.op == "dot")
        if is_matrix_product(node) and node.shape[0] <= _MAX_ROWS:
            siblings[depth[node], node.operands[1], attr_key(node)].append(node)
    replacements = {}
    for group in (group for group in siblings.values() if len(group) > 1):
        with built_at(group[0].source):
            row_axis = 1 - group[0].attrs["contract"][0][0]
            rows = ops.concat([node.operands[0] for node in group], row_axis)
            merged, start = apply("dot", rows, group[0].operands[1], **group[0].attrs), 0
            for node in group:
                replacements[node] = ops.narrow(merged, 0, start, node.shape[0])
                start += node.shape[0]
    return substitute(graph, replacements)


def _summed_axes(term: Value) -> Sequence[int]:
    """The summed axis of each operand of a small product or sum. Empty for any other value."""
    if is_matrix_product(term):
        axes = [axis for (axis,) in term.attrs["contract"]]
    elif term.op == "reduce" and term.attrs["kind"] == "sum" and len(term.attrs["axes"]) == 1:
        axes = term.attrs["axes"]
    else:
        return ()
    return axes if term.operands[0].shape[axes[0]] <= _MAX_ROWS else ()


def merge_summed_products(graph: Graph) -> Graph:
    """a1 b1 + a2 b2 + ... becomes one product, as for a weight's gradient over all time steps."""
    uses = use_counts(graph)
    sums = [node for node in graph.nodes if node.op == "add"]
    inner = {x for node in sums for x in node.operands if x.op == "add" and uses[x] == 1}
    replacements = {}
    for total in (node for node in sums if node not in inner):
        groups: defaultdict[Hashable, list[Value]] = defaultdict(list)
        pending = [total]
        while pending:
            term = pending.pop()
            if term is total or term in inner:
                pending += reversed(term.operands)
            else:
                mergeable = uses[term] == 1 and _summed_axes(term)
                kind = (term.op, attr_key(term), term.operands[0].dtype) if mergeable else None
                groups[kind].append(term)
        merged = [k for k, terms in groups.items() if k and len(terms) >= _MIN_SUMMED_TERMS]
        if merged:
            with built_at(total.source):
                terms = [_joined(groups.pop(kind)) for kind in merged]
                replacements[total] = reduce(ops.add, sum(groups.values(), terms))
    return substitute(graph, replacements)


def _joined(terms: Sequence[Value]) -> Value:
    first = terms[0]
    operands = [
        ops.concat([term.operands[side] for term in terms], axis)
        for side, axis in enumerate(_summed_axes(first))
    ]
    return apply(first.op, *operands, **first.attrs)
