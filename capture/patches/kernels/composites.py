"""Ops whose C++ definition reads tensor data, or behaves differently under a dispatch mode."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ... import internals, schemas
from ...context import current
from ...internals import Op
from ...rules.operands import require_at_run_time
from ...scalars.numbers import number_of

aten = torch.ops.aten


def are_plain(*values: Any) -> bool:
    """Whether none is the wrapper of a `torch.func` transform, which capture cannot read."""
    return not any(isinstance(x, Tensor) and internals.is_transformed(x) for x in values)


def has_named_size(*tensors: Tensor) -> bool:
    return any(number_of(size) for x in tensors for size in x.shape)


def one_hot(original: Any, labels: Tensor, num_classes: int = -1) -> Any:
    if num_classes >= 0 and are_plain(labels):
        in_range = (labels >= 0) & (labels < num_classes)
        require_at_run_time(in_range, "one_hot's class values must be from 0 to num_classes - 1")
    return NotImplemented


def istft(original: Any, *args: Any, **kwargs: Any) -> Tensor:
    with current().branches_as_checks("istft: the window overlap-add is 0 somewhere"):
        return original(*args, **kwargs)


def ctc_loss(original: Any, scores: Tensor, targets: Tensor, *rest: Any, **kwargs: Any) -> Tensor:
    lengths = (torch.tensor(x, dtype=torch.int64, device="cpu") for x in rest[:2])
    return aten.ctc_loss.Tensor(scores, targets, *lengths, *rest[2:], **kwargs)


def tensor_split(original: Any, x: Tensor, where: Tensor, dim: int = 0) -> Any:
    if where.dtype != torch.int64 or where.ndim > 1:
        return NotImplemented
    return list(x.tensor_split(where.tolist(), dim))


def _checked_weights(name: str, weights: Tensor, count: int, floating: bool) -> Tensor:
    if weights.ndim > 1 or weights.numel() != count or weights.is_floating_point() != floating:
        kind = "float" if floating else "integer"
        raise RuntimeError(f"cov(): expected {name} to be a vector of {count} {kind}s")
    if weights.is_complex() or weights.dtype == torch.bool:
        raise RuntimeError(f"cov(): {name} cannot be {weights.dtype}")
    require_at_run_time(weights >= 0, f"cov(): {name} cannot be negative")
    return weights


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
    require_at_run_time(total != 0, "cov(): weights sum to zero, can't be normalized")
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = x - ((x * weights).sum(1) / total).unsqueeze(1)
    return (centred @ (centred * weights).mH / (total - lost).clamp(min=0)).squeeze()


def index_fill(op: Op, _: Any, x: Tensor, dim: int, index: Tensor, fill: Tensor) -> Any:
    if not fill.requires_grad or fill.ndim:
        return NotImplemented
    chosen = torch.zeros_like(x, dtype=torch.bool).index_fill(dim, index, True)
    filled = torch.where(chosen, fill.to(x.dtype), x)
    return x.copy_(filled) if schemas.signature(op).mutates else filled


def interpolate(vector_form: Op, _: Any, x: Tensor, size: list[int] | None, *options: Any) -> Any:
    op, (*aligned, factors) = vector_form.overloadpacket.default, options
    if (size is None) == (factors is None) or len(size or factors) != x.ndim - 2:
        return NotImplemented
    if size is not None:
        is_named = has_named_size(x) or any(map(number_of, size))
        return op(x, size, *aligned) if is_named else NotImplemented
    if not has_named_size(x):
        return NotImplemented
    size = [torch.sym_int(n * factor) for n, factor in zip(x.shape[2:], factors, strict=True)]
    return op(x, size, *aligned, *factors)


def max_pool1d(_: Any, x: Tensor, *window: Any) -> Any:
    if x.is_quantized or not has_named_size(x):
        return NotImplemented
    return aten.max_pool1d_with_indices(x, *window)[0]


def fill_diagonal(_: Any, x: Tensor, fill: Any, wrap: bool = False) -> Any:
    if x.ndim != 2 or wrap or not has_named_size(x):
        return NotImplemented
    x.diagonal().fill_(fill)
    return x


def matmul(_: Any, a: Tensor, b: Tensor) -> Any:
    """Takes torch's definition in Python. Autocast casts first, and then calls this again."""
    if torch.is_autocast_enabled(a.device.type) or not (a.ndim and b.ndim and are_plain(a, b)):
        return NotImplemented
    dense = (x for x in (a, b) if x.layout == torch.strided and not x.is_nested)
    is_named = any(number_of(n) for x in dense for n in (*x.shape, *x.stride(), x.storage_offset()))
    return aten.matmul.default.decompose(a, b) if is_named else NotImplemented


def into_out(op: Op, original: Any, *args: Any, **kwargs: Any) -> Any:
    names = [x.name for x in schemas.signature(op).parameters if x.is_out]
    targets = [kwargs.pop(name) for name in names]
    result = schemas.functional_form(op)(*args, **kwargs)  # type: ignore[misc]
    values = result if len(targets) > 1 else [result]
    pairs = list(zip(targets, values, strict=True))
    if any(target.dtype != x.dtype or x.requires_grad for target, x in pairs):
        # Called only so that it raises wherever eager would.
        original(*args, **kwargs, **dict(zip(names, targets, strict=True)))
    for target, value in pairs:
        (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
    return tuple(targets) if len(targets) > 1 else targets[0]
