"""The passes for a graph that XLA will split along its batch axis.

The partitioner follows that axis through a reshape only while it is the outermost of the axes that
are joined. So this leaves out the passes of `pipeline.py` that bury it: convolutions as matrix
products with the batch last, and products joined across time.
"""

from __future__ import annotations

from ...ir.graph import Graph
from ...ir.passes import run_passes
from ...ir.value import Value
from . import composites
from .halos import keep_windows_whole
from .pipeline import FUSION_PASSES, expand_for_xla
from .placement import keep_batch_split


def _is_claimed(node: Value) -> bool:
    return composites.is_float_convolution(node) or composites.is_claimed(node)


def prepare_for_partitioner(graph: Graph, device: str, count: int) -> Graph:
    """The counterpart of `prepare` for a mesh of `count` devices."""
    passes = {
        "expand composites": lambda graph: expand_for_xla(graph, device, _is_claimed),
        **FUSION_PASSES,
        "keep windows whole": keep_windows_whole,
        "keep the batch split": lambda graph: keep_batch_split(graph, count),
    }
    return run_passes(graph, passes)
