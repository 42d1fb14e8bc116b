"""The assumptions of a graph about torch's modes and about single tensors."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import internals
from .slots import MismatchError

_MODE_NAMES = ("grad mode", "inference mode", "the default dtype", "autocast")
form_of = attrgetter("shape", "dtype", "device")


def ambient_modes() -> tuple[Any, ...]:
    autocast = internals.any_autocast_enabled() and [
        (device, torch.get_autocast_dtype(device))
        for device in ("cpu", "cuda")
        if torch.is_autocast_enabled(device)
    ]
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        autocast,
    )


def mode_difference(old: tuple[Any, ...], new: tuple[Any, ...]) -> str:
    changes = zip(_MODE_NAMES, old, new, strict=True)
    return next(f"{name} changed from {a} to {b}" for name, a, b in changes if a != b)


class TensorTraits(NamedTuple):
    """A field that is None may have any value."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool | None = None
    strides: tuple[int, ...] | None = None

    @staticmethod
    def of(tensor: Tensor) -> TensorTraits:
        shape = tuple(tensor.shape)
        return TensorTraits(
            shape, tensor.dtype, tensor.device, tensor.requires_grad, tensor.stride()
        )

    def require(self, tensor: Tensor, label: str) -> None:
        for name, old, new in zip(self._fields, self, TensorTraits.of(tensor), strict=True):
            if old is not None and old != new:
                raise MismatchError(f"the {name} of {label} changed from {old} to {new}")
