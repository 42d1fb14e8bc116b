"""Sums, means and maxima over bags of embedding rows, and `max_norm`."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.errors import UnsupportedOpError
from ...ir.types import INT64, TensorType
from ...ir.value import Value
from ..context import suspended
from ..frames import user_source
from .operands import checked_index, require_at_run_time
from .table import aten, equivalent, rule

SUM, MEAN, MAX = range(3)


class _Bags:
    """Which bag each index belongs to, and whether it counts."""

    def __init__(self, indices: Value, offsets: Value, count: int, padding_idx: int) -> None:
        self.count, self.rows = count, ops.cast(indices, INT64)
        one = ops.constant(1, INT64)
        starts = ops.full((indices.size + 1,), 0, INT64)
        starts = ops.scatter(starts, one, [ops.cast(offsets, INT64)], [0], "add")
        self.bag = ops.narrow(ops.scan("sum", starts, 0), 0, 0, indices.size) - 1
        self.counted = ops.ne(self.rows, padding_idx) & (self.bag < count)
        self.sizes = self.combine(ops.full_like(self.rows, 1), "add", 0)

    def masked(self, values: Value, fill: float = 0) -> Value:
        return ops.select(ops.along(self.counted, 0, values.ndim), values, fill)

    def combine(self, values: Value, how: str, neutral: float) -> Value:
        target = ops.full((self.count, *values.shape[1:]), neutral, values.dtype)
        return ops.scatter(target, self.masked(values, neutral), [self.bag], [0], how)

    def spread(self, values: Value) -> Value:
        return ops.gather(values, [self.bag], [0])

    def averaged(self, totals: Value) -> Value:
        return totals / ops.unsqueeze(ops.cast(ops.maximum(self.sizes, 1), totals.dtype), 1)


def _check_offsets(offsets: Value, length: int) -> None:
    if offsets.size:
        offsets = ops.cast(offsets, INT64)
        following = ops.pad(offsets, [(-1, 1, 0)], length)
        require_at_run_time(
            ops.eq(ops.narrow(offsets, 0, 0, 1), 0) & (offsets <= following),
            "embedding_bag's offsets must start at 0, never fall, and end within the indices",
        )


def _maxima(bags: _Bags, rows: Value) -> tuple[Value, Value]:
    """Each bag's maxima and their first rows. As in eager, NaN wins only in a bag's first row."""
    length, places = rows.shape[0], ops.positions(rows.shape, 0)
    best = bags.combine(ops.select(ops.is_nan(rows), -math.inf, rows), "max", -math.inf)
    opens = ops.eq(places, bags.spread(bags.combine(places, "min", length)))
    wins = ops.eq(rows, bags.spread(best)) | (opens & ops.is_nan(rows))
    place = bags.combine(ops.select(wins, places, length), "min", length)
    filled = place < length
    values, chosen = ops.take_along(rows, place, 0), ops.gather(bags.rows, [place], [0])
    return ops.select(filled, values, 0), ops.select(filled, chosen, 0)


@rule(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    out: list[TensorType],
    weight: Value,
    indices: Value,
    offsets: Value,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: Value | None,
    has_last_offset: bool,
    padding_idx: int,
) -> list[Value]:
    _check_offsets(offsets, indices.size)
    bags = _Bags(indices, offsets, out[0].shape[0], padding_idx)
    checked = checked_index(indices, weight.shape[0], "an embedding_bag index")
    rows = ops.widen(ops.gather(weight, [checked], [0]))
    if scales is not None:
        rows = rows * ops.unsqueeze(ops.widen(scales), 1)
    if mode == MAX:
        result, chosen = _maxima(bags, rows)
    else:
        result, chosen = bags.combine(rows, "add", 0), bags.sizes
        result = bags.averaged(result) if mode == MEAN else result
    # A saved result that eager's backward kernel does not read may have another shape: fill it.
    saved = [
        value if value.shape == described.shape else ops.full_like(described, 0)
        for value, described in zip((bags.bag, bags.sizes, chosen), out[1:], strict=True)
    ]
    return [result, *saved]


@rule(aten._embedding_bag_backward)
def embedding_bag_backward(
    out: TensorType, grad: Value, indices: Value, offsets: Value, *arguments: Any
) -> Value:
    _, _, chosen, _, by_frequency, mode, sparse, scales, padding_idx = arguments
    if sparse:
        raise UnsupportedOpError(
            "a sparse gradient cannot be captured. Pass sparse=False.", user_source()
        )
    bags, grad = _Bags(indices, offsets, grad.shape[0], padding_idx), ops.widen(grad)
    total = ops.full(out.shape, 0, grad.dtype)
    if mode == MAX:
        grad = ops.select(ops.unsqueeze(bags.sizes, 1) > 0, grad, 0)
        return ops.put_along(total, grad, ops.cast(chosen, INT64), 0, "add")
    shares = bags.spread(bags.averaged(grad) if mode == MEAN else grad)
    if scales is not None:
        shares = shares * ops.unsqueeze(ops.widen(scales), 1)
    total = ops.scatter(total, bags.masked(shares), [bags.rows], [0], "add")
    if by_frequency:
        counts = ops.full(out.shape[:1], 0, grad.dtype)
        counts = ops.scatter(counts, ops.constant(1, grad.dtype), [bags.rows], [0], "add")
        total = total / ops.unsqueeze(ops.maximum(counts, 1), 1)
    return total


@functools.cache
def _cpu_mistakes_frequencies() -> bool:
    """Older torch divides the nth distinct row by the count of the nth index in sorted order."""
    with suspended():
        rows, bag = (torch.tensor(x, device="cpu") for x in ([0, 0, 1], [0, 0, 0]))
        grad = torch.ones(1, 1, dtype=torch.float32, device="cpu")
        found = aten._embedding_bag_dense_backward(grad, rows, bag, bag, bag, 2, True, SUM, None)
        return bool(found[1] != 1)


@equivalent(aten._embedding_bag_backward)
def backward_with_mistaken_frequencies(grad: Tensor, indices: Tensor, *arguments: Any) -> Any:
    *saved, size, by_frequency, mode = arguments[:7]
    is_scaled = by_frequency and mode != MAX and indices.numel() > 0
    if not (is_scaled and grad.is_cpu and _cpu_mistakes_frequencies()):
        return NotImplemented
    total = aten._embedding_bag_backward(grad, indices, *saved, size, False, *arguments[6:])
    rows = indices.long()
    counts = rows.new_zeros(size).index_add(0, rows, torch.ones_like(rows))
    ranks = ((counts > 0).cumsum(0) - 1).clamp(min=0)
    return total / counts[rows.sort().values[ranks]].unsqueeze(1)


@rule(aten._embedding_bag_per_sample_weights_backward)
def scales_backward(
    out: TensorType, grad: Value, weight: Value, indices: Value, offsets: Value, *arguments: Any
) -> Value:
    bags = _Bags(indices, offsets, grad.shape[0], arguments[-1])
    rows = ops.widen(ops.gather(weight, [bags.rows], [0]))
    return bags.masked(ops.reduce_sum(bags.spread(ops.widen(grad)) * rows, [1]))


@equivalent(aten.embedding_renorm_)
def limit_row_norms(weight: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    if weight.ndim != 2:
        raise RuntimeError(f"embedding_renorm_ needs a 2-d weight, but got {weight.ndim}-d")
    rows = weight[indices]
    norms = torch.linalg.vector_norm(rows, order, dim=-1, keepdim=True).double()
    factors = torch.where(norms > limit, limit / (norms + 1e-7), 1)
    return weight.index_put_((indices,), (rows * factors).to(weight.dtype))
