"""The calls that are not generated kernels: libraries, through PyTorch, and control flow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....ir import ops
from ....ir.graph import Graph
from ....ir.value import Value
from ....lowering.triton.program import Call, KernelCall, LibraryCall
from ..torch.kernels import kernel_for

Function = Callable[[Sequence[Tensor]], list[Tensor]]
# Their PyTorch forms make host tensors, or read their operands through NumPy.
_ON_THE_HOST = ("row_order",)
_STORAGE_ONLY = (torch.uint16, torch.uint32, torch.uint64)


def can_be_recorded(call: Call) -> bool:
    """The others may wait for the GPU, or decide on the host what to launch."""
    return isinstance(call, KernelCall) or call.node is None or call.node.op == "library_conv"


class Library:
    def __init__(self, compile: Callable[[Graph], Function]) -> None:
        """`compile` is for the graphs that branches and loops hold."""
        self._compile = compile
        self._functions: dict[Value, Callable[..., Any]] = {}

    def prepare(self, call: Call) -> None:
        if isinstance(call, LibraryCall) and call.node is not None and not can_be_recorded(call):
            self._functions[call.node] = self._function(call.node)

    def _function(self, node: Value) -> Callable[..., Any]:
        if node.op == "cond":
            yes, no = (self._compile(node.attrs[name]) for name in ("if_true", "if_false"))
            return lambda predicate, *operands: (yes if predicate else no)(operands)
        if node.op == "while":
            return functools.partial(
                ops.iterate, self._compile(node.attrs["body"]), len(node.parts)
            )
        return kernel_for(node)

    def run(self, call: LibraryCall, operands: list[Tensor], results: list[Tensor]) -> None:
        node = call.node
        if node is None:
            _product(results[0], *operands)
        elif node.op == "library_conv":
            results[0].copy_(_convolution(node, results[0], *operands))
        else:
            is_numpy = not node.parts and any(x.dtype in _STORAGE_ONLY for x in operands + results)
            if is_numpy or node.op in _ON_THE_HOST:
                operands = [x.cpu() for x in operands]
            found = self._functions[node](*operands)
            for result, value in zip(results, found if node.parts else [found], strict=True):
                result.copy_(value)


def _product(result: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> None:
    if len(result) > 1:
        torch.bmm(left, right, out=result)
    elif bias is None:
        torch.mm(left[0], right[0], out=result[0])
    else:
        torch.addmm(bias, left[0], right[0], out=result[0])


def _convolution(node: Value, result: Tensor, a: Tensor, b: Tensor) -> Tensor:
    window, kind = node.attrs["window"], node.attrs["kind"]
    if result.is_cpu:
        # With few channels, oneDNN's channels-last gradient of a strided 1x1 weight is wrong.
        a, b, result = a.contiguous(), b.contiguous(), result.contiguous()
    padding = [before for before, _ in window.padding]
    settings = (
        window.stride,
        padding,
        window.dilation,
        False,
        [0] * len(padding),
        node.attrs["groups"],
    )
    if kind == "conv":
        return torch.ops.aten.convolution(a, b, None, *settings)
    # Of the operand whose gradient is wanted, only the shape and the layout are looked at.
    wanted = int(kind == "conv_weight_grad")
    image, weight = (b, result) if wanted else (result, b)
    mask = [not wanted, bool(wanted), False]
    return torch.ops.aten.convolution_backward(a, image, weight, None, *settings, mask)[wanted]
