"""Tells XLA's partitioner to bring the weights to the batch, and not the batch to the weights.

Left alone, it may gather the activations of all devices for a weight that is split, or where a
reshape has hidden the batch axis. Either way, each device then holds the whole batch.
"""

from __future__ import annotations

from jax import lax
from jax.sharding import PartitionSpec

from ...ir.graph import Graph, Role
from ...ir.ops.contraction import free_axes
from ...ir.registry import define
from ...ir.source import built_at
from ...ir.value import Value, apply
from .primitives import LOWERINGS

MESH_AXIS = "devices"
# These ops take a weight as their first or second operand: a value made from state alone.
_WEIGHT_USERS = ("dot", "conv", "conv_input_grad", "gather", "broadcast")


def partition_spec(axis: int | None) -> PartitionSpec:
    """Splits an array along `axis`. With None, every device holds all of it."""
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, MESH_AXIS)


define("placed", lambda x, *, axis: x, lambda x, *, axis: x)
LOWERINGS["placed"] = lambda x, *, axis: lax.with_sharding_constraint(x, partition_spec(axis))


def keep_batch_split(graph: Graph, devices: int) -> Graph:
    """The result has to be traced under a mesh that has `MESH_AXIS`."""
    from_batch, from_state = set(graph.inputs_of(Role.ARGUMENT)), set(graph.inputs_of(Role.STATE))
    new = {entry.value: entry.value for entry in graph.inputs}

    def is_weight(value: Value) -> bool:
        return value.ndim > 0 and value in from_state and value not in from_batch

    for node in graph.nodes:
        for reached in (from_batch, from_state):
            if not reached.isdisjoint(node.operands):
                reached.add(node)
        operands = [new[x] for x in node.operands]
        result_axis = None
        with built_at(node.source):
            in_use = node.op in _WEIGHT_USERS and (node in from_batch or node.op == "broadcast")
            for side, x in enumerate(node.operands[:2] if in_use else ()):
                if not is_weight(x):
                    continue
                operands[side] = apply("placed", operands[side], axis=None)
                if node.op == "dot" and (rows := _rows(node, 1 - side, devices)):
                    operands[1 - side] = apply("placed", operands[1 - side], axis=rows[0])
                    result_axis = rows[1]
            new[node] = node.with_operands(tuple(operands))
            if result_axis is not None:
                new[node] = apply("placed", new[node], axis=result_axis)
    return graph.map_roots(new.__getitem__)


def _rows(product: Value, side: int, devices: int) -> tuple[int, int] | None:
    """The operand's first free axis and its place in the result, or None if too short to split."""
    x = product.operands[side]
    free = free_axes(x.ndim, side, **product.attrs)
    if not free or x.shape[free[0]] < devices:
        return None
    return free[0], product.ndim - len(free) if side else len(product.attrs["batch"][0])
