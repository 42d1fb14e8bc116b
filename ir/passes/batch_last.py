"""Keeps images in the layout that convolutions expand in, with the batch axis last.

Each expansion ends by moving the batch axis to the front. These rules push that move past the ops
between two convolutions, until it meets the next one's opposite move and both vanish.
"""

from __future__ import annotations

from .. import ops, traits
from ..value import Value, apply
from .rewrite import Rules

rules = Rules()


def _was_batch_last(value: Value) -> bool:
    last = value.ndim - 1
    return value.op == "transpose" and last > 1 and value.attrs["order"] == (last, *range(last))


def _batch_last(value: Value) -> Value:
    if value.op != "broadcast":
        return ops.move_axis(value, 0, -1)
    (x,) = value.operands
    shape = (*value.shape[1:], value.shape[0])
    return ops.broadcast(ops.move_axis(x, 0, -1) if x.ndim else x, shape)


@rules(*traits.ELEMENTWISE)
def _elementwise(node: Value) -> Value | None:
    if not any(map(_was_batch_last, node.operands)):
        return None
    return ops.move_axis(apply(node.op, *map(_batch_last, node.operands), **node.attrs), -1, 0)


@rules("slice", "pad")
def _per_axis_setting(node: Value) -> Value | None:
    x, *others = node.operands
    if not _was_batch_last(x):
        return None
    attrs = {name: (*setting[1:], setting[0]) for name, setting in node.attrs.items()}
    return ops.move_axis(apply(node.op, x.operands[0], *others, **attrs), -1, 0)


@rules("reshape")
def _reshape_within_each_image(node: Value) -> Value | None:
    (x,) = node.operands
    if not _was_batch_last(x) or node.shape[:1] != x.shape[:1]:
        return None
    return ops.move_axis(ops.reshape(x.operands[0], (*node.shape[1:], x.shape[0])), -1, 0)


@rules("concat")
def _concat(node: Value) -> Value | None:
    if not any(map(_was_batch_last, node.operands)):
        return None
    parts = list(map(_batch_last, node.operands))
    return ops.move_axis(ops.concat(parts, node.attrs["axis"] - 1), -1, 0)


@rules("reduce")
def _reduce(node: Value) -> Value | None:
    (x,), axes = node.operands, node.attrs["axes"]
    if not _was_batch_last(x):
        return None
    reduced = ops.reduce(node.attrs["kind"], x.operands[0], [axis - 1 for axis in axes])
    return reduced if 0 in axes else ops.move_axis(reduced, -1, 0)
