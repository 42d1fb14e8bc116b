"""Binary search, and the ops that find or count elements with it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.types import BOOL, INT64, TensorType
from ...ir.value import Value
from .operands import Operand, as_value, checked_index, common_dtype, require_at_run_time
from .table import aten, equivalent, rule


def insertion_points(ordered: Value, values: Value, right: bool) -> Value:
    """Binary search along the last axis of `ordered`, which is 1-d or batched like `values`."""
    size = ordered.shape[-1]
    low, high = ops.full(values.shape, 0, INT64), ops.full(values.shape, size, INT64)
    for _ in range(size.bit_length()):
        middle = ops.shift_right(low + high, 1)
        if ordered.ndim == 1:
            found = ops.gather(ordered, [middle], [0])
        else:
            found = ops.take_along(ordered, middle, -1)
        before = (found > values if right else found >= values) | ops.eq(low, high)
        low, high = ops.select(before, low, middle + 1), ops.select(before, middle, high)
    return low


@rule(aten.searchsorted)
def searchsorted(
    out: TensorType,
    ordered: Value,
    values: Operand,
    as_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    if side not in (None, "left", "right") or (side == "left" and right):
        raise RuntimeError(f"searchsorted got side={side!r} with right={right}")
    if sorter is not None:
        sorter = checked_index(sorter, ordered.shape[-1], "an index of searchsorted's sorter")
        ordered = ops.take_along(ordered, sorter, -1)
    dtype = common_dtype(ordered, values)
    return insertion_points(
        ops.cast(ordered, dtype), as_value(values, dtype), right or side == "right"
    )


@rule(aten.bucketize)
def bucketize(out: TensorType, values: Operand, edges: Value, as_int32: bool, right: bool) -> Value:
    return searchsorted(out, edges, values, as_int32, right)


@rule(aten.isin)
def isin(out: TensorType, elements: Operand, tests: Operand, _: bool, invert: bool) -> Value:
    dtype = common_dtype(elements, tests)
    elements, tests = as_value(elements, dtype), as_value(tests, dtype)
    tests = ops.flatten(tests)
    if tests.size <= 64:
        found = ops.reduce("max", ops.eq(ops.unsqueeze(elements, -1), tests), [-1])
    else:
        tests = ops.gather(tests, [ops.argsort(tests, 0)], [0])
        is_nan = ops.is_nan(tests)
        searched = ops.select(is_nan, ops.reduce("max", ops.select(is_nan, 0, tests)), tests)
        nearest = ops.gather(tests, [insertion_points(searched, elements, False)], [0])
        found = ops.eq(nearest, elements)
    return ~found if invert else found


@rule(aten.nonzero_static)
def nonzero_static(out: TensorType, x: Value, size: int, fill: int) -> Value:
    if 0 in (out.size, x.size):
        return ops.full_like(out, fill)
    seen = ops.scan("sum", ops.cast(ops.cast(ops.flatten(x), BOOL), INT64), 0)
    flat = rest = insertion_points(seen, ops.iota(size), True)
    columns = []
    for extent in reversed(x.shape):
        columns.append(ops.rem(rest, extent))
        rest = rest / extent
    return ops.select(ops.unsqueeze(flat < x.size, 1), ops.stack(columns[::-1], 1), fill)


@rule(aten.repeat_interleave.Tensor)
def repeated_positions(out: TensorType, repeats: Value, _: int) -> Value:
    repeats = ops.cast(repeats, INT64)
    require_at_run_time(repeats >= 0, "repeats can not be negative")
    require_at_run_time(
        ops.eq(ops.reduce_sum(repeats), out.size), "output_size is not the sum of the repeats"
    )
    return insertion_points(ops.scan("sum", repeats, 0), ops.iota(out.size), True)


def _outer_edges(x: Tensor, low: Any = None, high: Any = None) -> tuple[Tensor, Tensor]:
    """The given range of a histogram, or else that of the data, or else 0 to 1."""
    if low is None:
        low, high = x.aminmax() if x.numel() else (0, 1)
    low, high = (x.new_zeros((), dtype=torch.float64) + edge for edge in (low, high))
    require_at_run_time(low.isfinite() & high.isfinite(), "the range of a histogram is not finite")
    require_at_run_time(low <= high, "the range of a histogram ends before it starts")
    return low, high


@equivalent(aten.histc.default)
def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    if bins <= 0 or not x.is_floating_point():
        raise RuntimeError("histc needs a float tensor, and bins must be > 0")
    flat = x.flatten()
    start, end = _outer_edges(flat, *(() if low == high and x.numel() else (low, high)))
    margin = (start == end).double()
    start, end = (start - margin).to(x.dtype), (end + margin).to(x.dtype)
    place = ((flat - start) * bins / (end - start)).long().clamp(0, bins - 1)
    inside = (flat >= start) & (flat <= end)
    return place.new_zeros(bins).index_add_(0, place, inside.long()).to(x.dtype)


@equivalent(aten._histogramdd_bin_edges.default)
def bin_edges(x: Tensor, bins: list[int], range: Any = None, **_: Any) -> list[Tensor]:
    if len(bins) != x.shape[-1] or min(bins) <= 0 or (range and len(range) != 2 * len(bins)):
        raise RuntimeError("a histogram needs a positive count of bins, and a range, per dimension")
    edges = []
    for axis, count in enumerate(bins):
        low, high = _outer_edges(x[..., axis], *(range[2 * axis : 2 * axis + 2] if range else ()))
        margin = (low == high) * 0.5
        along = torch.arange(count + 1, dtype=torch.float64, device=x.device) / count
        edges.append(torch.lerp(low - margin, high + margin, along).to(x.dtype))
    return edges


@equivalent(aten._histogramdd_from_bin_tensors.default)
def count_in_bins(
    x: Tensor, edges: list[Tensor], weight: Tensor | None = None, density: bool = False
) -> Tensor:
    points = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    weight = points.new_ones(len(points)) if weight is None else weight.reshape(len(points))
    if any(e.dtype != x.dtype or e.ndim != 1 or len(e) < 2 for e in edges):
        raise RuntimeError("a histogram's edges are vectors of 2 or more, of the input's dtype")
    places, volume = [], x.new_ones(())
    for column, edge in zip(points.unbind(1), edges, strict=True):
        places.append((torch.bucketize(column, edge, right=True) - 1).clamp(0, len(edge) - 2))
        weight = torch.where((column >= edge[0]) & (column <= edge[-1]), weight, 0)
        volume = volume.unsqueeze(-1) * edge.diff()
    counts = torch.zeros_like(volume).index_put_(tuple(places), weight, accumulate=True)
    return counts / counts.sum() / volume if density else counts


@equivalent(aten._histogramdd_from_bin_cts.default)
def count_in_equal_bins(x: Tensor, bins: list[int], range: Any = None, **options: Any) -> Tensor:
    return count_in_bins(x, bin_edges(x, bins, range), **options)


@equivalent(aten.histogram.bins_tensor, aten.histogram.bin_ct)
def histogram(x: Tensor, bins: Any = 100, range: Any = None, **options: Any) -> Any:
    points = x.reshape(x.numel(), 1)
    edges = [bins.clone()] if isinstance(bins, Tensor) else bin_edges(points, [bins], range)
    return count_in_bins(points, edges, **options), edges[0]
