"""Keeps XLA's partitioner from splitting an axis that an op fills with anything but zero.

The partitioner caches a value's halo by its window, and not by its fill (jaxlib 0.10). So of two
such ops on one value, as `cumprod` and `cummax`, the second would silently get the first's fill.
"""

from __future__ import annotations

from jax import lax
from jax.sharding import PartitionSpec

from ...ir.graph import Graph
from ...ir.passes import expand_composites
from ...ir.passes.substitute import substitute
from ...ir.patterns import inner_graphs
from ...ir.registry import define
from ...ir.source import built_at
from ...ir.types import Shape
from ...ir.value import Value, apply
from . import composites
from .primitives import LOWERINGS

define("unsplit", lambda x, *, axes: x, lambda x, *, axes: x)
LOWERINGS["unsplit"] = lambda x, *, axes: lax.with_sharding_constraint(
    x, PartitionSpec(*(None if i in axes else PartitionSpec.UNCONSTRAINED for i in range(x.ndim)))
)


def _filled_axes(node: Value) -> Shape:
    if node.op == "scan":
        return (node.attrs["axis"],)
    if node.op != "pad":
        return ()
    fill = node.operands[1]
    if fill.op == "constant" and not any(fill.attrs["data"].tobytes()):
        return ()
    return tuple(axis for axis, sizes in enumerate(node.attrs["padding"]) if any(sizes))


def keep_windows_whole(graph: Graph) -> Graph:
    """`graph` has its composites expanded. The result has to be traced under a mesh."""
    replacements = {}
    for node in graph.nodes:
        bodies = {
            name: keep_windows_whole(expand_composites(body, composites.is_claimed))
            for name, body in inner_graphs(node).items()
        }
        with built_at(node.source):
            if axes := _filled_axes(node):
                whole = apply("unsplit", node.operands[0], axes=axes)
                filled = node.with_operands((whole, *node.operands[1:]))
                replacements[node] = apply("unsplit", filled, axes=axes)
            elif bodies:
                replacements[node] = apply(node.op, *node.operands, **node.attrs | bodies)
    return substitute(graph, replacements)
