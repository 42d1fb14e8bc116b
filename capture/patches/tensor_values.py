"""Moving values between tensors and Python: `.item()`, `torch.tensor` and their like."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import internals
from ..context import current
from ..recording.host_values import no_value
from ..scalars.numbers import number_of
from ..tensors.memory import current_memory
from ..tracking.trackers import current_trackers


def item(original: Any, tensor: Tensor) -> Any:
    return original(tensor) if internals.is_transformed(tensor) else current_memory().item(tensor)


def convert(original: Any, tensor: Tensor) -> Any:
    if internals.is_transformed(tensor):
        return original(tensor)
    return getattr(current_memory().number(tensor).concrete(), original.__name__)()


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
    return torch.tensor(data, **{"dtype": like.dtype, "device": like.device, **given})


def from_data(original: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    options = dict(zip(("dtype", "device"), args, strict=False)) | kwargs
    is_state = isinstance(data, np.ndarray) and id(data) in current_trackers().objects.seen
    if is_state and data.flags.writeable and min(data.strides, default=0) >= 0:
        tensor = torch.from_numpy(data)  # A copy made here would freeze the array's contents.
        tensor = tensor.clone() if original.__name__ == "tensor" else tensor
    elif not isinstance(data, Tensor) and _holds_captured(data):
        tensor = _stacked(data, options.get("dtype"))
    else:
        return original(data, *args, **kwargs)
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
