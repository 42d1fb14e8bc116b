"""The passes that make a graph ready, and fast, for XLA."""

from __future__ import annotations

from ...ir import ops
from ...ir.graph import Graph
from ...ir.interpreter import unsupported
from ...ir.passes import after_pass, expand_composites
from ...ir.passes.merge_products import merge_sibling_products, merge_summed_products
from ...ir.passes.rewrite import rewrite
from . import composites, products
from .counters import vectorize_counters
from .function import is_lowered
from .stencils import store_stencil_stages
from .update_order import order_updates_last


def prepare(graph: Graph, device: str) -> Graph:
    """`device` is the user's name for the back end, for the error about an op with no lowering."""
    graph = expand_composites(graph, composites.is_claimed, composites.rules)
    for node in (*ops.foreign_nodes(graph.nodes), *graph.nodes):
        if not is_lowered(node):
            raise unsupported(node, device)
    after_pass("expand composites", graph)
    graph = after_pass("merge sibling products", merge_sibling_products(graph))
    graph = after_pass("merge summed products", merge_summed_products(graph))
    graph = after_pass("orient products", rewrite(graph, products.rules))
    graph = after_pass("store stencil stages", store_stencil_stages(graph))
    graph = after_pass("order updates last", order_updates_last(graph))
    return after_pass("vectorize counters", vectorize_counters(graph))
