"""The one sweep that all local rewrites run in. It also merges common subexpressions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

from ..fingerprint import attr_key
from ..graph import Graph
from ..source import built_at, origin
from ..value import Value

Rule = Callable[[Value], Value | None]
"""Given a node whose operands are already rewritten: an equal value, or None to keep it."""


class Rules:
    """Rules by the op that they apply to. Calling it gives a decorator that adds one."""

    def __init__(self, *others: Rules) -> None:
        self.by_op: defaultdict[str, list[Rule]] = defaultdict(list)
        for other in others:
            for op, rules in other.by_op.items():
                self.by_op[op] += rules

    def __call__(self, *ops: str) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            for op in ops:
                self.by_op[op].append(rule)
            return rule

        return add

    def candidates(self, node: Value) -> Iterable[Rule]:
        return self.by_op.get(node.op, ())


def rewrite(graph: Graph, rules: Rules, fixed: Mapping[Value, Value] | None = None) -> Graph:
    """Applies `rules` until none matches. What a rule builds is rewritten in its turn.

    `fixed` gives values for placeholders that the graph reads but does not declare.
    """
    done: dict[Value, Value] = {entry.value: entry.value for entry in graph.inputs}
    equal: dict[Hashable, Value] = {}
    with built_at(None):
        for placeholder, value in (fixed or {}).items():
            _settle(value, rules, done, equal)
            done[placeholder] = done[value]
        for node in graph.nodes:
            origin.source = node.source
            _settle(node, rules, done, equal)
    return graph.map_roots(done.__getitem__)


def _settle(
    start: Value, rules: Rules, done: dict[Value, Value], equal: dict[Hashable, Value]
) -> None:
    # An explicit stack: an expansion can be a chain of any length.
    stack = [start]
    replaced: dict[Value, tuple[Hashable, Value]] = {}
    while stack:
        node = stack[-1]
        if node in done:
            stack.pop()
        elif node in replaced:
            key, replacement = replaced[node]
            done[node] = equal[key] = done[replacement]
        elif waiting := [operand for operand in node.operands if operand not in done]:
            stack += reversed(waiting)
        else:
            operands = tuple([done[operand] for operand in node.operands])
            key = (node.op, operands, attr_key(node))
            if key in equal:
                done[node] = equal[key]
                continue
            # Always a new node, so that serials keep the program's order.
            rebuilt = node.with_operands(operands)
            for rule in rules.candidates(rebuilt):
                found = rule(rebuilt)
                if found is not None:
                    replaced[node] = key, found
                    stack.append(found)
                    break
            else:
                done[node] = done[rebuilt] = equal[key] = rebuilt


def merge_common_subexpressions(graph: Graph) -> Graph:
    return rewrite(graph, Rules())
