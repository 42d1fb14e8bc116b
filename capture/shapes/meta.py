"""Asks PyTorch's meta kernels what an op returns. They also reject what eager would reject."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ir.ops.strided import Geometry
from ...ir.types import TensorType
from ..context import suspended
from ..dtypes import ir_dtype
from ..internals import Op, set_conj, set_neg
from .mended_kernels import meta_kernel


class Meta(NamedTuple):
    """All that a kernel can know of a tensor without its data."""

    view: Geometry
    dtype: torch.dtype
    conj: bool = False
    neg: bool = False


class Argument(NamedTuple):
    """A hashable form of any other argument. The type tells 1, 1.0 and True apart."""

    type: type
    value: Hashable


def thaw(frozen: Any) -> Any:
    """Turns Metas into meta tensors, and Arguments back into their values."""
    if isinstance(frozen, Argument):
        return frozen.value
    if not isinstance(frozen, Meta):
        return [thaw(item) for item in frozen]
    # A huge storage, so that no view is out of bounds here. The real memory checks that later.
    storage = torch.empty(2**40, dtype=frozen.dtype, device="meta")
    tensor = storage.as_strided(*frozen.view)
    if frozen.conj or frozen.neg:
        set_conj(tensor, frozen.conj)
        set_neg(tensor, frozen.neg)
    return tensor


def describe(result: Any) -> Any:
    if isinstance(result, Tensor):
        return Meta(Geometry.of(result), result.dtype, result.is_conj(), result.is_neg())
    return [describe(item) for item in result] if isinstance(result, tuple | list) else result


@functools.lru_cache(maxsize=1 << 14)
def infer(
    op: Op, args: Sequence[Any], kwargs: Sequence[tuple[str, Any]], default_dtype: torch.dtype
) -> Any:
    """A Meta for each returned tensor. `default_dtype` is only there for the cache's key."""
    with suspended():
        return describe(meta_kernel(op)(*map(thaw, args), **{name: thaw(x) for name, x in kwargs}))


def result_types(described: Any) -> Any:
    if isinstance(described, Meta):
        return TensorType(ir_dtype(described.dtype), described.view.shape)
    return list(map(result_types, described)) if isinstance(described, list) else described
