"""The clean-up that every back end starts from."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping

from ..graph import Graph
from ..value import Value
from . import algebra, constants, views
from .dead_code import drop_dead_code
from .rewrite import Rules, rewrite
from .watch import after_pass

CLEAN_UP = Rules(views.rules, algebra.rules, constants.rules)


class _Thread(threading.local):
    simplifies = True


_thread = _Thread()


def simplify(graph: Graph, fixed: Mapping[Value, Value] | None = None) -> Graph:
    """View and algebraic clean-up, constant folding, common subexpressions and dead code.

    `fixed` gives values for placeholders that the graph reads but does not declare.
    """
    rules = CLEAN_UP if _thread.simplifies else Rules()
    simplified = drop_dead_code(rewrite(graph, rules, fixed))
    # With placeholders left in it, `graph` does not show which state its updates read.
    return after_pass("simplify", simplified, None if fixed else graph)


@contextlib.contextmanager
def as_recorded() -> Iterator[None]:
    """Turns off the rules of `simplify` on this thread, to tell whether one causes a fault."""
    outer, _thread.simplifies = _thread.simplifies, False
    try:
        yield
    finally:
        _thread.simplifies = outer
