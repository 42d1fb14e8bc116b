"""Hands memory on a GPU between torch and XLA, each of which has its own streams and allocator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

if TYPE_CHECKING:
    from torch import Tensor

_ALIGNMENT = 16
"""XLA refuses to run on an input whose address is not a multiple of this."""


def is_on_gpu(value: Any) -> bool:
    return getattr(value, "is_cuda", False)


def _is_plain(tensor: Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0 and not is_lazy


def imported(tensor: Tensor, device: Any) -> Any:
    """The tensor's own memory where XLA can read that. What reads it follows torch's stream."""
    import torch

    tensor = tensor.detach()
    if not _is_plain(tensor):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    with jax.enable_x64(True), torch.cuda.device(tensor.device):
        array = jax.dlpack.from_dlpack(tensor)
        return array if array.devices() == {device} else jax.device_put(array, device)


def view(tensor: Tensor, device: Any) -> Any | None:
    """An array that shows the tensor's later contents too, or None if XLA needs a copy of it."""
    if not _is_plain(tensor):
        return None
    array = imported(tensor, device)
    return array if array.unsafe_buffer_pointer() == tensor.data_ptr() else None


def copy_out(updates: Sequence[tuple[Tensor, Any]], outputs: Sequence[Any]) -> list[Tensor]:
    """Copies each update into its tensor, and each output into a new one, on the GPU."""
    import torch

    shown = [torch.from_dlpack(x) for x in (*outputs, *(x for _, x in updates))]
    for (target, _), update in zip(updates, shown[len(outputs) :], strict=True):
        target.copy_(update)
    copies = [x.clone() for x in shown[: len(outputs)]]
    # XLA reuses an array's memory as soon as it is dropped, whatever torch has yet to read.
    for device in {x.device for x in shown}:
        torch.cuda.current_stream(device).synchronize()
    return copies
