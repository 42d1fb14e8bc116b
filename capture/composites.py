"""Overrides for ops whose C++ reads tensor data, or behaves otherwise under a dispatch mode."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from . import schemas
from .context import current
from .internals import Op
from .overrides import are_plain, override
from .rules.operands import require_at_run_time

aten = torch.ops.aten


def require(condition: Tensor, message: str) -> None:
    require_at_run_time(current().read(condition), message)


@override(aten.one_hot.default)
def one_hot(original: Any, labels: Tensor, num_classes: int = -1) -> Any:
    """The original would skip its range check, and give a row of zeros."""
    if num_classes >= 0 and are_plain(labels):
        in_range = (labels >= 0) & (labels < num_classes)
        require(in_range, "one_hot's class values must be from 0 to num_classes - 1")
    return NotImplemented


@override(aten.istft.default)
def istft(original: Any, *args: Any, **kwargs: Any) -> Tensor:
    recorder = current()
    outer = recorder.raises_if_true
    recorder.raises_if_true = "istft: the window overlap-add is 0 somewhere"
    try:
        return original(*args, **kwargs)
    finally:
        recorder.raises_if_true = outer


@override(aten.ctc_loss.IntList)
def ctc_loss(original: Any, scores: Tensor, targets: Tensor, *rest: Any, **kwargs: Any) -> Tensor:
    """For the mean, the original fills a tensor of the lengths through its address."""
    lengths = (torch.tensor(x, dtype=torch.int64, device="cpu") for x in rest[:2])
    return aten.ctc_loss.Tensor(scores, targets, *lengths, *rest[2:], **kwargs)


@override(aten.tensor_split.tensor_indices_or_sections)
def tensor_split(original: Any, x: Tensor, where: Tensor, dim: int = 0) -> Any:
    """The original reads `where` through its address, even if the host knows its contents."""
    if where.dtype != torch.int64 or where.ndim > 1:
        return NotImplemented
    return list(x.tensor_split(where.tolist(), dim))


def _checked_weights(name: str, weights: Tensor, count: int, floating: bool) -> Tensor:
    if weights.ndim > 1 or weights.numel() != count or weights.is_floating_point() != floating:
        kind = "float" if floating else "integer"
        raise RuntimeError(f"cov(): expected {name} to be a vector of {count} {kind}s")
    if weights.is_complex() or weights.dtype == torch.bool:
        raise RuntimeError(f"cov(): {name} cannot be {weights.dtype}")
    require(weights >= 0, f"cov(): {name} cannot be negative")
    return weights


@override(aten.cov.default)
def weighted_covariance(
    original: Any,
    x: Tensor,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Any:
    given = {"fweights": fweights, "aweights": aweights}
    if (fweights is None and aweights is None) or x.ndim > 2 or x.dtype == torch.bool:
        return NotImplemented
    x = x.reshape(1, -1) if x.ndim < 2 else x
    factors = [
        _checked_weights(name, weights, x.shape[1], floating=name == "aweights")
        for name, weights in given.items()
        if weights is not None
    ]
    weights = functools.reduce(torch.mul, factors)
    total = weights.sum()
    require(total != 0, "cov(): weights sum to zero, can't be normalized")
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = x - ((x * weights).sum(1) / total).unsqueeze(1)
    return (centred @ (centred * weights).mH / (total - lost).clamp(min=0)).squeeze()


@override(aten.index_fill.int_Tensor)
def index_fill(original: Any, x: Tensor, dim: int, index: Tensor, fill: Tensor) -> Any:
    """The gradient formula for `fill` calls `unique`."""
    if not fill.requires_grad or fill.ndim:
        return NotImplemented
    chosen = torch.zeros_like(x, dtype=torch.bool).index_fill(dim, index, True)
    return torch.where(chosen, fill.to(x.dtype), x)


@override(aten.index_fill_.int_Tensor)
def index_fill_(original: Any, x: Tensor, *arguments: Any) -> Any:
    filled = index_fill(original, x, *arguments)
    return filled if filled is NotImplemented else x.copy_(filled)


def _into_out(op: Op, original: Any, *args: Any, **kwargs: Any) -> Any:
    names = [x.name for x in schemas.signature(op).parameters if x.is_out]
    targets = [kwargs.pop(name) for name in names]
    result = schemas.functional_form(op)(*args, **kwargs)  # type: ignore[misc]
    values = result if len(targets) > 1 else [result]
    pairs = list(zip(targets, values, strict=True))
    if any(target.dtype != x.dtype or x.requires_grad for target, x in pairs):
        # The original has the last word on what it refuses.
        original(*args, **kwargs, **dict(zip(names, targets, strict=True)))
    for target, value in pairs:
        (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
    return tuple(targets) if len(targets) > 1 else targets[0]


# Under a dispatch mode these leave `out` unwritten, or restride it.
for _op in (
    aten.matmul.out,
    aten.svd.U,
    aten.linalg_matrix_rank.out,
    aten.linalg_matrix_rank.out_tol_tensor,
    aten.linalg_matrix_rank.atol_rtol_float_out,
    aten.linalg_matrix_rank.atol_rtol_tensor_out,
):
    override(_op)(functools.partial(_into_out, _op))
