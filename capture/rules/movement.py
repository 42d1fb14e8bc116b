"""Ops that copy elements to places known at capture. Views need no rules."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ...ir import ops
from ...ir.ops.strided import Geometry
from ...ir.types import TensorType
from ...ir.value import Value
from ..tensors.memory import current_memory
from .operands import Operand, as_value
from .table import aten, equivalent, rule


@rule(aten.cat.default)
def cat(out: TensorType, parts: list[Value], dim: int) -> Value:
    # A 1-d empty tensor may stand among parts of any rank.
    kept = [ops.cast(part, out.dtype) for part in parts if part.ndim == out.ndim and part.size]
    return ops.concat(kept, dim) if kept else ops.full_like(out, 0)


@rule(aten.stack.default)
def stack(out: TensorType, parts: list[Value], dim: int) -> Value:
    return ops.stack([ops.cast(part, out.dtype) for part in parts], dim)


@rule(aten.constant_pad_nd)
def constant_pad(out: TensorType, x: Value, amounts: list[int], fill: Operand) -> Value:
    pairs = [(before, after, 0) for before, after in zip(amounts[::2], amounts[1::2], strict=True)]
    padding = [(0, 0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]
    return ops.pad(x, padding, as_value(fill, x.dtype))


@rule(aten.flip)
def flip(out: TensorType, x: Value, dims: list[int]) -> Value:
    return ops.reverse(x, dims if x.ndim else ())


@equivalent(aten.roll.default)
def roll(x: Tensor, shifts: list[int], dims: Sequence[int] = ()) -> Any:
    """Joins two slices, as eager does. The decomposition gathers, and gives other strides."""
    if not x.numel() or not x.ndim or not dims or len(shifts) != len(dims):
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        start = -shift % size
        x = aten.cat([x.narrow(dim, start, size - start), x.narrow(dim, 0, start)], dim)
    return x


@rule(aten.repeat)
def repeat(out: TensorType, x: Value, counts: list[int]) -> Value:
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    spaced = ops.reshape(x, (n for size in shape for n in (1, size)))
    tiled = ops.broadcast(spaced, (n for pair in zip(counts, shape, strict=True) for n in pair))
    return ops.reshape(tiled, out.shape)


def _diagonal_offset(x: Value) -> Value:
    return ops.positions(x.shape[-2:], 1) - ops.positions(x.shape[-2:], 0)


@rule(aten.tril)
def tril(out: TensorType, x: Value, diagonal: int) -> Value:
    return ops.select(_diagonal_offset(x) <= diagonal, x, 0)


@rule(aten.triu)
def triu(out: TensorType, x: Value, diagonal: int) -> Value:
    return ops.select(_diagonal_offset(x) >= diagonal, x, 0)


def _written_through(view: Any, base: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A copy of `base` in which `view(copy, ...)` holds `source`."""
    result = base.clone()
    view(result, *args, **kwargs).copy_(source)
    return result


def _gradient_of(view: Any, grad: Tensor, sizes: list[int], *args: Any) -> Tensor:
    return _written_through(view, grad.new_zeros(sizes), grad, *args)


for _view, _scatter, _backward in (
    (aten.slice.Tensor, aten.slice_scatter, aten.slice_backward),
    (aten.select.int, aten.select_scatter, aten.select_backward),
    (aten.diagonal.default, aten.diagonal_scatter, aten.diagonal_backward),
):
    equivalent(_scatter)(partial(_written_through, _view))
    equivalent(_backward)(partial(_gradient_of, _view))


@equivalent(aten.as_strided_scatter.default)
def as_strided_scatter(
    base: Tensor, source: Tensor, size: list[int], stride: list[int], offset: int | None = None
) -> Tensor:
    if list(source.shape) != list(size):
        raise RuntimeError(f"expected src to have the size {size}, but got {list(source.shape)}")
    current_memory().note_absolute_view(base)
    whole = Geometry.of(base)
    if whole.repeats_elements():
        whole = Geometry.contiguous(whole.shape)
    part = Geometry(tuple(size), tuple(stride), whole.offset if offset is None else offset)
    if part.span and part.offset + part.span > whole.offset + whole.span:
        raise RuntimeError(f"as_strided_scatter's view {tuple(part)} is out of bounds")
    memory = base.new_zeros(whole.offset + whole.span)
    memory.as_strided(*whole).copy_(base)
    memory.as_strided(*part).copy_(source)
    return memory.as_strided(*whole)


def _copied_into_list(view: Any, *args: Any, out: list[Tensor], **kwargs: Any) -> None:
    parts = view(*args, **kwargs)
    if len(parts) != len(out) or any(x.dtype != parts[0].dtype for x in out):
        raise RuntimeError(f"expected out= to be {len(parts)} tensors of the input's dtype")
    for target, part in zip(out, parts, strict=True):
        (target if target.shape == part.shape else target.resize_(part.shape)).copy_(part)


equivalent(aten.unbind_copy.int_out)(partial(_copied_into_list, aten.unbind.int))
equivalent(aten.split_copy.Tensor_out)(partial(_copied_into_list, aten.split.Tensor))
equivalent(aten.split_with_sizes_copy.out)(
    partial(_copied_into_list, aten.split_with_sizes.default)
)
