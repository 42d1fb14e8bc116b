"""Clean-up of the reshapes, transposes, broadcasts and slices that views leave behind."""

from __future__ import annotations

from .. import ops, traits
from ..patterns import is_matrix_product
from ..value import Value, apply
from .rewrite import Rules

rules = Rules()


def _scalar_under(value: Value) -> Value | None:
    """The 0-d value that `value` is a broadcast of, if it is one."""
    return value.operands[0] if value.op == "broadcast" and value.operands[0].ndim == 0 else None


@rules(*traits.VIEW)
def _move_repeated_scalar(node: Value) -> Value | None:
    scalar = _scalar_under(node.operands[0])
    return None if scalar is None else ops.broadcast(scalar, node.shape)


@rules("reshape")
def _merge_reshapes(node: Value) -> Value | None:
    (x,) = node.operands
    return ops.reshape(x, node.shape) if x.op == "reshape" or x.shape == node.shape else None


@rules("transpose")
def _merge_transposes(node: Value) -> Value | None:
    (x,), order = node.operands, node.attrs["order"]
    if x.op == "transpose":
        return ops.transpose(x, order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    return ops.reshape(x, node.shape) if moved == sorted(moved) else None


@rules("broadcast")
def _merge_broadcasts(node: Value) -> Value | None:
    (x,) = node.operands
    if x.op == "broadcast":
        return ops.broadcast(x.operands[0], node.shape)
    return ops.broadcast(ops.reshape(x, ()), node.shape) if x.ndim and x.size == 1 else None


@rules(*traits.ELEMENTWISE)
def _compute_before_broadcasting(node: Value) -> Value | None:
    if any(operand.op != "broadcast" for operand in node.operands):
        return None
    small = [operand.operands[0] for operand in node.operands]
    shape = ops.common_shape([x.shape for x in small])
    if shape == node.shape:
        return None
    computed = apply(node.op, *(ops.broadcast(x, shape) for x in small), **node.attrs)
    return ops.broadcast(computed, node.shape)


def _within(inner: ops.Region, outer: ops.Region) -> ops.Region | None:
    """`inner` as a region of the slice `outer`, or None if it picks an element outside that."""
    relative = []
    for (start, count, step), (first, total, stride) in zip(inner, outer, strict=True):
        offset, between = divmod(start - first, stride)
        if between or offset < 0 or (count > 1 and step % stride):
            return None
        if offset + (count - 1) * (step // stride) >= total:
            return None
        relative.append((offset, count, step // stride))
    return tuple(relative)


def _disjoint(a: ops.Region, b: ops.Region) -> bool:
    return any(
        start + (count - 1) * step < first or first + (total - 1) * stride < start
        for (start, count, step), (first, total, stride) in zip(a, b, strict=True)
    )


# How many earlier writes a read looks past. The bound keeps a long chain of writes linear.
_MAX_WRITES_SKIPPED = 64


@rules("slice")
def _read_past_writes(node: Value) -> Value | None:
    (x,), region = node.operands, node.attrs["region"]
    for _ in range(_MAX_WRITES_SKIPPED):
        if x.op != "update_slice":
            break
        if (relative := _within(region, x.attrs["region"])) is not None:
            return ops.slice_region(x.operands[1], relative)
        if not _disjoint(region, x.attrs["region"]):
            break
        x = x.operands[0]
    else:
        return None
    return None if x is node.operands[0] else ops.slice_region(x, region)


@rules("slice")
def _merge_slices(node: Value) -> Value | None:
    (x,), region = node.operands, node.attrs["region"]
    if x.op != "slice":
        return None
    pairs = zip(region, x.attrs["region"], strict=True)
    merged = (
        (first + start * gap, count, step * gap) for (start, count, step), (first, _, gap) in pairs
    )
    return ops.slice_region(x.operands[0], merged)


@rules("slice")
def _slice_of_concat(node: Value) -> Value | None:
    (x,), region = node.operands, node.attrs["region"]
    if x.op != "concat":
        return None
    axis, first = x.attrs["axis"], 0
    start, count, step = region[axis]
    for part in x.operands:
        if first <= start and start + (count - 1) * step < first + part.shape[axis]:
            shifted = (start - first, count, step)
            return ops.slice_region(part, (*region[:axis], shifted, *region[axis + 1 :]))
        first += part.shape[axis]
    return None


@rules("update_slice")
def _drop_overwritten_write(node: Value) -> Value | None:
    (x, update), region = node.operands, node.attrs["region"]
    if x.op == "update_slice" and x.attrs["region"] == region:
        return ops.update_slice(x.operands[0], update, region)
    return None


@rules("update_slice")
def _write_into_fill_is_padding(node: Value) -> Value | None:
    (x, update), region = node.operands, node.attrs["region"]
    if (fill := _scalar_under(x)) is None or update.size == 0:
        return None
    padding = (
        (start, size - start - (count - 1) * step - 1, step - 1)
        for (start, count, step), size in zip(region, x.shape, strict=True)
    )
    return ops.pad(update, padding, fill)


@rules("dot")
def _fold_matrix_transpose(node: Value) -> Value | None:
    contract, batch = list(node.attrs["contract"]), node.attrs["batch"]
    operands = list(node.operands)
    for side, x in enumerate(operands):
        leading = tuple(range(x.ndim - 2))
        swapped = (*leading, x.ndim - 1, x.ndim - 2)
        swaps_last_two = x.op == "transpose" and x.attrs["order"] == swapped
        if swaps_last_two and batch[side] == leading and len(contract[side]) == 1:
            operands[side], contract[side] = x.operands[0], (x.attrs["order"][contract[side][0]],)
            return ops.dot(operands[0], operands[1], (contract[0], contract[1]), batch)
    return None


@rules("transpose")
def _transposed_product(node: Value) -> Value | None:
    """(a b)' is b' a', which needs no pass over the result."""
    (x,) = node.operands
    if not is_matrix_product(x):
        return None
    return ops.dot(x.operands[1], x.operands[0], x.attrs["contract"][::-1])
