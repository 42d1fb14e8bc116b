"""Element types and array contents, from torch to the IR."""

from __future__ import annotations

import torch
from torch import Tensor

from ..ir.errors import UnsupportedOpError
from ..ir.types import DTYPES, Array, DType
from .frames import user_source

_TO_IR: dict[torch.dtype, DType] = {getattr(torch, name): dtype for name, dtype in DTYPES.items()}
_TO_TORCH = {dtype: torch_dtype for torch_dtype, dtype in _TO_IR.items()}


def ir_dtype(dtype: torch.dtype) -> DType:
    try:
        return _TO_IR[dtype]
    except KeyError:
        raise UnsupportedOpError(
            f"{dtype} cannot be captured. Convert to one of: {', '.join(DTYPES)}.", user_source()
        ) from None


def torch_dtype(dtype: DType) -> torch.dtype:
    return _TO_TORCH[dtype]


def to_array(tensor: Tensor) -> Array:
    """The contents of a real tensor. It is copied first: `numpy()` would pin its storage."""
    copy = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    copy.view(tensor.shape).copy_(tensor.detach())
    return copy.view(torch.uint8).numpy().view(ir_dtype(tensor.dtype)).reshape(tensor.shape)
