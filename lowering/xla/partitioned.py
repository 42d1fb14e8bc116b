"""The passes for a graph that XLA will split along its batch axis.

The partitioner follows that axis through a reshape only while it is the outermost of the axes that
are joined. So this leaves out the passes of `pipeline.py` that bury it: convolutions as matrix
products with the batch last, and products joined across time.
"""

from __future__ import annotations

from ...ir import ops, types
from ...ir.graph import Graph
from ...ir.interpreter import unsupported
from ...ir.passes import expand_composites
from ...ir.value import Value
from . import composites
from .counters import vectorize_counters
from .function import is_lowered
from .placement import keep_batch_split
from .stencils import store_stencil_stages
from .update_order import order_updates_last
from .windows import keep_windows_whole


def _is_claimed(node: Value) -> bool:
    is_convolution = node.op in ("conv", "conv_input_grad", "conv_weight_grad")
    return (is_convolution and types.is_float(node.dtype)) or composites.is_claimed(node)


def prepare_for_partitioner(graph: Graph, device: str, count: int) -> Graph:
    graph = expand_composites(graph, _is_claimed)
    for node in (*ops.foreign_nodes(graph.nodes), *graph.nodes):
        if not is_lowered(node):
            raise unsupported(node, device)
    graph = vectorize_counters(order_updates_last(store_stencil_stages(graph)))
    return keep_batch_split(keep_windows_whole(graph), count)
