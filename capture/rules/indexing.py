"""Ops that take indices from a tensor. Each index is checked, since the IR's own are clamped."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ...ir import ops
from ...ir.errors import DataDependentShapeError, UnsupportedOpError
from ...ir.types import BOOL, INT64, UINT8, TensorType, extremes, is_integer, widened
from ...ir.value import Value
from ..frames import user_source
from .operands import Operand, as_value, at_least_1d, checked_index, require_at_run_time
from .table import aten, equivalent, rule


@rule(aten.embedding)
def embedding(out: TensorType, weight: Value, indices: Value, *_: Any) -> Value:
    return ops.gather(weight, [checked_index(indices, weight.shape[0], "an embedding index")], [0])


@rule(aten.embedding_dense_backward)
def embedding_backward(
    out: TensorType, grad: Value, indices: Value, rows: int, padding_idx: int, by_frequency: bool
) -> Value:
    grad, indices = ops.widen(grad), ops.cast(indices, INT64)
    if by_frequency:
        one = ops.constant(1, grad.dtype)
        counts = ops.scatter(ops.full((rows,), 0, grad.dtype), one, [indices], [0], "add")
        grad = grad / ops.unsqueeze(ops.gather(counts, [indices], [0]), -1)
    if padding_idx >= 0:
        grad = ops.select(ops.unsqueeze(ops.eq(indices, padding_idx), -1), 0, grad)
    return ops.scatter(ops.full(out.shape, 0, grad.dtype), grad, [indices], [0], "add")


def _combining(x: Value, combine: str) -> str:
    """Bools add by `max` and multiply by `min`."""
    return {"add": "max", "mul": "min"}.get(combine, combine) if x.dtype == BOOL else combine


def _index_along(x: Value, dim: int, index: Value, op: str) -> Value:
    return checked_index(at_least_1d(index), at_least_1d(x).shape[dim], f"an index of {op}")


@rule(aten.index_select.default)
def index_select(out: TensorType, x: Value, dim: int, index: Value) -> Value:
    index, x = _index_along(x, dim, index, "index_select"), at_least_1d(x)
    return ops.reshape(ops.move_axis(ops.gather(x, [index], [dim % x.ndim]), 0, dim), out.shape)


def _index_update(op: str, x: Value, dim: int, index: Value, source: Value, combine: str) -> Value:
    index, target = _index_along(x, dim, index, op), at_least_1d(x)
    rows = ops.move_axis(at_least_1d(source), dim, 0)
    if rows.shape != (index.size, *ops.move_axis(target, dim, 0).shape[1:]):
        raise RuntimeError(
            f"{op} got a source of shape {source.shape} for {index.size} indices into "
            f"dimension {dim} of {x.shape}"
        )
    return ops.reshape(ops.scatter(target, rows, [index], [dim % target.ndim], combine), x.shape)


@rule(aten.index_add.default)
def index_add(
    out: TensorType, x: Value, dim: int, index: Value, source: Value, alpha: Operand
) -> Value:
    if x.dtype == BOOL:
        return _index_update("index_add", x, dim, index, source & as_value(alpha, BOOL), "max")
    scaled = ops.widen(source) * as_value(alpha, widened(x.dtype))
    return _index_update("index_add", ops.widen(x), dim, index, scaled, "add")


@rule(aten.index_copy.default)
def index_copy(out: TensorType, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _index_update("index_copy", x, dim, index, source, "set")


@rule(aten.gather.default)
def gather(out: TensorType, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    if index.size == 0:
        return ops.full_like(out, 0)
    picked = ops.take_along(at_least_1d(x), _index_along(x, dim, index, "gather"), dim)
    return ops.reshape(picked, out.shape)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(
    out: TensorType, x: Value, dim: int, index: Value, source: Operand, reduce: str = "set"
) -> Value:
    if index.size == 0:
        return x
    index, updates = _index_along(x, dim, index, "scatter"), as_value(source, x.dtype)
    if updates.ndim:
        updates = ops.slice_region(updates, ops.whole_region(index.shape))
    combine = _combining(x, "mul" if reduce == "multiply" else reduce)
    result = ops.put_along(ops.widen(at_least_1d(x)), ops.widen(updates), index, dim, combine)
    return ops.reshape(result, x.shape)


@rule(aten.scatter_add.default)
def scatter_add(out: TensorType, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(out, x, dim, index, source, "add")


def _reduce_into(
    update: Callable[..., Value],
    out: TensorType,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str,
    include_self: bool,
) -> Value:
    """`update` is a function like `scatter`, which writes to the places that `index` names."""
    combine = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}.get(reduce)
    if combine is None:
        raise RuntimeError(f"reduce must be sum, prod, mean, amax or amin, but got {reduce}")
    x, source, combine = ops.widen(x), ops.widen(source), _combining(x, combine)
    if not include_self:
        neutral = {"add": 0, "mul": 1}.get(combine)
        start = extremes(x.dtype)[combine == "min"] if neutral is None else neutral
        x = update(out, x, dim, index, ops.full_like(source, start), "set")
    result = update(out, x, dim, index, source, combine)
    if reduce != "mean":
        return result
    counts = ops.full(x.shape, include_self, INT64)
    counts = update(out, counts, dim, index, ops.full(source.shape, 1, INT64), "add")
    counts = ops.cast(ops.maximum(counts, 1), x.dtype)
    return ops.floor_divide(result, counts) if is_integer(x.dtype) else result / counts


rule(aten.scatter_reduce.two)(partial(_reduce_into, scatter))
rule(aten.index_reduce.default)(
    partial(_reduce_into, lambda out, *arguments: _index_update("index_reduce", *arguments))
)


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(out: TensorType, x: Value, dim: int, index: Value, fill: Operand) -> Value:
    target = at_least_1d(x)
    index = checked_index(index, target.shape[dim], "an index of index_fill", wraps=True)
    filled = ops.scatter(target, as_value(fill, x.dtype), [index], [dim % target.ndim])
    return ops.reshape(filled, x.shape)


def _flat_index(x: Value, index: Value, op: str) -> Value:
    if index.dtype != INT64:
        raise RuntimeError(f"{op} expects an int64 index, but got {index.dtype}")
    return checked_index(index, x.size, f"an index of {op}", wraps=True)


@rule(aten.take.default)
def take(out: TensorType, x: Value, index: Value) -> Value:
    return ops.gather(ops.flatten(x), [_flat_index(x, index, "take")], [0])


@rule(aten.put.default)
def put(out: TensorType, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    if source.dtype != x.dtype or source.size != index.size:
        raise RuntimeError("put expects a source of the tensor's dtype, with one element per index")
    index = _flat_index(x, ops.flatten(index), "put")
    target, updates = ops.widen(ops.flatten(x)), ops.widen(ops.flatten(source))
    combine = _combining(x, "add" if accumulate else "set")
    return ops.reshape(ops.scatter(target, updates, [index], [0], combine), x.shape)


def _rank_among_chosen(mask: Value) -> Value:
    chosen = ops.cast(ops.flatten(mask), INT64)
    return ops.reshape(ops.scan("sum", chosen, 0) - chosen, mask.shape)


@rule(aten.masked_scatter.default)
def masked_scatter(out: TensorType, x: Value, mask: Value, source: Value) -> Value:
    mask = ops.broadcast(mask, out.shape)
    require_at_run_time(
        ops.reduce_sum(ops.cast(mask, INT64)) <= source.size,
        "masked_scatter's source has fewer elements than its mask has ones",
    )
    return ops.select(mask, ops.gather(ops.flatten(source), [_rank_among_chosen(mask)], [0]), x)


@rule(aten.masked_scatter_backward)
def masked_scatter_backward(out: TensorType, grad: Value, mask: Value, _: Any) -> Value:
    mask = ops.broadcast(mask, grad.shape)
    blank, chosen = ops.full((out.size,), 0, grad.dtype), ops.select(mask, grad, 0)
    return ops.reshape(
        ops.scatter(blank, chosen, [_rank_among_chosen(mask)], [0], "add"), out.shape
    )


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (BOOL, UINT8)


class _AdvancedIndex:
    """`x[indices]`, where None stands for a whole axis."""

    def __init__(self, x: Value, indices: list[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        self.axes = list(given)
        self.indices = [
            checked_index(index, x.shape[axis], f"an index into dimension {axis}", wraps=True)
            for axis, index in given.items()
        ]
        shape = ops.common_shape([index.shape for index in self.indices])
        rest = [size for axis, size in enumerate(x.shape) if axis not in given]
        # As in NumPy, the index's axes replace the indexed ones if adjacent, or else come first.
        first = self.axes[0] if self.axes[-1] - self.axes[0] == len(given) - 1 else 0
        others = range(len(shape), len(shape) + len(rest))
        self.order = [*others[:first], *range(len(shape)), *others[first:]]
        self.shape = (*rest[:first], *shape, *rest[first:])


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(out: TensorType, x: Value, indices: list[Value | None]) -> Value:
    found = _AdvancedIndex(x, indices)
    return ops.transpose(ops.gather(x, found.indices, found.axes), found.order)


def _without_leading_ones(values: Value, ndim: int) -> Value:
    return ops.reshape(values, values.shape[max(values.ndim - ndim, 0) :])


@rule(aten.index_put.default, aten._unsafe_index_put.default, aten._index_put_impl.default)
def index_put(
    out: TensorType, x: Value, indices: list[Value | None], values: Value, accumulate: bool, *_: Any
) -> Value:
    values = ops.cast(values, x.dtype)
    if any(map(_is_mask, indices)):
        return _masked_put(x, indices, values, accumulate)
    found = _AdvancedIndex(x, indices)
    values = ops.broadcast(_without_leading_ones(values, len(found.shape)), found.shape)
    updates = ops.transpose(values, ops.inverse_order(found.order))
    if not accumulate:
        return ops.scatter(x, updates, found.indices, found.axes)
    return ops.scatter(
        ops.widen(x), ops.widen(updates), found.indices, found.axes, _combining(x, "add")
    )


def _masked_put(x: Value, indices: list[Value | None], values: Value, accumulate: bool) -> Value:
    """`x[mask] = values` is a select if `values` is the same for every chosen element."""
    (first, mask), *others = ((i, index) for i, index in enumerate(indices) if index is not None)
    after = x.ndim - first - mask.ndim
    values = _without_leading_ones(values, first + 1 + after)
    shape = (1,) * (first + 1 + after - values.ndim) + values.shape
    if others or shape[first] != 1:
        raise DataDependentShapeError(
            "this masked assignment takes as many values as the mask has true elements, which "
            "depends on tensor data. Use torch.where(mask, new, old) on tensors of the full shape.",
            user_source(),
        )
    if mask.shape != x.shape[first : first + mask.ndim]:
        raise IndexError(f"The shape of the mask {mask.shape} does not match the tensor {x.shape}")
    values = ops.reshape(values, (*shape[:first], *[1] * mask.ndim, *shape[first + 1 :]))
    if accumulate:
        values = x | values if x.dtype == BOOL else x + values
    return ops.select(ops.reshape(ops.cast(mask, BOOL), (*mask.shape, *[1] * after)), values, x)


@equivalent(aten._sparse_coo_tensor_with_dims_and_tensors.default)
def sparse_tensor(*_: Any, **__: Any) -> Any:
    raise UnsupportedOpError(
        "a sparse tensor cannot be captured. For an embedding's gradient, set sparse=False.",
        user_source(),
    )
