"""Meta kernels that take the place of wrong ones in older releases of torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..internals import IS_BEFORE_2_14, Op

aten = torch.ops.aten


def _resized(x: Tensor, axis: int, size: int, dtype: torch.dtype) -> Tensor:
    shape = list(x.shape)
    shape[axis] = size
    return x.new_empty(shape, dtype=dtype)


def _complex_to_complex(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _real_to_complex(x: Tensor, axes: list[int], _: int, half: bool) -> Tensor:
    size = x.shape[axes[-1]]
    return _resized(x, axes[-1], size // 2 + 1 if half else size, x.dtype.to_complex())


def _complex_to_real(x: Tensor, axes: list[int], _: int, length: int) -> Tensor:
    return _resized(x, axes[-1], length, x.dtype.to_real())


# Theirs permute the strides wrongly, so that elements overlap or lie outside the storage.
_MENDED: dict[Op, Callable[..., Any]] = {
    aten._fft_c2c.default: _complex_to_complex,
    aten._fft_r2c.default: _real_to_complex,
    aten._fft_c2r.default: _complex_to_real,
}


def meta_kernel(op: Op) -> Callable[..., Any]:
    return _MENDED.get(op, op) if IS_BEFORE_2_14 else op
