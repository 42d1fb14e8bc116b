"""Ops that PyTorch's C++ defines by other ops, in a way that would fix a named size."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ...ir.ops.resampling import MODES
from ..numbers import number_of
from ..overrides import override

aten = torch.ops.aten


def has_named_size(*tensors: Tensor) -> bool:
    return any(number_of(size) for x in tensors for size in x.shape)


def _interpolate(op: Any, _: Any, x: Tensor, size: list[int] | None, *options: Any) -> Any:
    *aligned, factors = options
    if (size is None) == (factors is None) or len(size or factors) != x.ndim - 2:
        return NotImplemented
    if size is not None:
        is_named = has_named_size(x) or any(map(number_of, size))
        return op(x, size, *aligned) if is_named else NotImplemented
    if not has_named_size(x):
        return NotImplemented
    size = [torch.sym_int(n * factor) for n, factor in zip(x.shape[2:], factors, strict=True)]
    return op(x, size, *aligned, *factors)


for _name in MODES:
    if hasattr(aten, _name):
        _packet = getattr(aten, _name)
        override(_packet.vec)(functools.partial(_interpolate, _packet.default))
