"""Loss functions."""

from __future__ import annotations

from ...ir import ops
from ...ir.types import INT64, TensorType
from ...ir.value import Value
from .operands import checked_index, wide
from .table import aten, rule

NONE, MEAN, SUM = range(3)
"""torch's codes for `reduction=`."""


def _class_weights(
    x: Value, target: Value, weight: Value | None, ignored: int
) -> tuple[Value, Value]:
    """Each target with ignored ones set to class 0, and the weight that it counts with."""
    target = ops.cast(target, INT64)
    counted = ops.ne(target, ignored)
    target = ops.select(counted, target, 0)
    if weight is None:
        return target, ops.cast(counted, x.dtype)
    return target, ops.select(counted, ops.gather(wide(weight), [target], [0]), 0)


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    out: list[TensorType],
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
) -> tuple[Value, Value]:
    x, axis = wide(x), min(x.ndim - 1, 1)
    target = ops.reshape(target, x.shape[:axis] + x.shape[axis + 1 :])
    classes, weights = _class_weights(x, target, weight, ignored)
    classes = checked_index(classes, x.shape[axis], "a class label")
    picked = ops.reshape(ops.take_along(x, ops.unsqueeze(classes, axis), axis), target.shape)
    losses = ops.select(ops.ne(ops.cast(target, INT64), ignored), -picked * weights, 0)
    total_weight = ops.reduce_sum(weights)
    if reduction == NONE:
        return losses, total_weight if x.ndim == 1 else ops.full_like(total_weight, 0)
    total = ops.reduce_sum(losses)
    return total / total_weight if reduction == MEAN else total, total_weight


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    out: TensorType,
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    total_weight: Value,
) -> Value:
    axis = min(x.ndim - 1, 1)
    target = ops.cast(ops.reshape(target, x.shape[:axis] + x.shape[axis + 1 :]), INT64)
    classes, weights = _class_weights(wide(x), target, weight, ignored)
    grad = wide(grad) / wide(total_weight) if reduction == MEAN else wide(grad)
    rows = ops.select(ops.ne(target, ignored), -(weights * grad), 0)
    chosen = ops.eq(ops.positions(x.shape, axis), ops.unsqueeze(classes, axis))
    return ops.select(chosen, ops.unsqueeze(ops.reshape(rows, target.shape), axis), 0)


@rule(aten.mse_loss)
def mse_loss(out: TensorType, x: Value, target: Value, reduction: int) -> Value:
    error = wide(ops.cast(x, out.dtype)) - wide(ops.cast(target, out.dtype))
    losses = error * error
    return (
        losses if reduction == NONE else (ops.mean if reduction == MEAN else ops.reduce_sum)(losses)
    )
