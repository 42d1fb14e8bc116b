"""Ops that turn tensor data into Python values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...ir.ops.strided import Geometry
from ..scalars.numbers import for_shape
from ..tensors.memory import current_memory
from .table import aten, equivalent


@equivalent(aten._local_scalar_dense)
def item(tensor: Tensor) -> Any:
    """Reached from C++, as when a 0-d tensor is given for `alpha=`."""
    return current_memory().item(tensor)


@equivalent(aten.equal)
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@equivalent(aten.allclose)
def allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


@equivalent(aten.arange.start_step)
def arange_of_plain_numbers(*bounds: Any, **options: Any) -> Any:
    """The bounds decide the shape, so they cannot stay symbolic."""
    plain = [for_shape(bound) for bound in bounds]
    if all(a is b for a, b in zip(plain, bounds, strict=True)):
        return NotImplemented
    return aten.arange.start_step(*plain, **options)


@equivalent(aten._has_same_storage_numel)
def has_same_storage_size(a: Tensor, b: Tensor) -> bool:
    """Only forward-mode autograd asks. False makes it copy the tangent, which is always right."""
    return False


@equivalent(aten._new_zeros_with_same_feature_meta.default)
def blank_tangent(tangent: Tensor, primal: Tensor, self_num_batch_dims: int = 0) -> Tensor:
    view, batch = Geometry.of(primal), tangent.shape[:self_num_batch_dims]
    size = max(view.offset + view.span, current_memory().place(primal).cell.contents.size)
    outer = Geometry.contiguous((*batch, size)).strides[:-1]
    memory = primal.new_zeros(*batch, size)
    return memory.as_strided((*batch, *view.shape), (*outer, *view.strides), view.offset)
