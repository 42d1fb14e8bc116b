"""`F.interpolate` in every mode. `ir/ops/resampling.py` has the arithmetic."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ir.ops import resampling
from ...ir.types import TensorType
from ...ir.value import Value
from .table import aten, equivalent, rule


def _channels_last_shortcut(op: Any, x: Tensor, size: list[int], *factors: float | None) -> Any:
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    if not (x.is_cpu and x.shape[1] > 3 and x.is_contiguous(memory_format=layout)):
        return NotImplemented
    axes = zip(x.shape[2:], size, factors, strict=False)
    kept = tuple(resampling.kept_factor(*entry) for entry in axes)
    return NotImplemented if kept == factors else op(x, size, *kept)


def _forward(kernel: str, out: TensorType, x: Value, _: list[int], *options: Any) -> Value:
    return resampling.interpolate(x, shape=out.shape, kernel=kernel, options=options)


def _backward(kernel: str, out: TensorType, grad: Value, *arguments: Any) -> Value:
    return resampling.interpolate_grad(grad, shape=out.shape, kernel=kernel, options=arguments[2:])


for _name in resampling.MODES:
    if hasattr(aten, _name):
        rule(getattr(aten, _name).default)(partial(_forward, _name))
        rule(getattr(aten, f"{_name}_backward").default)(partial(_backward, _name))
for _op in (aten.upsample_nearest2d.default, aten.upsample_nearest3d.default):
    equivalent(_op)(partial(_channels_last_shortcut, _op))
