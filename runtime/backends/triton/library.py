"""The calls that are not generated kernels: the vendor's libraries and host calls, by PyTorch."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ....ir.graph import Graph
from ....ir.value import Value
from ....lowering.fusion.kernels import HostCall
from ....lowering.triton.program import Call, LibraryCall
from ...distributed.collectives import InPlace, in_place
from ..torch.kernels import STORAGE_ONLY, Function, host_function

# Their PyTorch forms make host tensors, or read their operands through NumPy.
_ON_THE_HOST = ("row_order",)


class Library:
    def __init__(self, compile: Callable[[Graph], Function]) -> None:
        """`compile` is for the graphs that branches and loops hold."""
        self._compile = compile
        self._functions: dict[Graph, Function] = {}
        self._collectives: dict[Graph, InPlace] = {}

    def prepare(self, call: Call) -> None:
        if isinstance(call, LibraryCall) and isinstance(call.callee, HostCall):
            graph = call.callee.graph
            if (collective := in_place(graph)) is not None:
                self._collectives[graph] = collective
            else:
                self._functions[graph] = host_function(graph, self._compile)

    def run(self, call: LibraryCall, operands: list[Tensor], results: list[Tensor]) -> None:
        if call.callee is None:
            _product(results[0], *operands)
        elif isinstance(call.callee, HostCall) and call.callee.graph in self._collectives:
            self._collectives[call.callee.graph](operands, results)
        elif isinstance(call.callee, HostCall):
            graph = call.callee.graph
            if _needs_host_tensors(graph.nodes[0]):
                operands = [x.cpu() for x in operands]
            for result, found in zip(results, self._functions[graph](operands), strict=True):
                result.copy_(found)
        else:
            results[0].copy_(_convolution(call.callee, results[0], *operands))


def _needs_host_tensors(node: Value) -> bool:
    is_numpy = not node.parts and any(x.dtype in STORAGE_ONLY for x in (node, *node.operands))
    return is_numpy or node.op in _ON_THE_HOST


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
