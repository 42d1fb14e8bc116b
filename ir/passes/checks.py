"""Turns a graph's checks into ordinary values, so that no back end needs to know of them.

State is updated in place, before any flag could be read. So a check is either made on the host
before the program starts, or it selects between the old and the new state inside the program.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

from .. import ops
from ..graph import Check, Graph
from ..registry import OPS
from ..types import INT32
from ..value import Value, apply
from ..verifier import verified
from .rewrite import Rules, rewrite

# A check within these limits takes NumPy less time than selecting between two states would.
_HOST_MAX_DEPTH = 24
_HOST_MAX_ELEMENTS = 1 << 18
ALL_PASSED = -1


def split_checks(graph: Graph) -> tuple[list[Check], Graph]:
    """The checks that are cheap enough for the host, and the graph with only the others."""
    return _split_cheap(graph) if graph.updates else ([], graph)


def split_early_checks(graph: Graph) -> tuple[list[Check], Graph]:
    """Those that a device makes before all else, so that the host soon knows their outcome."""
    early, rest = _split_cheap(graph)
    # With no state to protect, all stay together, so that the first to fail is the one reported.
    return (early, rest) if graph.updates or not rest.checks else ([], graph)


def _split_cheap(graph: Graph) -> tuple[list[Check], Graph]:
    if not graph.checks:
        return [], graph
    depth: dict[Value, int] = {
        entry.value: 0 for entry in graph.inputs if entry.value.size <= _HOST_MAX_ELEMENTS
    }
    for node in graph.nodes:
        cheap = OPS[node.op].evaluate is not None and node.op != "dot" and not node.parts
        if cheap and node.size <= _HOST_MAX_ELEMENTS and all(x in depth for x in node.operands):
            below = max((depth[x] for x in node.operands), default=0)
            if below < _HOST_MAX_DEPTH:
                depth[node] = below + 1
    on_host: list[Check] = []
    rest: list[Check] = []
    for check in graph.checks:
        # The other ranks wait for the collectives that precede a check, whether or not it passes.
        (on_host if check.passed in depth and not check.follows_sending else rest).append(check)
    return on_host, replace(graph, checks=rest)


def may_end_in_failure(checks: Sequence[Check]) -> bool:
    """A collective raises for the checks before it, and the one that stands for it cannot fail."""
    if not any(ops.is_collective(check.passed) for check in checks):
        return bool(checks)
    return any(x.follows_sending and not ops.is_collective(x.passed) for x in checks)


def drop_settled_checks(graph: Graph) -> Graph:
    """Spares a collective from reading an outcome that is known, for which it would await a GPU.

    The checks that have been split off `graph` must have passed before its first collective runs.
    """
    if not any(ops.is_collective(check.passed) for check in graph.checks):
        return graph
    all_follow = all(check.follows_sending for check in graph.checks)
    rules = Rules()

    @rules("foreign")
    def without_checks(node: Value) -> Value | None:
        if not (ops.is_collective(node) and (call := node.attrs["call"]).checks):
            return None
        *operands, failure, token = node.operands
        if not (ops.uniform_constant(failure) == ALL_PASSED or (all_follow and call.position == 0)):
            return None
        passed, attrs = ops.constant(ALL_PASSED, INT32), {"call": replace(call, checks=[])}
        return apply("foreign", *operands, passed, token, **node.attrs | attrs)

    return rewrite(graph, rules)


def gate_on_checks(graph: Graph) -> Graph:
    """Adds a last output, the index of the first failed check, and keeps the state if one fails."""
    status, updates = first_failure(graph.checks), graph.updates
    if may_end_in_failure(graph.checks):
        passed = ops.eq(status, ALL_PASSED)
        updates = {state: ops.select(passed, new, state) for state, new in updates.items()}
    return verified("gate on checks", Graph(graph.inputs, [*graph.outputs, status], updates))


def first_failure(checks: Sequence[Check]) -> Value:
    """The index of the first check that fails, or ALL_PASSED."""
    status = ops.constant(ALL_PASSED, INT32)
    numbered = list(enumerate(checks))
    runs = [list(run) for _, run in itertools.groupby(numbered, lambda x: _failure_code(*x))]
    for run in reversed(runs):
        (index, check), count = run[0], len(run)
        if count == 1:
            status = ops.select(check.passed, status, index)
        else:
            code, first = check.passed.operands
            failed = (first <= code) & (code < first + count)
            status = ops.select(failed, code - first + index, status)
    return status


def _failure_code(index: int, check: Check) -> Hashable:
    """A key that consecutive checks `code != n`, `code != n + 1`... share: one test covers them."""
    if check.passed.op == "ne":
        code, number = check.passed.operands
        if code.dtype == INT32 and number.op == "constant":
            return code, int(number.attrs["data"]) - index
    return index
