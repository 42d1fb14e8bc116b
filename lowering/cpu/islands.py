"""Gathers the ops that have no generated kernel into graphs of their own, for XLA.

So an FFT or a factorization does not take the rest of a model with it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ...ir import cost
from ...ir.graph import Graph
from ...ir.interpreter import Interpreter
from ...ir.passes.substitute import substitute
from ...ir.registry import define
from ...ir.slicing import Cut, is_constant
from ...ir.source import built_at
from ...ir.types import is_complex
from ...ir.value import Value, apply, results

# Going to XLA and back costs about what generated kernels save on this much arithmetic.
_FLOPS_PER_ISLAND = 20_000_000


def _evaluate(*operands: Any, graph: Graph) -> list[Any]:
    return Interpreter([entry.value for entry in graph.inputs], graph.outputs)(operands)


define("island", lambda *_, graph: [output.type for output in graph.outputs], _evaluate)


def is_island(node: Value) -> bool:
    """Or a result of one."""
    return (node.operands[0] if node.op == "result" else node).op == "island"


def with_islands(graph: Graph, lacks_kernel: Callable[[Value], bool]) -> Graph:
    """Unchanged if there is nothing to gather, or if XLA had better have all of it."""
    # Equally many changes of side lie before all members, so no path leaves an island and returns.
    changes = {entry.value: 0 for entry in graph.inputs}
    outside: set[Value] = set()
    groups: defaultdict[int, list[Value]] = defaultdict(list)
    for node in graph.nodes:
        is_out = node.operands[0] in outside if node.op == "result" else lacks_kernel(node)
        crossings = (changes[x] + (is_out and x not in outside) for x in node.operands)
        changes[node] = max(crossings, default=0)
        if is_out:
            outside.add(node)
            if not is_constant(node):
                groups[changes[node]].append(node)
    if not groups or any(is_complex(root.dtype) for root in graph.roots):
        return graph
    if (
        sum(cost.flops(x) for x in graph.nodes if x not in outside)
        < len(groups) * _FLOPS_PER_ISLAND
    ):
        return graph
    leaving = set(graph.roots)
    for node in graph.nodes:
        leaving.update(
            x for x in node.operands if node not in outside or changes[x] < changes[node]
        )
    replacements: dict[Value, Value] = {}
    for members in groups.values():
        with built_at(max(members, key=cost.flops).source):
            replacements |= _gathered(members, leaving)
    return substitute(graph, replacements)


def _gathered(members: Sequence[Value], leaving: Collection[Value]) -> dict[Value, Value]:
    cut, outputs = Cut(members, stays=is_constant), [node for node in members if node in leaving]
    inner = Graph(cut.inputs("value"), [*map(cut.copy_of, outputs)])
    return dict(zip(outputs, results(apply("island", *cut.arguments, graph=inner)), strict=True))
