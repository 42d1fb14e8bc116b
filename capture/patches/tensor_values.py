"""Moving values between tensors and Python: `.item()`, `torch.tensor` and their like."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..context import current
from ..recording.host_values import no_value
from ..scalars.numbers import number_of
from ..tensors.memory import current_memory


def item(original: Any, tensor: Tensor) -> Any:
    return original(tensor) if internals.is_transformed(tensor) else current_memory().item(tensor)


def convert(original: Any, tensor: Tensor) -> Any:
    if internals.is_transformed(tensor):
        return original(tensor)
    number = current_memory().number(tensor)
    number = number.truth() if original.__name__ == "__bool__" else number
    return getattr(number.concrete(), original.__name__)()


def tolist(_: Any, tensor: Tensor) -> Any:
    memory = current_memory()
    return current().host_values.decide(memory.read(tensor), memory.id_of(tensor)).tolist()


def refuse_export(_: Any, tensor: Tensor, *__: Any, **___: Any) -> Any:
    raise no_value(current_memory().id_of(tensor))


def equal(_: Any, input: Tensor, other: Tensor) -> Any:
    return input.shape == other.shape and (input == other).all().item()


def allclose(_: Any, *args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


def new_tensor(_: Any, like: Tensor, data: Any, **options: Any) -> Tensor:
    given = {name: x for name, x in options.items() if x is not None}
    return from_data(torch.tensor, data, **{"dtype": like.dtype, "device": like.device, **given})


def from_data(original: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    options = dict(zip(("dtype", "device"), args, strict=False)) | kwargs
    if isinstance(data, Tensor) or not _holds_captured(data):
        return original(data, *args, **kwargs)
    tensor = _stacked(data, options.get("dtype"))
    tensor = tensor.to(options.get("device"), options.get("dtype"))
    return tensor.requires_grad_() if options.get("requires_grad") else tensor


def _holds_captured(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_holds_captured, data))
    return isinstance(data, Tensor) or number_of(data) is not None


def _stacked(data: Any, dtype: torch.dtype | None) -> Tensor:
    """`torch.tensor` of numbers and one-element tensors, nested in lists."""
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(item, dtype) for item in data])
    if isinstance(data, Tensor):
        return data.detach().reshape(()).to(dtype)
    return torch.full((), data, dtype=dtype)
