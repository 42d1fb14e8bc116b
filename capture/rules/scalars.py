"""Ops that turn tensor data into Python values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..context import current
from ..numbers import number_of
from .table import aten, equivalent


@equivalent(aten._local_scalar_dense)
def item(tensor: Tensor) -> Any:
    """Reached from C++, as when a 0-d tensor is given for `alpha=`."""
    return current().item(tensor).for_user()


@equivalent(aten.equal)
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@equivalent(aten.allclose)
def allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


@equivalent(aten.is_same_size)
def is_same_size(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape


def _size(bound: Any) -> Any:
    return bound if (number := number_of(bound)) is None else number.concrete()


@equivalent(aten.arange.start_step)
def arange_of_plain_numbers(*bounds: Any, **options: Any) -> Any:
    """The bounds decide the shape, so they cannot stay symbolic."""
    plain = [_size(bound) for bound in bounds]
    if all(a is b for a, b in zip(plain, bounds, strict=True)):
        return NotImplemented
    return aten.arange.start_step(*plain, **options)
