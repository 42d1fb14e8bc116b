"""Fake quantization. Each op also returns which elements were in range, for its gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .table import aten, equivalent


def _snapped(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    if low > high:
        raise RuntimeError("`quant_min` should be less than or equal to `quant_max`.")
    level = (x.to(torch.promote_types(x.dtype, torch.float32)) * (1 / scale)).round() + zero
    kept = level.nan_to_num(low).clamp(low, high)
    return ((kept - zero) * scale).to(x.dtype), (level >= low) & (level <= high)


@equivalent(aten.fake_quantize_per_tensor_affine_cachemask.default)
def per_tensor(x: Tensor, scale: float, zero: int, low: int, high: int) -> Any:
    if not low <= zero <= high:
        raise RuntimeError("`zero_point` must be between `quant_min` and `quant_max`.")
    return _snapped(x, x.new_full((), scale, dtype=torch.float32), zero, low, high)


@equivalent(aten.fake_quantize_per_channel_affine_cachemask.default)
def per_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> Any:
    if zero.is_floating_point() or not 0 <= axis < x.ndim:
        return NotImplemented
    shape = (x.shape[axis], *[1] * (x.ndim - axis - 1))
    return _snapped(x, scale.view(shape), zero.view(shape), low, high)
