"""Replaces composites by their reference expansions."""

from __future__ import annotations

from collections.abc import Callable

from .. import traits
from ..graph import Graph
from ..patterns import producer
from ..registry import OPS
from ..value import Value
from . import batch_last
from .pipeline import CLEAN_UP, drop_dead_code
from .rewrite import Rules, rewrite


def expand_composites(
    graph: Graph, claimed: Callable[[Value], bool] = lambda _: False, own: Rules | None = None
) -> Graph:
    """Expands each composite that the back end has not `claimed`, and cleans up the result.

    The back end's `own` rules come before the reference expansions.
    """
    has_convolution = any(x.op in traits.CONVOLUTION and not claimed(x) for x in graph.nodes)
    rules = Rules(CLEAN_UP, own or Rules(), batch_last.rules if has_convolution else Rules())
    expansions: dict[Value, tuple[Value, ...]] = {}

    @rules(*(name for name, op in OPS.items() if op.expand is not None), "result")
    def expand(node: Value) -> Value | None:
        whole = producer(node)
        definition = OPS[whole.op].expand
        if node.parts or definition is None or claimed(whole):
            return None
        if whole is node:
            return definition(*node.operands, **node.attrs)
        if whole not in expansions:
            expansions[whole] = definition(*whole.operands, **whole.attrs)
        return expansions[whole][node.attrs["index"]]

    return drop_dead_code(rewrite(graph, rules))
