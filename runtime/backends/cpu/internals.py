"""Every private torch name that this back end uses. torch is imported only once it is needed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from ....ir.ops.strided import Geometry
from ....ir.types import Shape

if TYPE_CHECKING:
    import torch


@functools.lru_cache(maxsize=64)  # A growing cache has new shapes in each call, in all its layers.
def allocator(shape: Shape, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """`torch.empty` in a third of the time, since it skips the dispatcher and keeps the GIL."""
    from torch._C._dynamo import guards

    strides = Geometry.contiguous(shape).strides
    return functools.partial(guards._empty_strided_cpu, shape, strides, dtype)  # type: ignore[attr-defined]
