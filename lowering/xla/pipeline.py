"""The passes that make a graph ready, and fast, for XLA."""

from __future__ import annotations

from collections.abc import Callable

from ...ir import ops
from ...ir.graph import Graph
from ...ir.interpreter import unsupported
from ...ir.passes import expand_composites, run_passes
from ...ir.passes.merge_products import merge_sibling_products, merge_summed_products
from ...ir.passes.rewrite import Rules, rewrite
from ...ir.value import Value
from . import composites, products
from .counters import vectorize_counters
from .primitives import is_lowered
from .stencils import store_stencil_stages
from .update_order import order_updates_last

FUSION_PASSES = {
    "store stencil stages": store_stencil_stages,
    "order updates last": order_updates_last,
    "vectorize counters": vectorize_counters,
}
"""These steer XLA's fusion and scheduling, on one device or on several."""


def expand_for_xla(
    graph: Graph, device: str, claimed: Callable[[Value], bool], rules: Rules | None = None
) -> Graph:
    """Expands composites, and raises for an op with no lowering, naming the user's `device`."""
    graph = expand_composites(graph, claimed, rules)
    for node in (*ops.foreign_nodes(graph.nodes), *graph.nodes):
        if not is_lowered(node):
            raise unsupported(node, device)
    return graph


def prepare(graph: Graph, device: str) -> Graph:
    """`device` is the user's name for the back end, for the error about an op with no lowering."""
    claimed, rules = composites.is_claimed, composites.rules
    passes = {
        "expand composites": lambda graph: expand_for_xla(graph, device, claimed, rules),
        "merge sibling products": merge_sibling_products,
        "merge summed products": merge_summed_products,
        "orient products": lambda graph: rewrite(graph, products.rules),
        **FUSION_PASSES,
    }
    return run_passes(graph, passes)
