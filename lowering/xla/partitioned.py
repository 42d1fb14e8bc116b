"""The passes for a graph that XLA will split along its batch axis.

The partitioner follows that axis through a reshape only while it is the outermost of the axes that
are joined. So this leaves out the passes of `pipeline.py` that bury it: convolutions as matrix
products with the batch last, and products joined across time.
"""

from __future__ import annotations

from ...ir import ops, types
from ...ir.graph import Graph
from ...ir.interpreter import unsupported
from ...ir.ops.convolution import CONVOLUTION_OPS
from ...ir.passes import after_pass, expand_composites
from ...ir.value import Value
from . import composites
from .counters import vectorize_counters
from .function import is_lowered
from .placement import keep_batch_split
from .stencils import store_stencil_stages
from .update_order import order_updates_last
from .windows import keep_windows_whole


def _is_claimed(node: Value) -> bool:
    is_convolution = node.op in CONVOLUTION_OPS
    return (is_convolution and types.is_float(node.dtype)) or composites.is_claimed(node)


def prepare_for_partitioner(graph: Graph, device: str, count: int) -> Graph:
    graph = expand_composites(graph, _is_claimed)
    for node in (*ops.foreign_nodes(graph.nodes), *graph.nodes):
        if not is_lowered(node):
            raise unsupported(node, device)
    after_pass("expand composites", graph)
    graph = after_pass("store stencil stages", store_stencil_stages(graph))
    graph = after_pass("order updates last", order_updates_last(graph))
    graph = after_pass("vectorize counters", vectorize_counters(graph))
    graph = after_pass("keep windows whole", keep_windows_whole(graph))
    return after_pass("keep the batch split", keep_batch_split(graph, count))
