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
from .gradient_buckets import bucket_gradients
from .halos import keep_windows_whole
from .placement import keep_batch_split
from .primitives import LOWERINGS
from .stencils import store_stencil_stages
from .update_order import order_updates_last

_FUSION_PASSES = {
    "store stencil stages": store_stencil_stages,
    "order updates last": order_updates_last,
    "vectorize counters": vectorize_counters,
}
"""These steer XLA's fusion and scheduling, on one device or on several."""


def _expand(
    graph: Graph, device: str, claimed: Callable[[Value], bool], rules: Rules | None = None
) -> Graph:
    """Expands composites, and raises for an op with no lowering, naming the user's `device`."""
    graph = expand_composites(graph, claimed, rules)
    for node in (*ops.foreign_nodes(graph.nodes), *graph.nodes):
        if node.op not in LOWERINGS:
            raise unsupported(node, device)
    return graph


def prepare(graph: Graph, device: str) -> Graph:
    """`device` is the user's name for the back end, for the error about an op with no lowering."""
    claimed, rules = composites.is_claimed, composites.rules
    passes = {
        "expand composites": lambda graph: _expand(graph, device, claimed, rules),
        "merge sibling products": merge_sibling_products,
        "merge summed products": merge_summed_products,
        "orient products": lambda graph: rewrite(graph, products.rules),
        **_FUSION_PASSES,
    }
    return run_passes(graph, passes)


def prepare_for_partitioner(graph: Graph, device: str, count: int, buckets: bool) -> Graph:
    """Like `prepare`, for a graph that XLA will split along its batch axis over `count` devices.

    The partitioner follows that axis through a reshape only while it is the outermost of the axes
    that are joined. So this leaves out the passes that bury it: convolutions as matrix products
    with the batch last, and products joined across time.
    """

    def is_claimed(node: Value) -> bool:
        return composites.is_float_convolution(node) or composites.is_claimed(node)

    passes = {
        "expand composites": lambda graph: _expand(graph, device, is_claimed),
        "bucket gradients": lambda graph: bucket_gradients(graph, count) if buckets else graph,
        **_FUSION_PASSES,
        "keep windows whole": keep_windows_whole,
        "keep the batch split": lambda graph: keep_batch_split(graph, count),
    }
    return run_passes(graph, passes)
