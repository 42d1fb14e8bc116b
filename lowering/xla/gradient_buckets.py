"""Joins the sums over a split batch into buckets, each of which costs one all-reduce.

XLA's CPU runtime sends each gradient by itself, and waits a round trip for each. So every device's
share of a sum is spelled out, on a new first axis, and the shares lie side by side in one array.
A wrong guess about which axis is split would only cost speed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from ...ir import ops, traits
from ...ir.graph import Graph, Role
from ...ir.ops.contraction import free_axes
from ...ir.passes.substitute import substitute, use_counts
from ...ir.source import built_at
from ...ir.value import Value, ancestors, apply

_BUCKET_BYTES = 32 << 20


def bucket_gradients(graph: Graph, devices: int) -> Graph:
    """The result has to be traced under a mesh, as after `keep_batch_split`."""
    axes, uses = _split_axes(graph, devices), use_counts(graph)
    shares: dict[Value, Value] = {}
    for node in graph.nodes:
        with built_at(node.source):
            if (share := _share_of_sum(node, axes, devices)) is not None:
                shares[node] = share
            elif node.op in ("add", "reshape", "transpose") and all(
                x in shares and uses[x] == 1 for x in node.operands
            ):
                shares[node] = _on_shares(node, [*map(shares.pop, node.operands)])
    # A sum that the batch's own work waits for, as batch norm's does, cannot wait for a bucket.
    early = set(ancestors([*axes, *shares.values()]))
    replacements: dict[Value, Value] = {}
    for bucket in _buckets([x for x in shares if x not in early]):
        with built_at(bucket[0].source):
            flat = ops.concat([ops.reshape(shares[x], (devices, x.size)) for x in bucket], 1)
            total = ops.reduce_sum(apply("placed", flat, axis=0), [0])
            starts = itertools.accumulate((x.size for x in bucket), initial=0)
            for node, start in zip(bucket, starts, strict=False):
                replacements[node] = ops.reshape(ops.narrow(total, 0, start, node.size), node.shape)
    return substitute(graph, replacements)


def _buckets(sums: Sequence[Value]) -> Iterator[list[Value]]:
    """Those of more than one sum."""
    for dtype in dict.fromkeys(x.dtype for x in sums):
        alike = [x for x in sums if x.dtype == dtype and x.size]
        ends = dict(zip(alike, itertools.accumulate(x.type.nbytes for x in alike), strict=True))
        for _, run in itertools.groupby(ends.items(), lambda entry: entry[1] // _BUCKET_BYTES):
            if len(bucket := [x for x, _ in run]) > 1:
                yield bucket


def _share_of_sum(node: Value, axes: Mapping[Value, int], devices: int) -> Value | None:
    """If the node sums over the split axis: each device's share of it."""

    def by_device(x: Value, axis: int) -> Value:
        shape = *x.shape[:axis], devices, x.shape[axis] // devices, *x.shape[axis + 1 :]
        return ops.move_axis(ops.reshape(x, shape), axis, 0)

    if node.op == "reduce" and node.attrs["kind"] == "sum":
        (x,), summed = node.operands, node.attrs["axes"]
        if axes.get(x) in summed:
            return ops.reduce_sum(by_device(x, axes[x]), [axis + 1 for axis in summed])
    if node.op == "dot" and not node.attrs["batch"][0]:
        (a, b), (left, right) = node.operands, node.attrs["contract"]
        for i, j in zip(left, right, strict=True):
            if axes.get(a, i) == i and axes.get(b, j) == j and (a in axes or b in axes):
                contract = [x + 1 for x in left], [x + 1 for x in right]
                return ops.dot(by_device(a, i), by_device(b, j), contract, ([0], [0]))
    return None


def _on_shares(node: Value, shares: Sequence[Value]) -> Value:
    if node.op == "add":
        return shares[0] + shares[1]
    if node.op == "reshape":
        return ops.reshape(shares[0], (shares[0].shape[0], *node.shape))
    return ops.transpose(shares[0], (0, *(axis + 1 for axis in node.attrs["order"])))


def _split_axes(graph: Graph, devices: int) -> dict[Value, int]:
    """For the values that follow the batch, the axis that it lies outermost on, if that divides."""
    arguments = [x for x in graph.inputs_of(Role.ARGUMENT) if x.ndim and x.size]
    batch = [x for x in arguments if x.shape[0] == arguments[0].shape[0]]
    axes = {x: 0 for x in batch if x.shape[0] % devices == 0}
    for node in graph.nodes:
        found = (_moved(node, side, axes[x]) for side, x in enumerate(node.operands) if x in axes)
        axis = next((x for x in found if x is not None), None)
        if axis is not None and node.size and node.shape[axis] % devices == 0:
            axes[node] = axis
    return axes


def _moved(node: Value, side: int, axis: int) -> int | None:
    """Where an axis of an operand is in the result."""
    x, attrs = node.operands[side], node.attrs
    if node.op in traits.ELEMENTWISE or node.op in traits.KEEPS_AXES or node.op == "broadcast":
        return axis
    if node.op == "transpose":
        return attrs["order"].index(axis)
    if node.op == "reshape":
        outer = math.prod(x.shape[:axis])
        fits = (i for i in range(node.ndim) if math.prod(node.shape[:i]) == outer)
        return max(fits, default=None)
    if node.op == "reduce":
        return None if axis in attrs["axes"] else axis - sum(i < axis for i in attrs["axes"])
    if node.op == "gather":
        return axis if side else None
    if node.op == "dot":
        batch, free = attrs["batch"][side], free_axes(x.ndim, side, **attrs)
        if axis in free:
            return (node.ndim - len(free) if side else len(batch)) + free.index(axis)
        return batch.index(axis) if axis in batch else None
    # Of any other op, such as a convolution, the batch is taken to stay first.
    return 0 if axis == 0 and not node.parts and node.shape[:1] == x.shape[:1] else None
