"""Builds the tensors that a call returns, with the strides and the aliasing that eager's have."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ...ir.errors import DeviceError
from ..frames import user_source
from ..geometry import Geometry
from .origins import Origin


def no_backward_error(problem: str) -> DeviceError:
    return DeviceError(
        f"an enabled float tensor must use an autodiff primitive: {problem} Give ws.compile a "
        "function or a module and call backward() outside it, or detach the tensor.",
        user_source(),
    )


class NoCompiledBackward(torch.autograd.Function):
    """Keeps a result in autograd's sight: a detached one would silently get no gradient."""

    @staticmethod
    def forward(ctx: Any, boxed: list[Tensor], *inputs: Tensor) -> Tensor:
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise no_backward_error("backward() reached the result of a program with no backward.")


@dataclass(frozen=True)
class TensorRecipe:
    base: int | Origin
    """An output of the graph, or one of its inputs."""
    view: Geometry | None = None
    """Counted from the start of the base. None stands for the base itself."""
    dtype: torch.dtype | None = None
    conj: bool = False
    autograd: Literal["none", "leaf", "refuses", "base's"] = "none"
    wanting: Sequence[Origin] = ()
    """If it refuses: the inputs that require grad. `autograd.grad` only runs what leads to them."""
    device: torch.device | None = None
    """Of an output. A back end gives them all on one device, and a step may have moved some."""

    def build(self, outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> Tensor:
        tensor = outputs[self.base] if isinstance(self.base, int) else self.base.fetch(leaves)
        if self.device is not None and tensor.device != self.device:
            tensor = tensor.to(self.device)
        if self.view is not None:
            tensor = self._view_of(tensor if self.autograd == "base's" else tensor.detach())
        if self.autograd == "leaf":
            return tensor.requires_grad_()
        if self.autograd == "refuses":
            inputs = [origin.fetch(leaves) for origin in self.wanting]
            with torch.enable_grad():
                return NoCompiledBackward.apply(
                    [tensor], torch.empty(0, requires_grad=True), *inputs
                )
        return tensor

    def _view_of(self, base: Tensor) -> Tensor:
        assert self.view is not None and self.dtype is not None
        shape, strides, offset = self.view
        offset += int(base.storage_offset()) * base.itemsize // self.dtype.itemsize
        if base.dtype == self.dtype:
            view = base.as_strided(shape, strides, offset)
        else:
            view = base.new_empty(0, dtype=self.dtype)
            view.set_(base.untyped_storage(), offset, shape, strides)
        return view.conj() if self.conj else view
