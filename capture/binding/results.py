"""Builds the tensors that a call returns, with the strides and the aliasing that eager's have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir.errors import DeviceError
from ...ir.ops.strided import Geometry
from ...ir.program.tensors import TensorRecipe
from ..frames import user_source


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


def tensor_builder(recipe: TensorRecipe) -> Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]:
    """A function from the graph's outputs and the call's tensors to the recipe's tensor."""
    base, device, view, autograd = recipe.base, recipe.device, recipe.view, recipe.autograd

    def build(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> Tensor:
        tensor = outputs[base] if isinstance(base, int) else base.fetch(leaves)
        if device is not None and tensor.device != device:
            tensor = tensor.to(device, non_blocking=tensor.is_cpu and not tensor.ndim)
        if view is not None:
            tensor = _view_of(tensor if autograd == "base's" else tensor.detach(), view, recipe)
        if autograd == "leaf":
            return tensor.requires_grad_()
        if autograd == "refuses":
            inputs = [origin.fetch(leaves) for origin in recipe.wanting]
            with torch.enable_grad():
                anchor = torch.empty(0, requires_grad=True)
                return NoCompiledBackward.apply([tensor], anchor, *inputs)
        return tensor

    return build


def _view_of(base: Tensor, geometry: Geometry, recipe: TensorRecipe) -> Tensor:
    shape, strides, offset = geometry
    offset += int(base.storage_offset()) * base.itemsize // recipe.dtype.itemsize
    if base.dtype == recipe.dtype:
        view = base.as_strided(shape, strides, offset)
    else:
        view = base.new_empty(0, dtype=recipe.dtype)
        view.set_(base.untyped_storage(), offset, shape, strides)
    return view.conj() if recipe.conj else view
