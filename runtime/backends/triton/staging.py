"""Copies for what kernels cannot reach where it lies."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ....ir.types import Array, TensorType, round_up
from ....lowering.fusion.kernels import Slot
from ....lowering.triton.program import ALIGNMENT
from ...arrays import as_array, torch_dtype
from .frame import Frame
from .machine import Machine


def is_addressable(tensor: Tensor, machine: Machine) -> bool:
    return (
        machine.reaches(tensor)
        and tensor.is_contiguous()
        and tensor.data_ptr() % ALIGNMENT == 0
        and not (tensor.is_conj() or tensor.is_neg())
    )


class HostPack:
    """Numbers and host state, such as an optimizer's step counters, cross in one copy each way."""

    def __init__(self, types: Mapping[Slot, TensorType], frame: Frame, machine: Machine) -> None:
        starts, size = [], 0
        for type in types.values():
            starts.append(size)
            size += round_up(type.nbytes, ALIGNMENT)
        self._host = torch.zeros(size, dtype=torch.uint8, device="cpu")
        self._device = torch.empty(size, dtype=torch.uint8, device=machine.device)
        self.arrays: dict[Slot, Array] = {}
        memory = as_array(self._host)
        for (slot, type), start in zip(types.items(), starts, strict=True):
            self.arrays[slot] = np.ndarray(type.shape, type.dtype, memory, start)
            frame.put(slot, self._device[start : start + type.nbytes].view(torch_dtype(type.dtype)))

    def upload(self) -> None:
        # From pageable memory this returns once the bytes are read, and does not wait for the GPU.
        if self.arrays:
            self._device.copy_(self._host, non_blocking=True)

    def download(self) -> None:
        self._host.copy_(self._device)
