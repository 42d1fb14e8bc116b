"""Loss functions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.types import INT64, TensorType
from ...ir.value import Value
from .. import internals
from .operands import Operand, as_value, checked_index, require_at_run_time
from .table import FAMILIES, aten, equivalent, rule, self_typed

NONE, MEAN, SUM = range(3)
"""torch's codes for `reduction=`."""


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == NONE:
        return losses
    return ops.mean(losses) if reduction == MEAN else ops.reduce_sum(losses)


def _class_weights(
    x: Value, target: Value, weight: Value | None, ignored: int
) -> tuple[Value, Value]:
    """Each target with ignored ones set to class 0, and the weight that it counts with."""
    target = ops.cast(target, INT64)
    counted = ops.ne(target, ignored)
    target = ops.select(counted, target, 0)
    if weight is None:
        return target, ops.cast(counted, x.dtype)
    return target, ops.select(counted, ops.gather(ops.widen(weight), [target], [0]), 0)


@equivalent(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _require_integer_labels(x: Tensor, target: Tensor, *_: Any, **__: Any) -> Any:
    """Raises eager's error for other labels. That of the meta kernel is about a gather."""
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"expected target dtype to be Long or Byte, but got {target.dtype}")
    return NotImplemented


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    out: list[TensorType],
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
) -> tuple[Value, Value]:
    x, axis = ops.widen(x), min(x.ndim - 1, 1)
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
    classes, weights = _class_weights(ops.widen(x), target, weight, ignored)
    grad = ops.widen(grad) / ops.widen(total_weight) if reduction == MEAN else ops.widen(grad)
    rows = ops.select(ops.ne(target, ignored), -(weights * grad), 0)
    chosen = ops.eq(ops.positions(x.shape, axis), ops.unsqueeze(classes, axis))
    return ops.select(chosen, ops.unsqueeze(ops.reshape(rows, target.shape), axis), 0)


@rule(aten.mse_loss)
def mse_loss(out: TensorType, x: Value, target: Value, reduction: int) -> Value:
    error = ops.widen(ops.cast(x, out.dtype)) - ops.widen(ops.cast(target, out.dtype))
    return _reduced(error * error, reduction)


@rule(aten.binary_cross_entropy)
def binary_cross_entropy(
    out: TensorType, x: Value, target: Value, weight: Value | None, reduction: int
) -> Value:
    if x.dtype != target.dtype:
        raise RuntimeError(f"Found dtype {target.dtype} but expected {x.dtype}")
    x, target = ops.widen(x), ops.reshape(ops.widen(target), x.shape)
    for name, value in (("input", x), ("target", target)):
        message = f"all elements of {name} should be between 0 and 1"
        require_at_run_time((value >= 0) & (value <= 1), message)
    losses = (target - 1) * ops.maximum(ops.log1p(-x), -100)
    losses = losses - target * ops.maximum(ops.log(x), -100)
    return _reduced(losses if weight is None else losses * ops.cast(weight, x.dtype), reduction)


def _rows(x: Value) -> Value:
    return ops.reshape(ops.widen(x), x.shape if x.ndim == 2 else (1, x.size))


def _row_grads(grad: Value, rows: Value, reduction: int) -> Value:
    """The gradient for one term of a loss that averages over each row."""
    terms = rows.size if reduction == MEAN else rows.shape[1]
    return ops.reshape(ops.widen(grad), (grad.size, 1)) / terms


def _margins(
    rows: Value, target: Value, margin: Operand, weight: Value | None
) -> tuple[Value, Value, Value | int]:
    """Each class's violation of the margin, a mask of the true class, and that class's weight."""
    label = checked_index(ops.reshape(target, (rows.shape[0], 1)), rows.shape[1], "a class label")
    is_true = ops.eq(ops.positions(rows.shape, 1), label)
    excess = as_value(margin, rows.dtype) - ops.take_along(rows, label, 1) + rows
    factor = 1 if weight is None else ops.gather(ops.widen(weight), [label], [0])
    return ops.select((excess > 0) & ~is_true, excess, 0), is_true, factor


@rule(aten.multi_margin_loss)
def multi_margin_loss(out: TensorType, x: Value, target: Value, p: int, *settings: Any) -> Value:
    excess, _, factor = _margins(_rows(x), target, *settings[:2])
    losses = ops.mean((excess if p == 1 else excess * excess) * factor, [1])
    return ops.reshape(_reduced(losses, settings[2]), out.shape)


@self_typed(aten.multi_margin_loss_backward.default)
def multi_margin_backward(grad: Value, x: Value, target: Value, p: int, *settings: Any) -> Value:
    excess, is_true, factor = _margins(_rows(x), target, *settings[:2])
    slopes = (ops.cast(excess > 0, excess.dtype) if p == 1 else 2 * excess) * factor
    slopes = ops.select(is_true, -ops.reduce_sum(slopes, [1], keep=True), slopes)
    return ops.cast(ops.reshape(slopes * _row_grads(grad, slopes, settings[2]), x.shape), x.dtype)


def _label_margins(rows: Value, target: Value) -> tuple[Value, Value, Value]:
    """[rows, labels, classes] margins, the labels, and whether each class is among them."""
    target = ops.reshape(target, rows.shape)
    checked_index(target + 1, rows.shape[1] + 1, "a class label plus one")
    listed, labels = ops.scan("min", target, 1) >= 0, ops.maximum(target, 0)
    is_true = ops.put_along(ops.full_like(rows, 0), ops.cast(listed, rows.dtype), labels, 1, "max")
    excess = 1 - ops.unsqueeze(ops.take_along(rows, labels, 1), 2) + ops.unsqueeze(rows, 1)
    counts = ops.unsqueeze(listed, 2) & ops.unsqueeze(ops.eq(is_true, 0), 1) & (excess > 0)
    return ops.select(counts, excess, 0), labels, is_true


@rule(aten.multilabel_margin_loss_forward)
def multilabel_margin_loss(
    out: list[TensorType], x: Value, target: Value, reduction: int
) -> tuple[Value, Value]:
    excess, _, is_true = _label_margins(_rows(x), target)
    losses = _reduced(ops.reduce_sum(excess, (1, 2)) / excess.shape[2], reduction)
    return ops.reshape(losses, out[0].shape), ops.reshape(is_true, out[1].shape)


@self_typed(aten.multilabel_margin_loss_backward.default)
def multilabel_margin_backward(
    grad: Value, x: Value, target: Value, reduction: int, is_true: Value
) -> Value:
    excess, labels, _ = _label_margins(_rows(x), target)
    active = ops.cast(excess > 0, excess.dtype)
    slopes = ops.put_along(
        ops.reduce_sum(active, [1]), -ops.reduce_sum(active, [2]), labels, 1, "add"
    )
    return ops.cast(ops.reshape(slopes * _row_grads(grad, slopes, reduction), x.shape), x.dtype)


# `F.linear_cross_entropy` wraps plain torch ops in custom ops, which it registers on first use.
FAMILIES["_linear_cross_entropy_batch_chunked"] = internals.custom_op_body
