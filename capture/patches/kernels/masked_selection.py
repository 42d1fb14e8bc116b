"""`x[mask]`, whose length depends on data, for the uses in which that length does not matter.

It is held at full length beside its mask. Pointwise arithmetic keeps it so, and a sum, a mean, a
loss or an assignment under the same mask gives a tensor of fixed shape again.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ....ir.errors import DataDependentShapeError
from ... import internals
from ...context import current
from ...frames import user_source
from ...internals import Op
from ...rules.operands import require_at_run_time
from ...tensors.captured import CapturedTensor
from ...tensors.memory import current_memory
from .composites import are_plain

aten = torch.ops.aten


def _functions(names: str) -> set[Any]:
    owners = (torch, Tensor, F)
    return {getattr(x, name) for x in owners for name in names.split() if hasattr(x, name)}


_POINTWISE = _functions(
    "add sub mul div pow neg abs square sqrt rsqrt exp expm1 log log1p sin cos tanh sigmoid relu "
    "sign clamp clamp_min clamp_max maximum minimum eq ne lt le gt ge clone __rsub__ "
    "__rtruediv__ __pow__ __rpow__ __eq__ __invert__ __and__ __or__"
)
_CASTS = _functions("float double long")
_IN_PLACE = {
    **{getattr(Tensor, f"{x}_"): getattr(Tensor, x) for x in ("add", "sub", "mul", "div")},
    Tensor.__ipow__: Tensor.pow,
}
_SUMS, _MEANS = _functions("sum"), _functions("mean")
_LOSSES = _functions(
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)
_CLASS_LOSSES = _functions("cross_entropy nll_loss")
_KNOWN_ATTRIBUTES = {"dtype", "device", "ndim", "requires_grad", "is_cpu", "is_cuda"}


class Selection(CapturedTensor):
    rows: Tensor
    """[mask.numel(), ...]. The rows that the mask does not select hold arbitrary values."""
    mask: Tensor
    refusal: DataDependentShapeError

    @classmethod
    def of(cls, rows: Tensor, mask: Tensor, refusal: DataDependentShapeError) -> Self:
        selection = internals.wrapper_tensor(
            cls,
            (0,),
            dtype=rows.dtype,
            device=rows.device,
            dispatch_sizes_strides_policy="sizes",  # So that C++ cannot read a length either.
        )
        selection.rows, selection.mask, selection.refusal = rows, mask, refusal
        selection.recorder, selection.made_at = current(), refusal.source
        selection.capture_id = next(selection.recorder.ids)
        return selection

    @property
    def place(self) -> Any:  # type: ignore[override]
        raise copy.copy(self.refusal)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = (*args, *kwargs.values())
        flat = (y for x in given for y in (x if isinstance(x, list | tuple) else [x]))
        first = next(x for x in flat if isinstance(x, Selection))
        result = NotImplemented if "out" in kwargs else first._apply(func, args, kwargs)
        if result is NotImplemented:
            raise copy.copy(first.refusal)
        return result

    def _apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if getattr(getattr(func, "__self__", None), "__name__", "") in _KNOWN_ATTRIBUTES:
            return func(self.rows) if func.__name__ == "__get__" else NotImplemented
        if func is Tensor.dim or (func is Tensor.size and args[1:] and args[1] % self.rows.ndim):
            return func(self.rows, *args[1:])
        if func in _POINTWISE and not kwargs.get("inplace"):
            return self._pointwise(func, args, kwargs)
        if func in _CASTS:
            rows = func(self.rows, *args[1:], **kwargs)
            return self if rows is self.rows else Selection.of(rows, self.mask, self.refusal)
        if func in _IN_PLACE and args[0] is self:
            rows = self._pointwise(_IN_PLACE[func], args, kwargs).rows
            if rows.shape != self.rows.shape or not torch.can_cast(rows.dtype, self.rows.dtype):
                return NotImplemented
            self.rows = rows.to(self.rows.dtype)
            return self
        if func in _SUMS or func in _MEANS:
            return self._reduce(func in _MEANS, *args[1:], **kwargs)
        if func in _LOSSES or func in _CLASS_LOSSES:
            return self._loss(func, inspect.signature(func).bind(*args, **kwargs).arguments)
        if func is Tensor.__setitem__ and args[2] is self:
            return self._assign(*args[:2])
        return NotImplemented

    def _chosen(self, values: Tensor, others: Any) -> Tensor:
        mask = self.mask.view(-1, *[1] * (values.ndim - 1))
        return torch.where(mask, values, values.new_full((), others))

    def require_same_mask(self, mask: Tensor) -> None:
        if mask.shape != self.mask.shape:
            raise copy.copy(self.refusal)
        if mask is not self.mask:
            problem = "x[mask] is combined with a selection under another mask"
            require_at_run_time(mask == self.mask, problem, is_limit=True)

    def _operand(self, operand: Any) -> Any:
        """Sets the unselected rows to 1, so that they cannot send a NaN into any gradient."""
        if isinstance(operand, Selection) and operand.rows.ndim == self.rows.ndim:
            self.require_same_mask(operand.mask)
            return self._chosen(operand.rows, 1)
        if not isinstance(operand, Tensor):
            return operand
        if isinstance(operand, Selection) or operand.ndim >= self.rows.ndim:
            raise copy.copy(self.refusal)
        if not operand.requires_grad:
            return operand
        dtype = torch.result_type(self.rows, operand)
        shape = torch.broadcast_shapes(self.rows.shape, operand.shape)
        return self._chosen(operand.to(dtype).expand(shape), 1)

    def _pointwise(self, func: Callable[..., Tensor], args: Any, kwargs: Any) -> Selection:
        rows = func(*map(self._operand, args), **{k: self._operand(x) for k, x in kwargs.items()})
        return Selection.of(rows, self.mask, self.refusal)

    def _reduce(self, is_mean: bool, dim: Any = None, keepdim: bool = False, **rest: Any) -> Any:
        rows = self._chosen(self.rows, 0)
        dims = [dim] if isinstance(dim, int) else dim or range(rows.ndim)
        if rest or (is_mean and not rows.is_floating_point()):
            return NotImplemented
        if 0 not in (axis % rows.ndim for axis in dims):
            reduced = (rows.mean if is_mean else rows.sum)(dim, keepdim)
            return Selection.of(reduced, self.mask, self.refusal)
        if not is_mean:
            return rows.sum(dim, keepdim)
        mean = rows.to(torch.promote_types(rows.dtype, torch.float32)).mean(dim, keepdim)
        share = self.mask.to(mean.dtype).mean()
        return (mean / share).to(rows.dtype)

    def _loss(self, func: Callable[..., Tensor], arguments: dict[str, Any]) -> Any:
        scores, target = arguments.pop("input"), arguments.pop("target")
        reduction = arguments.pop("reduction", "mean")
        legacy = (arguments.get(name) for name in ("size_average", "reduce"))
        if not isinstance(scores, Selection) or not isinstance(target, Selection):
            return NotImplemented
        if reduction not in ("none", "sum", "mean") or any(x is not None for x in legacy):
            return NotImplemented
        if func in _CLASS_LOSSES and not target.rows.is_floating_point():
            scores.require_same_mask(target.mask)
            labels = target._chosen(target.rows.long(), arguments.get("ignore_index", -100))
            losses = func(scores._chosen(scores.rows, 0), labels, **arguments, reduction=reduction)
            return Selection.of(losses, self.mask, self.refusal) if reduction == "none" else losses
        if func in _CLASS_LOSSES or arguments.get("weight") is not None:
            return NotImplemented
        losses = self._pointwise(func, (scores, target), {**arguments, "reduction": "none"})
        return losses if reduction == "none" else losses._reduce(reduction == "mean")

    def _assign(self, target: Tensor, index: Any) -> Any:
        mask, *rest = index if isinstance(index, tuple) and index else (index,)
        is_basic = all(type(x) in (int, slice) or x is Ellipsis for x in rest)
        if isinstance(target, Selection) or not _is_mask(mask) or not is_basic:
            return NotImplemented
        part = target[(slice(None),) * mask.ndim + tuple(rest)]
        fits = part.shape[: mask.ndim] == mask.shape and part.dtype == self.rows.dtype
        if not fits or part.ndim - mask.ndim != self.rows.ndim - 1:
            return NotImplemented
        self.require_same_mask(mask.flatten())
        rows = self.rows.unflatten(0, mask.shape)
        part.copy_(torch.where(mask[(..., *[None] * (part.ndim - mask.ndim))], rows, part))
        return None


def _is_mask(index: Any) -> bool:
    is_plain = isinstance(index, Tensor) and not isinstance(index, Selection) and are_plain(index)
    return is_plain and index.dtype == torch.bool and index.ndim > 0


def _selected(x: Tensor, mask: Tensor) -> Selection:
    refusal = DataDependentShapeError(
        "the shape that x[mask] returns depends on tensor data, and a graph's shapes are fixed. "
        "It can only go through pointwise arithmetic into a sum, a mean, a loss or an assignment "
        "under the same mask. Keep the full shape and use torch.where, or do the selection "
        "before the step.",
        user_source(),
    )
    rows = x.flatten(0, mask.ndim - 1).clone()
    return Selection.of(rows, mask.flatten().to(x.device, copy=True), refusal)


def _only_mask(indices: list[Tensor | None]) -> tuple[int, Tensor] | None:
    """The first axis that a mask indexes, and that mask, unless there is any other index."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and _is_mask(given[0][1]) else None


def index(original: Any, x: Tensor, indices: list[Tensor | None]) -> Any:
    if (found := _only_mask(indices)) is None or not are_plain(x):
        return NotImplemented
    axis, mask = found
    if x.shape[axis : axis + mask.ndim] != mask.shape:
        raise IndexError(f"The shape of the mask {mask.shape} does not match the tensor {x.shape}")
    if (known := current_memory().constant(mask)) is not None:
        positions = [torch.tensor(along, device=mask.device) for along in known.nonzero()]
        return original(x, [*indices[:axis], *positions])
    is_users = internals.backward_sequence_number() is None
    return _selected(x, mask) if axis == 0 and is_users else NotImplemented


def masked_select(original: Any, x: Tensor, mask: Tensor) -> Any:
    if not _is_mask(mask) or not are_plain(x):
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return x[mask]


def put(
    op: Op, _: Any, x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False
) -> Any:
    if (found := _only_mask(indices)) is None or not values.requires_grad:
        return NotImplemented
    axis, mask = found
    # Called only so that it raises wherever eager would.
    aten.index_put.default(x.detach(), indices, values.detach(), accumulate)
    after = x.ndim - axis - mask.ndim
    values = values.reshape(((1,) * x.ndim + values.shape)[-(axis + 1 + after) :])
    values = values.unflatten(axis, (1,) * mask.ndim)
    result = torch.where(mask[(..., *[None] * after)], x + values if accumulate else values, x)
    return x.copy_(result) if op is aten.index_put_.default else result
