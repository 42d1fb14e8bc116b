"""The clean-up that every back end starts from."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping
from dataclasses import replace

from .. import ops
from ..graph import Check, Graph
from ..sizes.expressions import assuming, is_symbolic
from ..temporary import temporarily
from ..value import Value
from . import algebra, constants, views
from .loops import prune_loops
from .rewrite import Rules, rewrite
from .watch import after_pass

CLEAN_UP = Rules(views.rules, algebra.rules, constants.rules)


class _Thread(threading.local):
    rules = CLEAN_UP


_thread = _Thread()


def simplify(graph: Graph, fixed: Mapping[Value, Value] | None = None) -> Graph:
    """View and algebraic clean-up, constant folding, common subexpressions and dead code.

    `fixed` gives values for placeholders that the graph reads but does not declare.
    """
    # The rules compare sizes. Outside a capture, named ones wait until they are bound or padded.
    waits = assuming.facts is None and any(is_symbolic(x.shape) for x in graph.nodes)
    simplified = drop_dead_code(rewrite(graph, Rules() if waits else _thread.rules, fixed))
    # With placeholders left in it, `graph` does not show which state its updates read.
    return after_pass("simplify", simplified, None if fixed else graph)


def drop_dead_code(graph: Graph) -> Graph:
    """Drops writes that change nothing, and checks that cannot fail or that repeat another.

    A graph only ever holds what its roots need, so the ops behind them go too, in loops as well.
    """
    checks: dict[Value, Check] = {}
    for check in graph.checks:
        if not ops.uniform_constant(check.passed):
            checks.setdefault(check.passed, check)
    updates = {state: new for state, new in graph.updates.items() if new is not state}
    return prune_loops(replace(graph, updates=updates, checks=list(checks.values())))


def as_recorded() -> contextlib.AbstractContextManager[None]:
    """Turns off the rules of `simplify` on this thread, to tell whether one causes a fault."""
    return temporarily(_thread, "rules", Rules())
