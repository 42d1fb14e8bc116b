"""Ops whose result's shape depends on data, in the cases where capture can know that shape."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.ops.strided import Geometry
from ...ir.types import INT64
from ..context import suspended
from ..dtypes import to_array
from ..internals import Op
from ..tensors.memory import current_memory
from .operands import require_at_run_time
from .table import aten, equivalent


def of_constants(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Runs `op` now, if all its tensors are the same on every call."""
    memory = current_memory()
    arrays: dict[int, Any] = {id(x): memory.constant(x) for x in args if isinstance(x, Tensor)}
    if any(array is None for array in arrays.values()):
        return NotImplemented

    def real(x: Tensor) -> Tensor:
        data = bytearray(arrays[id(x)].tobytes())
        flat = torch.frombuffer(data, dtype=x.dtype) if data else torch.empty(0, dtype=x.dtype)
        return flat.view(arrays[id(x)].shape)

    def captured(x: Tensor) -> Tensor:
        with suspended():
            value, view = ops.constant(to_array(x)), Geometry.of(x)
        return memory.new_tensor(value, view._replace(offset=0), args[0].device)

    with suspended():
        result = op(*(real(x) if isinstance(x, Tensor) else x for x in args), **kwargs)
    return captured(result) if isinstance(result, Tensor) else tuple(map(captured, result))


for _op in (
    aten.nonzero.default,
    aten._unique2.default,
    aten.unique_dim.default,
    aten.unique_consecutive.default,
    aten.repeat_interleave.Tensor,
):
    equivalent(_op)(partial(of_constants, _op))


@equivalent(aten.bincount.default)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    """With `minlength`, as for a confusion matrix, the values are checked to lie below it."""
    counted = of_constants(aten.bincount.default, x, weights, minlength)
    if counted is not NotImplemented or minlength <= 0 or not x.numel():
        return counted
    if x.ndim != 1 or x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    values = ops.cast(current_memory().read(x), INT64)
    outside = "bincount got a value outside [0, minlength)"
    require_at_run_time(values >= 0, f"{outside}, and counts no negative ones")
    require_at_run_time(
        values < minlength, f"{outside}, and a graph's shapes are fixed", is_limit=True
    )
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(minlength).index_add(0, x.long().clamp(0, minlength - 1), weights)
