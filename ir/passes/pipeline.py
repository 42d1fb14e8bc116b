"""The clean-up that every back end starts from."""

from __future__ import annotations

from collections.abc import Mapping

from ..graph import Graph
from ..value import Value
from . import algebra, constants, views
from .dead_code import drop_dead_code
from .rewrite import Rules, rewrite

CLEAN_UP = Rules(views.rules, algebra.rules, constants.rules)


def simplify(graph: Graph, fixed: Mapping[Value, Value] | None = None) -> Graph:
    """View and algebraic clean-up, constant folding, common subexpressions and dead code."""
    return drop_dead_code(rewrite(graph, CLEAN_UP, fixed))
