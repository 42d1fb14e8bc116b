"""Packs a weight once before a loop, where a product would pack it again on every trip."""

from __future__ import annotations

from ....ir import ops
from ....ir.graph import Graph
from ....ir.passes.loops import varying_values
from ....ir.passes.substitute import substitute
from ....ir.patterns import is_matrix_product
from ....ir.source import built_at
from ....ir.types import ceil_div
from ....ir.value import Value, apply
from ...fusion.ops import stored

# A multiple of the panel width of every instruction set, so that kernels read it where it lies.
_PANEL_BYTES = 256


def pack_loop_weights(loop: Value) -> Value:
    """Only marks the copies as stored. They leave the loop with its other invariants."""
    body: Graph = loop.attrs["body"]
    varying, replacements = varying_values(loop), {}
    for node in filter(is_matrix_product, body.nodes):
        (rows, weight), (summed, (axis,)) = node.operands, node.attrs["contract"]
        if rows in varying and weight not in varying:
            with built_at(node.source):
                panels = _as_panels(ops.transpose(weight, (axis, 1 - axis)))
                replacements[node] = ops.dot(rows, panels, (summed, [0]))
    return apply(loop.op, *loop.operands, **loop.attrs | {"body": substitute(body, replacements)})


def _as_panels(weight: Value) -> Value:
    """The same matrix, held as panels of a few columns."""
    depth, columns = weight.shape
    width = min(_PANEL_BYTES // weight.dtype.itemsize, columns)
    count = ceil_div(columns, width)
    whole = ops.reshape(ops.pad_axis(weight, 1, 0, count * width - columns), (depth, count, width))
    panels = ops.transpose(stored(ops.transpose(whole, (1, 0, 2))), (1, 0, 2))
    return ops.narrow(ops.reshape(panels, (depth, count * width)), 1, 0, columns)
