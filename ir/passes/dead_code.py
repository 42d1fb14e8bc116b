"""Dead code. A graph only ever holds what its roots need, so this drops needless roots."""

from __future__ import annotations

from dataclasses import replace

from .. import ops
from ..graph import Check, Graph
from ..value import Value


def drop_dead_code(graph: Graph) -> Graph:
    """Drops writes that change nothing, and checks that cannot fail or that repeat another."""
    checks: dict[Value, Check] = {}
    for check in graph.checks:
        if not ops.uniform_constant(check.passed):
            checks.setdefault(check.passed, check)
    updates = {state: new for state, new in graph.updates.items() if new is not state}
    return replace(graph, updates=updates, checks=list(checks.values()))
