"""Sorting, and the order statistics that follow from it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ...ir import ops
from ...ir.types import INT64, TensorType, is_float
from ...ir.value import Value
from .operands import at_least_1d
from .table import aten, rule


def _sorting_order(x: Value, dim: int, descending: bool) -> Value:
    if not descending:
        return ops.argsort(x, dim)
    # Reversing before and after the sort keeps equal elements in their original order.
    return (x.shape[dim] - 1) - ops.reverse(ops.argsort(ops.reverse(x, [dim]), dim), [dim])


@rule(aten.sort.default)
def sort(out: list[TensorType], x: Value, dim: int, descending: bool) -> tuple[Value, ...]:
    return top_k(out, x, at_least_1d(x).shape[dim], dim, descending)


@rule(aten.sort.stable)
def stable_sort(out: list[TensorType], x: Value, _: Any, dim: int, descending: bool) -> Any:
    return sort(out, x, dim, descending)


@rule(aten.topk)
def top_k(
    out: list[TensorType], x: Value, k: int, dim: int, largest: bool, *_: Any
) -> tuple[Value, ...]:
    x = at_least_1d(x)
    order = ops.narrow(_sorting_order(x, dim, largest), dim, 0, k if out[0].ndim else 1)
    return tuple(ops.reshape(y, out[0].shape) for y in (ops.take_along(x, order, dim), order))


def _ranked(
    rank: Callable[[Value], Value], out: list[TensorType], x: Value, dim: int, *_: Any
) -> tuple[Value, ...]:
    """The element, and its index, at the place that `rank` picks in the sorted last axis."""
    x = ops.move_axis(at_least_1d(x), dim, -1)
    if x.shape[-1] == 0:
        raise IndexError(f"Expected reduction dim {dim} to have non-zero size.")
    order = ops.argsort(x, -1)
    place = ops.broadcast(rank(ops.take_along(x, order, -1)), (*x.shape[:-1], 1))
    index = ops.take_along(order, place, -1)
    return tuple(ops.reshape(y, out[0].shape) for y in (ops.take_along(x, index, -1), index))


@rule(aten.kthvalue.default)
def kth_value(out: list[TensorType], x: Value, k: int, dim: int, _: bool) -> tuple[Value, ...]:
    return _ranked(lambda _: ops.constant(k - 1, INT64), out, x, dim)


def _count_numbers(x: Value) -> Value:
    return ops.reduce_sum(ops.cast(~ops.is_nan(x), INT64), [-1], keep=True)


def _middle_or_first_nan(ordered: Value) -> Value:
    numbers, size = _count_numbers(ordered), ordered.shape[-1]
    return ops.select(numbers < size, numbers, (size - 1) // 2)


def _middle_of_numbers(ordered: Value) -> Value:
    numbers = _count_numbers(ordered)
    return (ops.select(numbers > 0, numbers, ordered.shape[-1]) - 1) / 2


def _last_of_longest_run(ordered: Value) -> Value:
    place = ops.positions(ordered.shape, -1)
    before = ops.take_along(ordered, ops.maximum(place - 1, 0), -1)
    run_start = ops.scan("max", ops.select(ops.ne(ordered, before), place, 0), -1)
    return ops.unsqueeze(ops.arg_reduce("max", place - run_start, -1), -1)


def _of_all(rank: Callable[[Value], Value], out: TensorType, x: Value) -> Value:
    if x.size == 0:
        return ops.full_like(out, float("nan") if is_float(x.dtype) else _empty_median(x))
    return _ranked(rank, [out], ops.flatten(x), 0)[0]


def _empty_median(x: Value) -> int:
    """What eager's conversion of NaN to this integer type gives."""
    return -(2 ** (x.dtype.itemsize * 8 - 1)) if x.dtype.itemsize >= 4 else 0


rule(aten.median.dim)(partial(_ranked, _middle_or_first_nan))
rule(aten.nanmedian.dim)(partial(_ranked, _middle_of_numbers))
rule(aten.mode.default)(partial(_ranked, _last_of_longest_run))
rule(aten.median.default)(partial(_of_all, _middle_or_first_nan))
rule(aten.nanmedian.default)(partial(_of_all, _middle_of_numbers))
