"""Keeps XLA's partitioner from splitting an axis that an op fills with anything but zero.

The partitioner caches a value's halo by its window, and not by its fill (jaxlib 0.10). So of two
such ops on one value, as `cumprod` and `cummax`, the second would silently get the first's fill.
"""

from __future__ import annotations

from jax import lax
from jax.sharding import PartitionSpec

from ...ir.graph import Graph
from ...ir.passes import expand_composites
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
    new = {entry.value: entry.value for entry in graph.inputs}
    for node in graph.nodes:
        operands = [new[x] for x in node.operands]
        bodies = {
            name: keep_windows_whole(expand_composites(body, composites.is_claimed))
            for name, body in inner_graphs(node).items()
        }
        with built_at(node.source):
            if axes := _filled_axes(node):
                operands[0] = apply("unsplit", operands[0], axes=axes)
                new[node] = apply("unsplit", node.with_operands(tuple(operands)), axes=axes)
            elif bodies:
                new[node] = apply(node.op, *operands, **{**node.attrs, **bodies})
            else:
                new[node] = node.with_operands(tuple(operands))
    return graph.map_roots(new.__getitem__)
