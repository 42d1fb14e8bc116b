"""Which values are held in memory. The others are computed again wherever they are read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from ...ir import traits
from ...ir.graph import Graph
from ...ir.patterns import under_views
from ...ir.value import Value
from .kernels import Target

_COSTS = {"div": 4, "sqrt": 6, "rsqrt": 9, "pad": 2, "concat": 2}
_COSTS |= {"exp": 12, "tanh": 14, "erf": 16, "expm1": 16, "log": 18, "log1p": 26}
_COSTS |= {"gather": 2, "fma": 1, "literal": 0, "product": 0, "take": 2, "mask": 1, "unpack": 0}
_OTHER_COST = 60
MAX_INLINED_PARTS = 4
# Storing an element and loading it again takes about as long as this many additions.
_MAX_RECOMPUTED = 32
_FEW_READS = 6
_MAX_INLINED = 240
_MAX_DEPTH = 60


def cost_of(op: str) -> int:
    """What one element of the op costs, in additions."""
    return 1 if op in traits.CHEAP else _COSTS.get(op, _OTHER_COST)


class _Inlined(NamedTuple):
    """The work of computing one element of a value where it is read."""

    parts: dict[Value, tuple[int, int]]
    """Cost and loads, by node, so that what two operands share counts once."""
    depth: int

    def totals(self) -> tuple[int, int]:
        return sum(c for c, _ in self.parts.values()), sum(n for _, n in self.parts.values())


def under_reshapes(value: Value) -> Value:
    while value.op == "reshape":
        value = value.operands[0]
    return value


def choose_stored(graph: Graph, target: Target, always: Container[str]) -> set[Value]:
    """`always` has the ops that cannot be computed where they are read."""
    reads: defaultdict[Value, float] = defaultdict(float)
    stored = {under_reshapes(root) for root in graph.roots}
    in_products: set[Value] = set()
    for node in reversed(graph.nodes):
        is_whole = node.op in traits.CONTROL_FLOW or target.is_library(node)
        if node.op in ("dot", "padded_dot"):
            computed = target.computed_in(node)
            sources = (under_views(x) for user in (node, *computed) for x in user.operands)
            stored.update([node], (x for x in sources if x not in computed))
            in_products.update(computed)
        elif is_whole or node.op == "host_call":
            stored.add(node)
            stored.update(map(under_views, node.operands))
        elif node.op in always or len(node.operands) > MAX_INLINED_PARTS:
            stored.add(node)
        for position, x in enumerate(node.operands):
            is_view = node.op in traits.VIEW or (node.op == "gather" and position == 0)
            times = 1 if node in stored or node.op == "gather" else reads[node]
            reads[x] += times * node.size / max(x.size, 1) if is_view else 1

    inlined = {entry.value: _Inlined({entry.value: (0, 1)}, 0) for entry in graph.inputs}
    for node in graph.nodes:
        if node not in stored and node.op != "constant":
            inlined[node] = found = _inline(node, [inlined[x] for x in node.operands])
            if node in in_products or not _is_worth_storing(node, found, reads[node], target):
                continue
            stored.add(node)
        inlined[node] = _Inlined({node: (0, 1)} if node.op != "constant" or node.ndim else {}, 0)
    return {value for value in stored if value.op not in ("input", "constant")}


def _inline(node: Value, operands: list[_Inlined]) -> _Inlined:
    depth = 1 + max((operand.depth for operand in operands), default=0)
    if node.op == "reshape":
        return _Inlined(operands[0].parts, depth)
    if node.op in traits.ELEMENTWISE:
        parts = {node: (cost_of(node.op), 0)}
        for operand in operands:
            parts |= operand.parts
        return _Inlined(parts, depth)
    totals = [operand.totals() for operand in operands]
    cost, loads = sum(c for c, _ in totals), sum(n for _, n in totals)
    if node.op == "broadcast":  # The repeated elements stay in a cache or a register.
        cost, loads = (cost + loads if node.operands[0].ndim else 0), 0
    elif node.op not in traits.VIEW and node.op != "iota":
        cost += cost_of(node.op)
    return _Inlined({node: (cost, loads)}, depth)


def _is_worth_storing(node: Value, inlined: _Inlined, reads: float, target: Target) -> bool:
    cost, loads = inlined.totals()
    if inlined.depth > _MAX_DEPTH:
        return True
    if node.op in traits.VIEW or node.op == "iota" or (target.inline_scalars and node.size == 1):
        return False
    if reads <= 1:
        return cost + loads > _MAX_INLINED
    return loads > 1 or cost > (_MAX_RECOMPUTED if reads <= _FEW_READS else 0 if loads else 2)
